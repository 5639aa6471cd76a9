"""Causal convolutions that stream: each keeps its last inputs for every slot. Signals are [batch, time, channels]."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels import PYTORCH, winograd
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.packing import format_of, is_packed
from omnirun.models.loading.reader import Reader


class Snake(NamedTuple):
    """The activation `x + gain * sin(frequency * x) ** 2`."""

    frequency: Tensor  # [channels]
    gain: Tensor


class Conv(NamedTuple):
    """A causal convolution. A transposed one runs as a plain one that gives `stride` time steps side by side."""

    snake: Snake | None  # applied first
    product: Linear
    bias: Tensor  # kept out of `product`, because Inductor cannot reshape a sum without fixing the number of frames
    inputs: int
    stride: int = 1
    dropped: int = 0  # at the start of an utterance, this many time steps of the input are replaced with zeros
    elu: bool = False  # whether ELU is applied first, in the place of `snake`
    winograd: bool = False  # whether the product's weight is transformed, so that only the CPU kernel can read it
    is_dot_product: bool = False  # whether it has one output, whose plain weight the CPU kernel reads

    @property
    def tail_length(self) -> int:
        return (self.product.taps - 1) * self.product.dilation

    @property
    def reach(self) -> int:
        """How many time steps back an input can affect an output, if only through rounding or as a NaN."""
        taps = winograd.POINTS if self.winograd else self.product.taps
        return (taps - 1) * self.product.dilation


class History(NamedTuple):
    """The streaming state for one call. Each convolution with more than one tap takes the next of the `tails`."""

    tails: Iterator[Tensor]  # [slots, time, channels]: each convolution's last inputs, in the order they run
    slots: Tensor  # [batch]
    continued: Tensor  # [batch]; false at the start of an utterance, where the past is silence
    frames: int  # that the call decodes for each request


def run_conv(x: Tensor, conv: Conv, history: History, residual: Tensor | None = None) -> Tensor:
    """[batch, time, inputs] -> [batch, time * stride, outputs], to which `residual` is added."""
    if conv.is_dot_product or is_packed(conv.product.weight):
        return _run_fused(x, conv, history, residual)
    batch, time, _ = x.shape
    if conv.elu:
        x = F.elu(x)
    elif conv.snake is not None:
        x = x + conv.snake.gain * (x * conv.snake.frequency).sin().square()
    if conv.dropped:
        keep = history.continued[:, None] | (torch.arange(time, device=x.device) >= conv.dropped)  # [batch, time]
        x = torch.where(keep[..., None], x, 0)
    x = x.to(conv.product.weight.dtype)
    if conv.tail_length:
        x = prepend_tail(x, history)
    y = linear(x, conv.product).view(batch, time * conv.stride, len(conv.bias)) + conv.bias
    return y if residual is None else residual + y


def prepend_tail(x: Tensor, history: History) -> Tensor:
    """Put the next tail in front of `x`, and keep the end of the result as the new tail."""
    tail = next(history.tails)
    past = torch.where(history.continued[:, None, None], tail[history.slots], 0)
    joined = torch.cat([past.to(x.dtype), x], 1)
    tail[history.slots] = joined.narrow(1, x.shape[1], tail.shape[1]).float()
    return joined


def _run_fused(x: Tensor, conv: Conv, history: History, residual: Tensor | None) -> Tensor:
    """All of `run_conv` in one CPU kernel."""
    frequency, gain = conv.snake or (None, None)
    product = conv.product
    y: Tensor = torch.ops.omnirun.conv_cpu.default(
        x=x.contiguous(),
        frequency=frequency,
        gain=gain,
        elu=conv.elu,
        tails=next(history.tails) if conv.tail_length else None,
        slots=history.slots.contiguous(),
        continued=history.continued,
        dropped=conv.dropped,
        weight=product.weight,
        format=format_of(product.weight),
        taps=product.taps,
        dilation=product.dilation,
        stride=conv.stride,
        bias=conv.bias,
        residual=residual,
        transforms=winograd.transforms() if conv.winograd else None,
        frames=history.frames,
    )
    return y


def load_conv(
    reader: Reader, outputs: int, inputs: int, taps: int, dilation: int = 1, snake: Snake | None = None
) -> Conv:
    """The `nn.Conv1d` under `conv`."""
    read = reader.deferred("conv.weight", outputs, inputs, taps)
    shape = outputs, taps * inputs
    product = reader.layer("conv", shape, lambda: read().transpose(1, 2).reshape(shape), None, taps, dilation)
    return Conv(snake, product, reader.tensor("conv.bias", outputs), inputs)


def load_last_conv(reader: Reader, inputs: int, taps: int, snake: Snake | None = None) -> Conv:
    """Like `load_conv` with one output, the waveform. The CPU kernel reads that weight as plain float32."""
    if not reader.backend.kernels.fuses:
        return load_conv(reader, 1, inputs, taps, snake=snake)
    plain = reader.with_backend(kernels=PYTORCH, matrix_dtype=None, quantizer=None, weight_cache=None)
    return load_conv(plain, 1, inputs, taps, snake=snake)._replace(is_dot_product=True)


def load_long_conv(reader: Reader, outputs: int, inputs: int, dilation: int, snake: Snake | None) -> Conv:
    """Like `load_conv` with seven taps, for a signal that has many time steps in a frame.

    Arithmetic then costs more than reading the weights, so the CPU kernel trades larger weights for fewer products.
    """
    if not reader.backend.kernels.fuses:
        return load_conv(reader, outputs, inputs, winograd.TAPS, dilation, snake)
    read = reader.deferred("conv.weight", outputs, inputs, winograd.TAPS)
    if reader.backend.matrix_dtype != torch.int16:
        # The transforms magnify rounding errors tenfold, which bfloat16 and 8 bits cannot afford.
        reader = reader.with_backend(matrix_dtype=None, quantizer=None)
    shape = outputs, winograd.POINTS * winograd.padded(inputs)
    product = reader.layer("conv", shape, lambda: winograd.transform_weight(read()), None, winograd.TAPS, dilation)
    return Conv(snake, product._replace(inputs=inputs), reader.tensor("conv.bias", outputs), inputs, winograd=True)


def load_transposed(reader: Reader, outputs: int, inputs: int, taps: int, stride: int, snake: Snake | None) -> Conv:
    """The `nn.ConvTranspose1d` under `conv`, whose kernel size is `taps * stride`."""
    read = reader.deferred("conv.weight", inputs, outputs, taps * stride)
    shape = stride * outputs, taps * inputs

    def matrix() -> Tensor:
        # The kernel's first `stride` columns act on the current time step, and the next ones on the step before.
        return torch.unflatten(read(), 2, (taps, stride)).flip(2).permute(3, 1, 2, 0).reshape(shape)

    product = reader.layer("conv", shape, matrix, None, taps)
    return Conv(snake, product, reader.tensor("conv.bias", outputs), inputs, stride)
