"""The folder that keeps compiled code and packed weights from one start to the next.

An entry is a file or a folder, named by a hash of all that went into it, so it is never updated and never stale.
When the entries outgrow the limit, those that were least recently used are dropped.
"""

import contextlib
import hashlib
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from omnirun.errors import ConfigError
from omnirun.system.files import user_path, write_bytes

_DEFAULT_LIMIT_GB = 20
_MAX_REREAD_BYTES = 64 << 20  # A file up to this size is hashed whenever its digest is needed.
_CLOCK_TICK_NS = 10_000_000  # A file's timestamp may lag the clock by this much.
_PACKAGE = Path(__file__).parents[1]
# The runner and the packages that it imports. No other source can change what is compiled or how weights are packed.
DIGESTED_PACKAGES = "runner", "scheduler", "models", "kernels", "audio", "request", "config", "system"
# The cache folder may hold other files too, so only paths that match this pattern are ever deleted.
_ENTRY = re.compile(r"(builds|weights|jit|notes)/\.?[0-9a-f]{16,32}(\.\w+)?")


def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*")):
        name = path.relative_to(_PACKAGE)
        if path.suffix in (".py", ".h", ".cpp") and name.parts[0] in DIGESTED_PACKAGES and path.is_file():
            digest.update(f"{name} {path.stat().st_size}".encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()


# The digest is taken on import, so that it describes the code that this process runs even if the files change later.
SOURCE = _source_digest()


def root() -> Path:
    return user_path(os.environ.get("OMNIRUN_CACHE") or "~/.cache/omnirun").absolute()


def limit_bytes() -> int:
    text = os.environ.get("OMNIRUN_CACHE_GB") or str(_DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise ConfigError(f"OMNIRUN_CACHE_GB is {text!r}. Give a number of gigabytes, such as {_DEFAULT_LIMIT_GB}.")


def key(*inputs: object) -> str:
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]


def entry(kind: Literal["builds", "weights", "jit", "notes"], *inputs: object, suffix: str = "") -> Path:
    """The path of the entry that is made from `inputs`. If the entry exists, it is marked as recently used."""
    path = root() / kind / (key(*inputs) + suffix)
    with contextlib.suppress(OSError):
        os.utime(path)
    return path


def file_version(path: Path) -> tuple[object, ...]:
    """A value that changes whenever the file does, without reading it. It relies on ctime, which cannot be set back."""
    resolved = path.resolve()
    stat = path.stat()
    if resolved.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", resolved.name):
        # The hub's cache names a file by the hash of its content, but a copy onto a snapshot's link rewrites the file.
        # Its time shows that. In whole seconds, it also holds for the same cache in an archive or a container image.
        return resolved.name, stat.st_size, int(stat.st_mtime)
    return str(resolved), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def file_digest(path: Path) -> str:
    """The hash of a file's content. A large file's is cached for as long as the file is unchanged."""
    note = entry("weights", file_version(path), suffix=".sha256")
    with contextlib.suppress(OSError, ValueError):
        if noted := re.fullmatch("[0-9a-f]{64}", note.read_text()):  # It may have been cut or zeroed.
            return noted[0]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if path.stat().st_size > _MAX_REREAD_BYTES:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(note, digest.encode())
    return digest


@contextlib.contextmanager
def within_limit() -> Iterator[None]:
    """Wrap an engine's start. If the start adds to the cache, prune entries that it did not use down to the limit."""
    limit_bytes()  # Refuse a bad setting before any time is spent.
    began = time.time_ns() - _CLOCK_TICK_NS
    yield
    # A folder's mtime changes when an entry is added to it. An entry of torch.compile may grow whenever it is used.
    watched = [root() / "builds", root() / "weights", *root().glob("jit/*")]
    if any(os.path.exists(path) and path.stat().st_mtime_ns >= began for path in watched):
        prune(used_before_ns=began)


def prune(used_before_ns: int) -> None:
    """Drop the least recently used entries until the rest fit the limit, but none used since `used_before_ns`."""
    folder = root()
    paths = [path for path in folder.glob("*/*") if _ENTRY.fullmatch(path.relative_to(folder).as_posix())]
    entries = []
    for path in paths:
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            size = sum(file.lstat().st_size for file in (path, *path.rglob("*")))
            entries.append((path.stat().st_mtime_ns, size, path))
    excess = sum(size for _, size, _ in entries) - limit_bytes()
    for used_ns, size, path in sorted(entries):
        if excess <= 0 or used_ns >= used_before_ns:
            return
        excess -= size
        with contextlib.suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
