"""The native transformer decoder: a Llama-style text model, a talker, its MTP head and the codec's transformer."""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from omnirun.kernels import Attention, AttentionShape, Op
from omnirun.kernels.linear import Linear
from omnirun.kernels.norm import rms_norm
from omnirun.kernels.packing import empty_on_huge_pages
from omnirun.kernels.registry import define_op
from omnirun.models.layers.backbone import AttentionMetadata, LayerCache, Steering, Wanted
from omnirun.models.layers.decoder_layer import DecoderFeatures, DecoderLayer, DecoderSpec, LayerContext
from omnirun.models.layers.fused import DenseLayer, FusedStack, RopeTable, address_table, run_fused, run_wanted
from omnirun.models.layers.fused_products import choose_project, run_fused_products
from omnirun.models.layers.mlp import MLP
from omnirun.models.layers.paged_attention import PagedAttention
from omnirun.models.layers.rope import rope_table
from omnirun.models.loading.backend import Rows
from omnirun.models.loading.weights import Reader

Tables = Annotated[Tensor, "slots", "pages"]
Groups = Annotated[Tensor, "groups"]
OptionalRows = Annotated[Tensor | None, "rows"]

# Each call of a compiled function has a fixed cost, and each layer inside it adds to the time to compile.
_MAX_COMPILED_LAYERS = 7


class Stack(NamedTuple):
    """Consecutive layers, with everything else that `run_stack` needs to run them in one compiled call."""

    layers: tuple[Any, ...]  # each a DecoderLayer, or a module that is called like one
    rope: RopeTable  # [positions, 2, dim / 2]
    final_norm: Tensor
    eps: float
    shape: AttentionShape
    attention: Attention
    project: Op | None = None  # with it, the layers go through `run_fused_products`
    fused_project: Op | None = None  # runner/compile/small_batches.py puts it in the place of `project`


class DecoderCache:
    """A Decoder's keys and values."""

    def __init__(self, decoder: "Decoder", stacks: tuple[tuple[LayerCache, ...], ...]) -> None:
        self.owner = decoder
        self.by_stack = stacks
        self.handle = torch.tensor([id(self)], device="cpu")  # by which the op `run_decoder` finds both
        _caches[id(self)] = self


_caches: weakref.WeakValueDictionary[int, DecoderCache] = weakref.WeakValueDictionary()


