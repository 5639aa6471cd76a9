"""Keeps the backbone's latest hidden states for a drafter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnirun.runner.parts.protocols import RunnerContext, Span
from omnirun.runner.transfer import upload


class RecentStates:
    """Some of the hidden states of each slot's last `size` positions, in a ring."""

    def __init__(self, indices: Sequence[int], size: int, context: RunnerContext) -> None:
        self._indices = indices
        self._size = size
        shape = context.num_slots, size, len(indices), context.hidden_size
        self._ring = torch.empty(shape, dtype=context.dtype, device=context.device)
        self._ring[context.scratch_slot] = 0

    def write(self, spans: dict[int, Span], states: Sequence[Tensor]) -> None:
        """The arguments are those of `SpanDrafter.observe`."""
        kept = [
            (row + offset, span.slot, (span.start + offset) % self._size)
            for row, span in spans.items()
            for offset in range(max(span.length - self._size, 0), span.length)
        ]
        if kept and self._indices:
            rows, slots, places = upload(list(zip(*kept, strict=True)), self._ring.device)
            self._ring[slots, places] = torch.stack([states[index][rows] for index in self._indices], 1)

    def read(self, slots: Tensor, positions: Tensor) -> Tensor:
        """[rows] -> [rows, states, width]"""
        return self._ring[slots, positions % self._size]
