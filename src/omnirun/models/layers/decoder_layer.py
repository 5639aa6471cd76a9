"""One layer of the native decoder, and the dimensions that it is built from.

On a CPU, a decoder of these layers normally runs as one C++ op, cpu/decoder.cpp, which reads only their weights.
So does fused_products.py, for a GPU's small batches. `compile.fused_decoder=false` runs the Python below in both cases,
so that an edit to it takes effect.
"""

from typing import Literal

import attrs
import torch
from torch import Tensor, nn

from omnirun.kernels.linear import linear
from omnirun.kernels.norm import normalize
from omnirun.models.layers.mlp import MLP, GeluMLP, Mixture, MixtureSpec, load_gelu_mlp, load_mixture, load_mlp, run_mlp
from omnirun.models.layers.paged_attention import PagedAttention
from omnirun.models.layers.rope import RopeSpec
from omnirun.models.loading.reader import Reader
from omnirun.system.checking import Positive


@attrs.frozen(kw_only=True)
class DecoderSpec(MixtureSpec):
    """A decoder's dimensions and options, under the names that they have in a Hugging Face config.json.

    `num_key_value_heads` defaults to `num_attention_heads`, and `head_dim` to `hidden_size // num_attention_heads`.
    Read them through `kv_heads` and `head_size`, which apply those defaults. Likewise, `rope` gives whichever of
    `rope_scaling` and `rope_parameters` is set. The fields of `MixtureSpec` count only with `DecoderFeatures.experts`.
    """

    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positive = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10000.0
    rope_scaling: RopeSpec | None = None
    rope_parameters: RopeSpec | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeSpec:
        return self.rope_scaling or self.rope_parameters or RopeSpec()


@attrs.frozen(kw_only=True)
class DecoderFeatures:
    """What a model family adds to the plain Llama decoder without saying so in its config.json.

    qk_norm: Each head's query and key pass through an RMS norm before the rotary embedding, as in Qwen3.
    qkv_bias: The query, key and value projections have a bias, even without `attention_bias`, as in Qwen2.
    layer_scale: The outputs of attention and of a dense MLP are multiplied by a learned scale for each channel.
    experts: Every layer's MLP is a mixture of experts.
    shared_expert: Each mixture has one more expert, with a gate of its own, which every row passes through.
    layer_norm: The norms of the residual stream are LayerNorms with a bias. They too take `rms_norm_eps`.
    gelu_mlp: The MLP has no gate: it is `fc1`, this activation and `fc2`.
    final_norm: A norm follows the last layer.
    """

    qk_norm: bool = False
    qkv_bias: bool = False
    layer_scale: bool = False
    experts: bool = False
    shared_expert: bool = False
    layer_norm: bool = False
    gelu_mlp: Literal["gelu", "gelu_pytorch_tanh"] | None = None
    final_norm: bool = True

    @property
    def fusable(self) -> bool:
        """Whether kernels/cpu/decoder.cpp has all these features. It lacks any that is not named here."""
        rest = attrs.evolve(self, qk_norm=False, qkv_bias=False, layer_scale=False, layer_norm=False)
        return attrs.evolve(rest, gelu_mlp=None, final_norm=True) == DecoderFeatures()


def load_norm(reader: Reader, width: int, *, layer_norm: bool) -> Tensor:
    """A norm as `normalize` takes it."""
    weight = reader.tensor("weight", width)
    if not layer_norm:
        return weight
    norm = torch.stack([weight, reader.tensor("bias", width)])
    reader.places.note(f"{reader.prefix}weight", norm[0])
    reader.places.note(f"{reader.prefix}bias", norm[1])
    return norm


@attrs.frozen(kw_only=True)
class LayerContext:
    """What a decoder layer is built with."""

    spec: DecoderSpec
    features: DecoderFeatures
    reader: Reader  # for the tensors under `layers.N`
    index: int  # that N


class DecoderLayer(nn.Module):
    """A pre-norm layer as in Llama: attention and then an MLP, each added to the residual stream [rows, width].

    Subclass it, or write any module with this constructor and `forward(x, attention)`, and name it in `model.layer`.
    """

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        spec = context.spec
        features = context.features
        reader = context.reader
        width = spec.hidden_size
        dim = spec.head_size
        heads = spec.num_attention_heads
        kv_heads = spec.kv_heads
        attention = reader / "self_attn"

        def scale(name: str) -> Tensor | None:
            return reader.tensor(f"{name}_layer_scale.scale", width) if features.layer_scale else None

        self.eps = spec.rms_norm_eps
        self.qk_norm = None  # or [heads + kv_heads, dim]
        if features.qk_norm:
            query_norm = attention.tensor("q_norm.weight", dim)
            key_norm = attention.tensor("k_norm.weight", dim)
            self.qk_norm = torch.cat([query_norm.expand(heads, dim), key_norm.expand(kv_heads, dim)])
            reader.places.note(f"{attention.prefix}q_norm.weight", self.qk_norm[:heads], (dim,))
            reader.places.note(f"{attention.prefix}k_norm.weight", self.qk_norm[heads:], (dim,))
        self.attention_norm = load_norm(reader / "input_layernorm", width, layer_norm=features.layer_norm)
        qkv_outputs = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        self.qkv = attention.joined(qkv_outputs, width, bias=spec.attention_bias or features.qkv_bias)
        self.out = attention.joined({"o_proj": width}, heads * dim, bias=spec.attention_bias, scale=scale("self_attn"))

        self.mlp_norm = load_norm(reader / "post_attention_layernorm", width, layer_norm=features.layer_norm)
        self.mlp: MLP | GeluMLP | Mixture
        if features.experts:
            self.mlp = load_mixture(spec, reader / "mlp", width, shares=features.shared_expert)
        elif features.gelu_mlp:
            tanh = features.gelu_mlp == "gelu_pytorch_tanh"
            inner = spec.intermediate_size
            self.mlp = load_gelu_mlp(reader / "mlp", width, inner, bias=spec.mlp_bias, scale=scale("mlp"), tanh=tanh)
        else:
            self.mlp = load_mlp(reader / "mlp", width, spec.intermediate_size, bias=spec.mlp_bias, scale=scale("mlp"))

    def forward(self, x: Tensor, attention: PagedAttention) -> Tensor:
        x = x + self.attend(normalize(x, self.attention_norm, self.eps), attention)
        return x + self.feed_forward(normalize(x, self.mlp_norm, self.eps))

    def attend(self, x: Tensor, attention: PagedAttention) -> Tensor:
        """The normed input [rows, width] -> what attention adds to the residual stream."""
        attended = attention.from_qkv(linear(x, self.qkv), self.qk_norm, self.eps)
        return linear(attended, self.out)

    def feed_forward(self, x: Tensor) -> Tensor:
        """The normed input [rows, width] -> what the MLP adds to the residual stream."""
        return run_mlp(x, self.mlp)
