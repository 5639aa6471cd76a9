"""A small batch's matrix product in one launch with its norm, bias, SiLU and residual.

Such a product is bound by reading the weight, so the work is cut up by outputs, and each program reads whole rows of
the weight. It loads their start into registers while the kernel before it is still making the input. No program shares
a sum with another, so a result is the same in every run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels.gpu.overlap import can_overlap, let_next_start, wait_for_inputs
from omnirun.kernels.gpu.prefill_attention import MIN_DOT_SIZE
from omnirun.kernels.linear import Linear
from omnirun.kernels.products import MAX_FUSED_ROWS

_WARPS = 4
_EARLY_BYTES = 64 << 10  # the most that a program loads of the weight before its input is there: half its registers
_MAX_EARLY_STEPS = 6  # their inputs take registers too


class Tiling(NamedTuple):
    """What one program computes, and how it goes through the inputs."""

    rows: int
    outputs: int
    splits: int  # of each step's inputs
    split_inputs: int


def choose_tiling(num_rows: int, outputs: int, inputs: int, gated: bool, itemsize: int) -> Tiling:
    """These were the quickest for Qwen3-TTS on an H200. A wider tile reads the input less often, in fewer programs."""
    padded_inputs = triton.next_power_of_2(inputs)
    if num_rows == 1:
        return Tiling(1, 8 if outputs >= 2048 and not gated else 4, 1, min(padded_inputs, 2048 // itemsize))
    # A tile is too small to share among warps. So the splits are the batch of a batched product, and each warp has one.
    tile_outputs = 16 if outputs >= 2048 else 8
    most_inputs = 128 if itemsize == 2 else 32  # More of float32 would not fit the shared memory of a T4.
    split_inputs = min(max(padded_inputs // _WARPS, MIN_DOT_SIZE), most_inputs)
    return Tiling(MAX_FUSED_ROWS, tile_outputs, _WARPS, split_inputs)


@triton.jit
def _add_product(total, x, weight):
    """`x` is [splits, rows, inputs], and `weight` is [splits, outputs, inputs]. `_sum_up` reads the total."""
    if x.shape[1] == 1:  # Tensor cores would need the weight in another layout, which takes longer than the product.
        total += x.to(tl.float32) * weight.to(tl.float32)
    elif weight.shape[1] > x.shape[1]:  # They take 16 rows on the left, and 8 on the right.
        total = tl.dot(weight, tl.trans(x, 0, 2, 1), total, input_precision="ieee")
    else:
        total = tl.dot(x, tl.trans(weight, 0, 2, 1), total, input_precision="ieee")
    return total


@triton.jit
def _sum_up(total, rows: tl.constexpr, outputs: tl.constexpr):
    """Returns [rows, outputs]."""
    if rows == 1:
        y = tl.sum(total, 2)
    elif outputs > rows:
        y = tl.trans(tl.sum(total, 0))
    else:
        y = tl.sum(total, 0)
    return y


@triton.jit
def _load_weights(weight_rows, real_outputs, norm, k, inputs: tl.constexpr, up_offset: tl.constexpr):
    """For the inputs `k`: the weights, those of the gated values, and the norm's. The first stands in for any other."""
    real = real_outputs & (k < inputs)
    weight = tl.load(weight_rows + k, real, 0.0)
    up_weight = tl.load(weight_rows + up_offset + k, real, 0.0) if up_offset else weight
    gain = weight if norm is None else tl.load(norm + k, k < inputs, 0.0)
    return weight, up_weight, gain


@triton.jit
def _add_step(sums, x, weights, normed: tl.constexpr, gated: tl.constexpr):
    """`sums` are the totals of the outputs and of the gated values, and the squares of `x`."""
    total, up_total, squares = sums
    weight, up_weight, gain = weights
    if normed:
        squares += x.to(tl.float32) * x.to(tl.float32)
        x *= gain
    total = _add_product(total, x, weight)
    if gated:
        up_total = _add_product(up_total, x, up_weight)
    return total, up_total, squares


