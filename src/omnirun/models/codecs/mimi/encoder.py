"""Mimi's encoder, with which Qwen3-TTS and CSM clone. It turns a recording into frames of codes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.models.codecs.mimi.spec import MIMI_STRIDE, MimiLayersSpec, MimiSpec
from omnirun.models.codecs.mimi.transformer import EncoderTransformer
from omnirun.models.loading.reader import Reader

Layer = Callable[[Tensor], Tensor]


class LatentEncoder:
    """Mimi's layers up to the quantizer. A frame has `stride` time steps, and becomes `latent_dim` numbers."""

    def __init__(self, spec: MimiLayersSpec, reader: Reader, convs_name: str, stride: int, latent_dim: int) -> None:
        self._stride = stride
        self._convs = _load_convs(spec, reader / convs_name)
        self._transformer = EncoderTransformer(spec, reader / "encoder_transformer")
        self._downsample = reader.tensor("downsample.conv.weight", latent_dim, spec.hidden_size, 2 * stride)

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [frames, latent_dim]. A partial frame at the end is padded to a whole one."""
        x = samples[None]  # [channels, time]
        for conv in self._convs:
            x = conv(x)

        x = self._transformer(x.T)  # [time, width]
        return _causal_conv(x.T, self._downsample, bias=None, stride=self._stride, padding="replicate").T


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
