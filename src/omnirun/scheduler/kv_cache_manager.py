"""Keeps each request's list of blocks, and looks its prefix up in the cache and enters it there."""

from collections.abc import Set

from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.sequence import Sequence
from omnirun.scheduler.status import RequestStatus


class KVCacheManager:
    """The scheduler decides which requests get blocks, and this class moves the blocks."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    def find(self, sequence: Sequence) -> list[int]:
        """A waiting request's hits in the prefix cache."""
        pool = self.pool
        if not pool.max_idle:
            return []
        hashes = sequence.block_hashes(0, sequence.num_reusable // pool.block_size, pool.block_size)
        return pool.find(hashes, sequence.request.depth)

    def admit(self, sequence: Sequence, hits: list[int]) -> int | None:
        """Give a request its hits, and blocks for the rest of its tokens. Returns its `saved_state`, if it has one."""
        pool = self.pool
        pool.share(hits)
        sequence.block_ids = hits + pool.take(pool.blocks_for(sequence.num_tokens) - len(hits))
        sequence.num_cached_blocks = len(hits)
        return None

    def num_lacking(self, sequence: Sequence) -> int:
        """The blocks that a request needs before its next step."""
        if not sequence.can_run:
            return 0
        needed = self.pool.blocks_for(max(sequence.num_tokens, sequence.num_computed + 1))
        return max(needed - len(sequence.block_ids), 0)

    def remember(self, sequence: Sequence) -> None:
        """Enter the blocks that a request's scheduled positions fill in the prefix cache.

        A layer writes every row's KV before any row attends, so a block can be shared in the step that fills it.
        """
        pool = self.pool
        first = sequence.num_cached_blocks
        if pool.max_idle and sequence.num_computed // pool.block_size > first:
            sequence.num_cached_blocks = min(sequence.num_computed, sequence.num_tokens) // pool.block_size
            self._remember_blocks(sequence, first, sequence.num_cached_blocks)

    def rewind(self, sequence: Sequence, count: int) -> None:
        """Take back a request's last `count` scheduled positions."""
        sequence.num_computed -= count

    def free(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.audio and sequence.status is RequestStatus.FINISHED:
            # A chat's next turn repeats the answer, but a prompt hardly ever repeats sampled speech. Kept in the cache,
            # those frames would push voices out of it, and make each request touch new memory.
            self.pool.forget(sequence.block_ids[request.prompt.length // self.pool.block_size :])
        self.pool.free(sequence.block_ids)
        sequence.block_ids = []
        sequence.num_computed = 0

    def begin_plan(self) -> Set[int]:
        """Returns the keys of the running requests that cannot go on from what is cached, and must be preempted."""
        return frozenset()

    def end_plan(self, plan: SchedulerOutput) -> None:
        """Add what the step must do for the cache. Keys and values need nothing, since every step writes its own."""

    def _remember_blocks(self, sequence: Sequence, start: int, stop: int) -> None:
        for index, content_hash in enumerate(sequence.block_hashes(start, stop, self.pool.block_size), start=start):
            self.pool.remember(sequence.block_ids[index], content_hash, sequence.request.depth)
