"""Picks out the hidden states that requests ask for. Nothing is copied for a request that asks for none."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from omnirun.config.parts import ExporterConfig
from omnirun.runner.parts.protocols import RunnerContext, Span
from omnirun.runner.transfer import upload

_Layers = tuple[tuple[str, int], ...]  # the items of a request's `export.layers`


class _Pick(NamedTuple):
    """The rows of a step that one request exports, and the mapping that their copies go into."""

    rows: range
    tensors: dict[str, Tensor]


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
        picks: defaultdict[_Layers, list[_Pick]] = defaultdict(list)
        token_ids = []
        for first_row, span in spans.items():
            request = span.request
            export = request.export
            # The positions from `start` up to `stop` are exported.
            start = max(span.start, request.first_export)
            stop = span.start + span.length
            if start > stop or (start == stop and export.positions == "last"):
                continue
            if export.positions == "prompt":
                stop = max(min(stop, request.prompt.length), start)
            tensors: dict[str, Tensor] = {}
            if export.positions == "last":
                start = stop - 1
                self._reductions[request.key].rows = tensors
            else:
                exports[request.key] = tensors
            step_rows = range(first_row + start - span.start, first_row + stop - span.start)
            if export.positions == "mean":
                # Accepted drafts are added one by one, so that the sum is rounded as it is without them.
                for piece in [range(row, row + 1) for row in step_rows] if span.drafts else [step_rows]:
                    own = {name: states[layer][piece.start : piece.stop] for name, layer in export.layers.items()}
                    self._reductions[request.key].add(own, len(piece))
            elif export.layers:
                picks[tuple(export.layers.items())].append(_Pick(step_rows, tensors))
            if "token_ids" in export.names:
                token_ids.append((tensors, rows[span.slot, start:stop, 0]))
        for layers, same_layers in picks.items():
            self._copy_rows(states, layers, same_layers)
        for tensors, own_ids in token_ids:  # they come after the hidden states
            tensors["token_ids"] = self._copy(own_ids)
        return exports

    def finish(self, key: int) -> dict[str, Tensor]:
        reduction = self._reductions.pop(key, _Reduction())
        if not reduction.num_summed:
            return reduction.rows
        return {name: self._copy(total / reduction.num_summed) for name, total in reduction.rows.items()}

    def _copy_rows(self, states: Sequence[Tensor], layers: _Layers, picks: list[_Pick]) -> None:
        """Copy each layer for all these requests at once, since a decode's single row costs less than an op does.

        Each piece has memory of its own, so that a long request does not keep the rows of finished ones alive.
        """
        index = upload([row for pick in picks for row in pick.rows], states[0].device)
        lengths = [len(pick.rows) for pick in picks]
        for name, layer in layers:
            gathered = states[layer].index_select(0, index).to(self._dtype)
            pieces = torch.ops.aten.split_with_sizes_copy.default(gathered, lengths)
            for pick, piece in zip(picks, pieces, strict=True):
                pick.tensors[name] = piece

    def _copy(self, x: Tensor) -> Tensor:
        """Convert to the exported dtype. It always copies, because later steps overwrite the runner's buffers."""
        return x.to(self._dtype if x.is_floating_point() else torch.int64, copy=True)
