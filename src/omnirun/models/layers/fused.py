"""Runs all the layers of a dense decoder as one CPU op, cpu/decoder.cpp.

Between separate ops, the threads stop and memory falls idle. For a small model, that takes as long as the products.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, cast

import torch
from torch import Tensor

from omnirun.kernels.linear import Linear
from omnirun.kernels.packing import format_of

RopeTable = Annotated[Tensor, "positions"]


class DenseLayer(NamedTuple):
    """One layer's weights, in the order of `Layer` in decoder.cpp. The matrices must be packed."""

    norms: tuple[Tensor, Tensor | None, Tensor]  # before attention, for the queries and keys, and before the MLP
    matrices: tuple[Linear, Linear, Linear, Linear]  # qkv, out, gate_up and down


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
        rows.append(row)
    table = torch.tensor(rows, dtype=torch.int64, device="cpu")
    vars(table)["weights"] = weights
    return table


class FusedStack(NamedTuple):
    """What `Stack` is to the plain decoder. Its KV cache looks like that of one layer with every layer's KV heads."""

    addresses: Tensor  # from `address_table`
    final_norm: Tensor  # in float32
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
    offsets: Tensor | None,
    columns: Tensor | None,
) -> Tensor:
    """Returns [layers + 1, rows, width]: each layer's output, and then the last of those after the final norm."""
    addresses, final_norm, rope, *sizes = stack
    indices = tables.contiguous(), slots.contiguous(), positions.contiguous()
    arguments = x.contiguous(), addresses, final_norm, rope, keys, values, *indices, *sizes
    if offsets is None:
        return cast(Tensor, torch.ops.omnirun.decoder_cpu.default(*arguments))
    return cast(Tensor, torch.ops.omnirun.steered_decoder_cpu.default(*arguments, offsets, columns))
