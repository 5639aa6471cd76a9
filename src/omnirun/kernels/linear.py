"""Matrix products. A convolution over channels-last rows is the same product with several taps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.convolution import convolve
from omnirun.kernels.packing import format_of, is_packed
from omnirun.kernels.quantized import quantized_linear


class Linear(NamedTuple):
    """The weights of a linear layer, or of a 1-D convolution. Load one with a `Reader`, and apply it with `linear`.

    weight: In the plain layout it is [outputs, taps * inputs], with the oldest tap first. A weight that is quantized,
        or packed for the CPU kernels, has another shape and dtype. The engine chooses the layout, so leave reading the
        weight to `linear`.
    bias: [outputs], or None.
    outputs: The number of output features. A packed or quantized weight may be padded beyond it.
    taps: The convolution's kernel size, which is 1 for a linear layer.
    dilation: The number of rows from one tap to the next.
    inputs: The number of input features, against which `linear` checks its input. None leaves that to the kernel.
    """

    weight: Tensor
    bias: Tensor | None
    outputs: int
    taps: int = 1
    dilation: int = 1
    inputs: int | None = None


def linear(x: Tensor, layer: Linear) -> Tensor:
    """Apply `layer` to `x`, with the kernel that fits the layout of its weight. Use it in place of `F.linear`.

    `x` is [length, inputs] or [batch, length, inputs]. The result is [..., length - (taps - 1) * dilation, outputs], in
    the dtype of `x`. A convolution adds no padding, so with one tap the length stays the same.
    """
    if layer.inputs not in (None, x.shape[-1]):  # a packed weight is padded, so it would accept some other widths
        raise ValueError(f"this layer takes {layer.inputs} inputs, and got {x.shape[-1]}")
    weight = layer.weight
    y: Tensor
    if is_packed(weight):
        multiply = torch.ops.omnirun.linear_cpu.default
        rows = x if x.dtype == torch.bfloat16 else x.float()
        y = multiply(rows.contiguous(), weight, format_of(weight), layer.outputs, layer.taps, layer.dilation)
        y = y if rows is x else y.to(x.dtype)
    elif layer.taps > 1 and x.is_cuda:
        signals = x if x.dim() == 3 else x[None]
        y = convolve(signals.to(weight.dtype), weight, layer.taps, layer.dilation)
        y = y.view(*x.shape[:-2], y.shape[1], layer.outputs).to(x.dtype)
    else:
        if layer.taps > 1:  # put each output's taps side by side: [..., length, taps * inputs]
            length = x.shape[-2] - (layer.taps - 1) * layer.dilation
            x = torch.cat([x.narrow(-2, tap * layer.dilation, length) for tap in range(layer.taps)], -1)
        # Flatten the batch here, or Inductor would make one small product for each request.
        rows = x.flatten(0, -2)
        if weight.dtype == torch.uint8:
            y = quantized_linear(rows, weight, layer.outputs)
        else:
            y = F.linear(rows.to(weight.dtype), weight)
        y = y.view(*x.shape[:-1], layer.outputs).to(x.dtype)
    return y if layer.bias is None else y + layer.bias
