"""What the runner needs of a model's main decoder, whether that is our `Decoder` or transformers' layers."""

from typing import Annotated, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from omnirun.models.layers.steering import Steering

Blocks = Annotated[Tensor, "blocks"]


class LayerCache(NamedTuple):
    """One layer's keys and values. Block 0 is scratch space, which padding rows write to."""

    keys: Blocks  # [blocks, kv_heads, block_size, dim]; a FusedStack has the KV heads of all its layers in one
    values: Blocks


Cache = Any  # whatever a backbone's `new_cache` returns; only that backbone looks inside


class AttentionMetadata(NamedTuple):
    """Tells attention which request and position each row of a step is, and where that request's KV cache lies.

    tables: [slots, pages]. Each slot's block table. Position `p` lies in block `tables[slot, p // block_size]`.
        Positions past the last page wrap around, so a sliding window can use its blocks as a ring.
    slots: [rows]. The slot of each row's request.
    positions: [rows]. Each row's position in its request.
    groups: [groups, 3], on the host. A group is a run of consecutive rows that attend as one rectangular batch. Its
        three numbers are the number of sequences, the rows of each sequence, and an upper bound on the context length.
        The groups cover all rows, in order. Eight decodes with contexts of up to 500, followed by a prefill of
        positions 0 to 99, are `[[8, 1, 500], [1, 100, 100]]`.

    All four are int64, and all but `groups` are on the model's device.
    """

    tables: Tensor
    slots: Tensor
    positions: Tensor
    groups: Tensor


class Wanted(NamedTuple):
    """The hidden states that a step reads. A backbone need not compute any others.

    states: Their indices, ascending. Index `n` is the input of layer `n`, and the number of layers is the final state.
    rows: The only rows that are read of the deepest of them, ascending. None if that is most or all of them.
    """

    states: tuple[int, ...]
    rows: Tensor | None = None

    @property
    def depth(self) -> int:
        """How many layers must run. Each of them must write the keys and values of every row."""
        return self.states[-1]


class Dimensions(Protocol):
    """The sizes that the runner needs of a backbone."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def num_hidden_layers(self) -> int: ...


class Backbone(Protocol):
    """A transformer's layers and final norm, over a paged KV cache. It holds the weights, and no state."""

    @property
    def implementation(self) -> str:
        """Whose layers these are, for the metrics: "native" or "transformers"."""

    @property
    def spec(self) -> Dimensions: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of the hidden states and of the KV cache."""

    @property
    def layers(self) -> range:
        """The indices of the layers that this process holds."""

    @property
    def live_lengths(self) -> bool:
        """Whether attention's cost follows each row's real context length, and not its group's bound."""

    @property
    def capturable(self) -> bool:
        """Whether a call can be recorded in a CUDA graph."""

    @property
    def bytes_per_position(self) -> int:
        """The KV cache that one position takes in this process's layers."""

    def new_cache(self, blocks: int, block_size: int, /) -> Cache: ...

    def cache_views(self, cache: Cache, /) -> list[Tensor]:
        """Each layer's keys and then its values, [blocks, kv_heads, block_size, head_size], however they are kept."""

    def final_norm(self, x: Tensor, /) -> Tensor:
        """[rows, width] -> [rows, width]: what the last layer's output passes through on its way to the head."""

    def __call__(
        self, x: Tensor, cache: Cache, metadata: AttentionMetadata, steering: Steering | None = None, /
    ) -> list[Tensor]:
        """Run the layers on `x` [rows, width], and write the rows' keys and values to `cache`.

        Returns each layer's input, steered, and then the last layer's output, all [rows, width]. That output has passed
        through the final norm if this process holds the model's last layer.

        A backbone that has a further parameter named `wanted` is given a `Wanted` in it, or None for everything. Its
        list may then end after `wanted.depth` layers, and may hold anything where it is not read.
        """
