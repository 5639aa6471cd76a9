"""Tells one version of a checkpoint from another."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from omnirun.config.schema import ModelConfig
from omnirun.models.loading import hub
from omnirun.models.loading.checkpoint import Checkpoint, find_checkpoint, find_codec, is_folder
from omnirun.models.loading.tensor_file import refuse_changed
from omnirun.system import disk_cache
from omnirun.system.files import stamp

FileVersion = Callable[[Path], object]  # tells one content of a file from another

# The files that decide what a model computes, beside its weights.
_MODEL_FILES = [
    "*config.json",
    "*token*.json",
    "*template.json",
    "vocab.json",
    "omnirun.json",
    "*.jinja",
    "merges.txt",
    "tokenizer.model",
    "*/config.json",
]


def fingerprint(config: ModelConfig, version: FileVersion = disk_cache.file_digest) -> str | None:
    """Changes when the checkpoint does, or its adapter, or the codec in `codec_path`."""
    checkpoint = find_checkpoint(config, with_weights=False)
    own = _fingerprint(checkpoint.name, checkpoint.folder, version)
    if adapter := checkpoint.adapter:
        own = f"{own} {_fingerprint(adapter.name, adapter.folder, version, hub.ADAPTER_WEIGHTS)}"
    if config.codec_path is None:
        return own
    return f"{own} {codec_fingerprint(config, config.codec_path, version)}"


def codec_fingerprint(config: ModelConfig, path: str, version: FileVersion = disk_cache.file_digest) -> str | None:
    codec = find_codec(config, path, with_weights=False)
    return _fingerprint(codec.name, codec.folder, version, hub.PICKLED_WEIGHTS)


def _fingerprint(name: str, folder: Path | None, version: FileVersion, *other_weights: str) -> str | None:
    """A hub model is known by its commit, and a folder by the `version` of each of its files."""
    if folder is None:
        return None
    if not is_folder(name):
        return folder.name
    listing = [(str(file.relative_to(folder)), version(file)) for file in _model_files(folder, *other_weights)]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _model_files(folder: Path, *other_weights: str) -> list[Path]:
    patterns = [*_MODEL_FILES, *hub.weight_patterns(folder), *other_weights]
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


@contextlib.contextmanager
def refusing_changes(checkpoint: Checkpoint) -> Iterator[None]:
    """Wrap a load. Raises ConfigError if a file changes meanwhile, since the model could then mix two checkpoints."""
    paths = _model_files(checkpoint.folder) if checkpoint.folder else []
    if checkpoint.adapter:
        paths += _model_files(checkpoint.adapter.folder, hub.ADAPTER_WEIGHTS)
    stamps = {path: stamp(path) for path in paths}
    yield
    for path, before in stamps.items():
        refuse_changed(path, before)


def content_digest(config: ModelConfig) -> str:
    """A hash that is the same for every copy of a checkpoint's weights and configs, on any machine."""
    checkpoint = find_checkpoint(config, with_weights=True)
    folder = checkpoint.folder
    patterns = ["config.json", "*/config.json"]
    if folder and config.weights != "random":
        patterns += hub.weight_patterns(folder)
    files = sorted(file for pattern in patterns for file in folder.glob(pattern)) if folder else []
    if checkpoint.adapter and not checkpoint.random:
        files += [checkpoint.adapter.folder / hub.ADAPTER_CONFIG, checkpoint.adapter.weights_file()]
    listing: list[object] = [config.weights, [*map(disk_cache.file_digest, files)] if folder else config.dims]
    if config.loader:
        listing.append(sorted(config.loader.items()))
    return hashlib.sha256(ascii(listing).encode()).hexdigest()
