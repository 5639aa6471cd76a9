"""The Backbone whose layers are transformers'."""

import functools
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from omnirun.kernels import Attention, AttentionShape
from omnirun.models.families.generic import arguments
from omnirun.models.families.generic.layers import Attend, call_layer, run_rows
from omnirun.models.families.generic.modules import PackedExperts, is_stock
from omnirun.models.families.generic.survey import Findings
from omnirun.models.layers.backbone import AttentionMetadata, Dimensions, LayerCache, Steering, Wanted
from omnirun.models.layers.decoder import Groups, Tables
from omnirun.models.layers.paged_attention import PagedAttention
from omnirun.models.layers.recurrent import HybridCache, LayerState, Recurrence
from omnirun.models.loading.backend import Backend, Rows


class TransformersBackbone:
    """Runs a decoder that `survey` has accepted. Each layer is one compiled call, and like layers share a build."""

    implementation = "transformers"

    def __init__(self, decoder: nn.Module, spec: Dimensions, findings: Findings, backend: Backend) -> None:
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
        self._run_layer = backend.compile(_run_layer, is_fixed=all(map(is_stock, decoder.modules())))
        self._templates: dict[Any, Any] = {}  # so that equal templates are one object, as a compiled call wants

    def new_cache(self, blocks: int, block_size: int) -> dict[int, LayerCache]:
        """By layer, for those that have attention."""

        def allocate(shape: AttentionShape) -> Tensor:
            return torch.empty(blocks, shape.kv_heads, block_size, shape.dim, dtype=self.dtype, device=self._device)

        return {index: LayerCache(allocate(shape), allocate(shape)) for index, (shape, _) in self._attentions.items()}

    def cache_views(self, cache: dict[int, LayerCache] | HybridCache) -> list[Tensor]:
        kv = cache.kv if isinstance(cache, HybridCache) else cache
        return [half for layer in kv.values() for half in layer]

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
        step = _Step(self, cache, AttentionMetadata(*(x.contiguous() for x in metadata)), steering, depth)
        try:
            normed = run_rows(self._decoder, x, metadata.positions, step)
        except _DeepEnough:
            return step.layer_inputs
        return [*step.layer_inputs, normed.to(self.dtype)]  # Mamba 2 keeps its residual in float32


class _DeepEnough(Exception):
    """Leaves the decoder's loop over its layers, which is transformers' code."""


class _Step:
    """The Visitor of one step. Its tensors' batch is the step's rows, and their length is 1."""

    def __init__(
        self,
        backbone: TransformersBackbone,
        cache: dict[int, LayerCache] | HybridCache,
        metadata: AttentionMetadata,
        steering: Steering | None,
        depth: int,
    ) -> None:
        self.layer_inputs: list[Tensor] = []  # each [rows, width]
        self._backbone = backbone
        self._caches = cache.kv if isinstance(cache, HybridCache) else cache
        self._states = cache.states.layers if isinstance(cache, HybridCache) else {}
        self._route = cache.states.route(metadata) if isinstance(cache, HybridCache) else None
        self._metadata = metadata
        self._steering = steering
        self._depth = depth

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        backbone = self._backbone
        index = len(self.layer_inputs)
        if self._steering and index in self._steering.layers:
            hidden = hidden + self._steering.offsets[:, self._steering.layers.index(index), None]
        self.layer_inputs.append(hidden[:, 0])
        if index == self._depth:
            raise _DeepEnough
        shape, kernel = backbone._attentions.get(index, (None, None))
        cache = self._caches.get(index)
        state = self._states.get(index)
        if backbone._output_template is None:
            attend = _attention(shape, kernel, cache, *self._metadata)
            recurrence = _recurrence(state, self._route, self._metadata.groups)
            return call_layer(layer, attend, hidden, args, kwargs, recurrence)

        tensors: list[Tensor] = []
        template = arguments.split((hidden, args, tuple(kwargs.items())), tensors)
        template = backbone._templates.setdefault(template, template)
        rows = len(hidden)
        tensors = [x if len(x) == rows else x.expand(rows, *x.shape[1:]) for x in tensors]
        outputs = backbone._run_layer(
            layer, template, shape, kernel, cache, state, *self._metadata, self._route, *tensors
        )
        return arguments.fill(backbone._output_template, iter(outputs))


def _run_layer(
    layer: nn.Module,
    template: Any,
    shape: AttentionShape | None,
    kernel: Attention | None,
    cache: LayerCache | None,
    state: LayerState | None,
    tables: Tables,
    slots: Rows,
    positions: Rows,
    groups: Groups,
    route: Annotated[Tensor | None, "rows"],
    *tensors: Rows,
) -> tuple[Tensor, ...]:
    """Returns the tensors in the layer's output. `template` and `tensors` are its arguments."""
    hidden, args, kwargs = arguments.fill(template, iter(tensors))
    attend = _attention(shape, kernel, cache, tables, slots, positions, groups)
    outputs: list[Tensor] = []
    arguments.split(call_layer(layer, attend, hidden, args, dict(kwargs), _recurrence(state, route, groups)), outputs)
    return tuple(outputs)


def _attention(
    shape: AttentionShape | None, kernel: Attention | None, cache: LayerCache | None, *metadata: Tensor
) -> Attend | None:
    """A layer without attention must not touch the metadata, or its build would hold sizes of tensors that it lacks."""
    if shape is None or kernel is None or cache is None:
        return None
    return functools.partial(_attend, PagedAttention(shape, kernel, cache, AttentionMetadata(*metadata)))


def _recurrence(state: LayerState | None, route: Tensor | None, groups: Tensor) -> Recurrence | None:
    return None if state is None or route is None else Recurrence(state, route, groups)


def _attend(
    attention: PagedAttention, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor:
    queries = query.squeeze(2)  # [rows, heads, dim]
    usual_scaling = attention.shape.dim**-0.5  # what the kernels apply
    scaling = options.get("scaling") or usual_scaling
    if scaling != usual_scaling:
        queries = queries * (scaling / usual_scaling)
    return attention(queries, key.squeeze(2), value.squeeze(2))[:, None]
