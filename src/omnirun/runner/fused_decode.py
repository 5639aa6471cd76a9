"""Runs a continuous talker's decode step on a CPU as one compiled call, from the stored row to the next.

Such a talker is small. Its weights still push Python and torch out of the processor's caches in every step, so each op
that is called from Python takes tens of microseconds. This is to a CPU what a CUDA graph is to a GPU.
"""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from omnirun.models.api import Model
from omnirun.models.layers.backbone import AttentionMetadata, Cache
from omnirun.models.layers.decoder import Decoder, Groups, Tables
from omnirun.models.loading.backend import Rows
from omnirun.request.prepared import PreparedRequest
from omnirun.runner import sections
from omnirun.runner.forward import Forward, LocalForward
from omnirun.runner.output import Draw
from omnirun.runner.parts.built import Parts
from omnirun.runner.parts.capture import BucketCapture
from omnirun.runner.parts.flow_head import FlowHead
from omnirun.runner.parts.hidden_exporter import HiddenStateExporter
from omnirun.runner.parts.protocols import Batch, MTPHead, RunnerContext, Sampler, Span
from omnirun.runner.parts.request_store import SlotRequestStore
from omnirun.runner.parts.sampler import GumbelSampler
from omnirun.runner.sampling.token_chooser import run_mtp_head

# Another class in one of these places may count on being called in every step, or may not compile.
_DEFAULT_PARTS = SlotRequestStore, GumbelSampler, FlowHead, HiddenStateExporter, BucketCapture
_FRAMES_IN_A_ROW = 8  # More gain little, and a request that arrives meanwhile has to wait for them all.


class DrawnStep(NamedTuple):
    """What a fused decode leaves for `sample_tokens`."""

    spans: list[Span]
    draw: Draw


class FusedDecode:
    """Gives the same bits as the parts do one by one, so a request may change between the two ways in any step.

    If the batch is one request whose audio nobody waits for, it makes a few frames in a row. The next steps only
    collect theirs, and so find the loop's Python still in the caches. A frame that is never collected does no harm: it
    depends only on the seed and the earlier rows, so making it again writes the same values.

    It knows nothing of logprobs, grammars or penalties, which would break that. A continuous talker refuses them all.
    """

    def __init__(self, context: RunnerContext, parts: Parts, forward: Forward) -> None:
        self._context = context
        self._parts = parts
        self._forward = forward
        self._run_step = context.backend.compile(_run_step, is_fixed=True)
        self._made: dict[tuple[int, int], Tensor] = {}  # frames [1, codes], by slot and the position that was fed

    @classmethod
    def of(cls, context: RunnerContext, parts: Parts, forward: Forward) -> "FusedDecode | None":
        """None unless the CPU kernels run the whole backbone, and all that it stands in for is omnirun's own."""
        model = context.model
        if model.speech is None or not model.speech.allows_fused_decode:
            return None
        is_fused = isinstance(model.backbone, Decoder) and model.backbone.is_fused and type(forward) is LocalForward
        used = parts.request_store, parts.sampler, parts.mtp_head, parts.hidden_exporter, parts.capture
        has_default_parts = tuple(map(type, used)) == _DEFAULT_PARTS
        has_processors = parts.logits_processors or model.logits_processor
        return cls(context, parts, forward) if is_fused and has_default_parts and not has_processors else None

    def warm_up(self) -> None:
        slot, position = self._context.scratch_place
        self._run(self._parts.input_batch.place(slot[None], position[None], (1, 1, 1)))

    def admit(self, slot: int, request: PreparedRequest) -> None:
        """The slot has new rows and new blocks, which hold nothing of the frames that were made ahead."""
        self._made.clear()

    def takes(self, batch: Batch) -> bool:
        """Whether every row is a decode that exports no state. A profile times the parts, so it needs them apart."""
        if batch.sample_rows is not None or not batch.capturable or sections.current.listener:
            return False
        return all(x.start >= x.request.prompt.length and not x.request.export.by_position for x in batch.spans)

    def __call__(self, batch: Batch) -> DrawnStep:
        first = batch.spans[0]
        if len(batch.spans) == 1 and first.request.wants_whole_chunks:
            if (first.slot, first.start) not in self._made:
                self._run_ahead(first, batch.placement)
            frames = self._made.pop((first.slot, first.start))
        else:
            frames, _ = self._run(batch.placement)
        keys = [span.request.key for span in batch.spans]
        return DrawnStep(batch.spans, Draw(keys, frames, {}, None, {}))

    def _run_ahead(self, span: Span, attention: AttentionMetadata) -> None:
        """It stays within the span's block, since the scheduler has not given the request the next one yet."""
        request = span.request
        block_size = self._context.block_size
        block_end = (span.start // block_size + 1) * block_size
        self._made.clear()
        for position in range(span.start, min(span.start + _FRAMES_IN_A_ROW, block_end, request.max_positions)):
            frames, next_positions = self._run(attention)
            self._made[span.slot, position] = frames
            [[token, *_]] = frames.tolist()
            if token < 0 or token in request.sampling.stop_token_ids:
                return
            attention = attention._replace(positions=next_positions)  # The CPU kernels do not read its `groups`.

    def _run(self, attention: AttentionMetadata) -> tuple[Tensor, Tensor]:
        parts = self._parts
        assert parts.mtp_head is not None
        tables, slots, positions, groups = attention
        inputs = slots, positions, tables, groups, parts.request_store.rows
        with sections.Section("backbone"):
            return self._run_step(*inputs, self._context.model, self._forward.cache, parts.sampler, parts.mtp_head)


def _run_step(
    slots: Rows,
    positions: Rows,
    tables: Tables,
    groups: Groups,
    rows: Annotated[Tensor, "slots", "stored"],
    model: Model,
    cache: Cache,
    sampler: Sampler,
    mtp_head: MTPHead,
) -> tuple[Tensor, Tensor]:
    """Appends the new frames [rows, codes] to the request store's `rows`. Returns them and their positions [rows]."""
    fed = rows[slots, positions]  # [rows, channels]
    attention = AttentionMetadata(tables, slots, positions, groups)
    hidden = model.backbone(model.embed(fed, positions), cache, attention, None)[-1]
    logits = model.unembed(hidden)
    if model.token_rule:
        logits = model.token_rule(logits, fed)
    first = sampler(logits, slots, positions)
    [frames] = run_mtp_head(mtp_head, hidden, first, slots, positions)
    # The store's own `append` writes through a slice, for which the compiler would copy the whole store.
    channels = torch.arange(frames.shape[1], device=frames.device)
    next_positions = positions + 1
    rows[slots[:, None], next_positions[:, None], channels] = frames.int()
    return frames, next_positions
