"""An output folder that is locked for one job."""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import BinaryIO, Literal, Self

from omnirun.errors import ConfigError
from omnirun.system import files

logger = logging.getLogger(__name__)


class LockedFolder:
    """Gives one job exclusive use of a folder, and the file operations within it.

    Entering makes the folder and locks it. Leaving removes it again if it is new and still empty.

    A path can come to name another folder at any moment, so every method goes through the descriptor that holds the
    lock, and takes names relative to it. `path` serves for messages, and for noticing that the folder has gone.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = -1
        self._made: list[Path] = []

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"output '{self.path}' is a file. Give a folder.")
        self._made = files.make_folder(self.path)
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise ConfigError(f"another job is writing to '{self.path}'. Wait for it, or choose another.") from None
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.check()  # If the folder has gone, report that, since it is the cause of any other error.
            for folder in self._made:
                with contextlib.suppress(OSError):
                    folder.rmdir()
        finally:
            # A thread that outlives the lock must fail, rather than use a number that now belongs to another file.
            descriptor = self._descriptor
            self._descriptor = -1
            os.close(descriptor)

    def discard_if_empty(self) -> None:
        """Have leaving remove the folder if it is empty then, even if it is not new."""
        self._made = self._made or [self.path]

    def check(self) -> None:
        """Raises OSError if the path no longer leads to this folder."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(self.path.stat(), os.fstat(self._descriptor)):
                return
        raise OSError(f"output '{self.path}' is gone: it was removed, renamed or replaced while the job ran") from None

    def stat(self, name: str, *, follow_symlinks: bool = True) -> os.stat_result | None:
        try:
            return os.stat(name, dir_fd=self._descriptor, follow_symlinks=follow_symlinks)
        except OSError:
            return None

    def has(self, name: str) -> bool:
        return self.stat(name, follow_symlinks=False) is not None

    def is_link(self, name: str) -> bool:
        status = self.stat(name, follow_symlinks=False)
        return status is not None and stat.S_ISLNK(status.st_mode)

    def version(self, name: str) -> str | None:
        """A value that changes when the file is written to or replaced. It is None if there is no such file."""
        status = self.stat(name) or self.stat(name, follow_symlinks=False)
        return None if status is None else f"{status.st_size} {status.st_mtime_ns}"

    def names(self) -> Iterator[str]:
        descriptor = self.opener(".", os.O_RDONLY)
        try:
            with os.scandir(descriptor) as entries:
                yield from (entry.name for entry in entries)
        finally:
            os.close(descriptor)

    def files_under(self, name: str) -> Iterator[str]:
        if self.has(name):
            for parent, _, names, _ in os.fwalk(name, dir_fd=self._descriptor):
                yield from (f"{parent}/{file}" for file in names)

    def opener(self, name: str, flags: int) -> int:
        """Open a file in this folder and return its descriptor. This fits the `opener` argument of Python's `open`."""
        return os.open(name, flags, 0o666, dir_fd=self._descriptor)

    def open(self, name: str, mode: Literal["rb", "xb"]) -> BinaryIO:
        return open(name, mode, opener=self.opener)

    def read(self, name: str) -> bytes:
        with self.open(name, "rb") as file:
            return file.read()

    def make_folder(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=self._descriptor)

    def rename(self, name: str, new_name: str) -> None:
        os.replace(name, new_name, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)

    def remove_tree(self, name: str) -> None:
        """Remove a folder with all that it holds. A file or a link of that name is removed too, and not followed."""
        status = self.stat(name, follow_symlinks=False)
        if status is None or not stat.S_ISDIR(status.st_mode):
            self.remove(name)
            return
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(name, dir_fd=self._descriptor)

    def remove_if_empty(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(name, dir_fd=self._descriptor)

    def sync(self, name: str) -> None:
        files.sync(name, dir_fd=self._descriptor)

    @contextlib.contextmanager
    def replacing(self, name: str, scratch: str = ".") -> Iterator[BinaryIO]:
        """Yield a new file in `scratch`. When the block ends, the file is synced and atomically replaces `name`."""
        self.check()
        partial = f"{scratch}/{files.partial_name()}"
        try:
            with self.open(partial, "xb") as file:
                yield file
            self.sync(partial)
            self.rename(partial, name)
            for parent in PurePath(name).parents:
                self.sync(str(parent))
        finally:
            self.remove(partial)

    def write_unless_foreign(self, name: str, content: bytes, mark: bytes, scratch: str = ".") -> None:
        """Write a file that results can do without. One that is there already is omnirun's if it holds `mark`."""
        is_foreign = self.has(name)
        with contextlib.suppress(OSError), self.open(name, "rb") as file:
            is_foreign = mark not in file.read(1 << 16)
        if is_foreign:
            logger.warning("not writing %s, since something else has that name", self.path / name)
            return
        with self.replacing(name, scratch) as file:
            file.write(content)

    def write_json(self, name: str, value: object, scratch: str = ".") -> None:
        with self.replacing(name, scratch) as file:
            file.write(json.dumps(value, indent=2).encode() + b"\n")


class ResultsChangedError(OSError):
    """Something other than the job changed or removed a file in its result folder."""

    def __init__(self, folder: LockedFolder, name: str, others: int = 0) -> None:
        what = f"{name} and {others} more of its files" if others else name
        super().__init__(
            f"output '{folder.path}' is not as this job wrote it: something else changed or removed {what}. "
            "Run the job again to make what is missing or spoiled"
        )
