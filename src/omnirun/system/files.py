"""Helpers for paths that users give, and for writing files that must never be seen half written."""

import contextlib
import errno
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

_FORBIDDEN_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}  # Control characters, surrogates, and line and paragraph separators.
_MAX_NAME_BYTES = 200
NAME_RULE = f"Use 1 to {_MAX_NAME_BYTES} bytes, without slashes or control characters."
# The modes of what only its owner may use.
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700

Stamp = tuple[int, int, int]


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. Unlike Path.expanduser, this does not raise for a name such as ~notes.txt."""
    return Path(os.path.expanduser(name))


def can_name_a_file(name: str) -> bool:
    """Whether `name` plus a suffix is a valid file name that cannot lead out of its folder."""
    if not name.isprintable() and any(unicodedata.category(char) in _FORBIDDEN_CATEGORIES for char in name):
        return False
    if "/" in name or "\\" in name:
        return False
    return 0 < len(name.encode()) <= _MAX_NAME_BYTES


def stamp(path: Path) -> Stamp | None:
    """A file's size and times, which change with every write to it. None if there is no such file."""
    with contextlib.suppress(OSError):
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return None


def partial_name() -> str:
    return f".{os.urandom(8).hex()}.partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block ends. Nothing is synced, which suits a cache."""
    partial = path.parent / partial_name()
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, mode: int = 0o666) -> None:
    with replacing(path) as partial:
        partial.touch(mode)
        partial.write_bytes(content)


def write_durably(path: Path, content: bytes, *, overwrite: bool, mode: int = 0o666) -> None:
    """Write a file so that a power cut leaves either the old file or the whole new one.

    Unless `overwrite`, raises FileExistsError if the file exists. That check needs a file system with hard links.
    """
    partial = path.parent / partial_name()
    try:
        partial.touch(mode)
        partial.write_bytes(content)
        sync(partial)
        if overwrite or not _link(partial, path):
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def _link(source: Path, path: Path) -> bool:
    """Make a hard link which, unlike a rename, fails if `path` exists. Returns False if links are not supported."""
    try:
        os.link(source, path)
    except FileExistsError:
        raise
    except OSError:
        return False
    return True


def make_read_only(path: Path) -> None:
    """For a file that processes map, such as a library. To rewrite it in place would crash them."""
    path.chmod(path.stat().st_mode & ~0o222)


def make_folder(path: Path, *, mode: int = 0o777) -> list[Path]:
    """Make a folder and its parents so that they survive a power cut. Returns the new folders, innermost first."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(mode, parents=True, exist_ok=True)
    for folder in missing:
        with contextlib.suppress(PermissionError):  # A folder can be writable without being readable.
            sync(folder.parent)
    return missing


def sync(path: str | Path, dir_fd: int | None = None) -> None:
    """Wait until a file's content, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise


def new_folder(path: Path) -> Path:
    """Make a folder. If its name is taken, as by another run in the same second, a number is added to it."""
    make_folder(path.parent)
    folder = path
    number = 1
    while True:
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            number += 1
            folder = path.with_name(f"{path.name}-{number}")
        else:
            sync(folder.parent)
            return folder
