"""Digests of values and of files. This does not import torch, so a sweep can name its folder without it."""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from omnirun.system import disk_cache
from omnirun.system.files import user_path


def sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.lru_cache(1024)
def _file_sha256(path: Path, *version: int) -> str:
    return disk_cache.file_digest(path)


def content_digest(name: str | Path, digest: Callable[..., str] = _file_sha256) -> str:
    """`digest` is cached. It is given the file's version as well, so that a changed file misses the cache."""
    path = user_path(name)
    try:
        stat = path.stat()
        return digest(path, stat.st_ino, stat.st_size, stat.st_ctime_ns) if path.is_file() else "missing"
    except (OSError, ValueError):  # The request's own error will say what is wrong with the path.
        return "missing"
