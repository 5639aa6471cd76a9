"""Files that users name, and files that must never be seen half written."""

import contextlib
import json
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


@contextlib.contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """A file to write, in `scratch` or else beside `path`, which it replaces once it is whole."""
    partial = (scratch or path.parent) / f".{os.urandom(8).hex()}.partial"
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, scratch: Path | None = None) -> None:
    with replacing(path, scratch) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: object, scratch: Path | None = None) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n", scratch)
