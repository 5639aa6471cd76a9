"""The codec's convolutions, from latent frames up to samples. Signals are [batch, time, channels]."""

import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.packing import is_packed
from omnirun.models.codecs.qwen3.spec import VocoderSpec
from omnirun.models.layers.conv import (
    Conv,
    History,
    Snake,
    load_conv,
    load_last_conv,
    load_long_conv,
    load_transposed,
    prepend_tail,
    run_conv,
)
from omnirun.models.loading.backend import PerSlot, Rows
from omnirun.models.loading.reader import Reader

_TAPS = 7
_DILATIONS = (1, 3, 9)
_CACHED_FRAMES = 8
_WIDE_LATENTS = 256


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


class Bounds(NamedTuple):
    """The most that any call holds. Inductor gives a GPU kernel 32-bit indices only if it can prove that they fit."""

    slots: int
    frames: int


def run_vocoder(
    x: Annotated[Tensor, "rows", "frames"],
    vocoder: Vocoder,
    tails: tuple[PerSlot, ...],
    slots: Rows,
    continued: Rows,
    bounds: Bounds | None,
) -> tuple[Tensor]:
    """Latent frames [batch, frames, channels] -> samples [batch, samples]. Updates the `tails` of the `slots`."""
    if bounds is not None:
        torch._check(x.shape[1] <= bounds.frames)
        for tensor in x, slots, continued, *tails:
            torch._check(tensor.shape[0] <= bounds.slots)
    history = History(iter(tails), slots, continued, frames=x.shape[1])
    for stage in vocoder.stages:
        x = run_conv(x, stage.upsample, history)
        extended = prepend_tail(x, history)
        y = stage.depthwise_bias
        for tap in range(_TAPS):  # the depthwise convolution
            y = y + extended.narrow(1, tap, x.shape[1]) * stage.depthwise[tap]
        y = F.layer_norm(y, y.shape[-1:], stage.norm_weight, stage.norm_bias, 1e-6)
        y = F.gelu(linear(y, stage.expand))
        y = linear(y, stage.contract)
        x = x + stage.gamma * y
    x = run_conv(x, vocoder.first, history)
    first, *rest = vocoder.blocks
    x = _run_block(x, first, history)
    if not is_packed(vocoder.last.product.weight):
        return (_run_to_samples(x, rest, vocoder.last, history),)
    # From here on, the signal is larger than the weights. A few sequences at a time stay in the CPU's cache.
    size = max(_CACHED_FRAMES // history.frames, 1)
    later_tails = list(history.tails)
    pieces = []
    for piece, own_slots, own_continued in zip(x.split(size), slots.split(size), continued.split(size), strict=True):
        own_history = History(iter(later_tails), own_slots, own_continued, history.frames)
        pieces.append(_run_to_samples(piece, rest, vocoder.last, own_history))
    return (torch.cat(pieces),)


def _run_block(x: Tensor, block: Block, history: History) -> Tensor:
    x = run_conv(x, block.upsample, history)
    for dilated, pointwise in block.units:
        x = run_conv(run_conv(x, dilated, history), pointwise, history, residual=x)
    return x


def _run_to_samples(x: Tensor, blocks: list[Block], last: Conv, history: History) -> Tensor:
    for block in blocks:
        x = _run_block(x, block, history)
    return run_conv(x, last, history)[..., 0].clamp(-1, 1)


def new_tails(vocoder: Vocoder, slots: int) -> tuple[Tensor, ...]:
    """The vocoder's streaming state: a tail of zeros [slots, time, channels] for each convolution that needs one."""
    shapes = [(_TAPS - 1, len(stage.gamma)) for stage in vocoder.stages]
    shapes += [(conv.tail_length, conv.inputs) for conv in _convs_with_tails(vocoder)]
    return tuple(vocoder.first.bias.new_zeros(slots, time, channels) for time, channels in shapes)


def reach(vocoder: Vocoder) -> int:
    """The receptive field: how many frames back a sample can depend on."""
    frames = 0.0
    steps_per_frame = 1
    for stage in vocoder.stages:
        steps_per_frame *= stage.upsample.stride
        frames += (_TAPS - 1) / steps_per_frame
    for conv in _convs_with_tails(vocoder):
        frames += conv.reach / steps_per_frame
        steps_per_frame *= conv.stride
    return math.ceil(frames)


def _convs_with_tails(vocoder: Vocoder) -> Iterator[Conv]:
    yield vocoder.first
    for block in vocoder.blocks:
        yield block.upsample
        for dilated, _ in block.units:
            yield dilated
    yield vocoder.last


def for_latents(reader: Reader, channels: int) -> Reader:
    """The reader for layers that run on latent frames of so many channels.

    Narrow ones take next to no time, so they stay exact. In integers, one large channel would coarsen its neighbours.
    """
    if channels >= _WIDE_LATENTS or reader.backend.matrix_dtype != torch.int16:
        return reader
    return reader.with_backend(matrix_dtype=None)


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
    latent_reader = for_latents(reader, channels)
    stages = tuple(_load_stage(latent_reader / f"upsample.{i}", channels, ratio) for i, ratio in enumerate(ratios))
    first = load_conv(reader / "decoder.0", width, channels, _TAPS)
    last = load_last_conv(reader / f"decoder.{len(rates) + 2}", last_width, _TAPS, last_snake)
    return Vocoder(stages, first, tuple(blocks), last._replace(dropped=dropped))


def _load_snake(reader: Reader, channels: int) -> Snake:
    alpha = reader.tensor("alpha", channels).exp()
    beta = reader.tensor("beta", channels).exp()
    return Snake(frequency=alpha, gain=1 / (beta + 1e-9))


def _load_stage(reader: Reader, channels: int, stride: int) -> ConvNeXt:
    block = reader / "1"
    return ConvNeXt(
        upsample=load_transposed(reader / "0", channels, channels, 1, stride, None),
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
        dilated = load_long_conv(unit / "conv1", width, width, dilation, snake=_load_snake(unit / "act1", width))
        pointwise = load_conv(unit / "conv2", width, width, 1, snake=_load_snake(unit / "act2", width))
        units.append((dilated._replace(dropped=dropped), pointwise))
    snake = _load_snake(reader / "0", inputs)
    upsample = load_transposed(reader / "1", width, inputs, taps=2, stride=stride, snake=snake)
    return Block(upsample, tuple(units))
