"""SNAC's config and the weights of its decoder."""

import math
from typing import Annotated, NamedTuple

import attrs
import torch
from msgspec import Meta
from torch import Tensor

from omnirun.models import Linear, Reader

TAPS = 7
DILATIONS = (1, 3, 9)

Positive = Annotated[int, Meta(ge=1)]


@attrs.frozen(kw_only=True)
class SnacSpec:
    """config.json. The defaults are those of the `snac` package."""

    sampling_rate: Positive
    encoder_dim: Positive
    encoder_rates: tuple[Positive, ...]
    decoder_dim: Positive
    decoder_rates: tuple[Positive, ...]
    vq_strides: tuple[Positive, ...]  # for each level of codes, the latent time steps that one code covers
    latent_dim: Positive | None = None
    attn_window_size: int | None = 32
    codebook_size: Positive = 4096
    codebook_dim: Positive = 8
    noise: bool = True
    depthwise: bool = True


class Depthwise(NamedTuple):
    weight: Tensor  # [taps, channels]
    bias: Tensor
    dilation: int


class Unit(NamedTuple):
    """A residual unit. Each `alpha` [channels] is that of the Snake activation before the layer."""

    depthwise_alpha: Tensor
    depthwise: Depthwise
    pointwise_alpha: Tensor
    pointwise: Linear


class Block(NamedTuple):
    alpha: Tensor
    upsample: Linear  # a transposed convolution, as a plain one with two taps that gives `stride` steps side by side
    bias: Tensor
    stride: int
    noise: Linear | None  # gives the strength of the noise in each channel
    units: tuple[Unit, ...]

    @property
    def padding(self) -> int:
        """The time steps that the transposed convolution cuts off its start."""
        return math.ceil(self.stride / 2)


class SnacDecoder(NamedTuple):
    codebooks: tuple[Tensor, ...]  # [codes, dim] for each level
    strides: tuple[int, ...]
    merge: Linear  # from all levels' vectors, side by side
    first: Depthwise
    widen: Linear
    blocks: tuple[Block, ...]
    last_alpha: Tensor
    last: Linear


def load_snac(spec: SnacSpec, reader: Reader) -> SnacDecoder:
    latent = spec.latent_dim or spec.encoder_dim << len(spec.encoder_rates)
    levels = [reader / f"quantizer.quantizers.{i}" for i in range(len(spec.vq_strides))]
    merge = torch.cat([_weight(level / "out_proj", latent, spec.codebook_dim, 1)[..., 0] for level in levels], 1)
    merge_bias = torch.stack([level.tensor("out_proj.bias", latent) for level in levels]).sum(0)

    layers = reader / "decoder.model"
    depth = len(spec.decoder_rates)
    last_width = spec.decoder_dim >> depth  # each block halves the channels
    return SnacDecoder(
        codebooks=tuple(level.tensor("codebook.weight", spec.codebook_size, spec.codebook_dim) for level in levels),
        strides=spec.vq_strides,
        merge=reader.layer("quantizer.out_proj", (latent, merge.shape[1]), lambda: merge, merge_bias),
        first=_load_depthwise(layers / "0", latent, dilation=1),
        widen=_load_conv(layers / "1", spec.decoder_dim, latent),
        blocks=tuple(
            _load_block(layers / f"{i + 2}.block", spec.decoder_dim >> i, stride, spec.noise)
            for i, stride in enumerate(spec.decoder_rates)
        ),
        last_alpha=_load_alpha(layers / str(depth + 2), last_width),
        last=_load_conv(layers / str(depth + 3), 1, last_width, TAPS),
    )


def _load_block(reader: Reader, inputs: int, stride: int, has_noise: bool) -> Block:
    width = inputs // 2
    # The kernel's first `stride` columns act on the current time step, and the others on the step before.
    kernel = _weight(reader / "1", inputs, width, 2 * stride).unflatten(2, (2, stride))
    shape = stride * width, 2 * inputs
    first_unit = 3 if has_noise else 2
    return Block(
        alpha=_load_alpha(reader / "0", inputs),
        upsample=reader.layer("1", shape, lambda: kernel.flip(2).permute(3, 1, 2, 0).reshape(shape), taps=2),
        bias=reader.tensor("1.bias", width),
        stride=stride,
        noise=_load_conv(reader / "2.linear", width, width, has_bias=False) if has_noise else None,
        units=tuple(
            _load_unit(reader / f"{first_unit + i}.block", width, dilation) for i, dilation in enumerate(DILATIONS)
        ),
    )


def _load_unit(reader: Reader, width: int, dilation: int) -> Unit:
    return Unit(
        depthwise_alpha=_load_alpha(reader / "0", width),
        depthwise=_load_depthwise(reader / "1", width, dilation),
        pointwise_alpha=_load_alpha(reader / "2", width),
        pointwise=_load_conv(reader / "3", width, width),
    )


def _load_alpha(reader: Reader, channels: int) -> Tensor:
    return reader.tensor("alpha", 1, channels, 1).flatten()


def _load_depthwise(reader: Reader, channels: int, dilation: int) -> Depthwise:
    weight = _weight(reader, channels, 1, TAPS)[:, 0].T.contiguous()
    return Depthwise(weight, reader.tensor("bias", channels), dilation)


def _load_conv(reader: Reader, outputs: int, inputs: int, taps: int = 1, *, has_bias: bool = True) -> Linear:
    weight = _weight(reader, outputs, inputs, taps)
    bias = reader.tensor("bias", outputs) if has_bias else None
    return reader.layer("weight", (outputs, taps * inputs), lambda: weight.transpose(1, 2).flatten(1), bias, taps)


def _weight(reader: Reader, *shape: int) -> Tensor:
    """A convolution's weight, from the length and the direction in which weight normalization saves it."""
    if f"{reader.prefix}weight_g" in reader.weights:  # as torch named them before 2.1
        length_name, direction_name = "weight_g", "weight_v"
    else:
        length_name, direction_name = "parametrizations.weight.original0", "parametrizations.weight.original1"
    direction = reader.tensor(direction_name, *shape)
    length = reader.tensor(length_name, shape[0], 1, 1)
    return direction * (length / direction.square().sum((1, 2), keepdim=True).sqrt())
