"""The step: `execute_model` runs the backbone, and `sample_tokens` turns its logits into output."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun import machine
from omnirun.kernels.linear import linear
from omnirun.models.layers.decoder import AttentionMetadata
from omnirun.runner.output import AsyncModelRunnerOutput
from omnirun.runner.parts.audio_streamer import AudioStreamer
from omnirun.runner.parts.protocols import Batch, Parts, RunnerContext, SlotOwner, Span, Unit
from omnirun.runner.sampling.logits import GrammarOutput
from omnirun.runner.sampling.token_chooser import SampleInputs, TokenChooser
from omnirun.runner.transfer import upload, write
from omnirun.scheduler.output import SchedulerOutput


class ExecuteModelState(NamedTuple):
    batch: Batch
    states: Sequence[Tensor]  # hidden states [rows, width], ending with the final layer's
    sample_inputs: SampleInputs


class Runner:
    """Its callers set torch's modes, with `machine.own_modes`."""

    def __init__(self, context: RunnerContext, parts: Parts, streamer: AudioStreamer | None) -> None:
        self.context, self.parts, self.streamer = context, parts, streamer
        self._model, self._store, self._device = context.model, parts.request_store, context.device
        self.cache = self._model.backbone.new_cache(1, context.block_size)  # the scratch block alone
        self._owners: list[SlotOwner] = [x for x in (parts.sampler, parts.mtp_head, streamer) if x is not None]
        self._keys: set[int] = set()  # of the requests that some part knows, preempted ones included
        self.encoded: dict[bytes, Tensor] = {}  # features' embeddings, by digest
        self._pending: ExecuteModelState | None = None

        self._captured_forward = self._capture_forward()
        self._choose = TokenChooser(context, parts)

    def profile(self) -> int:
        """Compile everything, on padding rows. Returns the bytes of GPU memory to keep free for steps and graphs."""
        units, context = self.parts.capture.warm_up(), self.context
        if self._device.type != "cuda":
            return units
        rows = min(context.max_step_tokens, context.max_len)  # the longest prompt's last chunk
        positions = torch.arange(context.max_len - rows, context.max_len, device=self._device)
        slots = torch.full_like(positions, context.scratch_slot)
        placement = self.parts.input_batch.place(slots, positions, (1, rows, context.max_len))
        return units + machine.working_bytes(self._device, functools.partial(self._forward, placement))

    def capture_model(self, num_blocks: int) -> int:
        """Allocate the KV cache, then record the CUDA graphs on it. Returns the bytes that the graphs took."""
        self.cache = self._model.backbone.new_cache(num_blocks + 1, self.context.block_size)
        before = machine.memory_bytes(self._device)
        self.parts.capture.capture()
        return max(before - machine.memory_bytes(self._device), 0) if self._device.type == "cuda" else 0

    def execute_model(self, plan: SchedulerOutput) -> None:
        """Apply the plan and run the backbone. Unless the plan schedules nothing, `sample_tokens` must follow."""
        if self._pending is not None:
            raise RuntimeError("execute_model was called twice without sample_tokens")
        if (batch := self.prepare(plan)) is None:
            return
        _, slots, positions, _ = batch.placement
        states: Sequence[Tensor]
        if batch.capturable:
            states = self._captured_forward(int(batch.placement.groups[0, 2]), slots, positions)
        else:
            states = self._forward(batch.placement, batch.rows())
            self.parts.capture.counts.graph_fallbacks += self.context.cuda_graphs
        hidden = states[-1]
        if (rows := batch.sample_rows) is not None:
            hidden, slots, positions = hidden[rows], slots[rows], positions[rows]
        inputs = SampleInputs(linear(hidden, self._model.head), hidden, slots, positions)
        self._pending = ExecuteModelState(batch, states, inputs)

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

    def drain(self, frames: Mapping[int, int], *, ending: bool) -> AsyncModelRunnerOutput:
        """The audio that these counts of frames still owe, by request key, and at an `ending` the reduced exports."""
        exports = {key: self.parts.hidden_exporter.finish(key) for key in frames} if ending else {}
        return AsyncModelRunnerOutput(
            self._device, exports, self.streamer.flush(frames, ending) if self.streamer else {}
        )

    def reset(self) -> None:
        """Forget every request, and a step that an exception cut short."""
        self._pending, self.encoded = None, {}
        self._release(list(self._keys))

    def prepare(self, plan: SchedulerOutput) -> Batch | None:
        """Bring the parts up to date with the plan, and lay out its rows."""
        store, input_batch, cached = self._store, self.parts.input_batch, plan.cached_requests
        self._release(plan.finished_keys)
        for key in plan.preempted_keys:
            if self.streamer:
                self.streamer.suspend(key)
            store.release(key)
        self._encode(plan)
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
                write(store.rows[slot, start + 1 : start + length, 0], drafts)
            spans.append(Span(request, slot, start, length, start + length > request.first_sample, drafts))
        return input_batch.prepare(spans) if spans else None

    def forget_features(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            del self.encoded[digest]

    def _encode(self, plan: SchedulerOutput) -> None:
        self.forget_features(plan.evicted_features)
        for feature in plan.encoder_inputs:
            assert self._model.encoder, "only a model that has one makes features"
            data = upload(feature.data, self._device, self.context.dtype)
            self.encoded[feature.digest] = self._model.encoder(data, feature.length)

    def _release(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._store.release(key)
            self.parts.hidden_exporter.finish(key)
            if self.streamer:
                self.streamer.release(key)
            self._keys.discard(key)

    def _forward(self, placement: AttentionMetadata, spans: Iterable[tuple[int, Span]] = ()) -> list[Tensor]:
        embeddings = self._model.embed(self._store.rows[placement.slots, placement.positions])
        for row, given in self._given_embeddings(spans):
            embeddings.narrow(0, row, len(given)).copy_(given)
        return self._model.backbone(embeddings, self.cache, placement)

    def _given_embeddings(self, spans: Iterable[tuple[int, Span]]) -> Iterator[tuple[int, Tensor]]:
        """Those that no stored row gives, on the device, each after its first row in the step."""
        for row, span in spans:
            prompt, start, stop = span.request.prompt, span.start, span.start + span.length
            for position, given in prompt.embeds_within(start, stop):
                yield row + position - start, upload(given, self._device, self.context.dtype)
            for feature in prompt.features_within(start, stop):
                encoded = self.encoded[feature.digest][max(start - feature.start, 0) : stop - feature.start]
                yield row + max(feature.start - start, 0), encoded

    def _capture_forward(self) -> Unit:
        batch, padding = self.parts.input_batch, torch.tensor([self.context.scratch_slot, 0], device=self._device)
        return self.parts.capture.wrap(
            self._forward_unit, padding.unbind(), batch.context_buckets, batch.max_captured_rows
        )

    def _forward_unit(self, context: int, slots: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._forward(self.parts.input_batch.place(slots, positions, (len(slots), 1, context))))
