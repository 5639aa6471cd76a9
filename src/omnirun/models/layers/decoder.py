"""The one transformer decoder: every text model, a talker, its MTP head and the codec's transformer."""

from typing import Annotated, Literal, NamedTuple

import attrs
import torch
from torch import Tensor

from omnirun.checking import Positive
from omnirun.kernels import AttentionShape, Op
from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.norm import rms_norm
from omnirun.models.layers.mlp import MLP, Mixture, MixtureSpec, load_mixture, load_mlp, run_mlp
from omnirun.models.layers.rope import RopeSpec, rope_table
from omnirun.models.loading.backend import Rows
from omnirun.models.loading.weights import Reader

Blocks = Annotated[Tensor, "blocks"]
RopeTable = Annotated[Tensor, "positions"]
Tables = Annotated[Tensor, "slots", "pages"]
Groups = Annotated[Tensor, "groups"]

# Each call of a compiled function has a fixed cost, and each layer inside it adds to the time to compile.
_MAX_COMPILED_LAYERS = 7


@attrs.frozen(kw_only=True)
class DecoderSpec(MixtureSpec):
    """A decoder's keys in a config.json."""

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
    """What a model family adds to the plain decoder without saying so in its config."""

    qk_norm: bool = False
    qkv_bias: bool = False
    layer_scale: bool = False
    experts: bool = False
    shared_expert: bool = False


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [heads + kv_heads, dim]
    out: Linear
    mlp_norm: Tensor
    mlp: MLP | Mixture


class LayerCache(NamedTuple):
    keys: Blocks  # [blocks, kv_heads, block_size, dim]
    values: Blocks


Cache = tuple[tuple[LayerCache, ...], ...]  # by the pieces in which the layers run


class Stack(NamedTuple):
    """Consecutive layers, and all else that running them takes."""

    layers: tuple[Layer, ...]
    rope: RopeTable
    final_norm: Tensor
    eps: float
    window: int
    attention: Op


class AttentionMetadata(NamedTuple):
    """Where each row of a step belongs. kernels/attention.py gives the shapes."""

    tables: Tensor
    slots: Tensor
    positions: Tensor
    groups: Tensor


class Decoder:
    def __init__(
        self,
        spec: DecoderSpec,
        family: DecoderFeatures,
        reader: Reader,
        max_len: int,
        window: int = 0,
        *,
        paged: bool = True,
        own: range | None = None,
    ) -> None:
        """Unless it is `paged`, each sequence has one block of `max_len` positions."""
        self.spec, self.dtype = spec, reader.backend.dtype
        self._backend = backend = reader.backend
        self.layers = range(spec.num_hidden_layers) if own is None else own
        layers = tuple(_load_layer(spec, family, reader / f"layers.{i}") for i in self.layers)
        count = len(layers)
        rope = rope_table(spec.rope, spec.rope_theta, spec.head_size, spec.max_position_embeddings, max_len)
        norm = reader.tensor("norm.weight", spec.hidden_size)
        sizes = spec.num_attention_heads, spec.kv_heads, spec.head_size
        shape = AttentionShape(*sizes, self.dtype, family.qk_norm, window, one_block=0 if paged else max_len)
        attention, self.live_lengths = backend.kernels.attention(shape)
        self.stack = Stack(layers, rope.to(backend.device), norm, spec.rms_norm_eps, window, attention)
        size = max(n for n in range(1, _MAX_COMPILED_LAYERS + 1) if count % n == 0)
        self._pieces = [self.stack._replace(layers=layers[start : start + size]) for start in range(0, count, size)]
        self._run_stack = backend.compile(run_stack)

    @property
    def bytes_per_position(self) -> int:
        return 2 * max(len(self.layers), 1) * self.spec.kv_heads * self.spec.head_size * self.dtype.itemsize

    def new_cache(self, blocks: int, block_size: int) -> Cache:
        """Left uninitialized: attention reads only what was written, and the system commits pages as they are used."""
        shape = blocks, self.spec.kv_heads, block_size, self.spec.head_size

        def one_layer() -> LayerCache:
            return LayerCache(*(torch.empty(shape, dtype=self.dtype, device=self._backend.device) for _ in "kv"))

        return tuple(tuple(one_layer() for _ in piece.layers) for piece in self._pieces)

    def __call__(self, x: Tensor, cache: Cache, placement: AttentionMetadata) -> list[Tensor]:
        """Each layer's input, then the last one's output, normed if it ends the model: all [rows, width]."""
        states = [x]
        for piece, own in zip(self._pieces, cache, strict=True):
            *outputs, normed = self._run_stack(states[-1], *placement, piece, own)
            states += outputs
        if self.layers.stop == self.spec.num_hidden_layers:
            states[-1] = normed
        return states


def load_backbone(spec: DecoderSpec, family: DecoderFeatures, reader: Reader, max_len: int) -> Decoder:
    if (shard := reader.backend.shard) is None:
        return Decoder(spec, family, reader, max_len)
    own = shard.layers(spec.num_hidden_layers)
    for layer in range(spec.num_hidden_layers):
        if layer not in own:
            reader.weights.skip(f"{reader.prefix}layers.{layer}.")
    return Decoder(spec, family, attrs.evolve(reader, backend=shard.backend), max_len, own=own)


def run_stack(
    x: Rows, tables: Tables, slots: Rows, positions: Rows, groups: Groups, stack: Stack, caches: tuple[LayerCache, ...]
) -> tuple[Tensor, ...]:
    """Each layer's output, then the last one's after the final norm."""
    layers, rope, final_norm, eps, window, attention = stack
    outputs = []
    for layer, cache in zip(layers, caches, strict=True):
        qkv = linear(rms_norm(x, layer.attention_norm, eps), layer.qkv).unflatten(1, (-1, cache.keys.shape[3]))
        mixed = attention(qkv, layer.qk_norm, rope, eps, *cache, tables, slots, positions, groups, window)
        x = x + linear(mixed, layer.out)
        x = x + run_mlp(rms_norm(x, layer.mlp_norm, eps), layer.mlp)
        outputs.append(x)
    return *outputs, rms_norm(x, final_norm, eps)


def _load_layer(spec: DecoderSpec, family: DecoderFeatures, reader: Reader) -> Layer:
    width, dim, heads, kv_heads = spec.hidden_size, spec.head_size, spec.num_attention_heads, spec.kv_heads
    attention = reader / "self_attn"

    def scale(name: str) -> Tensor | None:
        return reader.tensor(f"{name}_layer_scale.scale", width) if family.layer_scale else None

    qk_norm = None
    if family.qk_norm:
        query, key = (attention.tensor(f"{name}_norm.weight", dim) for name in "qk")
        qk_norm = torch.cat([query.expand(heads, dim), key.expand(kv_heads, dim)])
    qkv = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
    return Layer(
        attention_norm=reader.tensor("input_layernorm.weight", width),
        qkv=attention.joined(qkv, width, bias=spec.attention_bias or family.qkv_bias),
        qk_norm=qk_norm,
        out=attention.joined({"o_proj": width}, heads * dim, bias=spec.attention_bias, scale=scale("self_attn")),
        mlp_norm=reader.tensor("post_attention_layernorm.weight", width),
        mlp=load_mixture(spec, reader / "mlp", width, shares=family.shared_expert)
        if family.experts
        else load_mlp(reader / "mlp", width, spec.intermediate_size, bias=spec.mlp_bias, scale=scale("mlp")),
    )
