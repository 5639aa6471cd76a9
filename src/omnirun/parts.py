"""The runner's parts: a Protocol for each, the class that fills it by default, and the types that they pass.

Point a part's `_target_` at your own class to replace it. docs/parts.md has an example.
"""

from omnirun.models.layers.backbone import AttentionMetadata
from omnirun.request.prepared import (
    AudioParams,
    DrawSettings,
    Export,
    Feature,
    PreparedRequest,
    Prompt,
    SamplingParams,
    SteeringVectors,
)
from omnirun.request.tools import CallFormat, ToolUse
from omnirun.runner.parts.audio_streamer import ChunkedAudioStreamer
from omnirun.runner.parts.capture import BucketCapture
from omnirun.runner.parts.drafter import NGramDrafter
from omnirun.runner.parts.hidden_exporter import HiddenStateExporter
from omnirun.runner.parts.input_batch import PagedInputBatch
from omnirun.runner.parts.mtp_head import CodePredictorHead
from omnirun.runner.parts.protocols import (
    AudioChunk,
    AudioStreamer,
    Batch,
    CaptureCounts,
    CaptureManager,
    Drafter,
    HiddenExporter,
    InputBatch,
    LogitsProcessor,
    MTPHead,
    Parts,
    RequestStore,
    RunnerContext,
    Sampler,
    SlotOwner,
    Span,
    StreamerContext,
    Unit,
)
from omnirun.runner.parts.request_store import SlotRequestStore
from omnirun.runner.parts.sampler import GumbelSampler
from omnirun.runner.sampling.seeded_draw import SeededDraw

__all__ = [
    "AttentionMetadata",
    "AudioChunk",
    "AudioParams",
    "AudioStreamer",
    "Batch",
    "BucketCapture",
    "CallFormat",
    "CaptureCounts",
    "CaptureManager",
    "ChunkedAudioStreamer",
    "CodePredictorHead",
    "Drafter",
    "DrawSettings",
    "Export",
    "Feature",
    "GumbelSampler",
    "HiddenExporter",
    "HiddenStateExporter",
    "InputBatch",
    "LogitsProcessor",
    "MTPHead",
    "NGramDrafter",
    "PagedInputBatch",
    "Parts",
    "PreparedRequest",
    "Prompt",
    "RequestStore",
    "RunnerContext",
    "Sampler",
    "SamplingParams",
    "SeededDraw",
    "SlotOwner",
    "SlotRequestStore",
    "Span",
    "SteeringVectors",
    "StreamerContext",
    "ToolUse",
    "Unit",
]
