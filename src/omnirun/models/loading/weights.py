"""Sources of named tensors: a checkpoint's files, or random values."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

import msgspec
import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.loading.hub import PICKLED_WEIGHTS, named_weights
from omnirun.models.loading.tensor_file import TensorFile, in_memory, refuse_changed
from omnirun.system import disk_cache, files

REPAIR = "Download or copy the checkpoint again."


class Weights(Protocol):
    """A source of tensors by name: a checkpoint's files, or random values. Read it through a `Reader`.

    Each tensor can be taken once. A model's loader ends with `finish`, so that a checkpoint with more tensors than its
    config calls for is an error instead of a silently wrong model.

    version: A cache key that changes whenever a tensor does, or the config that gives the tensors their meaning.
    """

    version: str

    def __contains__(self, name: str) -> bool:
        """Whether a tensor of this name is left to take. Use it for tensors that only some checkpoints have."""

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return a tensor on the host, in its stored dtype. Raises ConfigError if it is missing or of another shape."""

    def skip(self, prefix: str) -> None:
        """Drop every tensor whose name starts with `prefix`, without reading it."""

    def finish(self, unused: Iterable[str]) -> None:
        """Raise ConfigError if a tensor is left whose name matches none of the glob patterns `unused`."""


class FileWeights:
    """A folder's safetensors, in one file or in shards."""

    def __init__(self, folder: Path, config: object = None, *, lazy: bool = False) -> None:
        """With `lazy`, a tensor is a LazyTensor, which is read only as it is used. No model may keep it."""
        self._folder = folder
        self._lazy = lazy
        self._remaining: dict[str, Tensor] = {}  # the tensors that have not been taken
        versions = []
        for path in self._files():
            try:
                versions.append(disk_cache.file_version(path))
                self._remaining.update(self._open(path))
            except FileNotFoundError:
                raise ConfigError(_why_missing(path)) from None
            except OSError as error:
                raise ConfigError(why_unreadable(path, error)) from None
        self.version = disk_cache.key(versions, config)

    def __contains__(self, name: str) -> bool:
        return name in self._remaining

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every tensor that is left to take."""
        return {name: tuple(tensor.shape) for name, tensor in self._remaining.items()}

    def peek(self, name: str) -> Tensor:
        """A tensor that is left to take, without taking it."""
        tensor = self._remaining[name]
        return tensor if self._lazy else in_memory(tensor)

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._remaining:
            raise ConfigError(f"{self._folder} lacks the tensor {name}, which its config.json calls for. {REPAIR}")
        tensor = self.peek(name)
        del self._remaining[name]
        if tensor.shape != shape:
            raise ConfigError(
                f"{name} in {self._folder} has shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                "Use the config that was saved with these weights."
            )
        return tensor

    def skip(self, prefix: str) -> None:
        self._remaining = {name: tensor for name, tensor in self._remaining.items() if not name.startswith(prefix)}

    def finish(self, unused: Iterable[str]) -> None:
        strays = [name for name in self._remaining if not any(fnmatchcase(name, glob) for glob in unused)]
        if strays:
            raise ConfigError(
                f"{self._folder} holds {len(strays)} tensors that its config.json does not call for, such as "
                f"{strays[0]}. Use the config that was saved with these weights."
            )

    def _files(self) -> list[Path]:
        return _shards(self._folder)

    def _open(self, path: Path) -> dict[str, Tensor]:
        return open_safetensors(path)


class PickledWeights(FileWeights):
    """A folder's pytorch_model.bin, which is how SNAC is published. torch reads its tensors, and runs none of it."""

    def _files(self) -> list[Path]:
        return [self._folder / PICKLED_WEIGHTS]

    def _open(self, path: Path) -> dict[str, Tensor]:
        stamp = files.stamp(path)
        try:
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged pickle can raise anything
            raise ConfigError(why_unreadable(path, error)) from None
        finally:
            refuse_changed(path, stamp)


def open_safetensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors, each of them lazy. Raises ConfigError if it cannot be read."""
    try:
        return TensorFile(path).tensors()
    except ConfigError:
        raise
    except (ValueError, msgspec.ValidationError, OSError) as error:
        raise ConfigError(why_unreadable(path, error)) from None


def _why_missing(path: Path) -> str:
    patterns = "pytorch_model*.bin", "*.pth", "*.pt", "*.gguf", "*.h5", "*.msgpack", "*.onnx"
    others = sorted(file.name for pattern in patterns for file in path.parent.glob(pattern))
    if others and path.name == "model.safetensors":
        return (
            f"{path.parent} has its weights in {others[0]}, and only safetensors are read. "
            "Load the checkpoint with transformers and call save_pretrained, which writes them."
        )
    return f"{path} is missing. {REPAIR}"


def why_unreadable(path: Path, error: Exception) -> str:
    """The message for a checkpoint file whose reading raised `error`: the likely cause, and what to do about it."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return f"{path} is only a Git LFS pointer. Run `git lfs pull` in the checkpoint's folder."
    if isinstance(error, PermissionError) or not os.access(path, os.R_OK):
        return f"{path} cannot be read. Give this user permission to read the checkpoint."
    reason = str(error).strip().partition("\n")[0]
    return f"{path} is truncated or damaged ({reason}). {REPAIR}"


def _shards(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if name := named_weights(folder):
        index = folder / name
        if not index.exists():
            raise ConfigError(f"{index} is missing, and config.json names it in transformers_weights. {REPAIR}")
        if not name.endswith(".json"):
            return [index]
    elif single.exists() or not index.exists():
        return [single]
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return [folder / name for name in sorted(set(weight_map.values()))]
    except (ValueError, KeyError) as error:
        raise ConfigError(f"{index} is truncated or damaged ({error}). {REPAIR}") from None


class RandomWeights:
    """Seeded values for measuring speed, scaled to keep activations in range."""

    def __init__(self, config: object = None, dtype: torch.dtype = torch.bfloat16) -> None:
        self.version = disk_cache.key("random", str(torch.__version__), config, dtype)
        self._dtype = dtype
        self._pool = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))

    def __contains__(self, name: str) -> bool:
        return False  # so a loader leaves out every optional tensor

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        size = torch.Size(shape).numel()
        # Tiling a pool takes a fraction of the time of drawing a billion values.
        shift = zlib.crc32(name.encode()) % len(self._pool)
        values = self._pool.roll(shift)[:size]
        if len(shape) == 1:
            mean = 0 if name.endswith(("bias", "alpha", "beta")) else 1
            values = 0.02 * values + mean
        else:
            fan_in = size / shape[0]
            values = values * 0.5 * fan_in**-0.5
        repeats = -(-size // len(values))
        return values.to(self._dtype).repeat(repeats)[:size].view(shape)

    def skip(self, prefix: str) -> None:
        pass

    def finish(self, unused: Iterable[str]) -> None:
        pass
