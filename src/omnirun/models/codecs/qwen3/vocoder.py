"""The codec's convolutions, from latent frames up to samples. Signals are [batch, time, channels]."""

import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels.linear import Linear, linear
from omnirun.models.codecs.qwen3.spec import VocoderSpec
from omnirun.models.loading.backend import PerSlot, Rows
from omnirun.models.loading.weights import Reader

_TAPS = 7
_DILATIONS = (1, 3, 9)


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
    stride: int
    dropped: int = 0  # at the start of an utterance, this many time steps of the input are replaced with zeros


class ConvNeXt(NamedTuple):
    upsample: Conv
    depthwise: Tensor  # [taps, channels]
    depthwise_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    expand: Linear
    contract: Linear
    gamma: Tensor


class Block(NamedTuple):
    upsample: Conv
    units: tuple[tuple[Conv, Conv], ...]  # residual units: a dilated convolution, then a pointwise one


class Vocoder(NamedTuple):
    stages: tuple[ConvNeXt, ...]
    first: Conv
    blocks: tuple[Block, ...]
    last: Conv


class History(NamedTuple):
    """The streaming state for one call. Each convolution with more than one tap takes the next of the `tails`."""

    tails: Iterator[Tensor]  # [slots, time, channels]: each convolution's last inputs, in the order they run
    slots: Tensor  # [batch]
    continued: Tensor  # [batch]; false at the start of an utterance, where the past is silence


def run_vocoder(
    x: Annotated[Tensor, "rows", "frames"], vocoder: Vocoder, tails: tuple[PerSlot, ...], slots: Rows, continued: Rows
) -> tuple[Tensor]:
    """Latent frames [batch, frames, channels] -> samples [batch, samples]. Updates the `tails` of the `slots`."""
    history = History(iter(tails), slots, continued)
    for stage in vocoder.stages:
        x = run_conv(x, stage.upsample, history)
        extended = _prepend_tail(x, history)
        y = stage.depthwise_bias
        for tap in range(_TAPS):  # the depthwise convolution
            y = y + extended.narrow(1, tap, x.shape[1]) * stage.depthwise[tap]
        y = F.layer_norm(y, y.shape[-1:], stage.norm_weight, stage.norm_bias, 1e-6)
        y = F.gelu(linear(y, stage.expand))
        y = linear(y, stage.contract)
        x = x + stage.gamma * y
    x = run_conv(x, vocoder.first, history)
    for block in vocoder.blocks:
        x = run_conv(x, block.upsample, history)
        for dilated, pointwise in block.units:
            x = x + run_conv(run_conv(x, dilated, history), pointwise, history)
    samples = run_conv(x, vocoder.last, history)[..., 0]
    return (samples.clamp(-1, 1),)


def run_conv(x: Tensor, conv: Conv, history: History) -> Tensor:
    """[batch, time, inputs] -> [batch, time * stride, outputs]"""
    batch, time, _ = x.shape
    if conv.snake is not None:
        x = x + conv.snake.gain * (x * conv.snake.frequency).sin().square()
    if conv.dropped:
        keep = history.continued[:, None] | (torch.arange(time, device=x.device) >= conv.dropped)  # [batch, time]
        x = torch.where(keep[..., None], x, 0)
    x = x.to(conv.product.weight.dtype)
    if conv.product.taps > 1:
        x = _prepend_tail(x, history)
    return linear(x, conv.product).view(batch, time * conv.stride, len(conv.bias)) + conv.bias


def _prepend_tail(x: Tensor, history: History) -> Tensor:
    """Put the next tail in front of `x`, and keep the end of the result as the new tail."""
    tail = next(history.tails)
    past = torch.where(history.continued[:, None, None], tail[history.slots], 0)
    joined = torch.cat([past.to(x.dtype), x], 1)
    tail[history.slots] = joined.narrow(1, x.shape[1], tail.shape[1]).float()
    return joined


def new_tails(vocoder: Vocoder, slots: int) -> tuple[Tensor, ...]:
    """The vocoder's streaming state: a tail of zeros [slots, time, channels] for each convolution that needs one."""
    shapes = [(_TAPS - 1, len(stage.gamma)) for stage in vocoder.stages]
    shapes += [(_tail_length(conv), conv.inputs) for conv in _convs_with_tails(vocoder)]
    return tuple(vocoder.first.bias.new_zeros(slots, time, channels) for time, channels in shapes)


def reach(vocoder: Vocoder) -> int:
    """The receptive field: how many frames back a sample can depend on."""
    frames = 0.0
    steps_per_frame = 1
    for stage in vocoder.stages:
        steps_per_frame *= stage.upsample.stride
        frames += (_TAPS - 1) / steps_per_frame
    for conv in _convs_with_tails(vocoder):
        frames += _tail_length(conv) / steps_per_frame
        steps_per_frame *= conv.stride
    return math.ceil(frames)


