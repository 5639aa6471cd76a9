"""What the runner asks of its parts, and what it gives them.

A part is built as `Part(config, context)`, where `config` is an instance of its attrs class `Part.Config`. It keeps
its own tensors, with a row for each of `context.num_slots`, and never moves them. The slots, positions and tokens
that it is given are int64 tensors on `context.device`.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import attrs
import torch
from torch import Tensor

from omnirun.models.api import Model
from omnirun.models.layers.backbone import AttentionMetadata
from omnirun.models.loading.backend import Backend
from omnirun.request.prepared import PreparedRequest


@attrs.frozen(kw_only=True)
class RunnerContext:
    """What every part is built with: the model, and the sizes that the part's tensors must allow for."""

    model: Model
    backend: Backend
    max_batch: int  # the most requests in a step
    max_step_tokens: int  # the most rows in a step
    max_len: int  # the most positions of one request
    block_size: int  # the positions in a block of the KV cache
    cuda_graphs: bool  # whether units are to be recorded and replayed

    @property
    def device(self) -> torch.device:
        """The device of the model, and of every tensor that a part is given."""
        return self.backend.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the hidden states."""
        return self.backend.dtype

    @property
    def hidden_size(self) -> int:
        """The width of the hidden states."""
        return self.model.backbone.spec.hidden_size

    @property
    def vocab_size(self) -> int:
        """The width of the logits. A talker's are for the first code of each step."""
        return self.model.vocab_size

    @property
    def scratch_slot(self) -> int:
        """The slot of padding rows. No request ever holds it."""
        return self.max_batch

    @property
    def scratch_place(self) -> tuple[Tensor, ...]:
        """The slot and the position of a padding row."""
        return torch.tensor([self.scratch_slot, 0], device=self.device).unbind()

    @property
    def num_slots(self) -> int:
        """The rows that a part's own tensors need: one for each request, and the scratch slot's."""
        return self.max_batch + 1


class Span(NamedTuple):
    """The consecutive positions of one request that a step feeds. A decode is a span of length 1."""

    request: PreparedRequest
    slot: int
    start: int  # the first position fed
    length: int  # drafts included
    samples: bool  # false for a chunk that does not reach the end of its prompt
    drafts: Sequence[int]  # guessed tokens, which fill its last rows

    @property
    def is_last_prefill_only_chunk(self) -> bool:
        """Whether this span ends the prompt of a request with `max_tokens=0`, which samples nothing."""
        return not self.request.max_tokens and self.start + self.length == self.request.prompt.length

    def __repr__(self) -> str:
        return f"Span(key={self.request.key}, slot={self.slot}, start={self.start}, length={self.length})"


class Batch(NamedTuple):
    """A step's spans, laid out as the rows of one tensor."""

    spans: list[Span]  # in the order of their rows
    placement: AttentionMetadata  # each row's slot and position, and the block tables
    # Int64, ascending and maybe empty: the last `1 + len(drafts)` rows of each span that samples. None is every row.
    sample_rows: Tensor | None
    capturable: bool  # whether the captured forward can run it, which attends row by row and reads only the store

    def rows(self) -> Iterator[tuple[int, Span]]:
        """The index of each span's first row, and the span."""
        return zip(itertools.accumulate((span.length for span in self.spans), initial=0), self.spans, strict=False)


class AudioChunk(NamedTuple):
    """A request's next samples, decoded before the host knows the token that was just sampled."""

    samples: Tensor  # float32 [samples], which may be none
    unconfirmed: int  # the last so many depend on that token, and the runner drops them if it is a stop token


class Unit(Protocol):
    """A piece of a step that never waits for the host, and so can be one CUDA graph."""

    def __call__(self, size: int, /, *inputs: Tensor) -> tuple[Tensor, ...]:
        """All inputs and outputs have the same number of rows. `size` is a context length or a number of frames."""


@attrs.define
class CaptureCounts:
    """What a capture manager reports in the metrics. The runner adds to `graph_fallbacks` too."""

    graph_replays: int = 0
    graph_fallbacks: int = 0  # units and forward passes that ran without a graph, in an engine that has graphs
    padded_rows: int = 0


