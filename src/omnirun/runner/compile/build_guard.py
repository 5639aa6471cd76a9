"""Keeps Inductor's cache sound: its C++ compiler writes in place, so a kill can leave half a library there."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def guarded_build(cache: Path) -> Iterator[None]:
    """Wrap a build that writes to `cache`, after cleaning up behind any earlier build that died.

    A build creates a marker file, locks it while it runs, and deletes it on success. An unlocked marker therefore
    belongs to a dead build, and every file that is newer than it is deleted.
    """
    markers = cache / "building"
    markers.mkdir(parents=True, exist_ok=True)
    with _locked(cache, fcntl.LOCK_SH) as cache_lock:
        if any(map(_is_dead, markers.iterdir())):
            fcntl.flock(cache_lock, fcntl.LOCK_EX)  # waits for the builds that are alive
            _discard(cache, list(markers.iterdir()))
            fcntl.flock(cache_lock, fcntl.LOCK_SH)
        descriptor, marker = tempfile.mkstemp(dir=markers)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield
            os.unlink(marker)
        finally:
            os.close(descriptor)


def _is_dead(marker: Path) -> bool:
    try:
        with _locked(marker, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return True
    except (BlockingIOError, FileNotFoundError):
        return False


def _discard(cache: Path, markers: list[Path]) -> None:
    if markers:
        since = min(marker.stat().st_mtime_ns for marker in markers)
        for file in cache.rglob("*"):
            if file.is_file() and file not in markers and file.stat().st_mtime_ns >= since:
                file.unlink()
        for marker in markers:
            marker.unlink()


@contextlib.contextmanager
def _locked(path: Path, mode: int) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)
