"""Lays a step's spans out as rows, and keeps the block tables that lead from them into the KV cache."""

import itertools

import attrs
import numpy as np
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
        self._new_blocks: dict[int, int] = {}  # by place in the flattened tables; they go up with the next batch

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._filled[slot] = 0

    def add_blocks(self, slot: int, block_ids: list[int]) -> None:
        first = slot * self._tables.shape[1] + self._filled[slot]
        self._filled[slot] += len(block_ids)
        self._new_blocks.update(enumerate(block_ids, start=first))

    def prepare(self, spans: list[Span]) -> Batch:
        # The single rows come first and attend as one group. Each longer span is a group of its own.
        single, longer = [s for s in spans if s.length == 1], [s for s in spans if s.length > 1]
        slots, positions = [s.slot for s in single], [s.start for s in single]
        sample_rows = [row for row, span in enumerate(single) if span.samples]
        groups = [(len(single), 1, max(positions) + 1)] if single else []
        for span in longer:
            slots += [span.slot] * span.length
            positions += range(span.start, span.start + span.length)
            groups.append((1, span.length, span.start + span.length))
            if span.samples:
                sample_rows += range(len(slots) - 1 - len(span.drafts), len(slots))

        columns = slots, positions, sample_rows, self._new_blocks.keys(), self._new_blocks.values()
        packed = torch.from_numpy(np.fromiter(itertools.chain(*columns), np.int64)).to(self._device)
        *place, sampled, pages, blocks = packed.split_with_sizes([len(column) for column in columns])
        if self._new_blocks:
            self._tables.view(-1)[pages] = blocks
            self._new_blocks.clear()
        all_sample = len(sample_rows) == len(slots)
        return Batch(
            spans=single + longer,
            placement=Placement(self._tables, place[0], place[1], torch.tensor(groups, device="cpu")),
            sample_rows=None if all_sample else sampled,
            decodes_only=all_sample and not longer and all(s.start >= s.request.first_captured for s in single),
        )

    def place_decodes(self, slots: Tensor, positions: Tensor, context: int) -> Placement:
        return Placement(self._tables, slots, positions, torch.tensor([[len(slots), 1, context]], device="cpu"))
