"""The parts that a runner is given, once they have been built."""

from collections.abc import Sequence

import attrs

from omnirun.runner.drafting.protocols import Drafter, SpanDrafter
from omnirun.runner.parts.protocols import (
    AudioStreamer,
    CaptureManager,
    HiddenExporter,
    InputBatch,
    LogitsProcessor,
    MTPHead,
    RequestStore,
    Sampler,
)


@attrs.frozen(kw_only=True)
class Parts:
    """One runner's parts."""

    request_store: RequestStore
    input_batch: InputBatch
    sampler: Sampler
    hidden_exporter: HiddenExporter
    capture: CaptureManager
    mtp_head: MTPHead | None = None
    audio_streamer: AudioStreamer | None = None
    drafter: Drafter | SpanDrafter | None = None  # None if nothing drafts
    logits_processors: Sequence[LogitsProcessor] = ()
