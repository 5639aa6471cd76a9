"""Picks out the hidden states that requests ask for. Nothing is copied for a request that asks for none."""

from collections.abc import Sequence
from typing import Literal

import attrs
import torch
from torch import Tensor

from omnirun.checking import checked
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.protocols import Batch, RunnerContext


@attrs.define
class _Reduction:
    """The last row, or the sum of all rows, so far. It stays on the device."""

    rows: dict[str, Tensor] = attrs.Factory(dict)  # [1, width]
    summed: int = 0


class HiddenStateExporter:
    @attrs.frozen(kw_only=True, field_transformer=checked)
    class Config:
        dtype: Literal["float32", "model"] = "float32"

    def __init__(self, config: Config, context: RunnerContext) -> None:
        self._dtype = torch.float32 if config.dtype == "float32" else context.backend.dtype
        self._reductions = [_Reduction() for _ in range(context.max_batch)]

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._reductions[slot] = _Reduction()

    def collect(self, batch: Batch, states: Sequence[Tensor], rows: Tensor) -> dict[int, dict[str, Tensor]]:
        exports, row = {}, 0
        for request, slot, start, count in batch.spans:
            export, own = request.export, slice(row, row + count)
            row = own.stop
            if not export.names:
                continue
            tensors = {name: states[layer][own] for name, layer in export.layers.items()}
            reduction = self._reductions[slot]
            if export.positions == "mean":
                reduction.summed = start + count
                for name, x in tensors.items():
                    reduction.rows[name] = x.sum(0, keepdim=True, dtype=torch.float32) + reduction.rows.get(name, 0)
                tensors = {}
            if "token_ids" in export.names:
                tensors["token_ids"] = rows[slot, start : start + count, 0]
            if export.positions == "last":
                reduction.rows = {name: self._own_copy(x[-1:]) for name, x in tensors.items()}
            else:
                wanted = export.select(request.prompt.length, start, start + count)
                exports[request.key] = {name: self._own_copy(x[wanted]) for name, x in tensors.items()}
        return exports

    def finish(self, slot: int) -> dict[str, Tensor]:
        reduction = self._reductions[slot]
        if not reduction.summed:
            return reduction.rows
        return {name: self._own_copy(total / reduction.summed) for name, total in reduction.rows.items()}

    def _own_copy(self, x: Tensor) -> Tensor:
        return x.to(self._dtype if x.is_floating_point() else torch.int64, copy=True)
