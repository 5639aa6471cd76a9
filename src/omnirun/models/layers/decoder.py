"""The native transformer decoder: a Llama-style text model, a talker, its MTP head and the codec's transformer."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import attrs
import torch
from torch import Tensor

from omnirun.checking import Positive
from omnirun.kernels import AttentionShape, Kernels, Op, ProductShape, products
from omnirun.kernels.linear import Linear
from omnirun.kernels.norm import rms_norm
from omnirun.models.layers.backbone import AttentionMetadata, Cache, LayerCache, Steering
from omnirun.models.layers.fused import DenseLayer, FusedStack, RopeTable, address_table, run_fused
from omnirun.models.layers.mlp import MLP, Mixture, MixtureSpec, load_mixture, load_mlp, run_mlp
from omnirun.models.layers.rope import RopeSpec, rope_table
from omnirun.models.loading.backend import Rows
from omnirun.models.loading.weights import Reader

Tables = Annotated[Tensor, "slots", "pages"]
Groups = Annotated[Tensor, "groups"]
OptionalRows = Annotated[Tensor | None, "rows"]

# Each call of a compiled function has a fixed cost, and each layer inside it adds to the time to compile.
_MAX_COMPILED_LAYERS = 7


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
    """

    qk_norm: bool = False
    qkv_bias: bool = False
    layer_scale: bool = False
    experts: bool = False
    shared_expert: bool = False

    @property
    def fusable(self) -> bool:
        """Whether kernels/cpu/decoder.cpp has all these features. It lacks any that is not named here."""
        return attrs.evolve(self, qk_norm=False, qkv_bias=False, layer_scale=False) == DecoderFeatures()


class Layer(NamedTuple):
    """One layer's weights."""

    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [heads + kv_heads, dim]
    out: Linear
    mlp_norm: Tensor
    mlp: MLP | Mixture


class Stack(NamedTuple):
    """Consecutive layers, with everything else that `run_stack` needs to run them in one compiled call."""

    layers: tuple[Layer, ...]
    rope: RopeTable  # [positions, 2, dim / 2]
    final_norm: Tensor
    eps: float
    window: int
    attention: Op
    project: Op = products.project
    fused_project: Op | None = None  # runner/compile/small_batches.py puts it in the place of `project`


