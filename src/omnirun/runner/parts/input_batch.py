"""Lays a step's spans out as rows, and keeps the block tables that lead from them into the KV cache."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnirun.config.parts import InputBatchConfig
from omnirun.models.layers.backbone import AttentionMetadata
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import Batch, RunnerContext, Span
from omnirun.runner.transfer import upload
from omnirun.scheduler.block_pool import SCRATCH_BLOCK

_GATHERED_CONTEXTS = [256, 1024, 4096]  # the context buckets for PyTorch's attention, which gathers a whole bucket
_SHORT_SPAN = 512 * 512
_MAX_CAPTURED_ROWS = 2048  # a step with more rows than this keeps a GPU busy even without a graph


class _Rows(NamedTuple):
    """The slot and position of each row of a step, on the host and on the device."""

    slots: list[int]
    positions: list[int]
    device_slots: Tensor
    device_positions: Tensor


class PagedInputBatch:
    """The default `InputBatch`: turns a step's spans into one flat batch of rows, with its `AttentionMetadata`.

    A span is one request's share of a step: one row for a decode, several for a prefill chunk or a draft. The rows are
    ordered as decodes, short spans, then long spans. This part also keeps the block tables, [slots, pages], which map
    each slot's positions to blocks of the KV cache.

    `context_buckets` are the context lengths for which the forward pass is captured, and `max_captured_rows` is the
    most rows that a captured forward pass takes.
    """

    Config = InputBatchConfig

    def __init__(self, config: InputBatchConfig, context: RunnerContext) -> None:
        live_lengths = context.model.backbone.live_lengths
        buckets = config.context_buckets
        if buckets is None and context.cuda_graphs:
            buckets = [context.max_len] if live_lengths else _GATHERED_CONTEXTS
        self.context_buckets = sorted({min(size, context.max_len) for size in buckets or ()})

        default_short_span = _SHORT_SPAN if live_lengths and context.cuda_graphs else 0
        self._short_span = default_short_span if config.short_span is None else config.short_span
        max_short_rows = min(context.max_step_tokens, _MAX_CAPTURED_ROWS) if self._short_span else 0
        self.max_captured_rows = max(context.max_batch, max_short_rows)

        self._device = context.device
        pages = -(-context.max_len // context.block_size)
        self._tables = torch.full((context.num_slots, pages), SCRATCH_BLOCK, device=self._device)
        self._num_blocks = [0] * context.max_batch  # by slot
        # Index in the flattened tables -> block id. These entries are uploaded with the next batch.
        self._new_blocks: dict[int, int] = {}
        self._previous: _Rows | None = None

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._num_blocks[slot] = 0

    def add_blocks(self, slot: int, block_ids: list[int]) -> None:
        first_index = slot * self._tables.shape[1] + self._num_blocks[slot]
        self._num_blocks[slot] += len(block_ids)
        self._new_blocks.update(enumerate(block_ids, start=first_index))

    def prepare(self, spans: list[Span]) -> Batch:
        decodes = [span for span in spans if span.length == 1]
        chunks = [span for span in spans if span.length > 1]
        short = [span for span in chunks if self._is_short(span)]
        long = [span for span in chunks if not self._is_short(span)]

        slots = [span.slot for span in decodes]
        positions = [span.start for span in decodes]
        sample_rows = [row for row, span in enumerate(decodes) if span.samples]
        for span in short + long:
            slots += [span.slot] * span.length
            positions += range(span.start, span.start + span.length)
            if span.samples:
                sample_rows += range(len(slots) - 1 - len(span.drafts), len(slots))

        # The rows of decodes and short spans attend as one group, in which each row counts as a sequence of its own.
        # Each long span is a further group.
        decode_rows = len(slots) - sum(span.length for span in long)
        groups = []
        if decode_rows:
            groups.append((decode_rows, 1, max(positions[:decode_rows]) + 1))
        groups += [(1, span.length, span.start + span.length) for span in long]

        all_sample = len(sample_rows) == len(slots)
        rows, device_sample_rows = self._upload_changes(slots, positions, None if all_sample else sample_rows)
        fits_a_graph = not long and decode_rows <= self.max_captured_rows
        return Batch(
            spans=decodes + short + long,
            placement=AttentionMetadata(self._tables, rows.device_slots, rows.device_positions, _on_host(*groups)),
            sample_rows=device_sample_rows,
            capturable=fits_a_graph and all(span.start >= span.request.first_captured for span in spans),
        )

    def place(self, slots: Tensor, positions: Tensor, group: tuple[int, int, int]) -> AttentionMetadata:
        return AttentionMetadata(self._tables, slots, positions, _on_host(group))

    def _is_short(self, span: Span) -> bool:
        context_length = span.start + span.length
        return span.length * context_length <= self._short_span

    def _upload_changes(
        self, slots: list[int], positions: list[int], sample_rows: list[int] | None
    ) -> tuple[_Rows, Tensor | None]:
        """Send the arguments and the new block table entries to the device, in one transfer.

        If every row is the previous step's row advanced by one position, the device computes the positions itself.
        Returns the step's rows, and `sample_rows` on the device.
        """
        previous = self._previous
        advances = (
            previous is not None
            and slots == previous.slots
            and positions == [position + 1 for position in previous.positions]
        )
        if previous is not None and advances and not self._new_blocks and sample_rows is None:
            self._previous = _Rows(slots, positions, previous.device_slots, previous.device_positions + 1)
            return self._previous, None
        lists = [list(self._new_blocks), list(self._new_blocks.values()), sample_rows or []]
        if not advances:
            lists += [slots, positions]
        packed = upload(np.fromiter(itertools.chain.from_iterable(lists), np.int64), self._device)
        uploaded = packed.split_with_sizes([len(values) for values in lists])

        table_indices, block_ids, device_sample_rows = uploaded[:3]
        if self._new_blocks:
            self._tables.view(-1)[table_indices] = block_ids
            self._new_blocks.clear()
        if previous is not None and advances:
            device_slots = previous.device_slots
            device_positions = previous.device_positions + 1
        else:
            device_slots, device_positions = uploaded[3:]
        self._previous = _Rows(slots, positions, device_slots, device_positions)
        return self._previous, None if sample_rows is None else device_sample_rows


def _on_host(*groups: tuple[int, int, int]) -> Tensor:
    return torch.from_numpy(np.array(groups, np.int64))  # It takes a fraction of the time of `torch.tensor`.
