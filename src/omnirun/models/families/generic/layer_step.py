"""Runs one of transformers' layers on a step's rows, with our attention, its recurrent state and its sites."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from omnirun.kernels import Attention, AttentionShape
from omnirun.models.families.generic.layers import call_layer
from omnirun.models.layers.backbone import AttentionMetadata, LayerCache
from omnirun.models.layers.paged_attention import PagedAttention, SiteAttention
from omnirun.models.layers.recurrent import LayerState, Recurrence
from omnirun.models.layers.steering import INPUT, LayerSites


class Layer(NamedTuple):
    """A layer, with whichever it has of an attention and a recurrent state."""

    module: Any
    shape: AttentionShape | None
    kernel: Attention | None
    cache: LayerCache | None
    state: LayerState | None


def step_layer(
    layer: Layer,
    metadata: Sequence[Tensor],
    route: Tensor | None,
    hidden: Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    vectors: Tensor | None = None,
    edits: Tensor | None = None,
) -> tuple[Any, list[Tensor]]:
    """The layer's output, and what its sites have seen. Only a listed layer has sites, `vectors` and `edits`.

    `metadata` is the fields of an AttentionMetadata. A layer without attention must not make one of them, or its build
    would hold sizes of tensors that it lacks.
    """
    module = layer.module
    attention = None
    if layer.shape is not None and layer.kernel is not None and layer.cache is not None:
        attention = PagedAttention(layer.shape, layer.kernel, layer.cache, AttentionMetadata(*metadata))
    recurrence = None if layer.state is None or route is None else Recurrence(layer.state, route, metadata[-1])
    if vectors is None or edits is None:
        attend = None if attention is None else functools.partial(_attend, attention)
        return call_layer(module, attend, hidden, args, kwargs, recurrence), []
    sites = LayerSites(vectors, edits)
    attend = None if attention is None else functools.partial(_attend, SiteAttention(attention, sites))
    module.omnirun_sites.sites = sites
    try:
        return call_layer(module, attend, sites.at(INPUT, hidden), args, kwargs, recurrence), sites.seen()
    finally:
        module.omnirun_sites.sites = None


def _attend(
    attention: PagedAttention, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor:
    queries = query.squeeze(2)  # [rows, heads, dim]
    usual_scaling = attention.shape.dim**-0.5  # what the kernels apply
    scaling = options.get("scaling") or usual_scaling
    if scaling != usual_scaling:
        queries = queries * (scaling / usual_scaling)
    return attention(queries, key.squeeze(2), value.squeeze(2))[:, None]
