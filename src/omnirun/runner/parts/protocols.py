"""What the runner asks of its parts, and what it gives them.

A part is built as `Part(config, context)`, where `config` is an instance of its attrs class `Part.Config`. It keeps
its own tensors, with a row for each of `context.num_slots`, and never moves them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import attrs
import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from omnirun.models.api import Model
from omnirun.models.layers.decoder import AttentionMetadata
from omnirun.models.loading.backend import Backend
from omnirun.request.prepared import PreparedRequest


@attrs.frozen(kw_only=True)
class RunnerContext:
    model: Model
    backend: Backend
    max_batch: int
    max_step_tokens: int
    max_len: int
    block_size: int
    cuda_graphs: bool

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the hidden states."""
        return self.backend.dtype

    @property
    def hidden_size(self) -> int:
        return self.model.backbone.spec.hidden_size

    @property
    def vocab_size(self) -> int:
        """Of the logits: a talker's are for codebook zero."""
        return self.model.head.outputs

    @property
    def scratch_slot(self) -> int:
        """The slot of padding rows. No request ever holds it."""
        return self.max_batch

    @property
    def num_slots(self) -> int:
        return self.max_batch + 1


class Span(NamedTuple):
    """One request's rows in a step."""

    request: PreparedRequest
    slot: int
    start: int  # the first position fed
    length: int  # drafts included
    samples: bool
    drafts: Sequence[int]  # guessed tokens, which fill its last rows

    @property
    def ends_a_read(self) -> bool:
        """Whether this is the end of a prompt from which nothing is to be sampled."""
        return not self.request.max_tokens and self.start + self.length == self.request.prompt.length

    def __repr__(self) -> str:
        return f"Span(key={self.request.key}, slot={self.slot}, start={self.start}, length={self.length})"


class Batch(NamedTuple):
    spans: list[Span]  # in the order of their rows
    placement: AttentionMetadata
    sample_rows: Tensor | None  # the last row of each span that samples, and its drafts'; None when that is every row
    capturable: bool  # whether the captured forward can run it, which attends row by row and reads only the store

    def rows(self) -> Iterator[tuple[int, Span]]:
        """Each span after the index of its first row."""
        return zip(itertools.accumulate((span.length for span in self.spans), initial=0), self.spans, strict=False)


Unit = Callable[..., tuple[Tensor, ...]]
"""Takes a size, then tensors with one row for each request; gives tensors with the same rows."""


@attrs.define
class CaptureCounts:
    graph_replays: int = 0
    graph_fallbacks: int = 0  # units and forward passes that ran without a graph, in an engine that has graphs
    padded_rows: int = 0


@runtime_checkable
class SlotOwner(Protocol):
    def admit(self, slot: int, request: PreparedRequest) -> None:
        """Take a request into a slot, replacing whatever was there.

        It is called again after a preemption or an update, and then `request` holds the output so far.
        """


@runtime_checkable
class RequestStore(Protocol):
    @property
    def rows(self) -> Tensor:
        """[slots, max_len + 1, channels]: each slot's input rows, the prompt's and the generated ones."""

    def admit(self, request: PreparedRequest) -> int:
        """Give the request a slot, which it keeps until it is released, and store its rows afresh."""

    def find(self, key: int) -> tuple[PreparedRequest, int]:
        """A request and its slot."""

    def append(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """Store tokens [batch, codebooks] as the rows that follow `positions`. Runs inside a captured unit."""

    def release(self, key: int) -> None:
        """Does nothing for an unknown key."""


@runtime_checkable
class InputBatch(SlotOwner, Protocol):
    @property
    def context_buckets(self) -> Sequence[int]:
        """The sequence lengths for which decode steps are captured."""

    @property
    def max_captured_rows(self) -> int: ...

    def add_blocks(self, slot: int, block_ids: list[int]) -> None: ...

    def prepare(self, spans: list[Span]) -> Batch: ...

    def place(self, slots: Tensor, positions: Tensor, group: tuple[int, int, int]) -> AttentionMetadata:
        """For one group: its sequences, the rows of each, and a bound on positions. Runs inside a captured unit."""


@runtime_checkable
class Sampler(SlotOwner, Protocol):
    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Float32 [batch, vocab] -> [batch], where -1 fails the request. Runs inside a captured unit.

        `positions` are those of the rows just fed.
        """


@runtime_checkable
class MTPHead(SlotOwner, Protocol):
    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """[batch, width] and codebook zero [batch] -> [batch, codebooks]. Runs inside a captured unit."""


@runtime_checkable
class HiddenExporter(Protocol):
    def collect(self, spans: dict[int, Span], states: Sequence[Tensor], rows: Tensor) -> dict[int, dict[str, Tensor]]:
        """This step's exports by request key.

        `spans` is keyed by first row in `states`, which ends with the final layer. `rows` is the store's.
        """

    def finish(self, key: int) -> dict[str, Tensor]:
        """Forget a request, known or not. Returns the exports that could not be known until it ended."""


@runtime_checkable
class CaptureManager(Protocol):
    @property
    def counts(self) -> CaptureCounts: ...

    def wrap(self, unit: Unit, padding: Sequence[Tensor], sizes: Sequence[int], max_rows: int) -> Unit:
        """Run `unit` on fixed buffers. `padding` is a harmless row of each input; a size is rounded up to `sizes`.

        A call's outputs last only until the same unit's next call.
        """

    def warm_up(self) -> int:
        """Run every wrapped unit on padding rows. Returns the bytes of GPU memory that they and their graphs need."""

    def capture(self) -> None:
        """Record the graphs, if there are to be any, using padding rows alone."""


@runtime_checkable
class Drafter(Protocol):
    @property
    def max_tokens(self) -> int:
        """The longest draft; 0 if it is never to be asked."""

    def __call__(self, token_ids: npt.NDArray[np.int32]) -> list[int]:
        """Guess what follows a request's prompt and output, in which -1 stands for an embedding."""


class LogitsProcessor(Protocol):
    def __call__(self, logits: Tensor, token_ids: Tensor, request: PreparedRequest) -> Tensor:
        """One request's float32 logits [vocab], given its prompt and output so far [positions]. Runs eagerly."""


@attrs.frozen(kw_only=True)
class Parts:
    request_store: RequestStore
    input_batch: InputBatch
    sampler: Sampler
    hidden_exporter: HiddenExporter
    capture: CaptureManager
    mtp_head: MTPHead | None = None
    drafter: Drafter | None = None
    logits_processors: Sequence[LogitsProcessor] = ()
