"""The runner's parts: a Protocol for each, and the class that fills it by default.

Point a part's `_target_` at your own class to replace it. docs/parts.md has an example.
"""

from omnirun.runner.capture import BucketCapture
from omnirun.runner.drafter import NGramDrafter
from omnirun.runner.hidden_exporter import HiddenStateExporter
from omnirun.runner.input_batch import PagedInputBatch
from omnirun.runner.mtp_head import CodePredictorHead
from omnirun.runner.protocols import (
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
from omnirun.runner.request_store import SlotRequestStore
from omnirun.runner.sampler import GumbelSampler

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