class Decoder:
    """A Llama-style transformer over a paged KV cache: its layers and final norm, without embeddings or a head.

    It is a Backbone, so it holds the weights and no state.
    The caller makes a cache with `new_cache`, and passes it to every call.

    spec: The decoder's dimensions.
    dtype: The dtype of the hidden states and of the KV cache.
    layers: The indices of the layers that this process holds.
    modules: Those layers.
    is_fused: Whether all the layers run as one op of the CPU kernels.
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
        make_layer: Callable[[LayerContext], nn.Module] | None = None,
    ) -> None:
        """Load the weights under `reader`, which are named `layers.N.*` and `norm.weight` as in transformers.

        max_len: The most positions that a sequence can have.
        window: The sliding window: a row sees this many positions, its own included. With 0 it sees them all.
        paged: If false, each sequence must lie in one block of `max_len` positions, which allows a faster kernel.
            That is for an MTP head, which calls its decoder many times in one compiled call.
        own: The layers to load, for one rank of a pipeline. None loads them all.
        make_layer: Builds each layer, in the place of `DecoderLayer`.
        """
        backend = reader.backend
        self.spec = spec
        self.dtype = backend.dtype
        self._backend = backend
        self.layers = range(spec.num_hidden_layers) if own is None else own
        contexts = [_layer_context(spec, family, reader, index) for index in self.layers]
        layers: tuple[Any, ...]
        if make_layer:
            layers = tuple(make_layer(context).to(backend.device, self.dtype).eval() for context in contexts)
        else:
            layers = tuple(map(DecoderLayer, contexts))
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
        self.modules = layers
        has_stock_layers = bool(layers) and make_layer is None
        is_fused = backend.kernels.fuses_decoder and has_stock_layers and family.fusable
        self.is_fused = is_fused
        self._stacks: Sequence[Stack | FusedStack]
        if is_fused:
            addresses = address_table([_as_dense(layer) for layer in layers])
            sizes = spec.num_attention_heads, spec.kv_heads, spec.intermediate_size
            self._stacks = [FusedStack(addresses, norm.float(), rope, *sizes, window, spec.rms_norm_eps)]
        else:
            fused = choose_project(layers[0], backend.kernels) if has_stock_layers else None
            stack = Stack(layers, rope.to(backend.device), norm, spec.rms_norm_eps, shape, attention, None, fused)
            self._stacks = _split_evenly(stack)
        self._run_stack = backend.compile(run_stack, is_kernel=is_fused)
        self._final_norm = norm.float() if is_fused else norm
        self._is_one_op = not paged and not is_fused

    @property
    def bytes_per_position(self) -> int:
        """The KV cache that one position takes in this process's layers. A decoder without layers counts as one."""
        return 2 * max(len(self.layers), 1) * self.spec.kv_heads * self.spec.head_size * self.dtype.itemsize

    def new_cache(self, blocks: int, block_size: int) -> DecoderCache:
        """Allocate keys and values, each [blocks, kv_heads, block_size, head_size], for every layer.

        A FusedStack gets one such pair for all its layers, whose heads follow each other.
        They are left uninitialized: attention reads only what was written, and the operating system commits memory
        only as it is used.
        """

        def allocate(stack: Stack | FusedStack) -> tuple[LayerCache, ...]:
            if isinstance(stack, FusedStack):
                shape = (blocks, len(self.layers) * self.spec.kv_heads, block_size, self.spec.head_size)
                return (LayerCache(empty_on_huge_pages(shape, self.dtype), empty_on_huge_pages(shape, self.dtype)),)
            shape = (blocks, self.spec.kv_heads, block_size, self.spec.head_size)
            empty = functools.partial(torch.empty, shape, dtype=self.dtype, device=self._backend.device)
            return tuple(LayerCache(empty(), empty()) for _ in stack.layers)

        stacks = tuple(map(allocate, self._stacks))
        return DecoderCache(self, stacks)

    def cache_views(self, cache: DecoderCache) -> list[Tensor]:
        """Each layer's keys and then its values, [blocks, kv_heads, block_size, head_size], however they are kept."""
        views: list[Tensor] = []
        for keys, values in itertools.chain(*cache.by_stack):
            for layer in zip(keys.split(self.spec.kv_heads, 1), values.split(self.spec.kv_heads, 1), strict=True):
                views += layer
        return views

    def final_norm(self, x: Tensor) -> Tensor:
        return rms_norm(x, self._final_norm, self.spec.rms_norm_eps).to(x.dtype)

    def __call__(
        self,
        x: Tensor,
        cache: DecoderCache,
        metadata: AttentionMetadata,
        steering: Steering | None = None,
        wanted: Wanted | None = None,
    ) -> list[Tensor]:
        """Run the layers on `x` [rows, width], and write the rows' keys and values to `cache`.

        Returns each layer's input and then the last layer's output, all [rows, width]. That output has passed through
        the final norm if this decoder holds the model's last layer. `wanted` is only for one that holds them all.
        """
        if self._is_one_op and steering is None:
            return list(_run_decoder(x, cache.handle, *metadata, len(self.layers) + 1).unbind())
        return self._run_layers(x, cache, metadata, steering, wanted)

    def with_matrices(self, convert: Callable[[Linear], Linear]) -> "Decoder":
        """A copy of a fused decoder whose matrices have been converted. It can use this decoder's caches."""
        [stack] = self._stacks
        assert isinstance(stack, FusedStack)
        layers = [DenseLayer(norms, tuple(map(convert, matrices))) for norms, matrices in map(_as_dense, self.modules)]
        other = copy.copy(self)
        other._stacks = [stack._replace(addresses=address_table(layers))]
        return other

    def last_state(self, x: Tensor, cache: DecoderCache, metadata: AttentionMetadata) -> Tensor:
        """The last of the states that a call returns. Inside a compiled MTP head, this saves a copy of them all."""
        if self._is_one_op:
            states: Tensor = _run_decoder(x, cache.handle, *metadata, 1)
            return states[0]
        return self._run_layers(x, cache, metadata)[-1]

    def _run_layers(
        self,
        x: Tensor,
        cache: DecoderCache,
        metadata: AttentionMetadata,
        steering: Steering | None = None,
        wanted: Wanted | None = None,
    ) -> list[Tensor]:
        tables, slots, positions, groups = metadata
        if steering and steering.layers[0] == 0:
            x = x + steering.offsets[:, 0]
        states = [x]
        for stack, caches in zip(self._stacks, cache.by_stack, strict=True):
            if wanted and len(states) > wanted.depth:  # a compiled stack runs whole or not at all
                return states
            if wanted and isinstance(stack, FusedStack):
                return run_wanted(x, metadata, stack, caches[0], steering, wanted)
            # A stack steers its layers' outputs, which are the inputs of the layers after them.
            next_layers = slice(len(states), len(states) + len(self.layers) // len(self._stacks))
            steered = (steering.offsets, steering.columns[next_layers]) if steering else ()
            *outputs, normed = self._run_stack(states[-1], tables, slots, positions, groups, stack, caches, *steered)
            states += outputs
        if self.layers.stop == self.spec.num_hidden_layers:
            states[-1] = normed
        return states


def _call_decoder(x: Tensor, handle: Tensor, *arguments: Any) -> Tensor:
    """Returns [num_states, rows, width], which is all the states or only the last."""
    *metadata, num_states = arguments
    cache = _caches[int(handle)]
    states = cache.owner._run_layers(x, cache, AttentionMetadata(*metadata))
    return states[-1][None] if num_states == 1 else torch.stack(states)


# To a caller that is being compiled, such as an MTP head, a whole decoder is this one op. Its layers keep their own
# build, where the caller's would hold a copy of them for each pass. The op is said to write to the handle, which stands
# for the cache, so that no call is dropped or reordered.
_run_decoder = define_op(
    "run_decoder(Tensor x, Tensor(a!) handle, Tensor tables, Tensor slots, Tensor positions, Tensor groups,"
    " int num_states) -> Tensor",
    lambda x, *arguments: x.new_empty(arguments[-1], *x.shape),
    _call_decoder,
)


def load_backbone(spec: DecoderSpec, family: DecoderFeatures, reader: Reader, max_len: int, window: int = 0) -> Decoder:
    """Load a model's main decoder, the one that the runner steps. The arguments are those of `Decoder`.

    Unlike `Decoder(...)`, this follows `model.layer`. It also follows pipeline parallelism: it loads only this rank's
    layers, and skips the tensors of the others.
    """
    backend = reader.backend
    own = None
    if backend.shard:
        own = backend.shard.layers(spec.num_hidden_layers)
        for layer in range(spec.num_hidden_layers):
            if layer not in own:
                reader.weights.skip(f"{reader.prefix}layers.{layer}.")
        reader = attrs.evolve(reader, backend=backend.shard.backend)
    if backend.make_layer:  # the weight cache's key does not cover a user's code
        reader = attrs.evolve(reader, backend=attrs.evolve(reader.backend, weight_cache=None))
    return Decoder(spec, family, reader, max_len, window, own=own, make_layer=backend.make_layer)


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
    metadata = AttentionMetadata(tables, slots, positions, groups)
    outputs = []
    for number, (layer, cache) in enumerate(zip(stack.layers, caches, strict=True)):
        attention = PagedAttention(stack.shape, stack.attention, cache, metadata, stack.rope)
        x = run_fused_products(layer, x, attention, stack.project) if stack.project else layer(x, attention)
        if offsets is not None and columns is not None:
            column = columns[number : number + 1]
            x = x + offsets.index_select(1, column.clamp(min=0))[:, 0] * (column >= 0)
        outputs.append(x)
    return *outputs, rms_norm(x, stack.final_norm, stack.eps)


def _split_evenly(stack: Stack) -> list[Stack]:
    """Cut a stack into pieces of equal size, so that those with the same formats share one compiled build."""
    depth = len(stack.layers)
    size = max(n for n in range(1, _MAX_COMPILED_LAYERS + 1) if depth % n == 0)
    return [stack._replace(layers=stack.layers[start : start + size]) for start in range(0, depth, size)]


def _as_dense(layer: DecoderLayer) -> DenseLayer:
    assert isinstance(layer.mlp, MLP)
    return DenseLayer((layer.attention_norm, layer.qk_norm, layer.mlp_norm), (layer.qkv, layer.out, *layer.mlp))


def _layer_context(spec: DecoderSpec, features: DecoderFeatures, reader: Reader, index: int) -> LayerContext:
    # Under int4 the last layer keeps 8 bits. In SmolLM2-135M, it alone would add a quarter to the loss in quality.
    if index == spec.num_hidden_layers - 1 and reader.may_be_int4 is None:
        reader = attrs.evolve(reader, may_be_int4=False)
    return LayerContext(spec=spec, features=features, reader=reader / f"layers.{index}", index=index)
