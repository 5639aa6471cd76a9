"""Calls a transformers decoder on a flat batch of rows, and lets a visitor run each layer and its attention."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from omnirun.models.layers.recurrent import Recurrence

ATTENTION = "omnirun"  # the `attn_implementation` under which transformers calls our attention, and builds no mask

# Takes the query, key and value, each [batch, heads, length, dim], the mask and the options.
# Returns [batch, length, heads, dim].
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]


class Visitor(Protocol):
    """Follows one forward pass. Its tensors have transformers' shapes."""

    def run_layer(self, layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the next layer on its input [batch, length, width] and its other arguments, through `call_layer`."""


class _Port:
    """Where a layer's modules find the attention and state of the call in progress. Dynamo follows no ContextVar."""

    def __init__(self) -> None:
        self.attend: Attend | None = None
        self.recurrence: Recurrence | None = None


_visitor: ContextVar[Visitor] = ContextVar("visitor")


@contextlib.contextmanager
def visiting(visitor: Visitor) -> Iterator[None]:
    token = _visitor.set(visitor)
    try:
        yield
    finally:
        _visitor.reset(token)


def needs_ids(decoder: PreTrainedModel) -> bool:
    """Whether embeddings are not enough. Gemma 4 E2B looks ids up for every layer, and Falcon-H1 scales only those."""
    return bool(vars(decoder.config).get("hidden_size_per_layer_input")) or decoder.config.model_type == "falcon_h1"


def run_rows(decoder: nn.Module, inputs: Tensor, positions: Tensor, visitor: Visitor) -> Tensor:
    """Embeddings [rows, width] or token ids [rows], at `positions` [rows] -> the final normed states [rows, width].

    Each row is given as a sequence of one token. So only attention and our mixers lead from one row to another.
    """
    name = "inputs_embeds" if inputs.is_floating_point() else "input_ids"
    with visiting(visitor):
        output = decoder(**{name: inputs[:, None]}, position_ids=positions[:, None], use_cache=False)
    hidden: Tensor = output[0]
    return hidden[:, 0]


def watch_layers(layers: nn.ModuleList) -> None:
    for layer in layers:
        port = _Port()
        for module in layer.modules():
            vars(module)["omnirun_port"] = port
        layer.forward = functools.partial(_visit_layer, layer)


def call_layer(
    layer: Any,
    attend: Attend | None,
    hidden: Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    recurrence: Recurrence | None = None,
) -> Any:
    """The layer's own forward, with `attend` as its attention, and `recurrence` for its mixer."""
    layer.omnirun_port.attend = attend
    layer.omnirun_port.recurrence = recurrence
    try:
        return type(layer).forward(layer, hidden, *args, **kwargs)
    finally:
        layer.omnirun_port.attend = None
        layer.omnirun_port.recurrence = None


def attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return module.omnirun_port.attend(query, key, value, attention_mask, options), None


def _visit_layer(layer: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _visitor.get().run_layer(layer, hidden_states, args, kwargs)


AttentionInterface.register(ATTENTION, attention_forward)
