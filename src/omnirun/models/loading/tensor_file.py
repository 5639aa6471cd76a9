"""Reads safetensors files without mapping them.

A process that touches a mapping of a file dies with SIGBUS if the file has been cut short, and silently sees the new
bytes if it has been rewritten. Here, every read ends with a check that the file is still the one that was opened.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omnirun.errors import ConfigError
from omnirun.system import files

_LENGTH_BYTES = 8  # A file begins with the length of its JSON header, which the tensors' bytes follow.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class _Entry(msgspec.Struct):
    """What a file's header says of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # where its bytes begin and end, counted from the end of the header


class Place(NamedTuple):
    """Where a stored tensor's bytes begin. Tensors that are views of each other have the same place."""

    file: "TensorFile"
    offset: int


class TensorFile:
    """A safetensors file, as it was when this object was made. Raises OSError, or ValueError if it is damaged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = files.stamp(path)
        with self.open() as file:
            file_bytes = os.fstat(file.fileno()).st_size
            self._data_start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if self._data_start > file_bytes:
                raise ValueError("its header is incomplete")
            header = msgspec.convert(json.loads(file.read(self._data_start - _LENGTH_BYTES)), dict[str, Any])
        header.pop("__metadata__", None)
        self._entries = msgspec.convert(header, dict[str, _Entry])
        _check_entries(self._entries, file_bytes - self._data_start)

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by its name. None has been read yet."""
        tensors: dict[str, Tensor] = {}
        for name, entry in self._entries.items():
            layout = torch.empty(entry.shape, dtype=_DTYPES[entry.dtype], device="meta")
            tensors[name] = LazyTensor(Place(self, self._data_start + entry.data_offsets[0]), layout)
        return tensors

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Raises ConfigError at the end of the block, if what was read in it may be from another version."""
        try:
            with self._path.open("rb") as file:
                yield file
        finally:
            refuse_changed(self._path, self._stamp)


class LazyTensor(Tensor):
    """A tensor on the host whose values are still in their file.

    omnirun's loaders only look at its shape and dtype, and call `in_memory` if the weight cache lacks what they make of
    it. They run no op on it, because torch then imports DTensor, which adds half a second to a start.

    Ops work for the sake of transformers, which renames and rearranges a checkpoint's tensors. A view, such as a slice
    or a transpose, is lazy too, and any other op reads the values first.
    """

    place: Place
    _layout: Tensor  # on the meta device; it has the values' dtype, shape, strides and offset from `place`
    _claimed_dtype: torch.dtype | None

    def __new__(cls, place: Place, layout: Tensor, claimed_dtype: torch.dtype | None = None) -> "LazyTensor":
        dtype = claimed_dtype or layout.dtype
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=dtype, device=torch.device("cpu")
        )
        tensor.place = place
        tensor._layout = layout
        tensor._claimed_dtype = claimed_dtype
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Under inference_mode, ops such as `reshape` arrive whole. Only their steps tell whether they make a view.
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return op.decompose(*args, **kwargs)
        if op.is_view:
            source, *rest = args
            layouts = op(source._layout, *rest, **kwargs)
            return tree_map_only(Tensor, lambda layout: cls(source.place, layout, source._claimed_dtype), layouts)
        if op._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(f"{op} would write to a tensor that is still in its file")
        args, kwargs = tree_map_only(cls, in_memory, (args, kwargs))
        return op(*args, **kwargs)

    def read(self, rows: slice | None) -> Tensor:
        """The values, in memory of their own. Only the stretch of the file that they cover is read."""
        layout = self._layout if rows is None else self._layout[rows]
        last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride(), strict=True))
        values = torch.empty(last + 1 if layout.numel() else 0, dtype=layout.dtype, device="cpu")
        with self.place.file.open() as file:
            file.seek(self.place.offset + int(layout.storage_offset()) * layout.itemsize)
            file.readinto(values.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        return values.as_strided(layout.shape, layout.stride())


def in_memory(tensor: Tensor, rows: slice | None = None) -> Tensor:
    """The tensor or some of its rows, read now if it is lazy. Whatever a model keeps must have passed through this."""
    if isinstance(tensor, LazyTensor):
        return tensor.read(rows)
    return tensor if rows is None else tensor[rows]


def claiming(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A lazy tensor of floats that claims to have `dtype`, so that a cast to it does nothing. None ends the claim.

    Its values are still read in the dtype of the file. Any other tensor is returned as it is.
    """
    if isinstance(tensor, LazyTensor) and tensor.is_floating_point():
        return LazyTensor(tensor.place, tensor._layout, dtype)
    return tensor


def storage_key(tensor: Tensor) -> object:
    """Like `data_ptr`, which a lazy tensor lacks: it is equal for two names of one tensor."""
    return (tensor.place, tensor.storage_offset()) if isinstance(tensor, LazyTensor) else tensor.data_ptr()


def refuse_changed(path: Path, stamp: files.Stamp | None) -> None:
    """`stamp` is the file's, from before the model began to read it."""
    if files.stamp(path) != stamp:
        raise ConfigError(f"{path} changed while the model was loading. Start again once it has been written.")


def _check_entries(entries: dict[str, _Entry], data_bytes: int) -> None:
    """The tensors must fill the file exactly, one after another."""
    filled = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise ValueError(f"{name} has the unknown dtype {entry.dtype}")
        size = math.prod(entry.shape) * _DTYPES[entry.dtype].itemsize
        if entry.data_offsets != (filled, filled + size) or min(entry.shape, default=0) < 0:
            raise ValueError(f"its header gives {name} a wrong shape or place")
        filled += size
    if filled != data_bytes:
        raise ValueError(f"it has {data_bytes:,} bytes of tensors, and its header calls for {filled:,}")
