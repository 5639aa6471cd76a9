"""Runs all the layers of a dense decoder as one CPU op, cpu/decoder.cpp.

Between separate ops, the threads stop and memory falls idle. For a small model, that takes as long as the products.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from omnirun.kernels.linear import Linear
from omnirun.kernels.packing import format_of

RopeTable = Annotated[Tensor, "positions"]


class DenseLayer(NamedTuple):
    """One layer's weights, in the order of `Layer` in decoder.cpp. The matrices must be packed."""

    norms: tuple[Tensor, Tensor | None, Tensor]  # before attention, for the queries and keys, and before the MLP
    matrices: tuple[Linear, Linear, Linear, Linear]  # qkv, out, gate_up and down


class WeightTable:
    """The addresses of a decoder's weights, which the op takes in the place of hundreds of tensors.

    This object keeps those weights alive, so it must outlive every use of `addresses`.
    """

    def __init__(self, layers: Sequence[DenseLayer]) -> None:
        self._held: list[Tensor] = []
        rows = []
        for layer in layers:
            row = [self._vector_address(norm) for norm in layer.norms]
            for matrix in layer.matrices:
                self._held.append(matrix.weight)
                row += [matrix.weight.data_ptr(), format_of(matrix.weight), self._vector_address(matrix.bias)]
            rows.append(row)
        self.addresses = torch.tensor(rows, dtype=torch.int64, device="cpu")  # [layers, fields]

    def _vector_address(self, vector: Tensor | None) -> int:
        if vector is None:
            return 0
        self._held.append(vector.float().contiguous())
        return self._held[-1].data_ptr()


class FusedStack(NamedTuple):
    """What `Stack` is to the plain decoder. Its KV cache looks like that of one layer with every layer's KV heads."""

    addresses: Tensor  # of a WeightTable
    final_norm: Tensor  # in float32
    rope: RopeTable
    heads: int
    kv_heads: int
    inner: int  # the MLP's intermediate size
    window: int
    eps: float


def run_fused(
    x: Tensor, tables: Tensor, slots: Tensor, positions: Tensor, stack: FusedStack, keys: Tensor, values: Tensor
) -> Tensor:
    """Returns [layers + 1, rows, width]: each layer's output, and then the last of those after the final norm."""
    addresses, final_norm, rope, *sizes = stack
    indices = tables.contiguous(), slots.contiguous(), positions.contiguous()
    states: Tensor = torch.ops.omnirun.decoder_cpu.default(
        x.contiguous(), addresses, final_norm, rope, keys, values, *indices, *sizes
    )
    return states
