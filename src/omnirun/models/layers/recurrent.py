"""The state that recurrent layers keep for each slot, in fixed tensors beside the KV cache.

A slot has a short ring of entries, and the state after position `p` lies in its entry `p % ring`. So, as with the KV
cache, a step needs only each row's slot and position, and the last few positions can be fed again. That is all it
takes to reject drafts.
"""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from omnirun.kernels.packing import empty_on_huge_pages
from omnirun.kernels.recurrent import NOWHERE
from omnirun.models.layers.backbone import Backbone, Cache
from omnirun.models.loading.backend import Rows

Entries = Annotated[Tensor, "entries"]
BLANK = 0  # the entry that holds the state before position 0. It is never written.


class LayerState(NamedTuple):
    """One layer's entries, as kernels/recurrent.py defines them."""

    tails: Entries  # [entries, taps - 1, channels], in the model's dtype
    matrices: Entries  # [entries, heads, key_dim, value_dim] in float32, or [entries, 0] for a layer without a scan


class StateShape(NamedTuple):
    """Of one entry of a LayerState."""

    tails: tuple[int, int]
    dtype: torch.dtype
    matrices: tuple[int, ...] = (0,)

    @property
    def nbytes(self) -> int:
        return math.prod(self.tails) * self.dtype.itemsize + math.prod(self.matrices) * torch.float32.itemsize

    def allocate(self, entries: int, device: torch.device) -> LayerState:
        tails = torch.empty(entries, *self.tails, dtype=self.dtype, device=device)
        matrices = empty_on_huge_pages((entries, *self.matrices), torch.float32, device)
        tails[BLANK].zero_()
        matrices[BLANK].zero_()
        return LayerState(tails, matrices)


class StateSizes(NamedTuple):
    slots: int
    ring: int  # the entries of each slot
    saved: int = 0  # the entries that the prefix cache has

    @property
    def entries(self) -> int:
        """In their order: the blank one, the rings, the saved ones, and the one that stands for NOWHERE."""
        return 1 + self.slots * self.ring + self.saved + 1


class Recurrence(NamedTuple):
    """What a recurrent layer needs of a step."""

    state: LayerState
    route: Tensor
    groups: Tensor


@runtime_checkable
class _RecurrentBackbone(Protocol):
    state_shapes: dict[int, StateShape]


def state_shapes(backbone: Backbone) -> dict[int, StateShape]:
    """By layer, for the recurrent ones. A backbone that has any is called with a `HybridCache`."""
    return backbone.state_shapes if isinstance(backbone, _RecurrentBackbone) else {}


class Routing(NamedTuple):
    ring: int
    block_size: int


def find_route(
    routing: Routing,
    saves: Annotated[Tensor, "blocks"],
    tables: Annotated[Tensor, "slots", "pages"],
    slots: Rows,
    positions: Rows,
) -> tuple[Tensor]:
    """A step's route [rows, 3]. A request's rows must be neighbours, in order. It runs inside a captured unit."""
    ring, block_size = routing
    first_entries = 1 + slots * ring
    rows = torch.arange(slots.shape[0], device=slots.device)

    def has_neighbour(distance: int) -> Tensor:
        others = (rows + distance).clamp(0, slots.shape[0] - 1)
        return (slots[others] == slots) & (positions[others] == positions + distance)

    sources = torch.where(positions > 0, first_entries + (positions - 1) % ring, BLANK)
    sources = sources.masked_fill(has_neighbour(-1), NOWHERE)
    targets = (first_entries + positions % ring).masked_fill(has_neighbour(ring), NOWHERE)
    saved = saves[tables[slots, positions // block_size]]
    saved = saved.masked_fill(positions % block_size != block_size - 1, NOWHERE)
    return (torch.stack([sources, targets, saved], 1),)


class RecurrentStates:
    """The entries of all layers.

    layers: By the layer's index.
    routing: What `find_route` needs of their layout.
    saves: [blocks]. The entry that takes the state at the end of each block of the KV cache, or NOWHERE.
    """

    def __init__(
        self, shapes: dict[int, StateShape], sizes: StateSizes, blocks: int, block_size: int, device: torch.device
    ) -> None:
        self.layers = {index: shape.allocate(sizes.entries, device) for index, shape in shapes.items()}
        self.saves = torch.full((blocks,), NOWHERE, device=device)
        self.routing = Routing(sizes.ring, block_size)
        self._sizes = sizes

    def entry_before(self, slot: int, position: int) -> int:
        """The entry that a slot's row at `position` starts from."""
        return 1 + slot * self._sizes.ring + (position - 1) % self._sizes.ring if position else BLANK

    def saved_entry(self, number: int) -> int:
        return 1 + self._sizes.slots * self._sizes.ring + number

    def read(self, entry: int) -> list[Tensor]:
        """Views of one entry in all layers."""
        return [x[entry] for layer in self.layers.values() for x in layer]

    def write(self, entry: int, values: Sequence[Tensor]) -> None:
        for own, value in zip(self.read(entry), values, strict=True):
            own.copy_(value)


class HybridCache(NamedTuple):
    kv: Cache  # what the backbone's `new_cache` gave
    states: RecurrentStates
