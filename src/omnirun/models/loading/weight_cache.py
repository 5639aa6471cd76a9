"""Keeps a model's packed and quantized matrices on disk for the next start, and its large embedding tables."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from omnirun.system import disk_cache, files

Bytes = NDArray[np.uint8]

_SPARE_DISK_BYTES = 2 << 30  # left free, so that the cache never takes the room that the user's own files need
_PIECE_BYTES = 1 << 18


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
        path = self._path(checkpoint, matrix)
        tensor = self._read(path)
        if tensor is None:
            tensor = make()
            self._write(path, tensor)
        self._bytes_left -= tensor.nbytes
        return tensor

    def get_derived(self, source: Tensor, form: str, make: Callable[[], Tensor]) -> Tensor:
        """Like `get`, for another form of a matrix that is in memory. Only a checksum tells sources apart."""
        return self.get("derived", (_checksum(source, [_bytes_of(source)]), form), make)

    def get_mapped(self, checkpoint: str, table: object, make: Callable[[], Tensor]) -> Tensor:
        """Like `get`, but the result maps the cache's file, or is in memory if there is no room for that.

        The cache replaces and deletes its files but never rewrites one, so what is mapped stays as it is.
        """
        path = self._path(checkpoint, table)
        tensor = _map(path)
        if tensor is None:
            made = make()
            self._write(path, made)
            tensor = _map(path)
            if tensor is None:
                return made
        self._bytes_left -= tensor.nbytes
        return tensor

    def _path(self, checkpoint: str, description: object) -> Path:
        entry = disk_cache.entry("weights", disk_cache.SOURCE, checkpoint, self._settings)
        return entry / f"{disk_cache.key(description)}.safetensors"

    def _read(self, path: Path) -> Tensor | None:
        with contextlib.suppress(OSError, SafetensorError, ValueError):
            [(checksum, mapped)] = load_file(path).items()
            tensor = self._place(mapped)
            if checksum == _checksum(tensor, [_bytes_of(tensor)]):
                return tensor
        return None

    def _write(self, path: Path, tensor: Tensor) -> None:
        if tensor.nbytes > self._bytes_left:
            return
        with contextlib.suppress(OSError, SafetensorError):  # a cache that cannot be written only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free > tensor.nbytes + _SPARE_DISK_BYTES:
                with files.replacing(path) as partial:
                    save_file({_checksum(tensor, [_bytes_of(tensor)]): tensor}, partial)
                    # safetensors lets only the owner read it. Nobody may write to it, since an engine may map it.
                    partial.chmod(path.parent.stat().st_mode & 0o444)


def _map(path: Path) -> Tensor | None:
    with contextlib.suppress(OSError, SafetensorError, ValueError):
        [(checksum, mapped)] = load_file(path).items()
        # To read it through the mapping would make all of it resident.
        if checksum == _checksum(mapped, _last_bytes(path, mapped.nbytes)):
            return mapped
    return None


def _last_bytes(path: Path, count: int) -> Iterator[Bytes]:
    with path.open("rb") as file:
        file.seek(-count, os.SEEK_END)
        while piece := file.read(_PIECE_BYTES):
            yield np.frombuffer(piece, np.uint8)


def _bytes_of(tensor: Tensor) -> Bytes:
    return tensor.flatten().view(torch.uint8).numpy()


def _checksum(tensor: Tensor, pieces: Iterable[Bytes]) -> str:
    """A checksum that detects damage from a power cut. It is saved as the tensor's name in its file.

    It is a plain sum, because that runs at the speed of memory. `pieces` are the tensor's bytes, cut between words.
    """
    total = 0
    for piece in pieces:
        words, rest = np.split(piece, [len(piece) // 8 * 8])
        total += int(words.view(np.uint64).sum()) + int(rest.sum())
    return f"{tensor.dtype} {list(tensor.shape)} {total % 2**64}"
