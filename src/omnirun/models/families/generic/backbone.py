"""The Backbone whose layers are transformers'."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from omnirun.kernels import AttentionShape
from omnirun.models.families.generic import arguments
from omnirun.models.families.generic.chain import Chain, Stack
from omnirun.models.families.generic.layer_step import Layer, step_layer
from omnirun.models.families.generic.layers import needs_ids, run_rows
from omnirun.models.families.generic.modules import PackedExperts, is_stock
from omnirun.models.families.generic.sites import SiteFinder
from omnirun.models.families.generic.survey import Findings, trial_recurrences
from omnirun.models.layers.backbone import AttentionMetadata, Dimensions, LayerCache, Wanted
from omnirun.models.layers.decoder import Groups, Tables
from omnirun.models.layers.recurrent import HybridCache, find_route
from omnirun.models.layers.steering import Edits, Offer, Steering, Vectors
from omnirun.models.loading.backend import Backend, Rows


class _Bound(NamedTuple):
    """The layers on one cache. They are kept, since a compiled call wants the same objects each time."""

    cache: object
    layers: list[Layer]
    stacks: list[Stack]  # of the Chain, if there is one


class TransformersBackbone:
    """Runs a decoder that `survey` has accepted. Each layer is one compiled call, and like layers share a build.

    With the CPU kernels, most decoders run as a `Chain` instead.
    """

    implementation = "transformers"

    def __init__(
        self, decoder: nn.Module, spec: Dimensions, findings: Findings, max_len: int, backend: Backend
    ) -> None:
        shapes = {index: shape for index, shape in enumerate(findings.shapes) if shape}
        self.spec = spec
        self.dtype = backend.dtype
        self.layers = range(len(findings.shapes))
        self.state_shapes = findings.state_shapes
        self.final_norm = findings.final_norm
        self._decoder = decoder
        self._device = backend.device
        self._attentions = {index: (shape, backend.kernels.attention(shape)) for index, shape in shapes.items()}
        self.live_lengths = all(attention.live_lengths for _, attention in self._attentions.values())
        # transformers' own experts get their rows on the host, which neither a CUDA graph nor a build can do.
        experts = [module for name, module in decoder.named_modules() if "expert" in name]
        self.capturable = not experts or any(isinstance(module, PackedExperts) for module in experts)
        self.bytes_per_position = sum(2 * x.kv_heads * x.dim for x in shapes.values()) * self.dtype.itemsize
        self._output_template = findings.output_template if self.capturable else None
        # A user's own layers may have settings that change. Nobody else holds the stock ones.
        is_fixed = all(map(is_stock, decoder.modules()))
        self._modules = findings.layers
        self._run_layer = backend.compile(_run_layer, is_fixed=is_fixed)
        self._find_route = backend.compile(find_route, is_fixed=True)
        self._templates: dict[Any, Any] = {}  # so that equal templates are one object, as a compiled call wants
        self._bound: _Bound | None = None
        self._chain = None
        # On a GPU, CUDA graphs hide transformers' loop. A user's decoder may do there what no trial has shown.
        if findings.is_chain and backend.kernels.fuses and self.capturable and is_fixed:
            pairs = zip(findings.shapes, findings.layers, strict=True)
            kinds = [(shape, *map(type, layer.modules())) for shape, layer in pairs]
            self._chain = Chain(decoder, self.final_norm, self._output_template, kinds, max_len, backend)

    def new_cache(self, blocks: int, block_size: int) -> dict[int, LayerCache]:
        """By layer, for those that have attention."""

        def allocate(shape: AttentionShape) -> Tensor:
            return torch.empty(blocks, shape.kv_heads, block_size, shape.dim, dtype=self.dtype, device=self._device)

        return {index: LayerCache(allocate(shape), allocate(shape)) for index, (shape, _) in self._attentions.items()}

    def cache_views(self, cache: dict[int, LayerCache] | HybridCache) -> list[Tensor]:
        kv = cache.kv if isinstance(cache, HybridCache) else cache
        return [half for layer in kv.values() for half in layer]

    def list_layers(self, layers: Sequence[int]) -> dict[int, Offer]:
        self._chain = None  # It has no sites.
        decoder: Any = self._decoder
        token_ids = positions = torch.arange(2, device=self._device)
        inputs = token_ids if needs_ids(decoder) else decoder.get_input_embeddings()(token_ids)
        finder = SiteFinder(layers, trial_recurrences(self.state_shapes, 1, self._device))
        run_rows(decoder, inputs, positions, finder)
        offers = {layer: Offer(has_outputs=layer in finder.with_outputs) for layer in layers}
        for number, (layer, (shape, _)) in enumerate(self._attentions.items()):
            if layer in offers:
                offers[layer] = offers[layer]._replace(attention=shape, keys_view=2 * number)
        return offers

    def __call__(
        self,
        x: Tensor,
        cache: dict[int, LayerCache] | HybridCache,
        metadata: AttentionMetadata,
        steering: Steering | None = None,
        wanted: Wanted | None = None,
    ) -> list[Tensor]:
        """`x` is the rows' embeddings, or their token ids [rows] for a decoder that needs those."""
        depth = wanted.depth if wanted else len(self.layers)
        metadata = AttentionMetadata(*(x.contiguous() for x in metadata))
        route = None
        if isinstance(cache, HybridCache):
            [route] = self._find_route(cache.states.routing, cache.states.saves, *metadata[:3])
        bound = self._bind(cache)
        if self._chain:
            return self._chain(x, bound.stacks, metadata, route, depth)
        step = _Step(self, bound.layers, metadata, route, steering, depth)
        try:
            normed = run_rows(self._decoder, x, metadata.positions, step)
        except _DeepEnough:
            return step.layer_inputs
        return [*step.layer_inputs, normed.to(self.dtype)]  # Mamba 2 keeps its residual in float32

    def _bind(self, cache: dict[int, LayerCache] | HybridCache) -> _Bound:
        if self._bound is None or self._bound.cache is not cache:
            caches = cache.kv if isinstance(cache, HybridCache) else cache
            states = cache.states.layers if isinstance(cache, HybridCache) else {}
            layers = []
            for index, module in enumerate(self._modules):
                shape, kernel = self._attentions.get(index, (None, None))
                layers.append(Layer(module, shape, kernel, caches.get(index), states.get(index)))
            self._bound = _Bound(cache, layers, self._chain.stacks(layers) if self._chain else [])
        return self._bound


