"""The named sites of a layer, at which a step's rows are edited and read. cpu/steering.h is the fused decoder's.

Only the layers in `runner.steering.layers`, the listed ones, have sites. An engine that lists none has no `Steering`.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple, Protocol, runtime_checkable

import attrs
import torch
from torch import Tensor

from omnirun.kernels import AttentionShape

SITES = "input", "attention_out", "mlp_out"  # those that can be edited, in the order in which a row meets them
INPUT, ATTENTION_OUT, MLP_OUT = range(len(SITES))
NO_EDIT = 1, 0, 0  # as `edited` takes it

Vectors = Annotated[Tensor | None, "vectors"]
Edits = Annotated[Tensor | None, "rows"]


class Offer(NamedTuple):
    """What a listed layer has beyond its input."""

    has_outputs: bool = False  # whether it has the sites `attention_out` and `mlp_out`
    attention: AttentionShape | None = None  # with it, its queries can be read, and so its attention patterns
    keys_view: int = 0  # with `attention`, the index of its keys among the backbone's `cache_views`


@runtime_checkable
class HasSites(Protocol):
    """A backbone whose listed layers offer more than their inputs."""

    def list_layers(self, layers: Sequence[int], /) -> dict[int, Offer]:
        """Called once, before the first step."""


def reading_widths(offers: Mapping[int, Offer], width: int) -> dict[str, int]:
    """The columns of a step's readings, in order, by the name of the export that each serves."""
    widths: dict[str, int] = {}
    for layer, offer in offers.items():
        if offer.has_outputs:
            widths |= {f"attention_out.{layer}": width, f"mlp_out.{layer}": width}
        if offer.attention:
            widths[f"attention.{layer}"] = offer.attention.heads * offer.attention.dim  # its queries
    return widths


@attrs.frozen(eq=False)
class Steering:
    """What one step does at the sites. A backbone of your own passes each layer's input through `edit_input`.

    layers: The listed layers, ascending.
    columns: Int64 [all layers + 1]. Each layer's index in `layers`, or -1.
    vectors: [vectors, width]. The first is all zeros.
    edits: Int64 [rows, len(layers), sites, 3], as `edited` takes them.
    readings: None if nobody reads the sites. Otherwise the backbone appends tensors [rows, some width], which side by
        side have the columns of `reading_widths`. They may end with the last layer that runs.
    """

    layers: tuple[int, ...]
    columns: Tensor
    vectors: Tensor
    edits: Tensor
    readings: list[Tensor] | None = None

    def edits_of(self, layer: int) -> Tensor | None:
        """[rows, sites, 3], or None for a layer that is not listed."""
        return self.edits_from(layer, 1)[:, 0] if layer in self.layers else None

    def edits_from(self, layer: int, count: int) -> Tensor:
        """[rows, count, sites, 3], for this listed layer and the next ones."""
        own = self.edits.narrow(1, self.layers.index(layer), count)
        return own.clone(memory_format=torch.contiguous_format)  # a build needs plain strides, even for one row

    def edit_input(self, layer: int, x: Tensor) -> Tensor:
        """The input [rows, width] of any layer, after its edits."""
        edits = self.edits_of(layer)
        return x if edits is None else edited(x, self.vectors, edits[:, INPUT])

    def keep(self, readings: Sequence[Tensor]) -> None:
        if self.readings is not None:
            self.readings.extend(readings)


class LayerSites:
    """One listed layer's sites in one step. `edits` are its own, [rows, sites, 3].

    queries: [rows, heads, dim], from each call of its attention. A recurrent layer may have none.
    """

    def __init__(self, vectors: Tensor, edits: Tensor) -> None:
        self.queries: list[Tensor] = []
        self._vectors = vectors
        self._edits = edits
        self._states: list[Tensor] = []

    def at(self, site: int, x: Tensor) -> Tensor:
        """Takes a site's value, in any shape that holds [rows, width]. Returns it edited."""
        rows = edited(x.reshape(self._edits.shape[0], -1), self._vectors, self._edits[:, site])
        self._states.append(rows)
        return rows.reshape(x.shape).clone()  # the layer may go on to write to it

    def seen(self) -> list[Tensor]:
        """The edited input, and then the layer's readings."""
        return [*self._states, *(queries.flatten(1) for queries in self.queries[:1])]


def edited(x: Tensor, vectors: Tensor, edits: Tensor) -> Tensor:
    """[rows, width] -> [rows, width]

    A row of `edits` [rows, 3] says whether the row keeps its value, which of `vectors` is the unit direction to project
    out of that, and which is then added.
    """
    keeps, directions, offsets = edits.unbind(1)
    direction = vectors.index_select(0, directions).float()
    projected = x - (x * direction).sum(1, keepdim=True) * direction
    return (projected.where(keeps[:, None] != 0, 0) + vectors.index_select(0, offsets)).to(x.dtype)
