"""Runs all the layers of a dense decoder as one CPU op, cpu/decoder.cpp.

Between separate ops, the threads stop and memory falls idle. For a small model, that takes as long as the products.
"""

import bisect
import enum
from collections.abc import Sequence
from typing import Annotated, NamedTuple, cast

import attrs
import torch
from torch import Tensor

from omnirun.kernels.linear import Linear
from omnirun.kernels.packing import format_of
from omnirun.models.layers.backbone import AttentionMetadata, LayerCache, Wanted
from omnirun.models.layers.steering import Steering

RopeTable = Annotated[Tensor, "positions"]

# What the op takes instead of a place among its results: for a layer that does not run, and for one that only writes
# its keys and values, and ends the call.
_SKIPPED = -1
_STORES_ONLY = -2


class Activation(enum.IntEnum):
    """What follows an MLP's first product, as in decoder.cpp."""

    GATE = 0
    GELU = 1
    TANH_GELU = 2


class DenseLayer(NamedTuple):
    """One layer's weights, in the order of `Layer` in decoder.cpp. The matrices must be packed."""

    norms: tuple[Tensor, Tensor | None, Tensor]  # before attention, for the queries and keys, and before the MLP
    matrices: tuple[Linear, ...]  # qkv, out, gate_up and down
    activation: Activation


def address_table(layers: Sequence[DenseLayer]) -> Tensor:
    """The addresses of a decoder's weights, [layers, fields], which the op takes in the place of hundreds of tensors.

    The table keeps those weights alive, in its attribute `weights`.
    """
    weights = []

    def address(tensor: Tensor) -> int:
        weights.append(tensor)
        return tensor.data_ptr()

    def vector_address(vector: Tensor | None) -> int:
        return 0 if vector is None else address(vector.float().contiguous())

    rows = []
    for layer in layers:
        row = [vector_address(norm) for norm in layer.norms]
        for matrix in layer.matrices:
            row += [address(matrix.weight), format_of(matrix.weight), vector_address(matrix.bias)]
        rows.append([*row, layer.activation])
    table = torch.tensor(rows, dtype=torch.int64, device="cpu")
    vars(table)["weights"] = weights
    return table


class FusedStack(NamedTuple):
    """What `Stack` is to the plain decoder. Its KV cache looks like that of one layer with every layer's KV heads."""

    addresses: Tensor  # from `address_table`
    final_norm: Tensor  # in float32. If it is a LayerNorm, so are the norms of the layers.
    rope: RopeTable
    heads: int
    kv_heads: int
    inner: int  # the MLP's intermediate size
    window: int
    eps: float


def run_fused(
    x: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    stack: FusedStack,
    keys: Tensor,
    values: Tensor,
    places: Sequence[int] | None = None,
    steering: Steering | None = None,
) -> Tensor:
    """Returns [layers + 1, rows, width]: each layer's output, and then the last of those after the final norm.

    With `places`, layer `n` writes to result `places[n]`, so that it can overwrite an output that nobody else reads.
    `steering` needs those. It edits the input of every listed layer but the one that `x` enters.
    """
    addresses, final_norm, rope, *sizes = stack
    indices = tables.contiguous(), slots.contiguous(), positions.contiguous()
    arguments = x.contiguous(), addresses, final_norm, rope, keys, values, *indices, *sizes
    if places is None:
        return cast(Tensor, torch.ops.omnirun.decoder_cpu.default(*arguments))
    steered: tuple[Tensor | None, ...] = (None,) * 4
    if steering:
        readings = None
        if steering.readings is not None:
            layer_width = 2 * x.shape[1] + stack.heads * keys.shape[3]
            readings = x.new_empty(len(x), len(steering.layers) * layer_width)
            steering.readings.append(readings)
        steered = steering.vectors, steering.edits.contiguous(), steering.columns, readings
    own_places = torch.tensor(places, device="cpu")
    return cast(Tensor, torch.ops.omnirun.steered_decoder_cpu.default(*arguments, own_places, *steered))


def run_wanted(
    x: Tensor,
    metadata: AttentionMetadata,
    stack: FusedStack,
    cache: LayerCache,
    steering: Steering | None,
    wanted: Wanted,
) -> list[Tensor]:
    """A whole backbone's states up to `wanted.depth`, which is at least 1."""
    tables, slots, positions, _ = metadata
    if steering:
        x = steering.edit_input(0, x)
    depth = wanted.depth
    skipped = [_SKIPPED] * (len(stack.addresses) - depth)
    deepest_result = -1 if not skipped else -2  # only the last layer's output is wanted after the final norm
    kept = [state for state in wanted.states if state > 0]
    places = [bisect.bisect_left(kept, state) for state in range(1, depth + 1)]  # that of the next state that is kept

    if wanted.rows is None:
        results = run_fused(x, tables, slots, positions, stack, *cache, places + skipped, steering).unbind()
        return [x, *(results[place] for place in places[:-1]), results[deepest_result]]

    # The deepest layer writes the keys and values of all rows, and then runs in full on the wanted ones alone.
    first_places = [*places[:-1], _STORES_ONLY, *skipped]
    results = run_fused(x, tables, slots, positions, stack, *cache, first_places, steering).unbind()
    states = [x, *(results[place] for place in places[:-1])]
    deepest = torch.empty_like(x)
    rows = wanted.rows
    if len(rows):
        last_places = [_SKIPPED] * (depth - 1) + [0, *skipped]
        if steering:
            steering = attrs.evolve(steering, edits=steering.edits[rows])
        inputs = states[-1][rows], tables, slots[rows], positions[rows]
        deepest[rows] = run_fused(*inputs, stack, *cache, last_places, steering)[deepest_result]
    return [*states, deepest]
