"""The matrix products of all experts in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels.experts import mix_shape, mix_with

_TILE_ROWS = 16
_TILE_OUTPUTS = 64
_TILE_INPUTS = 64


@triton.jit(do_not_specialize=["starts"])
def _multiply(
    x,
    weights,
    starts,
    out,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    stored_outputs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
):
    """Each program computes one tile of outputs for all rows of one expert. An expert without rows reads no weight."""
    expert = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)[None, :]
    end = tl.load(starts + expert + 1)
    for first in range(tl.load(starts + expert), end, tile_rows):
        rows = (first + tl.arange(0, tile_rows)[:, None]).to(tl.int64)
        total = tl.zeros((tile_rows, tile_outputs), tl.float32)
        for offset in range(0, inputs, tile_inputs):
            k = offset + tl.arange(0, tile_inputs)
            own = tl.load(x + rows * inputs + k[None, :], (rows < end) & (k[None, :] < inputs), 0.0)
            places = (expert * stored_outputs + columns) * inputs + k[:, None]
            weight = tl.load(weights + places, (columns < outputs) & (k[:, None] < inputs), 0.0)
            total = tl.dot(own, weight, total, input_precision="ieee")
        tl.store(out + rows * outputs + columns, total.to(out.dtype.element_ty), (rows < end) & (columns < outputs))


def _launch(x: Tensor, weights: Tensor, experts: Tensor, outputs: int) -> Tensor:
    num_experts, stored_outputs, inputs = weights.shape
    # [experts + 1]: the rows of expert `e` run from `starts[e]` up to `starts[e + 1]`.
    starts = torch.searchsorted(experts, torch.arange(num_experts + 1, device=x.device), out_int32=True)
    out = x.new_empty(len(x), outputs)
    _multiply[num_experts, triton.cdiv(outputs, _TILE_OUTPUTS)](
        x.contiguous(), weights, starts, out, inputs, outputs, stored_outputs, _TILE_ROWS, _TILE_OUTPUTS, _TILE_INPUTS
    )
    return out


@torch.library.custom_op("omnirun::mix_triton", mutates_args=())
def _mix(x: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, inner: int, top_k: int, normalize: bool) -> Tensor:
    return mix_with(_launch, x, scores, gate_up, down, inner, top_k, normalize)


_mix.register_fake(mix_shape)
mix = torch.ops.omnirun.mix_triton.default
