"""A small batch's matrix product in one launch with its norm, bias, SiLU and residual.

Such a product is bound by reading the weight, so the work is cut up by outputs, and each program reads whole rows of
the weight. No program shares a sum with another, so a row's result is the same in every run and in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels.linear import Linear
from omnirun.kernels.products import MAX_FUSED_ROWS

_MIN_PROGRAMS = 128  # about one for each multiprocessor of a large card
TILES_OF_OUTPUTS = (32, 16, 8)  # a tensor core's product is 8 outputs wide
STEP_BYTES = 16 << 10  # the most that a program reads of the weight, or of its rows, in one step
_WARPS = 4


@triton.jit
def _outputs(total, bias, columns, real, dtype: tl.constexpr):
    """Add up the splits of `total` [splits, rows, columns], and add the bias. Returns [rows, columns]."""
    y = tl.sum(total, 0).to(dtype)
    if bias is not None:
        y += tl.load(bias + columns, real, 0.0)[None, :]
    return y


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
):
    """Each program computes one tile of `out` [num_rows, outputs]. It rounds wherever the definition does.

    A tile is too small to share among warps. So each step's inputs are cut into `splits`, which are the batch of a
    batched product, and Triton gives each warp one of them.
    """
    dtype: tl.constexpr = out.dtype.element_ty
    step: tl.constexpr = splits * split_inputs
    columns = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)
    rows = tl.program_id(1).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    real_columns = columns < outputs
    real_rows = rows < num_rows
    k = tl.arange(0, splits)[:, None] * split_inputs + tl.arange(0, split_inputs)[None, :]
    x_k = k[:, None, :]
    x_places = x + rows[None, :, None] * inputs + x_k  # [splits, tile_rows, split_inputs]
    weight_k = k[:, :, None]
    weight_places = weight + columns[None, None, :] * inputs + weight_k  # [splits, split_inputs, tile_outputs]

    if norm is not None:
        squares = tl.zeros((splits, tile_rows, split_inputs), tl.float32)
        for start in tl.range(0, inputs, step, loop_unroll_factor=4):  # unrolled, so that the loads wait together
            values = tl.load(x_places + start, real_rows[None, :, None] & (start + x_k < inputs), 0.0).to(tl.float32)
            squares += values * values
        variance = tl.sum(tl.sum(squares, 2), 0) / inputs
        scale = tl.rsqrt(variance + eps)[None, :, None]

    total = tl.zeros((splits, tile_rows, tile_outputs), tl.float32)
    up_total = tl.zeros((splits, tile_rows, tile_outputs), tl.float32)
    for start in range(0, inputs, step):
        own = tl.load(x_places + start, real_rows[None, :, None] & (start + x_k < inputs), 0.0)
        if norm is not None:
            own = (own.to(tl.float32) * scale).to(dtype) * tl.load(norm + start + x_k, start + x_k < inputs, 0.0)
        in_weight = real_columns[None, None, :] & (start + weight_k < inputs)
        total = tl.dot(own, tl.load(weight_places + start, in_weight, 0.0), total, input_precision="ieee")
        if gated:
            up_weight = tl.load(weight_places + outputs * inputs + start, in_weight, 0.0)
            up_total = tl.dot(own, up_weight, up_total, input_precision="ieee")

    y = _outputs(total, bias, columns, real_columns, dtype)
    if gated:
        gate = y.to(tl.float32)
        y = (gate * tl.sigmoid(gate)).to(dtype) * _outputs(up_total, bias, outputs + columns, real_columns, dtype)
    places = rows[:, None] * outputs + columns[None, :]
    in_out = real_rows[:, None] & real_columns[None, :]
    if residual is not None:
        y += tl.load(residual + places, in_out, 0.0)
    tl.store(out + places, y, in_out)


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
    # A wider tile repeats the norm less often, so take the widest that leaves enough programs.
    tile_outputs = next((tile for tile in TILES_OF_OUTPUTS if outputs >= tile * _MIN_PROGRAMS), TILES_OF_OUTPUTS[-1])
    weight_rows = 2 * tile_outputs if gated else tile_outputs
    step = STEP_BYTES // (max(weight_rows, MAX_FUSED_ROWS) * weight.itemsize)
    _project[triton.cdiv(outputs, tile_outputs), triton.cdiv(num_rows, MAX_FUSED_ROWS)](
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
        tile_rows=MAX_FUSED_ROWS,
        tile_outputs=tile_outputs,
        splits=_WARPS,
        split_inputs=step // _WARPS,
        num_warps=_WARPS,
        num_stages=3,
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
