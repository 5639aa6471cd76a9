"""Matrix products. A convolution over channels-last rows is the same product with several taps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.quantized import quantized_linear


class Linear(NamedTuple):
    # [outputs, taps * inputs], oldest tap first; or bytes, if quantized. Four dimensions: packed for the CPU kernels.
    weight: Tensor
    bias: Tensor | None  # [outputs]
    outputs: int
    taps: int = 1
    dilation: int = 1


def linear(x: Tensor, layer: Linear) -> Tensor:
    """[..., length, inputs] -> [..., length - (taps - 1) * dilation, outputs], in the dtype of `x`"""
    weight, packed = layer.weight, layer.weight.dim() == 4
    if weight.dtype == torch.uint8:
        multiply = torch.ops.omnirun.quantized_linear_cpu.default if packed else quantized_linear
        y: Tensor = multiply(x.flatten(0, -2).contiguous(), weight, layer.outputs).view(*x.shape[:-1], layer.outputs)
    elif packed:
        narrow = x.to(weight.dtype).contiguous()
        y = torch.ops.omnirun.linear_cpu.default(narrow, weight, layer.outputs, layer.taps, layer.dilation).to(x.dtype)
    else:
        if layer.taps > 1:
            length = x.shape[-2] - (layer.taps - 1) * layer.dilation
            x = torch.cat([x.narrow(-2, tap * layer.dilation, length) for tap in range(layer.taps)], -1)
        # Flattened here, or Inductor would make one small product for each request.
        y = F.linear(x.flatten(0, -2).to(weight.dtype), weight).view(*x.shape[:-1], layer.outputs).to(x.dtype)
    return y if layer.bias is None else y + layer.bias
