"""The files that the settings of a part, a layer, a loader or a scorer name."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from omnirun.jobs.digests import content_digest
from omnirun.system import disk_cache
from omnirun.system.files import user_path

_WEIGHT_SUFFIXES = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npy", ".npz", ".onnx", ".gguf"}


def named_paths(settings: object) -> Iterator[str]:
    """The files that the settings name at any depth, but no logs. A folder stands for its weights and config.json."""
    if isinstance(settings, Mapping) and not str(settings.get("_target_")).startswith("omnirun.parts."):
        settings = [value for key, value in settings.items() if key != "_target_"]
    if isinstance(settings, list):
        for value in settings:
            yield from named_paths(value)
    elif isinstance(settings, str) and settings:
        path = user_path(settings)
        with contextlib.suppress(OSError, ValueError):  # Most settings are not paths.
            if path.is_dir():
                inner = sorted(file.name for file in path.iterdir() if _belongs_to_a_model(file))
                yield from named_paths([f"{settings.rstrip('/')}/{name}" for name in inner])
            elif path.is_file() and path.suffix != ".log":
                yield settings


def named_files(settings: object) -> dict[str, str]:
    """The digest of each of the `named_paths`. A large file is read only when it has changed."""
    return {name: content_digest(name) for name in named_paths(settings)}


def file_versions(settings: object) -> dict[str, object]:
    """A value for each of the `named_paths` that changes when the file does."""
    versions: dict[str, object] = {}
    for name in named_paths(settings):
        with contextlib.suppress(OSError):
            versions[name] = disk_cache.file_version(user_path(name))
    return versions


def is_written(name: str, versions: Mapping[str, object]) -> bool:
    """Whether a file has changed since `versions`, as one does that a part writes. Weights count as read regardless."""
    return not _belongs_to_a_model(Path(name)) and file_versions(name).get(name) != versions.get(name)


def _belongs_to_a_model(file: Path) -> bool:
    return file.suffix in _WEIGHT_SUFFIXES or file.name == "config.json"