class _DeepEnough(Exception):
    """Leaves the decoder's loop over its layers, which is transformers' code."""


class _Step:
    """The Visitor of one step. Its tensors' batch is the step's rows, and their length is 1."""

    def __init__(
        self,
        backbone: TransformersBackbone,
        layers: list[Layer],
        metadata: AttentionMetadata,
        route: Tensor | None,
        steering: Steering | None,
        depth: int,
    ) -> None:
        self.layer_inputs: list[Tensor] = []  # each [rows, width]
        self._backbone = backbone
        self._layers = layers
        self._route = route
        self._metadata = metadata
        self._steering = steering
        self._depth = depth
        # By the ids of a layer's arguments: the arguments, so that nothing else takes those ids, and their split.
        self._splits: dict[tuple[object, ...], tuple[object, tuple[Any, list[Tensor]]]] = {}

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        backbone = self._backbone
        index = len(self.layer_inputs)
        steering = self._steering
        layer_input = hidden[:, 0]
        if index == self._depth:
            self.layer_inputs.append(steering.edit_input(index, layer_input) if steering else layer_input)
            raise _DeepEnough
        edits = steering.edits_of(index) if steering else None
        vectors = steering.vectors if steering and edits is not None else None
        own = self._layers[index]
        seen: Sequence[Tensor]
        if backbone._output_template is None:
            output, seen = step_layer(own, self._metadata, self._route, hidden, args, kwargs, vectors, edits)
        else:
            template, tensors = self._split(args, kwargs)
            results = backbone._run_layer(own, template, *self._metadata, self._route, vectors, edits, hidden, *tensors)
            output = arguments.fill(backbone._output_template, results)
            seen = results[arguments.count_tensors(backbone._output_template) :]
        self.layer_inputs.append(seen[0] if seen else layer_input)
        if steering:
            steering.keep(seen[1:])
        return output

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        """A layer's other arguments, as a template and tensors [rows, ...]. Most layers get the very same ones."""
        key = *map(id, args), *kwargs, *map(id, kwargs.values())
        if key not in self._splits:
            tensors: list[Tensor] = []
            given = args, tuple(kwargs.items())
            template = arguments.split(given, tensors)
            template = self._backbone._templates.setdefault(template, template)
            rows = len(self._metadata.slots)
            tensors = [x if len(x) == rows else x.expand(rows, *x.shape[1:]) for x in tensors]
            self._splits[key] = given, (template, tensors)
        return self._splits[key][1]


def _run_layer(
    layer: Layer,
    template: Any,
    tables: Tables,
    slots: Rows,
    positions: Rows,
    groups: Groups,
    route: Annotated[Tensor | None, "rows"],
    vectors: Vectors,
    edits: Edits,
    hidden: Rows,
    *tensors: Rows,
) -> tuple[Tensor, ...]:
    """The tensors in the layer's output, and then what its sites saw. `template` and `tensors` follow `hidden`."""
    args, kwargs = arguments.fill(template, tensors)
    metadata = tables, slots, positions, groups
    output, seen = step_layer(layer, metadata, route, hidden, args, dict(kwargs), vectors, edits)
    outputs: list[Tensor] = []
    arguments.split(output, outputs)
    return *outputs, *seen
