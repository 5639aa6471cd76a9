"""Keeps the caches of Inductor and Triton sound. Both load whatever file they find under the name that they expect.

A kill can leave half a library there, since the C++ compiler writes in place. A finished file can be damaged later.
"""

import contextlib
import fcntl
import hashlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from omnirun.system import files

_MARKERS = "building"
_CHECKSUMS = "checksums.json"


class _Checksum(NamedTuple):
    stamp: files.Stamp | None  # while the file has this stamp, it need not be read to be checked
    sha256: str


@contextlib.contextmanager
def guarded_build(cache: Path) -> Iterator[None]:
    """Wrap a build that uses `cache`, after deleting the files there that are unfinished or damaged.

    A build creates a marker file and locks it while it runs. On success, it notes the checksums of the new files and
    deletes the marker. An unlocked marker therefore belongs to a dead build, and every newer file is deleted.
    """
    markers = cache / _MARKERS
    with contextlib.suppress(OSError):
        markers.mkdir(parents=True, exist_ok=True)
    if not os.access(markers, os.W_OK):  # A read-only cache can be used, but not mended.
        if damaged := _find_damaged(cache):
            raise OSError(f"{damaged[0]} is damaged")
        yield
        return
    with _locked(cache, fcntl.LOCK_SH) as cache_lock:
        if any(map(_is_dead, markers.iterdir())) or _find_damaged(cache):
            fcntl.flock(cache_lock, fcntl.LOCK_EX)  # waits for the builds that are alive
            _discard(cache, list(markers.iterdir()))
            fcntl.flock(cache_lock, fcntl.LOCK_SH)
        descriptor, marker = tempfile.mkstemp(dir=markers)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield
            _note_checksums(cache)
            os.unlink(marker)
        finally:
            os.close(descriptor)


def _is_dead(marker: Path) -> bool:
    try:
        with _locked(marker, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return True
    except (BlockingIOError, FileNotFoundError):
        return False


def _discard(cache: Path, dead_markers: list[Path]) -> None:
    doomed = _find_damaged(cache)
    if dead_markers:
        since = min(marker.stat().st_mtime_ns for marker in dead_markers)
        doomed += [file for file in _built_files(cache) if file.stat().st_mtime_ns >= since]
    for file in doomed + dead_markers:
        file.unlink(missing_ok=True)


def _find_damaged(cache: Path) -> list[Path]:
    """A file that has changed since a live build began is left to that build, which may have written it again."""
    began = [math.inf]
    for marker in (cache / _MARKERS).glob("*"):
        with contextlib.suppress(OSError):  # It may have gone, or be another user's.
            if not _is_dead(marker):
                began.append(marker.stat().st_mtime_ns)
    damaged = []
    for name, noted in _read_checksums(cache).items():
        file = cache / name
        with contextlib.suppress(FileNotFoundError):
            if files.stamp(file) == noted.stamp or file.stat().st_mtime_ns >= min(began):
                continue
            if _sha256(file) != noted.sha256:
                damaged.append(file)
    return damaged


def _note_checksums(cache: Path) -> None:
    before = _read_checksums(cache)
    checksums = {}
    for file in _built_files(cache):
        name = str(file.relative_to(cache))
        if name in before and before[name].stamp == files.stamp(file):
            checksums[name] = before[name]
            continue
        with contextlib.suppress(OSError):  # It may be another build's temporary file, or another user's.
            if file.suffix == ".so":
                files.make_read_only(file)
            files.sync(file)  # Otherwise a power cut could damage it and leave its stamp as it is.
            checksums[name] = _Checksum(files.stamp(file), _sha256(file))
    if checksums != before:
        files.write_durably(cache / _CHECKSUMS, msgspec.json.encode(checksums), overwrite=True)


def _read_checksums(cache: Path) -> dict[str, _Checksum]:
    try:
        return msgspec.json.decode((cache / _CHECKSUMS).read_bytes(), type=dict[str, _Checksum])
    except (OSError, msgspec.DecodeError):
        return {}


def _built_files(cache: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(cache):
        if folder == str(cache):
            subfolders.remove(_MARKERS)
        yield from (Path(folder, name) for name in names if name != _CHECKSUMS)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _locked(path: Path, mode: int) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)
