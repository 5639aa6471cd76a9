"""Picks out the hidden states that requests ask for. Nothing is copied for a request that asks for none."""

from collections import defaultdict
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from omnirun.config.parts import ExporterConfig
from omnirun.runner.parts.protocols import RunnerContext, Span


@attrs.define
class _Reduction:
    """One request's running result: its latest row, or the sum of its rows so far. It stays on the device."""

    rows: dict[str, Tensor] = attrs.Factory(dict)  # by export name, each [1, width]
    num_summed: int = 0

    def add(self, tensors: dict[str, Tensor], count: int) -> None:
        self.num_summed += count
        for name, x in tensors.items():
            self.rows[name] = x.sum(0, keepdim=True, dtype=torch.float32) + self.rows.get(name, 0)


class HiddenStateExporter:
    """The default `HiddenExporter`: copies the hidden states and token ids that a request asks for out of each step.

    Hidden states are [positions, width], and token ids are [positions] in int64. For `export_positions` of "last" or
    "mean", there is one position, which `finish` returns when the request ends. For the other choices, `collect`
    returns each step's positions as they are computed.
    """

    Config = ExporterConfig

    def __init__(self, config: ExporterConfig, context: RunnerContext) -> None:
        self._dtype = torch.float32 if config.dtype == "float32" else context.dtype
        self._reductions: defaultdict[int, _Reduction] = defaultdict(_Reduction)  # by request key

    def collect(self, spans: dict[int, Span], states: Sequence[Tensor], rows: Tensor) -> dict[int, dict[str, Tensor]]:
        exports = {}
        for first_row, span in spans.items():
            request = span.request
            export = request.export
            # The positions from `start` up to `stop` are exported.
            start = max(span.start, request.first_export)
            stop = span.start + span.length
            if start > stop:
                continue
            if export.positions == "prompt":
                stop = max(min(stop, request.prompt.length), start)
            step_rows = slice(first_row + start - span.start, first_row + stop - span.start)
            tensors = {name: states[layer][step_rows] for name, layer in export.layers.items()}
            if export.positions == "mean":
                self._reductions[request.key].add(tensors, stop - start)
                tensors = {}
            if "token_ids" in export.names:
                tensors["token_ids"] = rows[span.slot, start:stop, 0]
            if export.positions != "last":
                exports[request.key] = {name: self._copy(x) for name, x in tensors.items()}
            elif start < stop:
                self._reductions[request.key].rows = {name: self._copy(x[-1:]) for name, x in tensors.items()}
        return exports

    def finish(self, key: int) -> dict[str, Tensor]:
        reduction = self._reductions.pop(key, _Reduction())
        if not reduction.num_summed:
            return reduction.rows
        return {name: self._copy(total / reduction.num_summed) for name, total in reduction.rows.items()}

    def _copy(self, x: Tensor) -> Tensor:
        """Convert to the exported dtype. It always copies, because later steps overwrite the runner's buffers."""
        return x.to(self._dtype if x.is_floating_point() else torch.int64, copy=True)
