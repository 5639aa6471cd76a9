"""What the runner asks of its six parts, and what it gives them.

A part is built as `Part(config, context)`, where `config` is an instance of its attrs class `Part.Config`. It keeps
its own tensors, with a row for each of `context.num_slots`, and never moves them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import attrs
from torch import Tensor

from omnirun.models.backend import Backend
from omnirun.models.decoder import Placement
from omnirun.models.model import Model
from omnirun.request.prepared import PreparedRequest


@attrs.frozen(kw_only=True)
class RunnerContext:
    model: Model
    backend: Backend
    max_batch: int
    max_len: int
    num_blocks: int  # not counting the scratch block
    block_size: int
    cuda_graphs: bool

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
    length: int

    @property
    def samples(self) -> bool:
        return self.request.max_tokens > 0 and self.start + self.length >= self.request.prompt.length


class Batch(NamedTuple):
    spans: list[Span]  # in the order of their rows
    placement: Placement
    sample_rows: Tensor | None  # the last row of each span that samples; None when that is every row


Unit = Callable[..., tuple[Tensor, ...]]
"""Takes a size, then tensors with one row for each request; gives tensors with the same rows."""


@runtime_checkable
class SlotOwner(Protocol):
    def admit(self, slot: int, request: PreparedRequest) -> None:
        """Take a request into a slot, replacing whatever an earlier one left there."""


@runtime_checkable
class RequestStore(Protocol):
    @property
    def rows(self) -> Tensor:
        """[slots, max_len + 1, channels]: each slot's input rows, the prompt's and the generated ones."""

    def admit(self, request: PreparedRequest) -> int:
        """Give the request a slot, which it keeps until it is released."""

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

    def add_blocks(self, slot: int, block_ids: list[int]) -> None: ...

    def prepare(self, spans: list[Span]) -> Batch: ...

    def place_decodes(self, slots: Tensor, positions: Tensor, context: int) -> Placement:
        """For one row a request, all at positions below `context`. Runs inside a captured unit."""


@runtime_checkable
class Sampler(SlotOwner, Protocol):
    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """[batch, vocab] -> [batch]. `positions` are those of the rows just fed. Runs inside a captured unit."""


@runtime_checkable
class MTPHead(SlotOwner, Protocol):
    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """[batch, width] and codebook zero [batch] -> [batch, codebooks]. Runs inside a captured unit."""


@runtime_checkable
class HiddenExporter(SlotOwner, Protocol):
    def collect(self, batch: Batch, states: Sequence[Tensor], rows: Tensor) -> dict[int, dict[str, Tensor]]:
        """This step's exports by request key. `states` ends with the final layer; `rows` is the store's."""

    def finish(self, slot: int) -> dict[str, Tensor]:
        """The exports that could not be known until the request ended."""


@runtime_checkable
class CaptureManager(Protocol):
    def wrap(self, unit: Unit, padding: Sequence[Tensor], sizes: Sequence[int], max_rows: int) -> Unit:
        """Run `unit` on fixed buffers. `padding` is a harmless row of each input; a size is rounded up to `sizes`."""

    def capture(self) -> None:
        """Warm every wrapped unit up, and record its graphs, using padding rows alone."""
