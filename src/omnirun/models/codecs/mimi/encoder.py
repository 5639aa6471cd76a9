"""The codec's encoder, which is Mimi's: a recording as frames of codes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.models.codecs.mimi.spec import CodecEncoderSpec
from omnirun.models.layers.rope import RopeSpec, rope_table
from omnirun.models.loading.weights import Reader

Layer = Callable[[Tensor], Tensor]


class CodecEncoder:
    def __init__(self, spec: CodecEncoderSpec, reader: Reader, codebooks: int) -> None:
        self.sample_rate, self._spec, width = spec.sampling_rate, spec, spec.hidden_size
        self._convs = _load_convs(spec, reader / "encoder.layers")
        inner = reader / "encoder_transformer.layers"
        self._layers = [_TransformerLayer(spec, inner / str(i)) for i in range(spec.num_hidden_layers)]
        self._halve = reader.tensor("downsample.conv.weight", width, width, 4)
        semantic = spec.num_semantic_quantizers
        self._quantizers = [
            _Quantizer(spec, reader / f"quantizer.{kind}_residual_vector_quantizer", count)
            for kind, count in (("semantic", semantic), ("acoustic", codebooks - semantic))
        ]

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [frames, codebooks]. A last frame that is not full counts."""
        spec, x = self._spec, samples[None]
        for conv in self._convs:
            x = conv(x)
        x, positions = x.T, torch.arange(x.shape[1], device=x.device)
        turns = rope_table(RopeSpec(), spec.rope_theta, spec.head_dim, len(x), len(x)).to(x.device)
        distances = positions[:, None] - positions
        for layer in self._layers:
            x = layer(x, turns, (distances >= 0) & (distances < spec.sliding_window))
        x = _causal(x.T, self._halve, None, 2, "replicate").T
        return torch.stack([codes for quantizer in self._quantizers for codes in quantizer(x)], 1)


class _TransformerLayer:
    def __init__(self, spec: CodecEncoderSpec, reader: Reader) -> None:
        width, heads, hidden = spec.hidden_size, spec.num_attention_heads * spec.head_dim, spec.intermediate_size

        def norm(name: str) -> Layer:
            weight, bias = reader.tensor(f"{name}.weight", width), reader.tensor(f"{name}.bias", width)
            return lambda x: F.layer_norm(x, [width], weight, bias, spec.norm_eps)

        self._head_size, self._norms = spec.head_dim, (norm("input_layernorm"), norm("post_attention_layernorm"))
        self._qkv = [reader.tensor(f"self_attn.{name}_proj.weight", heads, width) for name in "qkv"]
        self._out = reader.tensor("self_attn.o_proj.weight", width, heads)
        self._expand = reader.tensor("mlp.fc1.weight", hidden, width)
        self._contract = reader.tensor("mlp.fc2.weight", width, hidden)
        self._scales = [reader.tensor(f"{name}_layer_scale.scale", width) for name in ("self_attn", "mlp")]

    def __call__(self, x: Tensor, turns: Tensor, visible: Tensor) -> Tensor:
        normed = self._norms[0](x)
        q, k, v = (F.linear(normed, w).view(len(x), -1, self._head_size).transpose(0, 1) for w in self._qkv)
        heard = F.scaled_dot_product_attention(_rotate(q, turns), _rotate(k, turns), v, visible)
        x = x + self._scales[0] * F.linear(heard.transpose(0, 1).flatten(1), self._out)
        return x + self._scales[1] * F.linear(F.gelu(F.linear(self._norms[1](x), self._expand)), self._contract)


class _Quantizer:
    """Each codebook gives the vector nearest to what the ones before have left unexplained."""

    def __init__(self, spec: CodecEncoderSpec, reader: Reader, count: int) -> None:
        self._project = reader.tensor("input_proj.weight", spec.codebook_dim, spec.hidden_size, 1)[..., 0]
        self._books = [
            book.tensor("embed_sum", spec.codebook_size, spec.codebook_dim)
            / book.tensor("cluster_usage", spec.codebook_size).clamp(min=1e-5)[:, None]
            for book in (reader / f"layers.{i}.codebook" for i in range(count))
        ]

    def __call__(self, x: Tensor) -> list[Tensor]:
        left, codes = F.linear(x, self._project), []
        for book in self._books:
            codes.append(torch.cdist(left.double(), book.double()).argmin(1))
            left = left - book[codes[-1]]
        return codes


def _load_convs(spec: CodecEncoderSpec, reader: Reader) -> list[Layer]:
    """On [channels, time]. The checkpoint numbers them with the activations between."""

    def conv(name: object, outputs: int, inputs: int, taps: int, stride: int = 1) -> Layer:
        weight = reader.tensor(f"{name}.conv.weight", outputs, inputs, taps)
        bias = reader.tensor(f"{name}.conv.bias", outputs)
        return lambda x: _causal(x, weight, bias, stride)

    def residual(number: int, width: int) -> Layer:
        narrow = conv(f"{number}.block.1", width // spec.compress, width, spec.residual_kernel_size)
        widen = conv(f"{number}.block.3", width, width // spec.compress, 1)
        return lambda x: x + widen(F.elu(narrow(F.elu(x))))

    width = spec.num_filters
    layers = [conv(0, width, 1, spec.kernel_size)]
    for ratio in reversed(spec.upsampling_ratios):
        layers += [residual(len(layers), width), F.elu, conv(len(layers) + 2, 2 * width, width, 2 * ratio, ratio)]
        width *= 2
    return [*layers, F.elu, conv(len(layers) + 1, spec.hidden_size, width, spec.last_kernel_size)]


def _causal(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: str = "constant") -> Tensor:
    return F.conv1d(F.pad(x, (weight.shape[2] - stride, -x.shape[1] % stride), padding), weight, bias, stride)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), turns.unbind(1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