@runtime_checkable
class SlotOwner(Protocol):
    """A part that keeps something for each slot."""

    def admit(self, slot: int, request: PreparedRequest) -> None:
        """Take a request into a slot, replacing whatever was there.

        It is called again after a preemption, maybe with another slot, or after an update. `request.prompt.rows` then
        holds the `request.num_output` rows that were sampled so far, from `request.prompt.length` on.
        """


@runtime_checkable
class RequestStore(Protocol):
    """Hands out the slots, and keeps each request's input rows on the device."""

    @property
    def rows(self) -> Tensor:
        """[slots, max_len + 1, channels]: each slot's input rows, the prompt's and the generated ones.

        It is int32 or int64, with `len(context.model.blank_row)` channels, and always the same tensor: other parts keep
        it, and the runner writes drafts to it.

        The model embeds the rows as they are. So a channel that is ABSENT in the prompt, every row after the prompt,
        and every row of the scratch slot must start as in `blank_row`.
        """

    def admit(self, request: PreparedRequest) -> int:
        """Store all of `request.prompt.rows`, which may go on past `prompt.length`, and return their slot.

        A key that already has a slot keeps it. Otherwise one below `context.max_batch` is always free.
        """

    def find(self, key: int) -> tuple[PreparedRequest, int]:
        """The request that was last admitted with this key, and its slot."""

    def append(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """Write tokens [batch, codes] to the first channels of the rows at `positions + 1`, and keep the others.

        It runs inside a captured unit.
        """

    def release(self, key: int) -> None:
        """Free the request's slot. An unknown key is ignored."""


@runtime_checkable
class InputBatch(SlotOwner, Protocol):
    """Keeps the block tables, and lays a step's spans out for attention.

    Its `admit` is called only when a request takes a slot anew, and empties that slot's block table. The scratch slot's
    table points to block 0, which no request holds. A table has room for `context.max_len` positions.
    """

    @property
    def context_buckets(self) -> Sequence[int]:
        """The context lengths for which the forward is captured. It may be empty without CUDA graphs."""

    @property
    def max_captured_rows(self) -> int:
        """The most rows in a batch that `prepare` marks as capturable. It is at least 1."""

    def add_blocks(self, slot: int, block_ids: list[int]) -> None:
        """Append blocks of the KV cache to the slot's table."""

    def prepare(self, spans: list[Span]) -> Batch:
        """Lay out one step, of at least one span. They may be put in any order, and each may be a group of its own.

        `capturable=False` is always right, if slower. True needs a single group with one row for each sequence, at most
        `max_captured_rows` rows, and no span that starts before its `request.first_captured`.
        """

    def place(self, slots: Tensor, positions: Tensor, group: tuple[int, int, int]) -> AttentionMetadata:
        """The metadata of a batch that is one group, as AttentionMetadata defines it. Runs inside a captured unit."""


@runtime_checkable
class Sampler(SlotOwner, Protocol):
    """Draws each request's next token, which for a talker is the first code of its step.

    The logits have passed through the model's token rule, the grammar and the logits processors, and nothing else.
    Every other rule of `request.sampling` is the sampler's to apply, and so is `context.model.forbidden_token_ids`: a
    talker's logits include ids that its codec cannot decode. A talker's `ignore_eos` comes as a ban in
    `sampling.logit_bias`.
    """

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Float32 [batch, vocab] -> [batch], where -1 fails the request. Runs inside a captured unit.

        `slots` and `positions` are [batch], and are those of the rows just fed. A request is in one call for each of
        its tokens, in order, even with drafts. Only the scratch slot can be in a call more than once.
        """


@runtime_checkable
class MTPHead(SlotOwner, Protocol):
    """Draws the other codes of a talker's step. A model that samples one code a step runs without it.

    The weights are `context.model.speech.mtp`. To their decoder, each step is a new sequence of `codes_per_step`
    positions in one block of a cache that the head makes. Position 0 is the hidden state, and position `n + 1` is code
    `n` through `embeddings[n]`. Both pass through `projection`, if there is one. `heads[n]` turns the output at
    position `n + 1` into the logits of code `n + 1`.

    A talker whose frames are continuous has `speech.flow` instead, and `speech.layout.pack` makes codes of its latents.
    """

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Hidden states [batch, width] and the sampler's codes [batch] -> all codes [batch, codes_per_step].

        Column 0 is `first`. `slots` and `positions` are those that the sampler got. It runs inside a captured unit.
        """


@runtime_checkable
class HiddenExporter(Protocol):
    """Picks out the tensors that requests ask for in `export`.

    It answers for the hidden states in `request.export.layers`, for `token_ids`, and for `request.export.positions`,
    as docs/hidden-states.md defines them. The engine adds `codes` and `waveform` itself.

    To offer new names, give the class an attribute such as `extra_exports = ("entropy",)`. A request that asks
    for one has it in `request.export.extra`.
    """

    def collect(self, spans: dict[int, Span], states: Sequence[Tensor], rows: Tensor) -> dict[int, dict[str, Tensor]]:
        """This step's exports, by request key and name. A request's pieces are joined along their first dimension.

        `states` has each layer's input [rows, width] and then the final normed state. `spans` is keyed by each span's
        first row in them. `rows` is the request store's. Return copies, because the next step overwrites all of these.
        Skip a request's positions before its `first_export`: they are not wanted, or were exported before a preemption.
        That may be all of a span. Rejected drafts are already left out of a span's `length`.
        """

    def finish(self, key: int) -> dict[str, Tensor]:
        """Forget a request, known or not. Returns the exports that could not be known until it ended."""


@runtime_checkable
class AudioStreamer(SlotOwner, Protocol):
    """Sends a talker's codes through its codec. It alone knows how steps make frames, and frames make samples.

    It is built with a StreamerContext. A request's first sampled step is in the store's row `request.prompt.length`.
    `admit` comes again after a preemption or an update, and the audio must then go on where it was.

    A step's codes are the first `layout.codes_per_step` channels of its row, and `context.model.speech` has the layout
    and the codec. The `prompt.num_reference_rows` steps before the first sampled one are a recording, which the codec
    must read first. Its samples are not returned, and neither are the first `codec.delay`. A step that has the
    model's `stop_codes` is a stop token too.
    """

    def step(self, keys: Iterable[int]) -> dict[int, AudioChunk]:
        """Each of these requests has sampled one more step. Returns the audio that is ready now, by request key.

        The step is in the store already, and may be a stop token. Any key may be left out: audio can wait until a later
        step or the flush. Return tensors that no later call overwrites.
        """

    def flush(self, num_steps: Mapping[int, int], ending: bool) -> dict[int, Tensor]:
        """The samples that these requests are still owed, given how many of their steps count. A stop token does not.

        The counts are of all sampled steps, and not only of the new ones. Unless the requests are `ending`, they are
        only waiting for more text. One that waits may be suspended, and then end without being admitted again. A key
        that was never admitted is skipped, and one that is owed nothing may be left out.
        """

    def suspend(self, key: int) -> None:
        """The request is about to lose its slot. Its rows will be back in the store when it is admitted again."""

    def release(self, key: int) -> None:
        """Forget a request, known or not."""


@runtime_checkable
class CaptureManager(Protocol):
    """Decides how units run: as they are, or padded to a bucket and replayed as CUDA graphs."""

    @property
    def counts(self) -> CaptureCounts:
        """The same object on every call."""

    def wrap(self, unit: Unit, padding: Sequence[Tensor], sizes: Sequence[int], max_rows: int) -> Unit:
        """Return what the runner is to call in place of `unit`, with at most `max_rows` rows.

        `padding` has a harmless row for each input, without the dimension of rows, so `row[None]` is a batch of one.
        A size may be rounded up to one of `sizes`, which may be empty. A call's outputs need last only until the same
        unit's next call.
        """

    def warm_up(self) -> int:
        """Run every wrapped unit once on padding rows, which compiles it.

        Any of its `sizes` will do, or 1 if it has none. It comes after the last `wrap`, and before `capture`.
        Returns the bytes of GPU memory that the units and their graphs need, which is 0 on a CPU.
        """

    def capture(self) -> None:
        """Record the graphs, if there are to be any, using padding rows alone."""


@attrs.frozen(kw_only=True)
class StreamerContext(RunnerContext):
    """The audio streamer's context, which also has the two things that it needs from other parts."""

    rows: Tensor  # the request store's
    capture: CaptureManager  # to wrap its call of the codec


class LogitsProcessor(Protocol):
    """Changes one request's logits before the sampler sees them."""

    def __call__(self, logits: Tensor, token_ids: Tensor, request: PreparedRequest) -> Tensor:
        """One request's float32 logits [vocab], given its prompt and output so far [positions]. Runs eagerly."""
