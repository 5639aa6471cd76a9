"""The step: `execute_model` runs the backbone, and `sample_tokens` turns its logits into output."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.kernels.linear import linear
from omnirun.models.decoder import Placement
from omnirun.runner.audio_streamer import AudioStreamer
from omnirun.runner.logits import GrammarOutput
from omnirun.runner.output import AsyncModelRunnerOutput
from omnirun.runner.protocols import Batch, Parts, RunnerContext, SlotOwner, Span
from omnirun.runner.token_chooser import SampleInputs, TokenChooser
from omnirun.scheduler.output import SchedulerOutput


class ExecuteModelState(NamedTuple):
    batch: Batch
    states: Sequence[Tensor]  # hidden states [rows, width], ending with the final layer's
    sample_inputs: SampleInputs


class Runner:
    """Its callers set torch's modes, with `machine.own_modes`."""

    def __init__(self, context: RunnerContext, parts: Parts, streamer: AudioStreamer | None) -> None:
        self.context, self.parts, self.streamer = context, parts, streamer
        self._model, self._store, self._device = context.model, parts.request_store, context.backend.device
        self._cache = self._model.backbone.new_cache(context.num_blocks + 1, context.block_size)
        self._owners: list[SlotOwner] = [x for x in (parts.sampler, parts.mtp_head, streamer) if x is not None]
        self._keys: set[int] = set()  # of the requests that some part knows, preempted ones included
        self._pending: ExecuteModelState | None = None

        padding = torch.tensor([context.scratch_slot, 0], device=self._device).unbind()
        sizes = parts.input_batch.context_buckets
        self._decode = parts.capture.wrap(self._decode_unit, padding, sizes, context.max_batch)
        self._choose = TokenChooser(context, parts)

    def capture_model(self) -> None:
        """Compile everything, and record the CUDA graphs. No request's state is touched."""
        self.parts.capture.capture()

    def execute_model(self, plan: SchedulerOutput) -> None:
        """Apply the plan and run the backbone. Unless the plan schedules nothing, `sample_tokens` must follow."""
        if self._pending is not None:
            raise RuntimeError("execute_model was called twice without sample_tokens")
        if (batch := self.prepare(plan)) is None:
            return
        _, slots, positions, _ = batch.placement
        if batch.decodes_only:
            hidden, logits = self._decode(int(batch.placement.groups[0, 2]), slots, positions)
            states = [hidden]
        else:
            states = self._forward(batch.placement, batch.rows())
            rows = slice(None) if batch.sample_rows is None else batch.sample_rows
            hidden, slots, positions = states[-1][rows], slots[rows], positions[rows]
            logits = linear(hidden, self._model.head)
        self._pending = ExecuteModelState(batch, states, SampleInputs(logits, hidden, slots, positions))

    def sample_tokens(self, grammars: GrammarOutput | None = None, ended: Iterable[int] = ()) -> AsyncModelRunnerOutput:
        """`ended` are requests that turned out to have stopped in the step before. They get nothing from this one."""
        if self._pending is None:
            raise RuntimeError("sample_tokens was called with no step pending from execute_model")
        (batch, states, inputs), self._pending, ended = self._pending, None, set(ended)
        draws = self._choose([span for span in batch.spans if span.samples], inputs, grammars or {}, ended)
        accepted = {key: depth for depth, draw in enumerate(draws) for key in draw.keys}
        kept = {
            row: span._replace(length=1 + accepted[span.request.key]) if span.drafts else span
            for row, span in batch.rows()
            if span.request.key not in ended
        }
        exports = self.parts.hidden_exporter.collect(kept, states, self._store.rows)
        audio = self.streamer.step(accepted) if self.streamer else {}
        read = [span.request.key for span in kept.values() if span.ends_a_read]
        return AsyncModelRunnerOutput(self._device, exports, audio, draws, read)

    def drain(self, key: int, frames: int, *, ending: bool) -> AsyncModelRunnerOutput:
        """The audio that a request's `frames` frames still owe and, if it is `ending`, its reduced exports."""
        tail = self.streamer.flush(key, frames, ending) if self.streamer else None
        exports = {key: self.parts.hidden_exporter.finish(key)} if ending else {}
        return AsyncModelRunnerOutput(self._device, exports, {} if tail is None else {key: tail})

    def reset(self) -> None:
        """Forget every request, and a step that an exception cut short."""
        self._pending = None
        self._release(list(self._keys))

    def prepare(self, plan: SchedulerOutput) -> Batch | None:
        """Bring the parts up to date with the plan, and lay out its rows."""
        store, input_batch, cached = self._store, self.parts.input_batch, plan.cached_requests
        self._release(plan.finished_keys)
        for key in plan.preempted_keys:
            if self.streamer:
                self.streamer.suspend(key)
            store.release(key)
        for request in (*plan.updated_requests, *(new.request for new in plan.new_requests)):
            self._keys.add(request.key)
            slot = store.admit(request)
            for owner in self._owners:
                owner.admit(slot, request)

        changes = list(zip(cached.keys, cached.new_block_ids, cached.num_computed_tokens, strict=True))
        for new in plan.new_requests:
            input_batch.admit(store.find(new.request.key)[1], new.request)
            changes.append((new.request.key, new.block_ids, new.num_computed_tokens))
        spans = []
        for key, block_ids, start in changes:
            (request, slot), length = store.find(key), plan.num_scheduled_tokens[key]
            if block_ids:
                input_batch.add_blocks(slot, block_ids)
            if drafts := plan.drafts.get(key, ()):
                store.rows[slot, start + 1 : start + length, 0] = torch.tensor(drafts)
            spans.append(Span(request, slot, start, length, start + length > request.first_sample, drafts))
        return input_batch.prepare(spans) if spans else None

    def _release(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._store.release(key)
            self.parts.hidden_exporter.finish(key)
            if self.streamer:
                self.streamer.release(key)
            self._keys.discard(key)

    def _forward(self, placement: Placement, spans: Iterable[tuple[int, Span]] = ()) -> list[Tensor]:
        embeddings = self._model.embed(self._store.rows[placement.slots, placement.positions])
        for row, span in spans:
            for position, given in span.request.prompt.embeds_within(span.start, span.start + span.length):
                embeddings.narrow(0, row + position - span.start, len(given)).copy_(given)
        return self._model.backbone(embeddings, self._cache, placement)

    def _decode_unit(self, context: int, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._forward(self.parts.input_batch.place_decodes(slots, positions, context))[-1]
        return hidden, linear(hidden, self._model.head)
