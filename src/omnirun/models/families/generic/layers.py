"""Calls a transformers decoder on a flat batch of rows, and hands its attention and its layers' inputs to a visitor."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "omnirun"  # the `attn_implementation` under which transformers calls our attention, and builds no mask


class Visitor(Protocol):
    """Follows one forward pass. Its tensors have transformers' shapes."""

    def enter_layer(self, hidden: Tensor) -> Tensor:
        """Take the next layer's input [batch, length, width], and return what the layer is to get in its place."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """That layer's attention: [batch, heads, length, dim] each -> [batch, length, heads, dim]."""


_visitor: ContextVar[Visitor] = ContextVar("visitor")


@contextlib.contextmanager
def visiting(visitor: Visitor) -> Iterator[None]:
    token = _visitor.set(visitor)
    try:
        yield
    finally:
        _visitor.reset(token)


def run_rows(decoder: nn.Module, embeddings: Tensor, positions: Tensor, visitor: Visitor) -> Tensor:
    """Embeddings [rows, width] at `positions` [rows] -> the final normed states [rows, width].

    Each row is given as a sequence of one token. So attention is the only way from one row to another.
    """
    with visiting(visitor):
        output = decoder(inputs_embeds=embeddings[:, None], position_ids=positions[:, None], use_cache=False)
    hidden: Tensor = output[0]
    return hidden[:, 0]


def watch_layers(layers: nn.ModuleList) -> None:
    for layer in layers:
        layer.register_forward_pre_hook(_enter_layer, with_kwargs=True)


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _visitor.get().attend(query, key, value, attention_mask, options), None


def _enter_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    visitor = _visitor.get()
    if args:
        return (visitor.enter_layer(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": visitor.enter_layer(kwargs["hidden_states"])}


AttentionInterface.register(ATTENTION, attention_forward)
