"""The step: `execute_model` runs the backbone, and `sample_tokens` turns its logits into output."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from omnirun.kernels.linear import linear
from omnirun.models.decoder import Placement
from omnirun.runner.audio_streamer import AudioStreamer
from omnirun.runner.output import AsyncModelRunnerOutput
from omnirun.runner.protocols import (
    Batch,
    CaptureManager,
    HiddenExporter,
    InputBatch,
    MTPHead,
    RequestStore,
    RunnerContext,
    Sampler,
    SlotOwner,
    Span,
)
from omnirun.scheduler.output import SchedulerOutput


@attrs.frozen(kw_only=True)
class Parts:
    request_store: RequestStore
    input_batch: InputBatch
    sampler: Sampler
    hidden_exporter: HiddenExporter
    mtp_head: MTPHead | None
    capture: CaptureManager
    audio_streamer: AudioStreamer | None


class ExecuteModelState(NamedTuple):
    batch: Batch
    states: Sequence[Tensor]  # hidden states [rows, width], ending with the final layer's
    sample_inputs: tuple[Tensor, ...]  # logits, hidden states, slots and positions of the rows that sample


class Runner:
    def __init__(self, context: RunnerContext, parts: Parts) -> None:
        self.context, self.parts = context, parts
        self._model, self._store, self._device = context.model, parts.request_store, context.backend.device
        self._cache = self._model.backbone.new_cache(context.num_blocks + 1, context.block_size)
        owners = parts.input_batch, parts.sampler, parts.hidden_exporter, parts.mtp_head, parts.audio_streamer
        self._owners: list[SlotOwner] = [owner for owner in owners if owner is not None]
        self._pending: ExecuteModelState | None = None

        place = torch.tensor([context.scratch_slot, 0], device=self._device).unbind()
        widths = self._model.head.outputs, self._model.backbone.spec.hidden_size
        blanks = [torch.zeros(width, dtype=context.backend.dtype, device=self._device) for width in widths]
        self._decode = parts.capture.wrap(
            self._decode_unit, place, parts.input_batch.context_buckets, context.max_batch
        )
        self._sample = parts.capture.wrap(self._sample_unit, (*blanks, *place), [1], context.max_batch)

    @torch.no_grad()
    def capture_model(self) -> None:
        """Compile everything, and record the CUDA graphs. No request's state is touched."""
        self.parts.capture.capture()

    @torch.no_grad()
    def execute_model(self, plan: SchedulerOutput) -> None:
        """Apply the plan and run the backbone. Unless the plan schedules nothing, `sample_tokens` must follow."""
        if self._pending is not None:
            raise RuntimeError("execute_model was called twice without sample_tokens")
        if not (spans := self._update(plan)):
            return
        batch = self.parts.input_batch.prepare(spans)
        _, slots, positions, _ = batch.placement
        # The captured unit gives the final layer alone.
        if batch.sample_rows is None and not any(span.request.export.needs_inner_layers for span in spans):
            hidden, logits = self._decode(max(span.start for span in spans) + 1, slots, positions)
            states = [hidden]
        else:
            states = self._forward(batch.placement)
            rows = slice(None) if batch.sample_rows is None else batch.sample_rows
            hidden, slots, positions = states[-1][rows], slots[rows], positions[rows]
            logits = linear(hidden, self._model.head)
        self._pending = ExecuteModelState(batch, states, (logits, hidden, slots, positions))

    @torch.no_grad()
    def sample_tokens(self) -> AsyncModelRunnerOutput:
        if self._pending is None:
            raise RuntimeError("sample_tokens was called with no step pending from execute_model")
        (batch, states, sample_inputs), self._pending = self._pending, None
        keys = {span.slot: span.request.key for span in batch.spans if span.samples}
        sampled = (list(keys.values()), self._sample(1, *sample_inputs)[0]) if keys else None
        exports = self.parts.hidden_exporter.collect(batch, states, self._store.rows)
        audio = self.parts.audio_streamer.step(list(keys)) if self.parts.audio_streamer else {}
        return AsyncModelRunnerOutput(self._device, sampled, exports, {keys[slot]: x for slot, x in audio.items()})

    @torch.no_grad()
    def drain(self, key: int, frames: int) -> AsyncModelRunnerOutput:
        """What a request that has just ended still has here: reduced exports, and the last of its `frames` frames."""
        _, slot = self._store.find(key)
        tail = self.parts.audio_streamer.finish(slot, frames) if self.parts.audio_streamer else None
        exports = {key: self.parts.hidden_exporter.finish(slot)}
        return AsyncModelRunnerOutput(self._device, None, exports, {} if tail is None else {key: tail})

    def abandon_step(self, keys: list[int]) -> None:
        """Forget a step that an exception cut short, and the requests that may have been in it."""
        self._pending = None
        for key in keys:
            self._store.release(key)

    def _update(self, plan: SchedulerOutput) -> list[Span]:
        for key in plan.finished_keys:
            self._store.release(key)
        cached = plan.cached_requests
        changes = list(zip(cached.keys, cached.new_block_ids, cached.num_computed_tokens, strict=True))
        for new in plan.new_requests:
            slot = self._store.admit(new.request)
            for owner in self._owners:
                owner.admit(slot, new.request)
            changes.append((new.request.key, new.block_ids, 0))
        spans = []
        for key, block_ids, start in changes:
            request, slot = self._store.find(key)
            self.parts.input_batch.add_blocks(slot, block_ids)
            spans.append(Span(request, slot, start, plan.num_scheduled_tokens[key]))
        return spans

    def _forward(self, placement: Placement) -> list[Tensor]:
        embeddings = self._model.embed(self._store.rows[placement.slots, placement.positions])
        return self._model.backbone(embeddings, self._cache, placement)

    def _decode_unit(self, context: int, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._forward(self.parts.input_batch.place_decodes(slots, positions, context))[-1]
        return hidden, linear(hidden, self._model.head)

    def _sample_unit(self, _: int, logits: Tensor, hidden: Tensor, slots: Tensor, positions: Tensor) -> tuple[Tensor]:
        first, mtp_head = self.parts.sampler(logits, slots, positions), self.parts.mtp_head
        tokens = first[:, None] if mtp_head is None else mtp_head(hidden, first, slots, positions)
        self._store.append(slots, positions, tokens)
        return (tokens,)
