"""The transformer of Mimi's encoder, which attends over a whole recording at once.

The slightest rounding can change which code is nearest, so it takes its steps as the makers do. Mimi's decoder has
the same layers, and runs them as a `Decoder`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.models.codecs.mimi.spec import MimiLayersSpec
from omnirun.models.layers.decoder_layer import load_norm
from omnirun.models.layers.mlp import GeluMLP, load_gelu_mlp, run_mlp
from omnirun.models.layers.rope import rope_table
from omnirun.models.loading.reader import Reader

QUERIES_AT_ONCE = 2048  # the mask of a whole recording could take gigabytes


class Layer(NamedTuple):
    attention_norm: Tensor  # [2, width]: a weight and a bias
    qkv: Linear
    out: Linear
    attention_scale: Tensor  # [width]
    mlp_norm: Tensor
    mlp: GeluMLP
    mlp_scale: Tensor


class EncoderTransformer:
    def __init__(self, spec: MimiLayersSpec, reader: Reader) -> None:
        self._spec = spec
        self._layers = [_load_layer(spec, reader / f"layers.{i}") for i in range(spec.num_hidden_layers)]

    def __call__(self, x: Tensor) -> Tensor:
        """[time, width] -> [time, width]"""
        spec = self._spec
        rope = rope_table(spec.rope_parameters, spec.rope_theta, spec.head_dim, len(x), len(x)).to(x.device)
        for layer in self._layers:
            qkv = linear(self._normalize(x, layer.attention_norm), layer.qkv)
            x = x + layer.attention_scale * linear(self._attend(qkv, rope), layer.out)
            x = x + layer.mlp_scale * run_mlp(self._normalize(x, layer.mlp_norm), layer.mlp)
        return x

    def _normalize(self, x: Tensor, norm: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], norm[0], norm[1], self._spec.norm_eps)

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


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Apply the rotary embedding `rope` [time, 2, dim / 2] to `x` [heads, time, dim]."""
    first, second = x.chunk(2, -1)
    cos, sin = rope.unbind(1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _load_layer(spec: MimiLayersSpec, reader: Reader) -> Layer:
    width = spec.hidden_size
    attention_width = spec.num_attention_heads * spec.head_dim
    tanh = spec.hidden_act != "gelu"
    return Layer(
        attention_norm=load_norm(reader / "input_layernorm", width, layer_norm=True),
        qkv=(reader / "self_attn").joined({f"{name}_proj": attention_width for name in "qkv"}, width, bias=False),
        out=(reader / "self_attn.o_proj").linear(width, attention_width),
        attention_scale=reader.tensor("self_attn_layer_scale.scale", width),
        mlp_norm=load_norm(reader / "post_attention_layernorm", width, layer_norm=True),
        mlp=load_gelu_mlp(reader / "mlp", width, spec.intermediate_size, bias=False, scale=None, tanh=tanh),
        mlp_scale=reader.tensor("mlp_layer_scale.scale", width),
    )
