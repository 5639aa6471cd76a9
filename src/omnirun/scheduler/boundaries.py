"""Chooses the block boundaries at which recurrent state is saved. A cached prefix can end only at one of those.

A boundary is counted in blocks here, so boundary `n` is the end of a request's block `n - 1`.
"""

from collections.abc import Set

import attrs

from omnirun.request.prepared import ALL_LAYERS
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.kv_cache_manager import KVCacheManager
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.sequence import Sequence

_INTERVAL = 128  # the most positions of a prompt between two saved states, unless a block has more


@attrs.define
class _Progress:
    """Of a request that has a slot."""

    sequence: Sequence
    fork: int  # the boundary at which it leaves the prefixes that are cached
    latest: bytes | None = None  # the hash of the latest state of its output, which the next one replaces
    pending: dict[int, int] = attrs.Factory(dict)  # boundary -> entry, for the states that the last plan saves


class RecurrentCacheManager(KVCacheManager):
    """Saves a state at intervals in a prompt, where it forks from an earlier one, at its end and at the output's end.

    A state enters the prefix cache only after its step, since drafts may be rejected and positions taken back.
    """

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self._states = pool.states
        self._progress: dict[int, _Progress] = {}  # by key
        self._lost_state: set[int] = set()  # the keys of those whose state a rewind has lost

    def find(self, sequence: Sequence) -> list[int]:
        """A request's hits in the KV cache, up to the last that has a state."""
        hits = super().find(sequence)
        hashes = enumerate(sequence.block_hashes(0, len(hits), self.pool.block_size), start=1)
        return hits[: max((boundary for boundary, content_hash in hashes if content_hash in self._states), default=0)]

    def admit(self, sequence: Sequence, hits: list[int]) -> int | None:
        if self._states.size and sequence.request.depth == ALL_LAYERS:
            self._progress[sequence.key] = _Progress(sequence, fork=len(super().find(sequence)))
        saved_state = self._states.use(self._hash(sequence, len(hits))) if hits else None
        super().admit(sequence, hits)  # It comes last, since taking blocks may evict what was looked up.
        return saved_state

    def rewind(self, sequence: Sequence, count: int) -> None:
        super().rewind(sequence, count)
        if count > 1 and sequence.num_computed:  # A slot's state goes back by only one position.
            self._lost_state.add(sequence.key)

    def free(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence.key, None):
            self._settle(progress)
        self._lost_state.discard(sequence.key)
        super().free(sequence)

    def begin_plan(self) -> Set[int]:
        """It also puts the last plan's states in the prefix cache."""
        for progress in self._progress.values():
            if progress.pending:
                self._settle(progress)
        return self._lost_state

    def end_plan(self, plan: SchedulerOutput) -> None:
        """Add the states that the step is to save. If entries are short, a request's later ones get them."""
        block_size = self.pool.block_size
        for key, count in plan.num_scheduled_tokens.items():
            progress = self._progress.get(key)
            if progress is None:
                continue
            sequence = progress.sequence
            last = sequence.num_computed // block_size
            for boundary in range(last, (sequence.num_computed - count) // block_size, -1):
                is_latest = boundary == last and boundary > self._prompt_end(sequence)
                if not (is_latest or self._is_lasting(progress, boundary)) or self._is_saved(sequence, boundary):
                    continue
                entry = self._states.take()
                if entry is not None:
                    progress.pending[boundary] = entry
                    plan.boundary_state_offloads[sequence.block_ids[boundary - 1]] = entry

    def _settle(self, progress: _Progress) -> None:
        sequence = progress.sequence
        block_size = self.pool.block_size
        for boundary, entry in sorted(progress.pending.items()):
            if boundary * block_size > min(sequence.num_computed, sequence.num_tokens):
                self._states.free(entry)
                continue
            self._remember_blocks(sequence, min(sequence.num_cached_blocks, boundary - 1), boundary)
            content_hash = self._hash(sequence, boundary)
            self._states.remember(entry, content_hash)
            if not self._is_lasting(progress, boundary):
                if progress.latest:
                    self._states.forget(progress.latest)
                progress.latest = content_hash
        progress.pending.clear()

    def _is_lasting(self, progress: _Progress, boundary: int) -> bool:
        prompt_end = self._prompt_end(progress.sequence)
        interval = max(_INTERVAL // self.pool.block_size, 1)
        return boundary in (progress.fork, prompt_end) or (boundary < prompt_end and boundary % interval == 0)

    def _is_saved(self, sequence: Sequence, boundary: int) -> bool:
        is_in_prompt = boundary <= self._prompt_end(sequence)
        return is_in_prompt and self._hash(sequence, boundary) in self._states

    def _prompt_end(self, sequence: Sequence) -> int:
        """The last boundary that the same prompt could start from, since its last position must be fed."""
        return (sequence.request.prompt.length - 1) // self.pool.block_size

    def _hash(self, sequence: Sequence, boundary: int) -> bytes:
        *_, content_hash = sequence.block_hashes(0, boundary, self.pool.block_size)
        return content_hash
