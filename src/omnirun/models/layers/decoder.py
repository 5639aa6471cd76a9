"""The native transformer decoder: a Llama-style text model, a talker, its MTP head and the codec's transformer."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from omnirun.kernels import Attention, AttentionShape, Op
from omnirun.kernels.norm import normalize
from omnirun.kernels.packing import empty_on_huge_pages
from omnirun.kernels.registry import define_op
from omnirun.models.layers.backbone import AttentionMetadata, LayerCache, Wanted
from omnirun.models.layers.decoder_layer import DecoderFeatures, DecoderLayer, DecoderSpec, LayerContext, load_norm
from omnirun.models.layers.fused import (
    Activation,
    DenseLayer,
    FusedStack,
    RopeTable,
    address_table,
    run_fused,
    run_wanted,
)
from omnirun.models.layers.fused_products import choose_project, run_fused_products
from omnirun.models.layers.mlp import GeluMLP, Mixture
from omnirun.models.layers.paged_attention import PagedAttention, SiteAttention
from omnirun.models.layers.rope import rope_table
from omnirun.models.layers.steering import ATTENTION_OUT, INPUT, MLP_OUT, Edits, LayerSites, Offer, Steering, Vectors
from omnirun.models.loading.backend import Rows
from omnirun.models.loading.reader import Reader

Tables = Annotated[Tensor, "slots", "pages"]
Groups = Annotated[Tensor, "groups"]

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
    ends_in_norm: Whether its last state has passed through the final norm.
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
        self.ends_in_norm = family.final_norm and self.layers.stop == spec.num_hidden_layers
        if family.final_norm:
            norm = load_norm(reader / "norm", spec.hidden_size, layer_norm=family.layer_norm)
        else:  # Every stack computes a norm at its end. This one's result is dropped.
            norm = layers[0].mlp_norm.clone()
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
        self._shape = shape
        self.live_lengths = attention.live_lengths
        self.modules = layers
        has_stock_layers = bool(layers) and make_layer is None
        is_fused = backend.kernels.fuses_decoder and has_stock_layers and family.fusable
        self.is_fused = is_fused
        self._stacks: Sequence[Stack | FusedStack]
        if is_fused:
            addresses = address_table([_as_dense(layer) for layer in layers])
            sizes = spec.num_attention_heads, spec.kv_heads, spec.intermediate_size
            fused_stack = FusedStack(addresses, norm.float(), rope, *sizes, window, spec.rms_norm_eps)
            self._stacks = [fused_stack]
            reader.places.after_update(functools.partial(_renew_addresses, fused_stack, layers, norm))
        else:
            fused = choose_project(layers[0], backend.kernels) if has_stock_layers else None
            stack = Stack(layers, rope.to(backend.device), norm, spec.rms_norm_eps, shape, attention, None, fused)
            self._stacks = _split_evenly(stack)
        self._run_stack = backend.compile(run_stack, is_kernel=is_fused)
        self._final_norm = self._stacks[0].final_norm if is_fused else norm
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
            device = self._backend.device
            if isinstance(stack, FusedStack):
                shape = (blocks, len(self.layers) * self.spec.kv_heads, block_size, self.spec.head_size)
                return (LayerCache(*(empty_on_huge_pages(shape, self.dtype, device) for _ in range(2))),)
            shape = (blocks, self.spec.kv_heads, block_size, self.spec.head_size)
            empty = functools.partial(torch.empty, shape, dtype=self.dtype, device=device)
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
        return normalize(x, self._final_norm, self.spec.rms_norm_eps).to(x.dtype)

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

    def list_layers(self, layers: Sequence[int]) -> dict[int, Offer]:
        has_outputs = all(map(_has_stock_forward, self.modules))
        return {layer: Offer(has_outputs, self._shape, keys_view=2 * layer) for layer in layers}

    def as_fused(self) -> tuple[FusedStack, list[DenseLayer]]:
        """What the CPU kernels take of a decoder that `is_fused`, and the layers whose addresses that holds."""
        [stack] = self._stacks
        assert isinstance(stack, FusedStack)
        return stack, list(map(_as_dense, self.modules))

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
        states = [x]
        for stack, caches in zip(self._stacks, cache.by_stack, strict=True):
            first = len(states) - 1  # the stack's first layer
            if wanted and first >= wanted.depth:  # a compiled stack runs whole or not at all
                return [*states[:-1], steering.edit_input(first, states[-1])] if steering else states
            if isinstance(stack, FusedStack) and (wanted or steering):
                everything = Wanted(tuple(range(len(self.layers) + 1)))
                return run_wanted(x, metadata, stack, caches[0], steering, wanted or everything)
            arguments = states[-1], tables, slots, positions, groups, stack, caches
            listed = _listed_among(steering.layers, first, len(caches)) if steering else ()
            if not (steering and listed):
                *outputs, normed = self._run_stack(*arguments)
                states += outputs
                continue
            edits = steering.edits_from(first + listed[0], len(listed))
            results = self._run_stack(*arguments, listed, steering.vectors, edits)
            *outputs, normed = results[: len(caches) + 1]
            states += outputs
            seen = results[len(caches) + 1 :]
            for number, layer_input in zip(listed, seen, strict=False):
                states[first + number] = layer_input
            steering.keep(seen[len(listed) :])
        if self.ends_in_norm:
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
        reader = reader.with_backend(weight_cache=None)
    return Decoder(spec, family, reader, max_len, window, own=own, make_layer=backend.make_layer)


def run_stack(
    x: Rows,
    tables: Tables,
    slots: Rows,
    positions: Rows,
    groups: Groups,
    stack: Stack | FusedStack,
    caches: tuple[LayerCache, ...],
    listed: tuple[int, ...] = (),
    vectors: Vectors = None,
    edits: Edits = None,
) -> tuple[Tensor, ...]:
    """Returns each layer's output, and then the last of those after the final norm. All are [rows, width].

    `listed` are the stack's layers that have sites, and `vectors` and `edits` are theirs, as in `Steering`. Their
    edited inputs then follow, and after those all their readings.
    """
    if isinstance(stack, FusedStack):
        return run_fused(x, tables, slots, positions, stack, *caches[0]).unbind()
    metadata = AttentionMetadata(tables, slots, positions, groups)
    has_outputs = bool(listed) and all(_has_stock_forward(layer) for layer in stack.layers)
    outputs = []
    seen = []
    for number, (layer, cache) in enumerate(zip(stack.layers, caches, strict=True)):
        attention = PagedAttention(stack.shape, stack.attention, cache, metadata, stack.rope)
        if number in listed and vectors is not None and edits is not None:
            sites = LayerSites(vectors, edits[:, listed.index(number)])
            attention = SiteAttention(attention, sites)
            x = sites.at(INPUT, x)
            x = _run_with_outputs(layer, x, attention, sites) if has_outputs else layer(x, attention)
            seen.append(sites.seen())
        else:
            x = run_fused_products(layer, x, attention, stack.project) if stack.project else layer(x, attention)
        outputs.append(x)
    readings = [reading for own in seen for reading in own[1:]]
    return *outputs, normalize(x, stack.final_norm, stack.eps), *(own[0] for own in seen), *readings


def _run_with_outputs(layer: DecoderLayer, x: Tensor, attention: PagedAttention, sites: LayerSites) -> Tensor:
    """`DecoderLayer.forward`, in which what each sublayer adds is a site."""
    x = x + sites.at(ATTENTION_OUT, layer.attend(normalize(x, layer.attention_norm, layer.eps), attention))
    return x + sites.at(MLP_OUT, layer.feed_forward(normalize(x, layer.mlp_norm, layer.eps)))


def _has_stock_forward(layer: nn.Module) -> bool:
    return type(layer).forward is DecoderLayer.forward


@functools.cache  # a compiled function must get the same object in every call
def _listed_among(layers: tuple[int, ...], first: int, count: int) -> tuple[int, ...]:
    """The listed `layers` in a stack of `count`, numbered from its `first`."""
    return tuple(layer - first for layer in layers if first <= layer < first + count)


def _renew_addresses(stack: FusedStack, layers: Sequence[DecoderLayer], norm: Tensor) -> None:
    """After an update of the weights, a matrix may have moved, and the float32 copies of the vectors are old."""
    addresses = address_table([_as_dense(layer) for layer in layers])
    stack.addresses.copy_(addresses)
    vars(stack.addresses).update(vars(addresses))
    stack.final_norm.copy_(norm)


def _split_evenly(stack: Stack) -> list[Stack]:
    """Cut a stack into pieces of equal size, so that those with the same formats share one compiled build."""
    depth = len(stack.layers)
    size = max(n for n in range(1, _MAX_COMPILED_LAYERS + 1) if depth % n == 0)
    return [stack._replace(layers=stack.layers[start : start + size]) for start in range(0, depth, size)]


def _as_dense(layer: DecoderLayer) -> DenseLayer:
    assert not isinstance(layer.mlp, Mixture)
    activation = Activation.GATE
    if isinstance(layer.mlp, GeluMLP):
        activation = Activation.TANH_GELU if layer.mlp.tanh else Activation.GELU
    norms = layer.attention_norm, layer.qk_norm, layer.mlp_norm
    return DenseLayer(norms, (layer.qkv, layer.out, *layer.mlp[:2]), activation)


def _layer_context(spec: DecoderSpec, features: DecoderFeatures, reader: Reader, index: int) -> LayerContext:
    # Under int4 the last layer keeps 8 bits. In SmolLM2-135M, it alone would add a quarter to the loss in quality.
    if index == spec.num_hidden_layers - 1 and reader.may_be_int4 is None:
        reader = attrs.evolve(reader, may_be_int4=False)
    return LayerContext(spec=spec, features=features, reader=reader / f"layers.{index}", index=index)
