"""Matrix products. A convolution over channels-last rows is the same product with several taps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Linear(NamedTuple):
    weight: Tensor  # [outputs, taps * inputs], oldest tap first; or four dimensions, packed for the CPU kernel
    bias: Tensor | None  # [outputs]
    outputs: int
    taps: int = 1
    dilation: int = 1


def linear(x: Tensor, layer: Linear) -> Tensor:
    """[..., length, inputs] -> [..., length - (taps - 1) * dilation, outputs]"""
    if layer.weight.dim() == 4:
        y: Tensor = torch.ops.omnirun.linear_cpu.default(
            x.contiguous(), layer.weight, layer.outputs, layer.taps, layer.dilation
        )
        return y if layer.bias is None else y + layer.bias
    if layer.taps > 1:
        length = x.shape[-2] - (layer.taps - 1) * layer.dilation
        x = torch.cat([x.narrow(-2, tap * layer.dilation, length) for tap in range(layer.taps)], -1)
    return F.linear(x, layer.weight, layer.bias)
