"""Turns a step's readings of the listed layers into exports: sublayers' outputs, and attention patterns."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels import AttentionShape
from omnirun.models.layers.backbone import Cache
from omnirun.models.layers.steering import Offer, reading_widths
from omnirun.runner.parts.protocols import RunnerContext, Span


class SiteExports:
    """Only an engine with `runner.steering.layers` has one.

    The exporter takes a sublayer's output as it takes a hidden state. A pattern is computed here, from the queries
    that the step has kept and the keys in the KV cache, so no attention kernel has to give up its weights.
    """

    def __init__(self, context: RunnerContext, offers: Mapping[int, Offer]) -> None:
        self._backbone = context.model.backbone
        self._offers = offers
        self._num_states = self._backbone.spec.num_hidden_layers + 1
        widths = reading_widths(offers, context.hidden_size)
        self._borders = list(itertools.accumulate(widths.values()))[:-1]
        self._indices = {name: index for index, name in enumerate(widths, start=self._num_states)}
        # By request key and export name: the rows so far, in pieces [heads, rows, the positions up to the last row].
        self._patterns: defaultdict[int, defaultdict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._averaged: set[int] = set()

    def with_readings(self, states: Sequence[Tensor], readings: Tensor) -> list[Tensor]:
        """The states as `Export.layers` counts them: the hidden ones, then the readings, and the final one again."""
        padding = [states[-1]] * (self._num_states - len(states))  # for the layers that did not run
        return [*states, *padding, *readings.tensor_split(self._borders, 1), states[-1]]

    def collect(self, spans: dict[int, Span], states: Sequence[Tensor], cache: Cache, tables: Tensor) -> None:
        """Add this step's rows to the patterns. `states` are from `with_readings`, and `tables` are the blocks'."""
        views: list[Tensor] = []
        for first_row, span in spans.items():
            request = span.request
            export = request.export
            start = max(span.start, request.first_export)
            stop = span.start + span.length
            if export.positions == "prompt":
                stop = min(stop, request.prompt.length)
            if export.positions == "last":
                start = max(start, stop - 1)
            if export.positions == "mean" and export.patterns:
                self._averaged.add(request.key)
            for name, layer in export.patterns.items():
                pieces = self._patterns[request.key][name]
                _, shape, keys_view = self._offers[layer]
                assert shape
                if start >= stop:
                    pieces[:] = pieces or [states[0].new_empty(shape.heads, 0, 0, dtype=torch.float32)]
                    continue
                views = views or self._backbone.cache_views(cache)
                queries = states[self._indices[name]][first_row + start - span.start : first_row + stop - span.start]
                if export.positions == "last":
                    pieces.clear()
                pieces.append(_pattern(queries, views[keys_view], tables[span.slot], stop, shape))

    def finish(self, key: int) -> dict[str, Tensor]:
        """Forget a request, known or not. Returns its patterns, each [heads, rows, positions]."""
        patterns = {}
        for name, pieces in self._patterns.pop(key, {}).items():
            length = pieces[-1].shape[2]
            whole = torch.cat([F.pad(piece, (0, length - piece.shape[2])) for piece in pieces], 1)
            patterns[name] = whole.mean(1, keepdim=True) if key in self._averaged else whole
        self._averaged.discard(key)
        return patterns

    def release(self, key: int) -> None:
        self._patterns.pop(key, None)
        self._averaged.discard(key)


def _pattern(queries: Tensor, keys: Tensor, table: Tensor, stop: int, shape: AttentionShape) -> Tensor:
    """The attention weights [heads, rows, stop] of the last rows before position `stop`, in float32.

    `queries` are [rows, heads * dim], `keys` are a layer's cache, and `table` [pages] has the request's blocks.
    """
    rows = len(queries)
    positions = torch.arange(stop, device=keys.device)
    block_size = keys.shape[2]
    own_keys = keys[table[positions // block_size], :, positions % block_size].float()  # [stop, kv_heads, dim]
    grouped = queries.float().view(rows, shape.kv_heads, -1, shape.dim)
    scores: Tensor = torch.einsum("rkgd,pkd->kgrp", grouped, own_keys).flatten(0, 1) * shape.dim**-0.5
    if shape.softcap:
        scores = shape.softcap * torch.tanh(scores / shape.softcap)
    distances = positions[stop - rows :, None] - positions  # [rows, stop]
    visible = (distances >= 0) & (distances < (shape.window or stop))
    return scores.masked_fill(~visible, -torch.inf).softmax(2)
