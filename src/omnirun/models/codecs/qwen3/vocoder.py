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
    frequency: Tensor  # [channels]
    gain: Tensor


class Conv(NamedTuple):
    """A causal convolution. A transposed one is a plain one that yields `stride` output rows side by side."""

    snake: Snake | None  # applied first
    product: Linear
    bias: Tensor  # apart from the product: Inductor cannot reshape a sum without fixing the number of frames
    inputs: int
    stride: int
    dropped: int = 0  # its first input rows of an utterance, which stand for silence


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
    units: tuple[tuple[Conv, Conv], ...]


class Vocoder(NamedTuple):
    stages: tuple[ConvNeXt, ...]
    first: Conv
    blocks: tuple[Block, ...]
    last: Conv


class History(NamedTuple):
    tails: Iterator[Tensor]  # [slots, rows, channels]: each convolution's last inputs, in the order they run
    slots: Tensor  # [batch]
    continued: Tensor  # [batch]; false at the start of an utterance, where the past is silence


def run_vocoder(
    x: Annotated[Tensor, "rows", "frames"], vocoder: Vocoder, tails: tuple[PerSlot, ...], slots: Rows, continued: Rows
) -> tuple[Tensor]:
    history = History(iter(tails), slots, continued)
    for stage in vocoder.stages:
        x = run_conv(x, stage.upsample, history)
        past = _extend(x, history)
        y = stage.depthwise_bias
        for tap in range(_TAPS):
            y = y + past.narrow(1, tap, x.shape[1]) * stage.depthwise[tap]
        y = F.layer_norm(y, y.shape[-1:], stage.norm_weight, stage.norm_bias, 1e-6)
        x = x + stage.gamma * linear(F.gelu(linear(y, stage.expand)), stage.contract)
    x = run_conv(x, vocoder.first, history)
    for block in vocoder.blocks:
        x = run_conv(x, block.upsample, history)
        for wide, pointwise in block.units:
            x = x + run_conv(run_conv(x, wide, history), pointwise, history)
    return (run_conv(x, vocoder.last, history)[..., 0].clamp(-1, 1),)


def run_conv(x: Tensor, conv: Conv, history: History) -> Tensor:
    batch, time, _ = x.shape
    if conv.snake is not None:
        x = x + conv.snake.gain * (x * conv.snake.frequency).sin().square()
    if conv.dropped:
        x = torch.where(
            (history.continued[:, None] | (torch.arange(time, device=x.device) >= conv.dropped))[..., None], x, 0
        )
    x = x.to(conv.product.weight.dtype)
    if conv.product.taps > 1:
        x = _extend(x, history)
    return linear(x, conv.product).view(batch, time * conv.stride, len(conv.bias)) + conv.bias


def _extend(x: Tensor, history: History) -> Tensor:
    """Put the next tail in front of `x`, and keep the end of the result as the new tail."""
    tail = next(history.tails)
    joined = torch.cat([torch.where(history.continued[:, None, None], tail[history.slots], 0).to(x.dtype), x], 1)
    tail[history.slots] = joined.narrow(1, x.shape[1], tail.shape[1]).float()
    return joined


def new_tails(vocoder: Vocoder, slots: int) -> tuple[Tensor, ...]:
    shapes = [(_TAPS - 1, len(stage.gamma)) for stage in vocoder.stages]
    shapes += [((c.product.taps - 1) * c.product.dilation, c.inputs) for c in _convs_with_tails(vocoder)]
    return tuple(vocoder.first.bias.new_zeros(slots, *shape) for shape in shapes)


def reach(vocoder: Vocoder) -> int:
    """How many frames back a sample can depend on."""
    frames, rows_per_frame = 0.0, 1
    for stage in vocoder.stages:
        rows_per_frame *= stage.upsample.stride
        frames += (_TAPS - 1) / rows_per_frame
    for conv in _convs_with_tails(vocoder):
        frames += (conv.product.taps - 1) * conv.product.dilation / rows_per_frame
        rows_per_frame *= conv.stride
    return math.ceil(frames)


def _convs_with_tails(vocoder: Vocoder) -> Iterator[Conv]:
    yield vocoder.first
    for block in vocoder.blocks:
        yield from (block.upsample, *(wide for wide, _ in block.units))
    yield vocoder.last


def load_vocoder(spec: VocoderSpec, reader: Reader, channels: int, *, trims: bool = False) -> Vocoder:
    """One that `trims` drops the output of each block's first input row.

    Here those rows stay, so that shapes are whole frames. Later layers see zeros, and the caller cuts the samples off.
    """
    ratios, rates, width = spec.upsampling_ratios, spec.upsample_rates, spec.decoder_dim
    blocks, dropped = [], 0
    for i, stride in enumerate(rates):
        dropped = (dropped + trims) * stride
        blocks.append(_load_block(reader / f"decoder.{i + 1}.block", width >> i, stride, dropped))
    if dropped > math.prod(ratios + rates):
        raise ConfigError("config.json's upsampling_ratios would trim more than a frame, which is not supported.")
    end = width >> len(rates)
    snake = _load_snake(reader / f"decoder.{len(rates) + 1}", end)
    return Vocoder(
        stages=tuple(_load_stage(reader / f"upsample.{i}", channels, n) for i, n in enumerate(ratios)),
        first=load_conv(reader / "decoder.0", width, channels, _TAPS),
        blocks=tuple(blocks),
        last=load_conv(reader / f"decoder.{len(rates) + 2}", 1, end, _TAPS, snake=snake)._replace(dropped=dropped),
    )


def load_conv(
    reader: Reader, outputs: int, inputs: int, taps: int, dilation: int = 1, snake: Snake | None = None
) -> Conv:
    stored = reader.stored("conv.weight", outputs, inputs, taps)
    shape = outputs, taps * inputs
    product = reader.layer("conv", shape, lambda: stored.transpose(1, 2).reshape(shape), None, taps, dilation)
    return Conv(snake, product, reader.tensor("conv.bias", outputs), inputs, 1)


def _load_transposed(reader: Reader, outputs: int, inputs: int, taps: int, stride: int, snake: Snake | None) -> Conv:
    # The kernel's first `stride` columns act on the current input row, and the next ones on the row before.
    stored = reader.stored("conv.weight", inputs, outputs, taps * stride).unflatten(2, (taps, stride))
    shape = stride * outputs, taps * inputs
    product = reader.layer("conv", shape, lambda: stored.flip(2).permute(3, 1, 2, 0).reshape(shape), None, taps)
    return Conv(snake, product, reader.tensor("conv.bias", outputs), inputs, stride)


def _load_snake(reader: Reader, channels: int) -> Snake:
    return Snake(reader.tensor("alpha", channels).exp(), 1 / (reader.tensor("beta", channels).exp() + 1e-9))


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
    size = inputs // 2
    units = []
    for index, dilation in enumerate(_DILATIONS, start=2):
        unit = reader / str(index)
        wide = load_conv(unit / "conv1", size, size, _TAPS, dilation, _load_snake(unit / "act1", size))
        units.append(
            (
                wide._replace(dropped=dropped),
                load_conv(unit / "conv2", size, size, 1, snake=_load_snake(unit / "act2", size)),
            )
        )
    return Block(
        _load_transposed(reader / "1", size, inputs, 2, stride, _load_snake(reader / "0", inputs)), tuple(units)
    )
