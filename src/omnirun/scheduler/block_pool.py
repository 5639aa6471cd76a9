"""Hands out the KV cache's blocks, and remembers what full ones hold so that later requests can share them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from omnirun.scheduler.saved_states import SavedStates

SCRATCH_BLOCK = 0  # where padding rows write; never handed out


class BlockPool:
    """Blocks 1 to `size`. The last one freed is the next one taken, so untouched memory stays untouched.

    Up to `max_idle` blocks that no request holds keep their content; 0 turns the prefix cache off. For a model with
    recurrent layers, up to `num_states` of the cached blocks also have the state at their end. For others it is None.
    """

    def __init__(self, size: int, block_size: int, max_idle: int = 0, num_states: int | None = None) -> None:
        self.size = size
        self.block_size = block_size
        self.max_idle = max_idle
        self.num_states = num_states
        self.states = SavedStates(num_states or 0)
        self._empty = list(range(size, SCRATCH_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._holders: dict[int, int] = {}  # how many requests use each block
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._depths: dict[bytes, int] = {}  # by hash: how many layers have written their KV to its block

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def take(self, count: int) -> list[int]:
        while len(self._empty) < count:
            self._evict()
        block_ids = [self._empty.pop() for _ in range(count)]
        self._holders.update(dict.fromkeys(block_ids, 1))
        return block_ids

    def free(self, block_ids: list[int]) -> None:
        for block in reversed(block_ids):  # a sequence's end is evicted before its start
            if holders := self._holders.pop(block) - 1:
                self._holders[block] = holders
            elif block in self._hashes:
                self._idle[block] = None
            else:
                self._empty.append(block)
        while len(self._idle) > self.max_idle:
            self._evict()

    def remember(self, block: int, content_hash: bytes, depth: int) -> None:
        """Enter a full block in the prefix cache, unless another there has the same content in as many layers."""
        if self._holds(content_hash, depth):
            return
        if content_hash in self._by_hash:
            self._forget(self._by_hash[content_hash])
        self._by_hash[content_hash] = block
        self._hashes[block] = content_hash
        self._depths[content_hash] = depth

    def forget(self, block_ids: list[int]) -> None:
        """Take blocks out of the prefix cache, if they are in it."""
        for block in block_ids:
            if block in self._hashes:
                self._forget(block)

    def find(self, content_hashes: Iterable[bytes], depth: int) -> list[int]:
        """The blocks that hold the longest prefix, in at least `depth` layers."""
        found = itertools.takewhile(lambda content_hash: self._holds(content_hash, depth), content_hashes)
        return [self._by_hash[content_hash] for content_hash in found]

    def num_held(self, block_ids: list[int]) -> int:
        """How many of these blocks some request is using, so that sharing them takes no free block."""
        return sum(block in self._holders for block in block_ids)

    def share(self, block_ids: list[int]) -> None:
        for block in block_ids:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def _holds(self, content_hash: bytes, depth: int) -> bool:
        return self._depths.get(content_hash, -1) >= depth

    def _evict(self) -> None:
        self._forget(next(iter(self._idle)))

    def _forget(self, block: int) -> None:
        """Take a block out of the prefix cache. The requests that hold it keep it."""
        content_hash = self._hashes.pop(block)
        del self._by_hash[content_hash]
        del self._depths[content_hash]
        self.states.forget(content_hash)
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)
