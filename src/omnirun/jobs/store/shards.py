"""Appends the tensors of many results to a few large files."""

import os

from omnirun.jobs.store.journal import ResultsChangedError
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import new_shard_name


class ShardWriter:
    """Fills one shard after another. It never opens a file that was there before, not even an earlier run's shard.

    Bytes that no record points to are ignored by every reader, so a shard is valid wherever a kill cuts it off.
    """

    def __init__(self, folder: LockedFolder, max_bytes: int) -> None:
        self.versions: dict[str, str | None] = {}  # Name of each shard -> its version after the last write.
        self._folder = folder
        self._max_bytes = max_bytes
        self._name = new_shard_name()
        self._size = 0

    def append(self, content: bytes) -> tuple[str, list[int]]:
        """Returns the shard's name, and the offsets in it at which the content starts and ends. Nothing is synced."""
        if self._size and self._size + len(content) > self._max_bytes:
            self._name = new_shard_name()
            self._size = 0
        if self._folder.version(self._name) != self.versions.get(self._name):
            raise ResultsChangedError(self._folder, self._name)
        flags = os.O_APPEND | os.O_NOFOLLOW if self._size else os.O_CREAT | os.O_EXCL
        try:
            with open(self._folder.opener(self._name, os.O_WRONLY | flags), "wb") as file:
                file.write(content)
        finally:
            self.versions[self._name] = self._folder.version(self._name)
        start = self._size
        self._size += len(content)
        return self._name, [start, self._size]