def _tail_length(conv: Conv) -> int:
    return (conv.product.taps - 1) * conv.product.dilation


def _convs_with_tails(vocoder: Vocoder) -> Iterator[Conv]:
    yield vocoder.first
    for block in vocoder.blocks:
        yield block.upsample
        for dilated, _ in block.units:
            yield dilated
    yield vocoder.last


def load_vocoder(spec: VocoderSpec, reader: Reader, channels: int, *, trims: bool = False) -> Vocoder:
    """Load a vocoder for latent frames of `channels` values.

    `trims` is for a model whose reference code drops what each block makes of its first input time step. Here those
    outputs stay, so that shapes are whole frames. Later layers see zeros in their place, and the caller cuts off the
    first `last.dropped` samples.
    """
    ratios = spec.upsampling_ratios
    rates = spec.upsample_rates
    width = spec.decoder_dim
    blocks = []
    dropped = 0  # in time steps of the current block's output
    for i, stride in enumerate(rates):
        if trims:
            dropped = (dropped + 1) * stride
        blocks.append(_load_block(reader / f"decoder.{i + 1}.block", width >> i, stride, dropped))
    if dropped > math.prod(ratios + rates):
        raise ConfigError("config.json's upsampling_ratios would trim more than a frame, which is not supported.")
    last_width = width >> len(rates)  # each block halves the channels
    last_snake = _load_snake(reader / f"decoder.{len(rates) + 1}", last_width)
    stages = tuple(_load_stage(reader / f"upsample.{i}", channels, ratio) for i, ratio in enumerate(ratios))
    first = load_conv(reader / "decoder.0", width, channels, _TAPS)
    last = load_conv(reader / f"decoder.{len(rates) + 2}", 1, last_width, _TAPS, snake=last_snake)
    return Vocoder(stages, first, tuple(blocks), last._replace(dropped=dropped))


def load_conv(
    reader: Reader, outputs: int, inputs: int, taps: int, dilation: int = 1, snake: Snake | None = None
) -> Conv:
    stored = reader.stored("conv.weight", outputs, inputs, taps)
    shape = outputs, taps * inputs
    product = reader.layer("conv", shape, lambda: stored.transpose(1, 2).reshape(shape), None, taps, dilation)
    return Conv(snake, product, reader.tensor("conv.bias", outputs), inputs, 1)


def _load_transposed(reader: Reader, outputs: int, inputs: int, taps: int, stride: int, snake: Snake | None) -> Conv:
    # The kernel's first `stride` columns act on the current time step, and the next ones on the step before.
    stored = reader.stored("conv.weight", inputs, outputs, taps * stride).unflatten(2, (taps, stride))
    shape = stride * outputs, taps * inputs
    product = reader.layer("conv", shape, lambda: stored.flip(2).permute(3, 1, 2, 0).reshape(shape), None, taps)
    return Conv(snake, product, reader.tensor("conv.bias", outputs), inputs, stride)


def _load_snake(reader: Reader, channels: int) -> Snake:
    alpha = reader.tensor("alpha", channels).exp()
    beta = reader.tensor("beta", channels).exp()
    return Snake(frequency=alpha, gain=1 / (beta + 1e-9))


def _load_stage(reader: Reader, channels: int, stride: int) -> ConvNeXt:
    block = reader / "1"
    return ConvNeXt(
        upsample=_load_transposed(reader / "0", channels, channels, 1, stride, None),
        depthwise=block.tensor("dwconv.conv.weight", channels, 1, _TAPS)[:, 0].T.contiguous(),
        depthwise_bias=block.tensor("dwconv.conv.bias", channels),
        norm_weight=block.tensor("norm.weight", channels),
        norm_bias=block.tensor("norm.bias", channels),
        expand=(block / "pwconv1").linear(4 * channels, channels, bias=True),
        contract=(block / "pwconv2").linear(channels, 4 * channels, bias=True),
        gamma=block.tensor("gamma", channels),
    )


def _load_block(reader: Reader, inputs: int, stride: int, dropped: int) -> Block:
    width = inputs // 2
    units = []
    for index, dilation in enumerate(_DILATIONS, start=2):
        unit = reader / str(index)
        dilated = load_conv(unit / "conv1", width, width, _TAPS, dilation, snake=_load_snake(unit / "act1", width))
        pointwise = load_conv(unit / "conv2", width, width, 1, snake=_load_snake(unit / "act2", width))
        units.append((dilated._replace(dropped=dropped), pointwise))
    snake = _load_snake(reader / "0", inputs)
    upsample = _load_transposed(reader / "1", width, inputs, taps=2, stride=stride, snake=snake)
    return Block(upsample, tuple(units))
