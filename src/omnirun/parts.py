"""The runner's parts: a Protocol for each, and the class that fills it by default.

Point a part's `_target_` at your own class to replace it. docs/parts.md has an example.
"""

from omnirun.runner.parts.capture import BucketCapture
from omnirun.runner.parts.drafter import NGramDrafter
from omnirun.runner.parts.hidden_exporter import HiddenStateExporter
from omnirun.runner.parts.input_batch import PagedInputBatch
from omnirun.runner.parts.mtp_head import CodePredictorHead
from omnirun.runner.parts.protocols import (
    CaptureManager,
    Drafter,
    HiddenExporter,
    InputBatch,
    LogitsProcessor,
    MTPHead,
    RequestStore,
    RunnerContext,
    Sampler,
)
from omnirun.runner.parts.request_store import SlotRequestStore
from omnirun.runner.parts.sampler import GumbelSampler

__all__ = [
    "BucketCapture",
    "CaptureManager",
    "CodePredictorHead",
    "Drafter",
    "GumbelSampler",
    "HiddenExporter",
    "HiddenStateExporter",
    "InputBatch",
    "LogitsProcessor",
    "MTPHead",
    "NGramDrafter",
    "PagedInputBatch",
    "RequestStore",
    "RunnerContext",
    "Sampler",
    "SlotRequestStore",
]
