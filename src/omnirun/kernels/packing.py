"""Lays weights out in the order that the C++ kernels read them, on huge pages where the system has them."""

import contextlib
import enum
import math
import mmap
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.quantized import PANEL, bits_of
from omnirun.system import machine

STRIPES = 4
_HUGE_PAGE = 2 << 20


class Format(enum.IntEnum):
    """How a packed weight is stored, in the order of FORMATS in cpu/formats.h."""

    FLOAT32 = 0
    # Float32 values whose lower 16 bits are all zero, as those from a bfloat16 checkpoint are. Only the upper halves
    # are kept. That halves the bytes to read, and changes no bit of a result.
    UPPER_HALVES = 1
    BFLOAT16 = 2  # unlike the above, it lets the inputs be rounded to bfloat16 too
    INT8 = 3
    INT4 = 4
    INT16 = 5


# A packed weight is only bytes to PyTorch, so its dtype is free to tell its format.
_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.int16: Format.UPPER_HALVES,
    torch.bfloat16: Format.BFLOAT16,
    torch.int8: Format.INT8,
    torch.uint8: Format.INT4,
    torch.int32: Format.INT16,
}
_QUANTIZED_DTYPES = {16: torch.int32, 8: torch.int8, 4: torch.uint8}


def is_packed(weight: Tensor) -> bool:
    return weight.dim() == 4


def format_of(packed: Tensor) -> int:
    return int(_FORMATS[packed.dtype])


def stripe_quantized(weight: Tensor) -> Tensor:
    """[panels, groups, bytes] -> [STRIPES, panels, lines, 64].

    The groups are taken STRIPES at a time. Each stripe gets the scales of one of them, and then its steps of all.
    """
    missing_groups = -weight.shape[1] % STRIPES
    rounds = F.pad(weight.view(torch.uint8), (0, 0, 0, missing_groups))
    rounds = rounds.unflatten(1, (-1, STRIPES))  # [panels, rounds, groups, bytes]
    scales = rounds[..., : 2 * PANEL].permute(2, 0, 1, 3)  # [STRIPES, panels, rounds, bytes]
    steps = rounds[..., 2 * PANEL :].unflatten(3, (-1, STRIPES, 4 * PANEL))
    steps = steps.permute(4, 0, 1, 2, 3, 5).flatten(4)  # [STRIPES, panels, rounds, groups, bytes]
    striped = torch.cat([scales, steps.flatten(3)], 3).flatten(2)
    striped = striped[..., : striped.shape[2] - missing_groups * steps.shape[4]]
    return torch.unflatten(striped, 2, (-1, 64)).view(_QUANTIZED_DTYPES[bits_of(weight)])


def stripe_words(weight: Tensor) -> Tensor:
    """A weight [outputs, inputs] of floats or upper halves -> int32 [STRIPES, panels, groups, PANEL], as a view."""
    outputs, inputs = weight.shape
    group = 64 // weight.element_size()  # the inputs in a group, which has four words from each stripe
    if outputs % PANEL or inputs % group:
        weight = F.pad(weight, (0, -inputs % group, 0, -outputs % PANEL))
    words = weight.contiguous().view(torch.int32)
    words = torch.unflatten(words, 0, (-1, PANEL))
    words = torch.unflatten(words, 2, (-1, STRIPES))  # [panels, PANEL, groups, STRIPES]
    return words.permute(3, 0, 2, 1)


def unpack_floats(packed: Tensor) -> Tensor:
    """The weight [padded outputs, padded inputs] that was packed without being quantized."""
    words = packed.view(torch.int32).permute(1, 3, 2, 0).flatten(2).flatten(0, 1).contiguous()
    return words.view(torch.float32 if packed.dtype == torch.float32 else torch.bfloat16)


def _huge_pages(size: int) -> memoryview:
    """Fresh memory, which the system commits only as it is used."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"{size:,} bytes could not be mapped") from error
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Linux may have been built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def empty_on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, for a tensor that is read in scattered pieces. Each would miss the TLB on small pages."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device=device)
    whole_pages = (size // _HUGE_PAGE + 1) * _HUGE_PAGE
    return torch.frombuffer(_huge_pages(whole_pages)[:size], dtype=dtype).view(shape)


class Packer:
    """Packs one engine's weights, one after another, into large slabs of memory."""

    def __init__(self) -> None:
        self._free = memoryview(b"")  # the unused end of the current slab

    def pack(self, weight: Tensor) -> Tensor:
        """A weight [outputs, inputs], or a quantized one -> [STRIPES, panels, ...]. cpu/formats.h describes that."""
        if not weight.is_floating_point():
            return self.place(stripe_quantized(weight))
        if weight.dtype == torch.float32 and (weight == (upper_halves := weight.bfloat16())).all():
            weight = upper_halves.view(torch.int16)
        return self.place(stripe_words(weight)).view(weight.dtype)

    def place(self, tensor: Tensor) -> Tensor:
        """Make a contiguous copy of `tensor`, next to the weights that came before."""
        size = -(-tensor.nbytes // 64) * 64  # rounded up, so that each weight begins on a cache line
        if size > len(self._free):
            machine.release_freed_memory()
            self._free = _huge_pages(max(size, 64 * _HUGE_PAGE))
        piece = self._free[: tensor.nbytes]
        self._free = self._free[size:]
        return torch.frombuffer(piece, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
