"""Files that users name, and files that must never be seen half written."""

import contextlib
import errno
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

_MAX_NAME_BYTES = 200
NAME_RULE = f"Use 1 to {_MAX_NAME_BYTES} bytes, without slashes or control characters."


def user_path(name: str | os.PathLike[str]) -> Path:
    """Path.expanduser raises for a name such as ~notes.txt."""
    return Path(os.path.expanduser(name))


def can_name_a_file(name: str) -> bool:
    """With a suffix, and without leaving its folder."""
    plain = name.isprintable() or not {"Cc", "Cs", "Zl", "Zp"} & {*map(unicodedata.category, name)}
    return plain and 0 < len(name.encode()) <= _MAX_NAME_BYTES and not {"/", "\\"} & {*name}


def partial_name() -> str:
    return f".{os.urandom(8).hex()}.partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write beside `path`, which it replaces once it is whole. Nothing is synced, which suits a cache."""
    partial = path.parent / partial_name()
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_durably(path: Path, content: bytes, *, overwrite: bool) -> None:
    """A power cut leaves the old file or the whole new one. Raises FileExistsError rather than overwrite unasked."""
    partial = path.parent / partial_name()
    try:
        partial.write_bytes(content)
        sync(partial)
        if overwrite or not _link(partial, path):
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def _link(source: Path, path: Path) -> bool:
    """Unlike a rename, this fails if `path` exists. Returns False on a file system that has no hard links."""
    try:
        os.link(source, path)
    except FileExistsError:
        raise
    except OSError:
        return False
    return True


def make_folder(path: Path) -> list[Path]:
    """So that it survives a power cut. Returns the folders that were missing, innermost first."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        with contextlib.suppress(PermissionError):  # a folder can be writable without being readable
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
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
