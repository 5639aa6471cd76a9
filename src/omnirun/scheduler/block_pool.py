"""Hands out the KV cache's blocks."""

SCRATCH_BLOCK = 0  # where padding rows write; never handed out


class BlockPool:
    """Blocks 1 to `size`. The last one freed is the next one taken, so untouched memory stays untouched."""

    def __init__(self, size: int, block_size: int) -> None:
        self.size = size
        self.block_size = block_size
        self._free = list(range(size, SCRATCH_BLOCK, -1))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def free(self, block_ids: list[int]) -> None:
        self._free += reversed(block_ids)
