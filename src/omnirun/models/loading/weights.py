"""Sources of named tensors, and the one place where they become a model's layers."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

import attrs
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omnirun import disk_cache
from omnirun.errors import ConfigError
from omnirun.kernels import quantized
from omnirun.kernels.linear import Linear
from omnirun.models.loading.backend import Backend

REPAIR = "Download or copy the checkpoint again."


class Weights(Protocol):
    version: str  # changes whenever a tensor, or the config that gives its meaning, does

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def skip(self, prefix: str) -> None: ...

    def finish(self, unused: Iterable[str]) -> None:
        """Fail if a tensor is left whose name matches none of the glob patterns `unused`."""


class FileWeights:
    """A folder's safetensors, in one file or in shards."""

    def __init__(self, folder: Path, config: object = None) -> None:
        self._folder = folder
        self._left: dict[str, Path] = {}
        versions = []
        for path in _shards(folder):
            try:
                versions.append(disk_cache.file_version(path))
                with safe_open(path, "pt") as file:
                    self._left.update(dict.fromkeys(file.keys(), path))
            except FileNotFoundError:
                raise ConfigError(_why_missing(path)) from None
            except (SafetensorError, OSError) as error:
                raise ConfigError(why_unreadable(path, error)) from None
        self.version = disk_cache.key(versions, config)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._left:
            raise ConfigError(f"{self._folder} lacks the tensor {name}, which its config.json calls for. {REPAIR}")
        # A mapping for each tensor lets its pages go as soon as the tensor has been converted.
        with safe_open(self._left.pop(name), "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(
                f"{name} in {self._folder} has shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                "Use the config that was saved with these weights."
            )
        return tensor

    def skip(self, prefix: str) -> None:
        self._left = {name: path for name, path in self._left.items() if not name.startswith(prefix)}

    def finish(self, unused: Iterable[str]) -> None:
        if strays := [name for name in self._left if not any(fnmatchcase(name, glob) for glob in unused)]:
            raise ConfigError(
                f"{self._folder} holds {len(strays)} tensors that its config.json does not call for, such as "
                f"{strays[0]}. Use the config that was saved with these weights."
            )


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
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return f"{path} is only a Git LFS pointer. Run `git lfs pull` in the checkpoint's folder."
    if isinstance(error, PermissionError) or not os.access(path, os.R_OK):
        return f"{path} cannot be read. Give this user permission to read the checkpoint."
    reason = str(error).strip().partition("\n")[0]
    return f"{path} is truncated or damaged ({reason}). {REPAIR}"


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError) as error:
        raise ConfigError(f"{index} is truncated or damaged ({error}). {REPAIR}") from None


class RandomWeights:
    """Seeded values for measuring speed, scaled to keep activations in range."""

    def __init__(self, config: object = None) -> None:
        self.version = disk_cache.key("random", str(torch.__version__), config)
        self._pool = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))

    def __contains__(self, name: str) -> bool:
        return False  # nothing optional

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        size = torch.Size(shape).numel()
        # Tiling a pool takes a fraction of the time of drawing a billion values.
        pool = self._pool.roll(zlib.crc32(name.encode()) % len(self._pool))[:size]
        if len(shape) == 1:
            pool = 0.02 * pool + (0 if name.endswith(("bias", "alpha", "beta")) else 1)
        else:
            pool = pool * 0.5 * (size / shape[0]) ** -0.5
        return pool.bfloat16().repeat(-(-size // len(pool)))[:size].view(shape)

    def skip(self, prefix: str) -> None:
        pass

    def finish(self, unused: Iterable[str]) -> None:
        pass


@attrs.frozen
class Reader:
    """Takes the tensors under one name prefix onto a backend."""

    weights: Weights
    backend: Backend
    prefix: str = ""

    def __truediv__(self, name: str) -> "Reader":
        return Reader(self.weights, self.backend, f"{self.prefix}{name}.")

    def for_embeddings(self, depth: int, *, also_here: bool = True) -> "Reader":
        """They go with the first of a backbone's `depth` layers. A head may need them `also_here`."""
        if (shard := self.backend.shard) and shard.layers(depth).start == 0:
            return attrs.evolve(self, backend=shard.backend)
        nowhere = Backend(device=torch.device("meta"), dtype=self.backend.dtype)
        return attrs.evolve(self, backend=nowhere) if shard and not also_here else self

    def stored(self, name: str, *shape: int) -> Tensor:
        """In the checkpoint's own dtype."""
        return self.weights.take(self.prefix + name, shape).to(self.backend.device)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.stored(name, *shape).to(self.backend.dtype, copy=True)

    def linear(self, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        weight = self.stored("weight", outputs, inputs)
        return self.layer("weight", (outputs, inputs), lambda: weight, self.tensor("bias", outputs) if bias else None)

    def joined(
        self, outputs: dict[str, int], inputs: int, *, bias: bool, scale: Tensor | None = None, tolerant: bool = False
    ) -> Linear:
        """Several layers that have the same input, as one. `scale` multiplies its outputs."""
        weights = [self.stored(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        offset = torch.cat([self.tensor(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        if offset is not None and scale is not None:
            offset = offset * scale

        def join() -> Tensor:
            return torch.cat(weights) if scale is None else torch.cat(weights) * scale[:, None]

        return self.layer("+".join(outputs), (sum(outputs.values()), inputs), join, offset, tolerant=tolerant)

    def layer(
        self,
        name: str,
        shape: tuple[int, int],
        matrix: Callable[[], Tensor],
        bias: Tensor | None = None,
        taps: int = 1,
        dilation: int = 1,
        *,
        tolerant: bool = False,
    ) -> Linear:
        """Every matrix of every model passes through here. A `tolerant` one may be quantized to 4 bits.

        `matrix` gives the weight, [outputs, taps * inputs]. It is not called if the weight cache has the result, and a
        stored tensor is read only when its values are used. `name` must be unique under this reader's prefix.
        """
        backend = self.backend
        dtype = backend.matrix_dtype or backend.dtype
        bits = backend.quantizer.bits(shape[1], tolerant=tolerant) if backend.quantizer else None

        def pack() -> Tensor:
            weight = quantized.quantize(matrix(), bits) if bits else matrix().to(backend.device, dtype)
            return backend.kernels.pack(weight, taps)

        if backend.weight_cache is None:
            return Linear(pack(), bias, shape[0], taps, dilation)
        description = self.prefix + name, shape, taps, bits, dtype
        return Linear(backend.weight_cache.get(self.weights.version, description, pack), bias, shape[0], taps, dilation)
