"""Chooses the block boundaries at which recurrent state is saved. A cached prefix can end only at one of those.

A boundary is counted in blocks here, so boundary `n` is the end of a request's block `n - 1`.
"""

import attrs

from omnirun.request.prepared import ALL_LAYERS
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.saved_states import SavedStates
from omnirun.scheduler.sequence import Sequence

_INTERVAL = 128  # the most positions of a prompt between two saved states, unless a block has more


@attrs.define
class _Progress:
    """Of a request that has a slot."""

    sequence: Sequence
    fork: int  # the boundary at which it leaves the prefixes that are cached
    latest: bytes | None = None  # the hash of the latest state of its output, which the next one replaces
    pending: dict[int, int] = attrs.Factory(dict)  # boundary -> entry, for the states that the last plan saves


class Boundaries:
    """Saves a state at intervals in a prompt, where it forks from an earlier one, at its end and at the output's end.

    A state enters the prefix cache only after its step, since drafts may be rejected and positions taken back.
    """

    def __init__(self, pool: BlockPool, states: SavedStates) -> None:
        self._pool = pool
        self._states = states
        self._progress: dict[int, _Progress] = {}  # by key

    def usable(self, sequence: Sequence, hits: list[int]) -> list[int]:
        """A request's hits in the KV cache, up to the last that has a state."""
        hashes = enumerate(sequence.block_hashes(0, len(hits), self._pool.block_size), start=1)
        return hits[: max((boundary for boundary, content_hash in hashes if content_hash in self._states), default=0)]

    def admit(self, sequence: Sequence, num_hits: int) -> int | None:
        """Returns the entry that a request with so many usable hits starts from. Call it before taking blocks."""
        pool = self._pool
        if self._states.size and sequence.request.depth == ALL_LAYERS:
            hashes = sequence.block_hashes(0, sequence.num_reusable // pool.block_size, pool.block_size)
            self._progress[sequence.key] = _Progress(sequence, fork=len(pool.find(hashes, ALL_LAYERS)))
        return self._states.use(self._hash(sequence, num_hits)) if num_hits else None

    def add_offloads(self, plan: SchedulerOutput) -> None:
        """Add the states that a finished plan is to save. If entries are short, a request's later ones get them."""
        block_size = self._pool.block_size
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

    def settle(self) -> None:
        """Put the last plan's states in the prefix cache. Call it before the next plan."""
        for progress in self._progress.values():
            if progress.pending:
                self._settle(progress)

    def release(self, sequence: Sequence) -> None:
        """Call it while the request still has its blocks."""
        if progress := self._progress.pop(sequence.key, None):
            self._settle(progress)

    def _settle(self, progress: _Progress) -> None:
        sequence = progress.sequence
        block_size = self._pool.block_size
        for boundary, entry in sorted(progress.pending.items()):
            if boundary * block_size > min(sequence.num_computed, sequence.num_tokens):
                self._states.free(entry)
                continue
            first = min(sequence.num_cached_blocks, boundary - 1)
            for index, content_hash in enumerate(sequence.block_hashes(first, boundary, block_size), start=first):
                self._pool.remember(sequence.block_ids[index], content_hash, ALL_LAYERS)
            content_hash = self._hash(sequence, boundary)
            self._states.remember(entry, content_hash)
            if not self._is_lasting(progress, boundary):
                if progress.latest:
                    self._states.forget(progress.latest)
                progress.latest = content_hash
        progress.pending.clear()

    def _is_lasting(self, progress: _Progress, boundary: int) -> bool:
        prompt_end = self._prompt_end(progress.sequence)
        interval = max(_INTERVAL // self._pool.block_size, 1)
        return boundary in (progress.fork, prompt_end) or (boundary < prompt_end and boundary % interval == 0)

    def _is_saved(self, sequence: Sequence, boundary: int) -> bool:
        is_in_prompt = boundary <= self._prompt_end(sequence)
        return is_in_prompt and self._hash(sequence, boundary) in self._states

    def _prompt_end(self, sequence: Sequence) -> int:
        """The last boundary that the same prompt could start from, since its last position must be fed."""
        return (sequence.request.prompt.length - 1) // self._pool.block_size

    def _hash(self, sequence: Sequence, boundary: int) -> bytes:
        *_, content_hash = sequence.block_hashes(0, boundary, self._pool.block_size)
        return content_hash
