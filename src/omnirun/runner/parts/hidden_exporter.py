"""Picks out the hidden states that requests ask for. Nothing is copied for a request that asks for none."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import attrs
import torch
from torch import Tensor

from omnirun.checking import checked
from omnirun.runner.parts.protocols import RunnerContext, Span


@attrs.define
class _Reduction:
    """The last row, or the sum of all rows, so far. It stays on the device."""

    rows: dict[str, Tensor] = attrs.Factory(dict)  # [1, width]
    summed: int = 0

    def add(self, tensors: dict[str, Tensor], count: int) -> None:
        self.summed += count
        for name, x in tensors.items():
            self.rows[name] = x.sum(0, keepdim=True, dtype=torch.float32) + self.rows.get(name, 0)


class HiddenStateExporter:
    @attrs.frozen(kw_only=True, field_transformer=checked)
    class Config:
        dtype: Literal["float32", "model"] = "float32"

    def __init__(self, config: Config, context: RunnerContext) -> None:
        self._dtype = torch.float32 if config.dtype == "float32" else context.dtype
        self._reductions: defaultdict[int, _Reduction] = defaultdict(_Reduction)

    def collect(self, spans: dict[int, Span], states: Sequence[Tensor], rows: Tensor) -> dict[int, dict[str, Tensor]]:
        exports = {}
        for row, span in spans.items():
            request, export = span.request, span.request.export
            start, stop = max(span.start, request.first_export), span.start + span.length
            if start > stop:
                continue
            if export.positions == "prompt":
                stop = max(min(stop, request.prompt.length), start)
            own = slice(row + start - span.start, row + stop - span.start)
            tensors = {name: states[layer][own] for name, layer in export.layers.items()}
            if export.positions == "mean":
                self._reductions[request.key].add(tensors, stop - start)
                tensors = {}
            if "token_ids" in export.names:
                tensors["token_ids"] = rows[span.slot, start:stop, 0]
            if export.positions != "last":
                exports[request.key] = {name: self._own_copy(x) for name, x in tensors.items()}
            elif start < stop:
                self._reductions[request.key].rows = {name: self._own_copy(x[-1:]) for name, x in tensors.items()}
        return exports

    def finish(self, key: int) -> dict[str, Tensor]:
        reduction = self._reductions.pop(key, _Reduction())
        if not reduction.summed:
            return reduction.rows
        return {name: self._own_copy(total / reduction.summed) for name, total in reduction.rows.items()}

    def _own_copy(self, x: Tensor) -> Tensor:
        return x.to(self._dtype if x.is_floating_point() else torch.int64, copy=True)
