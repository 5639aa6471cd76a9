"""The step: `execute_model` runs the backbone, and `sample_tokens` turns its logits into output."""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.models.layers.backbone import AttentionMetadata, Wanted
from omnirun.models.layers.steering import Offer
from omnirun.runner.compile.compiler import Compiler
from omnirun.runner.compile.function import RunsAs
from omnirun.runner.drafting.head import HeadDrafter
from omnirun.runner.drafting.protocols import SpanDrafter
from omnirun.runner.drafting.rows import write_drafts
from omnirun.runner.encoder_cache import EncoderCache
from omnirun.runner.exports import Exports
from omnirun.runner.forward import Forward
from omnirun.runner.fused_decode import DrawnStep, FusedDecode
from omnirun.runner.kv_copies import write_kv
from omnirun.runner.layer_inputs import LayerInputs
from omnirun.runner.output import AsyncModelRunnerOutput, PendingAudio
from omnirun.runner.parts.built import Parts
from omnirun.runner.parts.hidden_exporter import HiddenStateExporter
from omnirun.runner.parts.protocols import Batch, RunnerContext, SlotOwner, Span, Unit
from omnirun.runner.recurrent import RecurrentForward
from omnirun.runner.sampling.logits import Constraints
from omnirun.runner.sampling.prompt_logprobs import score_prompts
from omnirun.runner.sampling.token_chooser import SampleInputs, TokenChooser
from omnirun.runner.sections import Section
from omnirun.runner.steering import SteeringTable
from omnirun.runner.wanted import wanted_by
from omnirun.scheduler.output import SchedulerOutput
from omnirun.system import machine


class ExecuteModelState(NamedTuple):
    """What the backbone leaves for `sample_tokens`."""

    batch: Batch
    states: Sequence[Tensor]  # hidden states [rows, width], of which those that the step reads are right
    sample_inputs: SampleInputs
    readings: Tensor | None = None  # of the listed layers' sites, if some request exports one


class _Forwarded(NamedTuple):
    states: Sequence[Tensor]
    readings: Tensor | None  # [rows, the columns of `reading_widths`]


