"""The runner's parts: a Protocol for each, the class that fills it by default, and the types that they pass.

Point a part's `_target_` at your own class to replace it. docs/parts.md has an example.
"""

from omnirun.config.schema import ModelConfig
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
from omnirun.runner.drafting.auto import AutoDrafter
from omnirun.runner.drafting.models import ModelDrafter, SelfDrafter
from omnirun.runner.drafting.mtp import MTPDrafter
from omnirun.runner.drafting.ngram import NGramDrafter
from omnirun.runner.drafting.protocols import BatchDrafter, Drafter, DrafterContext, SpanDrafter
from omnirun.runner.forward import Forward
from omnirun.runner.parts.audio_streamer import ChunkedAudioStreamer
from omnirun.runner.parts.built import Parts
from omnirun.runner.parts.capture import BucketCapture
from omnirun.runner.parts.flow_head import FlowHead
from omnirun.runner.parts.hidden_exporter import HiddenStateExporter
from omnirun.runner.parts.input_batch import PagedInputBatch
from omnirun.runner.parts.mtp_head import CodePredictorHead
from omnirun.runner.parts.protocols import (
    AudioChunk,
    AudioStreamer,
    Batch,
    CaptureCounts,
    CaptureManager,
    HiddenExporter,
    InputBatch,
    LogitsProcessor,
    MTPHead,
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
    "AutoDrafter",
    "Batch",
    "BatchDrafter",
    "BucketCapture",
    "CallFormat",
    "CaptureCounts",
    "CaptureManager",
    "ChunkedAudioStreamer",
    "CodePredictorHead",
    "Drafter",
    "DrafterContext",
    "DrawSettings",
    "Export",
    "Feature",
    "FlowHead",
    "Forward",
    "GumbelSampler",
    "HiddenExporter",
    "HiddenStateExporter",
    "InputBatch",
    "LogitsProcessor",
    "MTPDrafter",
    "MTPHead",
    "ModelConfig",
    "ModelDrafter",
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
    "SelfDrafter",
    "SlotOwner",
    "SlotRequestStore",
    "Span",
    "SpanDrafter",
    "SteeringVectors",
    "StreamerContext",
    "ToolUse",
    "Unit",
]
