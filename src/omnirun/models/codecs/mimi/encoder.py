"""Mimi's encoder, with which Qwen3-TTS and CSM clone. It turns a recording into frames of codes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.models.codecs.mimi.spec import MIMI_STRIDE, MimiLayersSpec, MimiSpec
from omnirun.models.codecs.mimi.transformer import after_attention, before_attention, load_layers
from omnirun.models.layers.rope import rope_table
from omnirun.models.loading.reader import Reader

Layer = Callable[[Tensor], Tensor]

QUERIES_AT_ONCE = 2048  # the mask of a whole recording could take gigabytes


class LatentEncoder:
    """Mimi's layers up to the quantizer. A frame has `stride` time steps, and becomes `latent_dim` numbers."""

    def __init__(self, spec: MimiLayersSpec, reader: Reader, convs_name: str, stride: int, latent_dim: int) -> None:
        self._spec = spec
        self._stride = stride
        self._convs = _load_convs(spec, reader / convs_name)
        # The slightest rounding can change which code is nearest, so the scales stay where the makers have them.
        self._layers = load_layers(spec, reader / "encoder_transformer", fold_scales=False)
        self._downsample = reader.tensor("downsample.conv.weight", latent_dim, spec.hidden_size, 2 * stride)

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [frames, latent_dim]. A partial frame at the end is padded to a whole one."""
        spec = self._spec
        x = samples[None]  # [channels, time]
        for conv in self._convs:
            x = conv(x)

        x = x.T  # [time, width]
        rope = rope_table(spec.rope_parameters, spec.rope_theta, spec.head_dim, len(x), len(x)).to(x.device)
        for layer in self._layers:
            qkv = before_attention(x, layer, spec.norm_eps)
            x = after_attention(x, self._attend(qkv, rope), layer, spec.norm_eps)
        return _causal_conv(x.T, self._downsample, bias=None, stride=self._stride, padding="replicate").T

    def _attend(self, qkv: Tensor, rope: Tensor) -> Tensor:
        """[time, 3 * heads * dim] -> [time, heads * dim]"""
        window = self._spec.sliding_window
        heads = qkv.unflatten(1, (-1, self._spec.head_dim)).transpose(0, 1)  # [3 * heads, time, dim]
        query, key, value = heads.chunk(3)
        query = _rotate(query, rope)
        key = _rotate(key, rope)
        positions = torch.arange(len(qkv), device=qkv.device)
        pieces = []
        for start in range(0, len(qkv), QUERIES_AT_ONCE):
            own = slice(start, start + QUERIES_AT_ONCE)
            seen = slice(max(start - window, 0), own.stop)
            distances = positions[own, None] - positions[seen]
            visible = (distances >= 0) & (distances < window)
            pieces.append(F.scaled_dot_product_attention(query[:, own], key[:, seen], value[:, seen], visible))
        return torch.cat(pieces, 1).transpose(0, 1).flatten(1)


class CodecEncoder:
    def __init__(self, spec: MimiSpec, reader: Reader, codebooks: int) -> None:
        self.sample_rate = spec.sampling_rate
        self._encoder = LatentEncoder(spec, reader, "encoder.layers", MIMI_STRIDE, spec.hidden_size)
        num_semantic = spec.num_semantic_quantizers
        self._quantizers = [
            _Quantizer(spec, reader / "quantizer.semantic_residual_vector_quantizer", num_semantic),
            _Quantizer(spec, reader / "quantizer.acoustic_residual_vector_quantizer", codebooks - num_semantic),
        ]

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [frames, codebooks]"""
        latents = self._encoder(samples)
        return torch.stack([codes for quantizer in self._quantizers for codes in quantizer(latents)], 1)


class _Quantizer:
    """A residual vector quantizer: each codebook gives the vector nearest to what the earlier ones left over."""

    def __init__(self, spec: MimiSpec, reader: Reader, count: int) -> None:
        self._input_proj = reader.tensor("input_proj.weight", spec.codebook_dim, spec.hidden_size, 1)[..., 0]
        self._codebooks = [load_codebook(spec, reader / f"layers.{i}.codebook") for i in range(count)]

    def __call__(self, x: Tensor) -> list[Tensor]:
        """[frames, width] -> the codes [frames] of each codebook."""
        residual = F.linear(x, self._input_proj)
        codes = []
        for codebook in self._codebooks:
            nearest = torch.cdist(residual.double(), codebook.double()).argmin(1)
            codes.append(nearest)
            residual = residual - codebook[nearest]
        return codes


def load_codebook(spec: MimiSpec, reader: Reader) -> Tensor:
    sums = reader.tensor("embed_sum", spec.codebook_size, spec.codebook_dim)
    usage = reader.tensor("cluster_usage", spec.codebook_size).clamp(min=1e-5)
    return sums / usage[:, None]


def _load_convs(spec: MimiLayersSpec, reader: Reader) -> list[Layer]:
    """The layers before the transformer, which work on [channels, time].

    The checkpoint names a layer by its index in this list, in which the activations count too.
    """

    def conv(name: object, outputs: int, inputs: int, taps: int, stride: int = 1) -> Layer:
        weight = reader.tensor(f"{name}.conv.weight", outputs, inputs, taps)
        bias = reader.tensor(f"{name}.conv.bias", outputs)
        return lambda x: _causal_conv(x, weight, bias, stride)

    def residual(number: int, width: int) -> Layer:
        narrow = conv(f"{number}.block.1", width // spec.compress, width, spec.residual_kernel_size)
        widen = conv(f"{number}.block.3", width, width // spec.compress, 1)
        return lambda x: x + widen(F.elu(narrow(F.elu(x))))

    width = spec.num_filters
    layers = [conv(0, width, 1, spec.kernel_size)]
    for ratio in reversed(spec.upsampling_ratios):
        layers.append(residual(len(layers), width))
        layers.append(F.elu)
        layers.append(conv(len(layers), 2 * width, width, taps=2 * ratio, stride=ratio))
        width *= 2
    layers.append(F.elu)
    layers.append(conv(len(layers), spec.hidden_size, width, spec.last_kernel_size))
    return layers


def _causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: str = "constant") -> Tensor:
    left = weight.shape[2] - stride
    right = -x.shape[1] % stride  # completes the last stride
    return F.conv1d(F.pad(x, (left, right), padding), weight, bias, stride)


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Apply the rotary embedding `rope` [time, 2, dim / 2] to `x` [heads, time, dim]."""
    first, second = x.chunk(2, -1)
    cos, sin = rope.unbind(1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
