"""Hands out the entries in which the prefix cache keeps recurrent state, and remembers which prefix each one ends."""

from collections import OrderedDict


class SavedStates:
    """Entries 0 to `size` - 1. A state is known by the hash of the block at whose end it was saved."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._empty = list(reversed(range(size)))
        self._by_hash: OrderedDict[bytes, int] = OrderedDict()  # the longest unused first

    def __contains__(self, content_hash: bytes) -> bool:
        return content_hash in self._by_hash

    def use(self, content_hash: bytes) -> int:
        self._by_hash.move_to_end(content_hash)
        return self._by_hash[content_hash]

    def take(self) -> int | None:
        """An entry to save a state in, which must then be remembered or freed. None if all have been taken."""
        if not self._empty and self._by_hash:
            self.forget(next(iter(self._by_hash)))
        return self._empty.pop() if self._empty else None

    def free(self, entry: int) -> None:
        self._empty.append(entry)

    def remember(self, entry: int, content_hash: bytes) -> None:
        self.forget(content_hash)
        self._by_hash[content_hash] = entry

    def forget(self, content_hash: bytes) -> None:
        if content_hash in self._by_hash:
            self.free(self._by_hash.pop(content_hash))
