"""Lays a step's spans out as rows, and keeps the block tables that lead from them into the KV cache."""

import itertools
from typing import NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from omnirun.checking import Count, Positive, checked
from omnirun.models.layers.decoder import AttentionMetadata
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import Batch, RunnerContext, Span
from omnirun.runner.transfer import upload
from omnirun.scheduler.block_pool import SCRATCH_BLOCK

_GATHERED_CONTEXTS = [256, 1024, 4096]
_SHORT_SPAN = 512 * 512
_MAX_CAPTURED_ROWS = 2048  # so many rows keep a GPU busy without a graph


class _Rows(NamedTuple):
    """A step's slots and positions, on the host and on the device."""

    slots: list[int]
    positions: list[int]
    tensors: list[Tensor]


class PagedInputBatch:
    @attrs.frozen(kw_only=True, field_transformer=checked)
    class Config:
        # How far back a CUDA graph's attention may read. None: to the end with the Triton kernel, else three lengths.
        context_buckets: list[Positive] | None = None
        # A span whose rows times its end come to at most this attends row by row, as decodes do, and so can share
        # their graph. None: 512 * 512 with graphs and the Triton kernel, otherwise 0.
        short_span: Count | None = None

    def __init__(self, config: Config, context: RunnerContext) -> None:
        live, buckets = context.model.backbone.live_lengths, config.context_buckets
        if buckets is None and context.cuda_graphs:
            buckets = [context.max_len] if live else _GATHERED_CONTEXTS
        self.context_buckets = sorted({min(size, context.max_len) for size in buckets or ()})
        usual = _SHORT_SPAN if live and context.cuda_graphs else 0
        self._short_span = usual if config.short_span is None else config.short_span
        spanned = min(context.max_step_tokens, _MAX_CAPTURED_ROWS) if self._short_span else 0
        self.max_captured_rows = max(context.max_batch, spanned)

        self._device = context.device
        pages = -(-context.max_len // context.block_size)
        self._tables = torch.full((context.num_slots, pages), SCRATCH_BLOCK, device=self._device)
        self._filled = [0] * context.max_batch
        self._new_blocks: dict[int, int] = {}  # by place in the flattened tables; they go up with the next batch
        self._last = _Rows([], [], [])

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._filled[slot] = 0

    def add_blocks(self, slot: int, block_ids: list[int]) -> None:
        first = slot * self._tables.shape[1] + self._filled[slot]
        self._filled[slot] += len(block_ids)
        self._new_blocks.update(enumerate(block_ids, start=first))

    def prepare(self, spans: list[Span]) -> Batch:
        # The rows of decodes and short spans come first and attend as one group. Each long span is a group of its own.
        single, longer = [s for s in spans if s.length == 1], [s for s in spans if s.length > 1]
        long = [s for s in longer if s.length * (s.start + s.length) > self._short_span]
        short = [s for s in longer if s.length * (s.start + s.length) <= self._short_span]
        slots, positions = [s.slot for s in single], [s.start for s in single]
        sample_rows = [row for row, span in enumerate(single) if span.samples]
        for span in short + long:
            slots += [span.slot] * span.length
            positions += range(span.start, span.start + span.length)
            if span.samples:
                sample_rows += range(len(slots) - 1 - len(span.drafts), len(slots))
        rows = len(slots) - sum(span.length for span in long)
        groups = [(rows, 1, max(positions[:rows]) + 1)] if rows else []
        groups += [(1, span.length, span.start + span.length) for span in long]

        all_sample = len(sample_rows) == len(slots)
        *place, sampled = self._upload_changes(slots, positions, [] if all_sample else sample_rows)
        fits = not long and rows <= self.max_captured_rows
        return Batch(
            spans=single + short + long,
            placement=AttentionMetadata(self._tables, place[0], place[1], torch.tensor(groups, device="cpu")),
            sample_rows=None if all_sample else sampled,
            capturable=fits and all(span.start >= span.request.first_captured for span in spans),
        )

    def place(self, slots: Tensor, positions: Tensor, group: tuple[int, int, int]) -> AttentionMetadata:
        return AttentionMetadata(self._tables, slots, positions, torch.tensor([group], device="cpu"))

    def _upload_changes(self, slots: list[int], positions: list[int], sample_rows: list[int]) -> list[Tensor]:
        """The three as tensors. When the last step's rows just go on, the device works their positions out itself."""
        last, blocks = self._last, self._new_blocks
        go_on = slots == last.slots and positions == [position + 1 for position in last.positions]
        columns = [list(blocks), list(blocks.values()), sample_rows, *([] if go_on else [slots, positions])]
        packed = upload(np.fromiter(itertools.chain(*columns), np.int64), self._device)
        pages, block_ids, sampled, *place = packed.split_with_sizes([len(column) for column in columns])
        if blocks:
            self._tables.view(-1)[pages] = block_ids
            blocks.clear()
        self._last = _Rows(slots, positions, place or [last.tensors[0], last.tensors[1] + 1])
        return [*self._last.tensors, sampled]
