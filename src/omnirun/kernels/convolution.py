"""A GPU's convolution over channels-last rows. It copies its input once at most, and a plain product once a tap.

The compiler sees it as one op. It would otherwise choose layouts by sizes that are left open, or keep each tap's
product in a buffer of its own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.registry import define_op


def convolve_in_pytorch(x: Tensor, weight: Tensor, taps: int, dilation: int) -> Tensor:
    """`x` is [batch, time, inputs] and `weight` is [outputs, taps * inputs], in one dtype. There is no padding."""
    weight = weight.unflatten(1, (taps, -1))  # [outputs, taps, inputs]
    if x.dtype == torch.float32:  # cuDNN would round the inputs to TF32, unless a global flag were changed
        return _add_taps(x, weight, dilation)
    return _convolve_as_image(x, weight, dilation)


def _convolve_as_image(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """One call of cuDNN, which adds all taps in float32 and rounds once.

    Both tensors are channels-last images already, so nothing is transposed in memory. Time is folded into lines of
    `dilation` steps, which puts an output's taps below each other. Told of the dilation instead, cuDNN takes hundreds
    of times as long for some batch sizes.
    """
    batch, time, inputs = x.shape
    length = time - (weight.shape[1] - 1) * dilation
    if time % dilation:
        x = F.pad(x, (0, 0, 0, -time % dilation))
    if dilation == 1:  # One long line is quicker than many lines of one step.
        image = x[:, None].permute(0, 3, 1, 2)  # [batch, inputs, 1, time]
        kernel = weight[:, None].permute(0, 3, 1, 2)  # [outputs, inputs, 1, taps]
    else:
        image = x.reshape(batch, -1, dilation, inputs).permute(0, 3, 1, 2)  # [batch, inputs, lines, dilation]
        kernel = weight[:, :, None].permute(0, 3, 1, 2)  # [outputs, inputs, taps, 1]
    y = F.conv2d(image, kernel).permute(0, 2, 3, 1).flatten(1, 2)
    return y[:, :length].contiguous()


def _add_taps(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """One product for each tap, over a shifted view of `x`. In 16 bits this would round the sum after every tap."""
    taps = weight.shape[1]
    length = x.shape[1] - (taps - 1) * dilation
    matrices = weight.permute(1, 2, 0)[:, None].expand(-1, len(x), -1, -1)  # [taps, batch, inputs, outputs]
    y = torch.bmm(x[:, :length], matrices[0])
    for tap in range(1, taps):
        y.baddbmm_(x.narrow(1, tap * dilation, length), matrices[tap])
    return y


def _convolve_shape(x: Tensor, weight: Tensor, taps: int, dilation: int) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] - (taps - 1) * dilation, weight.shape[0])


convolve = define_op(
    "convolve(Tensor x, Tensor weight, int taps, int dilation) -> Tensor", _convolve_shape, convolve_in_pytorch
)
