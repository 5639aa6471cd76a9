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
import msgspec
import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels import quantized
from omnirun.kernels.linear import Linear
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.hub import PICKLED_WEIGHTS, named_weights
from omnirun.models.loading.places import Source, WeightPlaces
from omnirun.models.loading.tensor_file import TensorFile, in_memory, refuse_changed
from omnirun.system import disk_cache, files

REPAIR = "Download or copy the checkpoint again."
_MAX_COPIED_BYTES = 64 << 20  # a larger table is mapped from the weight cache, if there is one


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


@attrs.frozen
class Reader:
    """Loads the tensors under one name prefix, checks their shapes, and prepares them for a backend.

    `reader / "name"` goes one level down, as with a path:

        attention = reader / "layers.0.self_attn"
        out = (attention / "o_proj").linear(width, width)  # reads layers.0.self_attn.o_proj.weight
        norm = attention.tensor("q_norm.weight", head_size)

    Load matrices with `linear`, `joined` or `layer`, which quantize, pack and cache them as the engine is set to. Load
    a large embedding table with `table`, and everything else with `tensor`. None of the results depends on the
    checkpoint's files. A tensor that is missing or has another shape raises ConfigError.

    weights: The source of the tensors.
    backend: The device, dtype and kernels to load for.
    prefix: What is put before every name. It is empty, or ends with a dot.
    may_be_int4: Under int4, True gives 4 bits to every matrix that this reader loads, and False gives 8 to all.
        None leaves the choice to each matrix.
    """

    weights: Weights
    backend: Backend
    prefix: str = ""
    may_be_int4: bool | None = None

    def __truediv__(self, name: str) -> "Reader":
        """A reader for the tensors under `name`."""
        return Reader(self.weights, self.backend, f"{self.prefix}{name}.", self.may_be_int4)

    @property
    def places(self) -> WeightPlaces:
        """Where the model keeps each tensor that can be updated. `tensor`, `linear` and `joined` note their own."""
        return self.backend.weight_places or WeightPlaces(self.backend.dtype, self.backend.kernels)

    def for_embeddings(self, depth: int, *, also_here: bool = True) -> "Reader":
        """The reader for the input embeddings of a backbone with `depth` layers. Without a pipeline, it is this one.

        With pipeline parallelism, the rank that has the first layer loads the embeddings. With `also_here`, so does the
        rank that samples, whose head may need them. Any other rank gets tensors on the meta device.
        """
        shard = self.backend.shard
        if shard is None:
            return self
        if shard.layers(depth).start == 0:
            return attrs.evolve(self, backend=shard.backend)
        if also_here:
            return self
        return attrs.evolve(self, backend=Backend(device=torch.device("meta"), dtype=self.backend.dtype))

    def deferred(self, name: str, *shape: int, rows: slice | None = None) -> Callable[[], Tensor]:
        """Check a tensor and count it as used, and return a function that reads it, or only those `rows` of it.

        The function gives what `stored` does. Call it inside the `matrix` of `layer`, which a warm start skips.
        """
        taken = self.weights.take(self.prefix + name, shape)
        return lambda: _read_to(self.backend.device, taken, rows=rows)

    def stored(self, name: str, *shape: int) -> Tensor:
        """A tensor on the backend's device, in the checkpoint's own dtype."""
        return self.deferred(name, *shape)()

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A copy of a tensor, on the backend's device and in its dtype."""
        tensor = self.stored(name, *shape).to(self.backend.dtype, copy=True)
        self.places.note_if_kept(self.prefix + name, tensor)
        return tensor

    def table(self, name: str, *shape: int) -> Tensor:
        """An embedding table on the backend's device, in the narrower of its own dtype and the backend's."""
        stored = self.weights.take(self.prefix + name, shape)
        narrower = min(stored.dtype, self.backend.dtype, key=lambda dtype: dtype.itemsize)
        return self.keep(name, stored, narrower)

    def keep(self, name: str, stored: Tensor, dtype: torch.dtype) -> Tensor:
        """Put a tensor that was taken from `weights` on the backend's device, apart from the checkpoint's files.

        A large one is mapped from the weight cache, where `name` is its key, so only the rows in use take memory.
        """
        device = self.backend.device
        cache = self.backend.weight_cache
        if cache is None or device.type != "cpu" or stored.numel() * dtype.itemsize <= _MAX_COPIED_BYTES:
            return _read_to(device, stored, dtype)
        description = (self.prefix + name, tuple(stored.shape), dtype)
        return cache.get_mapped(self.weights.version, description, lambda: _read_to(device, stored, dtype).contiguous())

    def linear(self, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """The `nn.Linear` at this prefix: `weight` [outputs, inputs], and with `bias` also `bias` [outputs]."""
        weight = self.deferred("weight", outputs, inputs)
        bias_vector = self.tensor("bias", outputs) if bias else None
        layer = self.layer("weight", (outputs, inputs), weight, bias_vector)
        self.places.note_matrix(layer.weight, (outputs, inputs), [Source(f"{self.prefix}weight", (outputs, inputs))])
        return layer

    def joined(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool,
        scale: Tensor | None = None,
        may_be_int4: bool = False,
    ) -> Linear:
        """Several `nn.Linear`s that have the same input, such as q, k and v, merged into one.

        `outputs` gives each one's name and number of outputs, in the order in which the results are concatenated.
        `scale` [all outputs] multiplies the results, and is folded into the weight and bias. `may_be_int4` is passed
        on to `layer`.
        """
        weights = [self.deferred(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        bias_vector = None
        if bias:
            bias_vector = torch.cat([self.tensor(f"{name}.bias", size) for name, size in outputs.items()])
            if scale is not None:
                bias_vector = bias_vector * scale

        def join() -> Tensor:
            weight = torch.cat([read() for read in weights])
            return weight if scale is None else weight * scale[:, None]

        shape = (sum(outputs.values()), inputs)
        layer = self.layer("+".join(outputs), shape, join, bias_vector, may_be_int4=may_be_int4)
        if scale is None:
            sources = []
            first = 0
            for name, size in outputs.items():
                sources.append(Source(f"{self.prefix}{name}.weight", (size, inputs), first))
                if bias_vector is not None:
                    self.places.note(f"{self.prefix}{name}.bias", bias_vector[first : first + size])
                first += size
            self.places.note_matrix(layer.weight, shape, sources)
        return layer

    def layer(
        self,
        name: str,
        shape: tuple[int, int],
        matrix: Callable[[], Tensor],
        bias: Tensor | None = None,
        taps: int = 1,
        dilation: int = 1,
        *,
        may_be_int4: bool = False,
    ) -> Linear:
        """Make a `Linear` from any matrix: quantize it, pack it and cache it, as the backend is set to.

        `linear` and `joined` end here. Call it directly for a weight that must be rearranged, such as a convolution's.

        name: The matrix's key in the weight cache. It must be unique under this reader's prefix.
        shape: The matrix's shape, (outputs, taps * inputs).
        matrix: Computes the matrix. It is not called if the weight cache has the result. Take its tensors with
            `deferred` beforehand, so that they count as used and are read from disk only when they are needed.
        bias, taps, dilation: As in `Linear`.
        may_be_int4: Whether int4 may quantize the matrix to 4 bits. Otherwise it keeps at least 8.
        """
        backend = self.backend
        outputs, columns = shape
        dtype = backend.matrix_dtype or backend.dtype
        if self.may_be_int4 is not None:
            may_be_int4 = self.may_be_int4
        bits = backend.quantizer.bits(columns, may_be_int4=may_be_int4) if backend.quantizer else None
        if dtype == torch.int16:
            bits = 16

        def pack() -> Tensor:
            weight = in_memory(matrix())
            weight = quantized.quantize(weight, bits) if bits else weight.to(backend.device, dtype)
            return backend.kernels.pack(weight)

        if backend.weight_cache is None:
            packed = pack()
        else:
            description = (self.prefix + name, shape, bits, dtype)
            packed = backend.weight_cache.get(self.weights.version, description, pack)
        return Linear(packed, bias, outputs, taps, dilation, columns // taps)


def _read_to(
    device: torch.device, taken: Tensor, dtype: torch.dtype | None = None, rows: slice | None = None
) -> Tensor:
    """Nothing is read for the meta device, which holds the weights that another rank of a pipeline runs."""
    if device.type == "meta":
        taken = torch.empty(taken.shape, dtype=taken.dtype, device=device)
    return in_memory(taken, rows).to(device, dtype or taken.dtype)
