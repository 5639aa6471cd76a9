"""Lays a step's spans out as rows, and keeps the block tables that lead from them into the KV cache."""

import attrs
import torch
from torch import Tensor

from omnirun.checking import Positive, checked
from omnirun.models.decoder import Placement
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.protocols import Batch, RunnerContext, Span
from omnirun.scheduler.block_pool import SCRATCH_BLOCK

_CUDA_CONTEXT_BUCKETS = [256, 1024, 4096]


class PagedInputBatch:
    @attrs.frozen(kw_only=True, field_transformer=checked)
    class Config:
        # A CUDA graph fixes how far back attention reads. None: three lengths with graphs, exact lengths without.
        context_buckets: list[Positive] | None = None

    def __init__(self, config: Config, context: RunnerContext) -> None:
        buckets = config.context_buckets
        if buckets is None:
            buckets = _CUDA_CONTEXT_BUCKETS if context.cuda_graphs else []
        self.context_buckets = sorted({min(size, context.max_len) for size in buckets})
        self._device = context.backend.device
        pages = -(-context.max_len // context.block_size)
        self._tables = torch.full((context.num_slots, pages), SCRATCH_BLOCK, device=self._device)
        self._filled = [0] * context.max_batch

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._filled[slot] = 0

    def add_blocks(self, slot: int, block_ids: list[int]) -> None:
        if block_ids:
            start = self._filled[slot]
            self._filled[slot] += len(block_ids)
            self._tables[slot, start : self._filled[slot]] = torch.tensor(block_ids)

    def prepare(self, spans: list[Span]) -> Batch:
        # The single rows come first and attend as one group. Each longer span is a group of its own.
        single, longer = [s for s in spans if s.length == 1], [s for s in spans if s.length > 1]
        groups = [(len(single), 1, max(s.start for s in single) + 1)] if single else []
        groups += [(1, s.length, s.start + s.length) for s in longer]
        slots: list[int] = []
        positions: list[int] = []
        sample_rows = []
        for span in single + longer:
            slots += [span.slot] * span.length
            positions += range(span.start, span.start + span.length)
            if span.samples:
                sample_rows.append(len(slots) - 1)
        upload = torch.tensor(slots + positions + sample_rows, device=self._device)
        rows = len(slots)
        placement = Placement(self._tables, upload[:rows], upload[rows : 2 * rows], torch.tensor(groups, device="cpu"))
        return Batch(single + longer, placement, None if len(sample_rows) == rows else upload[2 * rows :])

    def place_decodes(self, slots: Tensor, positions: Tensor, context: int) -> Placement:
        return Placement(self._tables, slots, positions, torch.tensor([[len(slots), 1, context]], device="cpu"))