class Decoder:
    """A Llama-style transformer over a paged KV cache: its layers and final norm, without embeddings or a head.

    It is a Backbone, so it holds the weights and no state.
    The caller makes a cache with `new_cache`, and passes it to every call.

    spec: The decoder's dimensions.
    dtype: The dtype of the hidden states and of the KV cache.
    layers: The indices of the layers that this process holds.
    weights: The weights of those layers.
    stack: The same as `run_stack` takes them, for a caller that runs them inside a compiled function of its own.
    live_lengths: Whether attention's cost follows each row's real context length, and not its group's bound.
    """

    implementation = "native"
    capturable = True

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
        """Load the weights under `reader`, which are named `layers.N.*` and `norm.weight` as in transformers.

        max_len: The most positions that a sequence can have.
        window: The sliding window: a row sees this many positions, its own included. With 0 it sees them all.
        paged: If false, each sequence must lie in one block of `max_len` positions, which allows a faster kernel.
        own: The layers to load, for one rank of a pipeline. None loads them all.
        """
        backend = reader.backend
        self.spec = spec
        self.dtype = backend.dtype
        self._backend = backend
        self.layers = range(spec.num_hidden_layers) if own is None else own
        layers = tuple(_load_layer(spec, family, _layer_reader(spec, reader, i)) for i in self.layers)
        rope = rope_table(spec.rope, spec.rope_theta, spec.head_size, spec.max_position_embeddings, max_len)
        norm = reader.tensor("norm.weight", spec.hidden_size)
        shape = AttentionShape(
            heads=spec.num_attention_heads,
            kv_heads=spec.kv_heads,
            dim=spec.head_size,
            dtype=self.dtype,
            qk_norm=family.qk_norm,
            window=window,
            one_block=0 if paged else max_len,
        )
        attention = backend.kernels.attention(shape)
        self.live_lengths = attention.live_lengths
        self.weights = layers
        self.stack: Stack | FusedStack
        self._stacks: Sequence[Stack | FusedStack]
        if backend.kernels.fuses and layers and family.fusable:
            addresses = address_table([_as_dense(layer) for layer in layers])
            sizes = spec.num_attention_heads, spec.kv_heads, spec.intermediate_size
            self.stack = FusedStack(addresses, norm.float(), rope, *sizes, window, spec.rms_norm_eps)
            self._stacks = [self.stack]
            self._run_stack = run_stack  # it is one op, so there is nothing to compile
        else:
            rope = rope.to(backend.device)
            fused = _fused_project(layers[0], backend.kernels) if layers else None
            self.stack = Stack(layers, rope, norm, spec.rms_norm_eps, window, attention.run, fused_project=fused)
            self._stacks = _split_evenly(self.stack)
            self._run_stack = backend.compile(run_stack)

    @property
    def bytes_per_position(self) -> int:
        """The KV cache that one position takes in this process's layers. A decoder without layers counts as one."""
        return 2 * max(len(self.layers), 1) * self.spec.kv_heads * self.spec.head_size * self.dtype.itemsize

    def new_cache(self, blocks: int, block_size: int) -> Cache:
        """Allocate keys and values, each [blocks, kv_heads, block_size, head_size], for every layer.

        A FusedStack gets one such pair for all its layers, whose heads follow each other.
        They are left uninitialized: attention reads only what was written, and the operating system commits memory
        only as it is used.
        """

        def allocate(layers: int) -> LayerCache:
            shape = (blocks, layers * self.spec.kv_heads, block_size, self.spec.head_size)
            keys = torch.empty(shape, dtype=self.dtype, device=self._backend.device)
            values = torch.empty(shape, dtype=self.dtype, device=self._backend.device)
            return LayerCache(keys, values)

        return tuple(
            (allocate(len(self.layers)),) if isinstance(stack, FusedStack) else tuple(allocate(1) for _ in stack.layers)
            for stack in self._stacks
        )

    def cache_views(self, cache: Cache) -> list[Tensor]:
        """Each layer's keys and then its values, [blocks, kv_heads, block_size, head_size], however they are kept."""
        views: list[Tensor] = []
        for keys, values in itertools.chain(*cache):
            for layer in zip(keys.split(self.spec.kv_heads, 1), values.split(self.spec.kv_heads, 1), strict=True):
                views += layer
        return views

    def final_norm(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.stack.final_norm, self.stack.eps).to(x.dtype)

    def __call__(
        self, x: Tensor, cache: Cache, metadata: AttentionMetadata, steering: Steering | None = None
    ) -> list[Tensor]:
        """Run the layers on `x` [rows, width], and write the rows' keys and values to `cache`.

        Returns each layer's input and then the last layer's output, all [rows, width]. That output has passed through
        the final norm if this decoder holds the model's last layer.
        """
        tables, slots, positions, groups = metadata
        if steering and steering.layers[0] == 0:
            x = x + steering.offsets[:, 0]
        states = [x]
        for stack, caches in zip(self._stacks, cache, strict=True):
            # A stack steers its layers' outputs, which are the inputs of the layers after them.
            next_layers = slice(len(states), len(states) + len(self.layers) // len(self._stacks))
            steered = (steering.offsets, steering.columns[next_layers]) if steering else ()
            *outputs, normed = self._run_stack(states[-1], tables, slots, positions, groups, stack, caches, *steered)
            states += outputs
        if self.layers.stop == self.spec.num_hidden_layers:
            states[-1] = normed
        return states


def load_backbone(spec: DecoderSpec, family: DecoderFeatures, reader: Reader, max_len: int, window: int = 0) -> Decoder:
    """Load a model's main decoder, the one that the runner steps. The arguments are those of `Decoder`.

    Unlike `Decoder(...)`, this follows pipeline parallelism: it loads only this rank's layers, and skips the tensors
    of the others.
    """
    shard = reader.backend.shard
    if shard is None:
        return Decoder(spec, family, reader, max_len, window)
    own = shard.layers(spec.num_hidden_layers)
    for layer in range(spec.num_hidden_layers):
        if layer not in own:
            reader.weights.skip(f"{reader.prefix}layers.{layer}.")
    return Decoder(spec, family, attrs.evolve(reader, backend=shard.backend), max_len, window, own=own)


def run_stack(
    x: Rows,
    tables: Tables,
    slots: Rows,
    positions: Rows,
    groups: Groups,
    stack: Stack | FusedStack,
    caches: tuple[LayerCache, ...],
    offsets: OptionalRows = None,
    columns: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Returns each layer's output, and then the last of those after the final norm. All are [rows, width].

    Steering adds `offsets[:, columns[n]]` to the output of layer `n`, unless that column is -1.
    """
    if isinstance(stack, FusedStack):
        return run_fused(x, tables, slots, positions, stack, *caches[0], offsets, columns).unbind()
    layers, rope, final_norm, eps, window, attention, project, _ = stack
    outputs = []
    for number, (layer, (keys, values)) in enumerate(zip(layers, caches, strict=True)):
        qkv = project(x, layer.qkv, norm=layer.attention_norm, eps=eps)
        qkv = qkv.unflatten(1, (-1, keys.shape[3]))  # [rows, heads + 2 * kv_heads, dim]
        attended = attention(qkv, layer.qk_norm, rope, eps, keys, values, tables, slots, positions, groups, window)
        x = project(attended, layer.out, residual=x)
        if isinstance(layer.mlp, MLP):
            inner = project(x, layer.mlp.gate_up, norm=layer.mlp_norm, eps=eps, gated=True)
            x = project(inner, layer.mlp.down, residual=x)
        else:
            x = x + run_mlp(rms_norm(x, layer.mlp_norm, eps), layer.mlp)
        if offsets is not None and columns is not None:
            column = columns[number : number + 1]
            x = x + offsets.index_select(1, column.clamp(min=0))[:, 0] * (column >= 0)
        outputs.append(x)
    return *outputs, rms_norm(x, final_norm, eps)


def _fused_project(layer: Layer, kernels: Kernels) -> Op | None:
    """The kernel for a small batch's products in layers like this one, if there is one."""
    dtype = layer.attention_norm.dtype
    if layer.qkv.weight.dtype != dtype:  # a codec's matrices may be narrower than its signals
        return None

    def shape(matrix: Linear, **around: bool) -> ProductShape:
        assert matrix.inputs is not None
        return ProductShape(matrix.inputs, matrix.outputs, dtype, matrix.bias is not None, **around)

    shapes = [shape(layer.qkv, norm=True), shape(layer.out, residual=True)]
    if isinstance(layer.mlp, MLP):
        shapes += [shape(layer.mlp.gate_up, norm=True, gated=True), shape(layer.mlp.down, residual=True)]
    return kernels.fused_project(tuple(shapes))


def _split_evenly(stack: Stack) -> list[Stack]:
    """Cut a stack into pieces of equal size, so that those with the same formats share one compiled build."""
    depth = len(stack.layers)
    size = max(n for n in range(1, _MAX_COMPILED_LAYERS + 1) if depth % n == 0)
    return [stack._replace(layers=stack.layers[start : start + size]) for start in range(0, depth, size)]


def _as_dense(layer: Layer) -> DenseLayer:
    assert isinstance(layer.mlp, MLP)
    return DenseLayer((layer.attention_norm, layer.qk_norm, layer.mlp_norm), (layer.qkv, layer.out, *layer.mlp))


def _layer_reader(spec: DecoderSpec, reader: Reader, index: int) -> Reader:
    # Under int4 the last layer keeps 8 bits. In SmolLM2-135M, it alone would add a quarter to the loss in quality.
    if index == spec.num_hidden_layers - 1 and reader.tolerant is None:
        reader = attrs.evolve(reader, tolerant=False)
    return reader / f"layers.{index}"


def _load_layer(spec: DecoderSpec, family: DecoderFeatures, reader: Reader) -> Layer:
    width = spec.hidden_size
    dim = spec.head_size
    heads = spec.num_attention_heads
    kv_heads = spec.kv_heads
    attention = reader / "self_attn"

    def scale(name: str) -> Tensor | None:
        return reader.tensor(f"{name}_layer_scale.scale", width) if family.layer_scale else None

    qk_norm = None
    if family.qk_norm:
        query_norm = attention.tensor("q_norm.weight", dim)
        key_norm = attention.tensor("k_norm.weight", dim)
        qk_norm = torch.cat([query_norm.expand(heads, dim), key_norm.expand(kv_heads, dim)])
    attention_norm = reader.tensor("input_layernorm.weight", width)
    qkv_outputs = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
    qkv = attention.joined(qkv_outputs, width, bias=spec.attention_bias or family.qkv_bias)
    out = attention.joined({"o_proj": width}, heads * dim, bias=spec.attention_bias, scale=scale("self_attn"))

    mlp_norm = reader.tensor("post_attention_layernorm.weight", width)
    mlp: MLP | Mixture
    if family.experts:
        mlp = load_mixture(spec, reader / "mlp", width, shares=family.shared_expert)
    else:
        mlp = load_mlp(reader / "mlp", width, spec.intermediate_size, bias=spec.mlp_bias, scale=scale("mlp"))
    return Layer(attention_norm, qkv, qk_norm, out, mlp_norm, mlp)