class Runner:
    """Carries out the scheduler's plans with its parts. Its callers set torch's modes, with `machine.own_modes`."""

    def __init__(
        self,
        context: RunnerContext,
        parts: Parts,
        forward: Forward,
        compiler: Compiler,
        offers: Mapping[int, Offer],
        max_steering_vectors: int,
        head_drafter: HeadDrafter | None = None,
    ) -> None:
        self.context = context
        self.parts = parts
        self.forward = forward
        self.recurrent = forward if isinstance(forward, RecurrentForward) else None
        self.compiler = compiler
        self.head_drafter = head_drafter
        self.encoder_cache = EncoderCache(context)
        self._store = parts.request_store
        self._device = context.device
        self._steering = SteeringTable(context, tuple(offers), max_steering_vectors) if offers else None
        self._exports = Exports(context, parts, forward, offers)
        self._drafter = parts.drafter if isinstance(parts.drafter, SpanDrafter) else None
        self._fused_decode = None if offers else FusedDecode.of(context, parts, forward)
        owners = parts.sampler, parts.mtp_head, parts.audio_streamer, self._drafter, head_drafter
        helpers = self._steering, self._exports, self._fused_decode
        self._slot_owners: list[SlotOwner] = [owner for owner in (*owners, *helpers) if owner is not None]
        self._keys: set[int] = set()  # the requests that some part knows, preempted ones included
        self._pending: ExecuteModelState | DrawnStep | None = None
        self._layer_inputs: LayerInputs | None = None
        self._knows_reads = type(parts.hidden_exporter) is HiddenStateExporter  # another may read any state
        if self._drafter and self._drafter.hidden_states:
            self._knows_reads = False
        if forward.capturable and self._knows_reads:
            self._layer_inputs = LayerInputs.of(context, parts.input_batch.max_captured_rows)
        self._captured_forward = self._wrap_forward() if forward.capturable else None
        self.choose_tokens = TokenChooser(context, parts, head_drafter)

    def describe_parts(self) -> dict[str, RunsAs]:
        """How each part that does tensor work runs: "compiled", "kernel" or "eager"."""
        optional = {"mtp_head": self.parts.mtp_head, "codec": self.parts.audio_streamer, "drafter": self._drafter}
        names = ["backbone", "sampler", *(name for name, part in optional.items() if part is not None)]
        return {name: self.compiler.runs_as(name) for name in names}

    def profile(self) -> int:
        """Compile everything, on padding rows. Returns the bytes of GPU memory to keep free for steps and graphs."""
        if self._captured_forward is None:  # the capture manager does not know of it, and so will not run it
            self._forward_padding(num_rows=1, context_len=1)
        needed = self.parts.capture.warm_up()
        if self._fused_decode:
            self._fused_decode.warm_up()
        if self._device.type == "cuda":
            max_len = self.context.max_len
            longest_chunk = functools.partial(
                self._forward_padding, min(self.context.max_step_tokens, max_len), max_len
            )
            needed += machine.working_bytes(self._device, longest_chunk)
        return needed

    def capture_model(self, num_blocks: int) -> int:
        """Allocate the KV cache, then record the CUDA graphs on it. Returns the bytes that the graphs took."""
        self.forward.allocate_cache(num_blocks)
        before = machine.memory_bytes(self._device)
        self.parts.capture.capture()
        if self.context.cuda_graphs:
            self.compiler.note_graphs_recorded()
        return max(before - machine.memory_bytes(self._device), 0) if self._device.type == "cuda" else 0

    def execute_model(self, plan: SchedulerOutput) -> None:
        """Apply the plan and run the backbone. Unless the plan schedules nothing, `sample_tokens` must follow."""
        if self._pending is not None:
            raise RuntimeError("execute_model was called twice without sample_tokens")
        self.context.backend.kernels.start_workers()
        with Section("input_batch"):
            batch = self.prepare(plan)
        if batch is None:
            return
        if self.context.cuda_graphs:
            self.compiler.refuse_changes()
        if plan.drafts:
            batch = write_drafts(batch, self._drafter, self._store.rows, self.context.vocab_size)
        if self._fused_decode and self._fused_decode.takes(batch):
            self._pending = self._fused_decode(batch)
        else:
            self._pending = self.run_backbone(batch, all_states=not self._knows_reads)

    def sample_tokens(
        self, constraints: Constraints | None = None, skipped: Collection[int] = ()
    ) -> AsyncModelRunnerOutput:
        """Sample, export and decode audio. The `skipped` keys get none of it: they have stopped, or lack a mask."""
        pending = self._pending
        if pending is None:
            raise RuntimeError("sample_tokens was called with no step pending from execute_model")
        self._pending = None
        if isinstance(pending, DrawnStep):  # Those that are skipped have stopped, so nobody reads their frames.
            audio = self._stream_audio(span for span in pending.spans if span.request.key not in skipped)
            return AsyncModelRunnerOutput(self._device, {}, audio, [pending.draw])

        batch, states, inputs, readings = pending
        sampling = [span for span in batch.spans if span.samples]
        with Section("sampler"):
            draws = self.choose_tokens(sampling, inputs, constraints or Constraints({}, {}), set(skipped))

        # A request is in one more draw for each of its drafts that was accepted. The rejected ones' rows do not count.
        num_tokens = Counter(itertools.chain.from_iterable(draw.keys for draw in draws))
        kept = {
            row: span._replace(length=num_tokens[span.request.key]) if span.drafts else span
            for row, span in batch.rows()
            if span.request.key not in skipped
        }
        with Section("hidden_exporter"):
            exports = self._exports.collect(kept, states, readings, batch.placement.tables)
            scores = list(score_prompts(self.context, kept, states[-1], self._store.rows))
        if self._drafter:
            with Section("drafter"):
                self._drafter.observe(kept, states)
        with Section("codec"):
            audio = self._stream_audio(span for span in sampling if span.request.key in num_tokens)
        prefill_only_keys = [span.request.key for span in kept.values() if span.is_last_prefill_only_chunk]
        return AsyncModelRunnerOutput(self._device, exports, audio, draws, prefill_only_keys, scores)

    def flush(self, num_tokens: Mapping[int, int], *, ending: bool) -> AsyncModelRunnerOutput:
        """What these requests are still owed: the rest of their audio and, if they are `ending`, reduced exports.

        `num_tokens` gives each one's output tokens so far, without a stop token.
        """
        exports = self._exports.finish(num_tokens) if ending else {}
        audio = {}
        if (streamer := self.parts.audio_streamer) is not None:
            with Section("codec"):
                audio = {key: PendingAudio(samples) for key, samples in streamer.flush(num_tokens, ending).items()}
        return AsyncModelRunnerOutput(self._device, exports, audio)

    def reset(self) -> None:
        """Forget every request, and a step that an exception cut short."""
        self._pending = None
        self.encoder_cache.outputs.clear()
        self._release(list(self._keys))

    def prepare(self, plan: SchedulerOutput) -> Batch | None:
        """Bring the parts up to date with the plan, and lay out its rows. None if it has no rows."""
        store = self._store
        input_batch = self.parts.input_batch
        self._release(plan.finished_keys)
        for key in plan.preempted_keys:
            if self.parts.audio_streamer is not None:
                self.parts.audio_streamer.suspend(key)
            store.release(key)
        self.encoder_cache.apply(plan)
        for request in (*plan.updated_requests, *(new.request for new in plan.new_requests)):
            self._keys.add(request.key)
            slot = store.admit(request)
            for owner in self._slot_owners:
                owner.admit(slot, request)

        cached = plan.cached_requests
        scheduled = list(zip(cached.keys, cached.new_block_ids, cached.num_computed_tokens, strict=True))
        for new in plan.new_requests:
            _, slot = store.find(new.request.key)
            input_batch.admit(slot, new.request)
            prompt = new.request.prompt
            if prompt.kv is not None and (missing := range(new.num_cached_tokens, prompt.num_kv_rows)):
                write_kv(self.context, self.forward.cache, new.block_ids, missing, prompt.kv)
            scheduled.append((new.request.key, new.block_ids, new.num_computed_tokens))
        spans = []
        for key, block_ids, start in scheduled:
            request, slot = store.find(key)
            length = plan.num_scheduled_tokens[key]
            if block_ids:
                input_batch.add_blocks(slot, block_ids)
            drafts = plan.drafts.get(key, ())
            spans.append(Span(request, slot, start, length, start + length > request.first_sample, drafts))
        if not spans:
            return None
        batch = input_batch.prepare(spans)
        return self.recurrent.prepare(plan, batch, store) if self.recurrent else batch

    def run_backbone(self, batch: Batch, *, all_states: bool = True) -> ExecuteModelState:
        """The hidden states of all the batch's rows, and the logits of those that sample.

        Without `all_states`, it may leave out the states and the rows that nobody samples from, scores or exports.
        """
        attention = batch.placement
        slots = attention.slots
        positions = attention.positions
        reads_sites = self._exports.has_sites and any(span.request.export.sites for span in batch.spans)
        if batch.capturable and self._captured_forward is not None:
            with Section("backbone"):
                states, readings = self._run_captured(self._captured_forward, batch, all_states)
        else:
            given = list(self.encoder_cache.embeddings(batch.rows()))
            wanted = None if all_states else wanted_by(batch, self.context.model.backbone.spec.num_hidden_layers)
            states, readings = self._run_forward(attention, given, wanted, reads_sites=reads_sites)
            if self.context.cuda_graphs:
                self.parts.capture.counts.graph_fallbacks += 1
        hidden = states[-1]
        if batch.sample_rows is not None:
            hidden = hidden[batch.sample_rows]
            slots = slots[batch.sample_rows]
            positions = positions[batch.sample_rows]
        model = self.context.model
        with Section("lm_head"):
            logits = model.unembed(hidden)
            if model.token_rule:
                logits = model.token_rule(logits, self._store.rows[slots, positions])
        inputs = SampleInputs(logits, hidden, slots, positions)
        return ExecuteModelState(batch, states, inputs, readings if reads_sites else None)

    def _run_captured(self, unit: Unit, batch: Batch, all_states: bool) -> _Forwarded:
        attention = batch.placement
        [[_, _, context_len]] = attention.groups.tolist()  # a capturable batch is one group
        num_rows = len(attention.slots)
        inputs = [attention.slots, attention.positions]
        if self._layer_inputs is not None:
            exported = (layer for span in batch.spans for layer in span.request.export.layers.values())
            all_states = all_states or any(layer != -1 for layer in exported)
            inputs.append(self._layer_inputs.target_rows(num_rows, wanted=all_states))
        states = list(unit(context_len, *inputs))
        readings = states.pop() if self._exports.has_sites else None
        if self._layer_inputs is not None and all_states:
            states = [*self._layer_inputs.read(num_rows), *states]
        return _Forwarded(states, readings)

    def _run_forward(
        self,
        attention: AttentionMetadata,
        given: Sequence[tuple[int, Tensor]] = (),
        wanted: Wanted | None = None,
        *,
        reads_sites: bool = False,
    ) -> _Forwarded:
        slots = attention.slots
        rows = self._store.rows[slots, attention.positions]
        steering = self._steering.gather(slots, attention.positions, reads=reads_sites) if self._steering else None
        with Section("backbone"):
            states = self.forward(rows, attention, given, wanted, steering)
        pieces = steering.readings if steering else None
        if not pieces:
            return _Forwarded(states, None)
        return _Forwarded(states, pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1))

    def _stream_audio(self, sampled: Iterable[Span]) -> dict[int, PendingAudio]:
        streamer = self.parts.audio_streamer
        speech = self.context.model.speech
        if streamer is None or speech is None:
            return {}
        spans = {span.request.key: span for span in sampled}
        audio = {}
        for key, chunk in streamer.step(spans).items():
            if speech.layout.delay_steps:  # the step that draws the stop token still holds codes of the audio
                audio[key] = PendingAudio(chunk.samples, chunk.unconfirmed)
            else:
                span = spans[key]
                num_earlier_steps = span.start + span.length - span.request.prompt.length
                is_stop = functools.partial(span.request.sampling.ends_speech, num_earlier_steps)
                audio[key] = PendingAudio(chunk.samples, chunk.unconfirmed, is_stop)
        return audio

    def _release(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._store.release(key)
            self._exports.release(key)
            if self.parts.audio_streamer is not None:
                self.parts.audio_streamer.release(key)
            self._keys.discard(key)

    def _wrap_forward(self) -> Unit:
        input_batch = self.parts.input_batch
        padding = list(self.context.scratch_place)
        if self._layer_inputs is not None:
            padding.append(torch.tensor(-1, device=self._device))  # a padding row's states are not kept
        max_rows = input_batch.max_captured_rows
        if self.recurrent:  # Only its decodes are captured.
            max_rows = min(max_rows, self.context.max_batch)
        return self.parts.capture.wrap(self._forward_unit, padding, input_batch.context_buckets, max_rows)

    def _forward_unit(self, context_len: int, /, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The forward that is captured. Each row attends by itself, as in a decode."""
        slots, positions = inputs[:2]
        attention = self.parts.input_batch.place(slots, positions, (len(slots), 1, context_len))
        states, readings = self._run_forward(attention, reads_sites=self._exports.has_sites)
        if self._layer_inputs is not None:
            self._layer_inputs.keep(states[:-1], target_rows=inputs[2])
            states = states[-1:]
        return tuple(states) if readings is None else (*states, readings)

    def _forward_padding(self, num_rows: int, context_len: int) -> _Forwarded:
        """Run the last `num_rows` positions of a prompt in the scratch slot."""
        positions = torch.arange(context_len - num_rows, context_len, device=self._device)
        slots = torch.full_like(positions, self.context.scratch_slot)
        attention = self.parts.input_batch.place(slots, positions, (1, num_rows, context_len))
        return self._run_forward(attention)
