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
    """One engine's view. Each set of checkpoint files is an entry of the disk cache, with a file for each matrix."""

    def __init__(self, settings: object, place: Callable[[Tensor], Tensor]) -> None:
        """`settings` are those that change most matrices. `place` copies a matrix to the memory where it will stay."""
        self._settings, self._place = settings, place
        self._room = disk_cache.limit_bytes()

    def get(self, checkpoint: str, matrix: object, make: Callable[[], Tensor]) -> Tensor:
        """What `make` gives. It must depend only on the version of the `checkpoint` and the description `matrix`."""
        entry = disk_cache.entry("weights", disk_cache.SOURCE, checkpoint, self._settings)
        path = entry / f"{disk_cache.key(matrix)}.safetensors"
        tensor = self._read(path)
        if tensor is None:
            tensor = make()
            if tensor.nbytes <= self._room:
                self._write(path, tensor)
        self._room -= tensor.nbytes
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
    """The tensor's name in its file, which shows damage from a power cut. A plain sum runs at the speed of memory."""
    data = tensor.flatten().view(torch.uint8).numpy()
    words, rest = np.split(data, [len(data) // 8 * 8])
    return f"{tensor.dtype} {list(tensor.shape)} {words.view(np.uint64).sum()} {rest.sum()}"
