"""The transformer layer of both Mimi's encoder and its decoder.

They differ only in how they attend: the encoder over a whole recording at once, and the decoder over a KV cache.
"""

import functools
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels import Op
from omnirun.kernels.linear import Linear, linear
from omnirun.models.codecs.mimi.spec import MimiLayersSpec
from omnirun.models.loading.reader import Reader

_EXACT_GELU = functools.partial(F.gelu, approximate="none")


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor


class Output(NamedTuple):
    """The product whose result attention or an MLP adds to the residual stream."""

    matrix: Linear
    scale: Tensor | None  # [width]; None if it is folded into the matrix


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    out: Output
    mlp_norm: Norm
    expand: Linear
    gelu: Op
    contract: Output


def before_attention(x: Tensor, layer: Layer, eps: float) -> Tensor:
    """The layer's input [rows, width] -> its queries, keys and values [rows, 3 * heads * dim]."""
    return linear(F.layer_norm(x, x.shape[1:], *layer.attention_norm, eps), layer.qkv)


def after_attention(x: Tensor, attended: Tensor, layer: Layer, eps: float) -> Tensor:
    """The layer's input [rows, width] and its attention's result [rows, heads * dim] -> its output [rows, width]."""
    x = x + _project(attended, layer.out)
    expanded = linear(F.layer_norm(x, x.shape[1:], *layer.mlp_norm, eps), layer.expand)
    return x + _project(layer.gelu(expanded), layer.contract)


def _project(x: Tensor, output: Output) -> Tensor:
    y = linear(x, output.matrix)
    return y if output.scale is None else output.scale * y


def load_layers(spec: MimiLayersSpec, reader: Reader, *, fold_scales: bool) -> tuple[Layer, ...]:
    """`fold_scales` saves two ops in each layer, and changes the rounding."""
    return tuple(_load_layer(spec, reader / f"layers.{i}", fold_scales) for i in range(spec.num_hidden_layers))


def _load_layer(spec: MimiLayersSpec, reader: Reader, fold_scales: bool) -> Layer:
    width = spec.hidden_size
    attention_width = spec.num_attention_heads * spec.head_dim

    def norm(name: str) -> Norm:
        return Norm(reader.tensor(f"{name}.weight", width), reader.tensor(f"{name}.bias", width))

    def output(block: str, name: str, inputs: int) -> Output:
        scale = reader.tensor(f"{block}_layer_scale.scale", width)
        if fold_scales:
            return Output((reader / block).joined({name: width}, inputs, bias=False, scale=scale), None)
        return Output((reader / block / name).linear(width, inputs), scale)

    return Layer(
        attention_norm=norm("input_layernorm"),
        qkv=(reader / "self_attn").joined({f"{name}_proj": attention_width for name in "qkv"}, width, bias=False),
        out=output("self_attn", "o_proj", attention_width),
        mlp_norm=norm("post_attention_layernorm"),
        expand=(reader / "mlp.fc1").linear(spec.intermediate_size, width),
        gelu=_EXACT_GELU if spec.hidden_act == "gelu" else reader.backend.kernels.gelu,
        contract=output("mlp", "fc2", spec.intermediate_size),
    )
