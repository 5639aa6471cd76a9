"""Keeps a model's packed and quantized matrices on disk, so that the next start only has to read them."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from omnirun import disk_cache, files

_SPARE_DISK_BYTES = 2 << 30  # left free, so that the cache never takes the room that a job's results need


class WeightCache:
    """One engine's access to the cached matrices. Each checkpoint is a disk cache entry, with one file per matrix."""

    def __init__(self, settings: object, place: Callable[[Tensor], Tensor]) -> None:
        """`settings` are those that affect most matrices, and are part of the entry's key.

        `place` copies a matrix that was read from disk to the memory where it will stay.
        """
        self._settings = settings
        self._place = place
        self._bytes_left = disk_cache.limit_bytes()

    def get(self, checkpoint: str, matrix: object, make: Callable[[], Tensor]) -> Tensor:
        """Read a matrix from the cache, or else call `make` and save its result if there is room.

        That result must depend only on `checkpoint`, which is the weights' version, and on the description `matrix`.
        """
        entry = disk_cache.entry("weights", disk_cache.SOURCE, checkpoint, self._settings)
        path = entry / f"{disk_cache.key(matrix)}.safetensors"
        tensor = self._read(path)
        if tensor is None:
            tensor = make()
            if tensor.nbytes <= self._bytes_left:
                self._write(path, tensor)
        self._bytes_left -= tensor.nbytes
        return tensor

    def _read(self, path: Path) -> Tensor | None:
        with contextlib.suppress(OSError, SafetensorError, ValueError):
            [(checksum, mapped)] = load_file(path).items()
            tensor = self._place(mapped)
            if checksum == _checksum(tensor):
                return tensor
        return None

    def _write(self, path: Path, tensor: Tensor) -> None:
        with contextlib.suppress(OSError, SafetensorError):  # a cache that cannot be written only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free > tensor.nbytes + _SPARE_DISK_BYTES:
                with files.replacing(path) as partial:
                    save_file({_checksum(tensor): tensor}, partial)
                    partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it


def _checksum(tensor: Tensor) -> str:
    """A checksum that detects damage from a power cut. It is saved as the tensor's name in its file.

    It is a plain sum, because that runs at the speed of memory.
    """
    data = tensor.flatten().view(torch.uint8).numpy()
    words, rest = np.split(data, [len(data) // 8 * 8])
    return f"{tensor.dtype} {list(tensor.shape)} {words.view(np.uint64).sum()} {rest.sum()}"