@triton.jit(do_not_specialize=["num_rows"])
def _project(
    x,
    weight,
    bias,
    norm,
    residual,
    out,
    eps,
    num_rows,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    gated: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    splits: tl.constexpr,
    split_inputs: tl.constexpr,
    early_steps: tl.constexpr,
):
    """Each program computes one tile of `out` [num_rows, outputs].

    A norm's scale is one number for each row. It is applied after the product, so that `x` is read only once.
    """
    let_next_start()
    step: tl.constexpr = splits * split_inputs
    up_offset: tl.constexpr = outputs * inputs if gated else 0
    columns = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)
    rows = tl.program_id(1).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    real_columns = columns < outputs
    real_rows = rows < num_rows
    k = tl.arange(0, splits)[:, None, None] * split_inputs + tl.arange(0, split_inputs)[None, None, :]
    x_rows = x + rows[None, :, None] * inputs  # with `k`, it points at [splits, tile_rows, split_inputs]
    weight_rows = weight + columns[None, :, None] * inputs
    real_x_rows = real_rows[None, :, None]
    real_weight_rows = real_columns[None, :, None]

    early_weights = ()
    for i in tl.static_range(early_steps):
        weights = _load_weights(weight_rows, real_weight_rows, norm, i * step + k, inputs, up_offset)
        early_weights += (weights,)  # type: ignore[assignment]
    wait_for_inputs()

    # All that the first steps need is asked for at once, so that the loads wait together.
    places = rows[:, None] * outputs + columns[None, :]
    in_out = real_rows[:, None] & real_columns[None, :]
    if residual is not None:
        added = tl.load(residual + places, in_out, 0.0)
    early_inputs = ()
    for i in tl.static_range(early_steps):
        own = tl.load(x_rows + i * step + k, real_x_rows & (i * step + k < inputs), 0.0)
        early_inputs += (own,)  # type: ignore[assignment]

    if tile_rows == 1:
        zeros = tl.zeros((1, tile_outputs, step), tl.float32)
    else:
        zeros = tl.zeros((splits, max(tile_outputs, tile_rows), min(tile_outputs, tile_rows)), tl.float32)
    sums = zeros, zeros, tl.zeros((splits, tile_rows, split_inputs), tl.float32)
    for i in tl.static_range(early_steps):
        sums = _add_step(sums, early_inputs[i], early_weights[i], norm is not None, gated)
    for start in range(early_steps * step, inputs, step):
        later = tl.load(x_rows + start + k, real_x_rows & (start + k < inputs), 0.0)
        later_weights = _load_weights(weight_rows, real_weight_rows, norm, start + k, inputs, up_offset)
        sums = _add_step(sums, later, later_weights, norm is not None, gated)

    total, up_total, squares = sums
    scale = 1.0 if norm is None else tl.rsqrt(tl.sum(tl.sum(squares, 2), 0) / inputs + eps)[:, None]
    y = _sum_up(total, tile_rows, tile_outputs) * scale
    if bias is not None:
        y += tl.load(bias + columns, real_columns, 0.0)[None, :]
    if gated:
        up = _sum_up(up_total, tile_rows, tile_outputs) * scale
        if bias is not None:
            up += tl.load(bias + outputs + columns, real_columns, 0.0)[None, :]
        y *= tl.sigmoid(y) * up
    if residual is not None:
        y += added
    tl.store(out + places, y.to(out.dtype.element_ty), in_out)


@torch.library.custom_op("omnirun::project_triton", mutates_args=())
def _launch(
    x: Tensor,
    weight: Tensor,
    gated: bool,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    residual: Tensor | None,
) -> Tensor:
    out = _empty_output(x, weight, gated)
    num_rows, outputs = out.shape
    inputs = weight.shape[1]
    tiling = choose_tiling(num_rows, outputs, inputs, gated, weight.itemsize)
    step = tiling.splits * tiling.split_inputs
    step_bytes = (2 if gated else 1) * tiling.outputs * step * weight.itemsize
    early_bytes = _EARLY_BYTES * 2 // weight.itemsize  # Float32 gets half, to fit the shared memory of a T4.
    early_steps = min(triton.cdiv(inputs, step), early_bytes // step_bytes, _MAX_EARLY_STEPS)
    _project[triton.cdiv(outputs, tiling.outputs), triton.cdiv(num_rows, tiling.rows)](
        x.contiguous(),
        weight,
        bias,
        norm,
        None if residual is None else residual.contiguous(),
        out,
        eps,
        num_rows,
        inputs,
        outputs,
        gated,
        *tiling,
        early_steps,
        num_warps=_WARPS,
        num_stages=3,
        launch_pdl=can_overlap(),
    )
    return out


def _empty_output(x: Tensor, weight: Tensor, gated: bool, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0] // 2 if gated else weight.shape[0])


_launch.register_fake(_empty_output)


def project(
    x: Tensor,
    layer: Linear,
    *,
    norm: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Requires a weight in the plain layout, with one tap, and the same dtype in all tensors.

    It is right for any number of rows, but reads the weight again for every `MAX_FUSED_ROWS` of them.
    """
    if x.shape[1] != layer.weight.shape[1]:  # the kernel would read outside `x`
        raise ValueError(f"this layer takes {layer.weight.shape[1]} inputs, and got {x.shape[1]}")
    y: Tensor = torch.ops.omnirun.project_triton.default(x, layer.weight, gated, layer.bias, norm, eps, residual)
    return y
