"""Lays weights out in the order that the C++ kernels read them, on huge pages where the system has them."""

import contextlib
import enum
import mmap
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun import machine
from omnirun.kernels.quantized import PANEL, group_bytes

_HUGE_PAGE = 2 << 20


class Format(enum.IntEnum):
    """How a packed weight is stored, in the order of FORMATS in cpu/formats.h."""

    FLOAT32 = 0
    # Float32 values whose lower 16 bits are all zero, as those from a bfloat16 checkpoint are. Only the upper halves
    # are kept, as int16. That halves the bytes to read, and changes no bit of a result.
    UPPER_HALVES = 1
    BFLOAT16 = 2  # unlike the above, it lets the inputs be rounded to bfloat16 too
    INT8 = 3
    INT4 = 4


_UNQUANTIZED = {torch.float32: Format.FLOAT32, torch.int16: Format.UPPER_HALVES, torch.bfloat16: Format.BFLOAT16}


def is_packed(weight: Tensor) -> bool:
    return weight.dim() == 4


def format_of(packed: Tensor) -> int:
    if packed.dtype != torch.uint8:
        return int(_UNQUANTIZED[packed.dtype])
    return int(Format.INT4 if packed.shape[2] * packed.shape[3] == group_bytes(4) else Format.INT8)


class Packer:
    """Packs one engine's weights, one after another, into large slabs of memory."""

    def __init__(self) -> None:
        self._free = memoryview(b"")  # the unused end of the current slab

    def pack(self, weight: Tensor) -> Tensor:
        """[outputs, inputs] -> [panels, words, PANEL, values per word], where a word is four bytes."""
        if weight.dtype == torch.uint8:  # A quantized weight is in order already. Four dimensions mark it as packed.
            return self.place(weight).view(*weight.shape[:2], -1, 64)
        if weight.dtype == torch.float32 and (weight == (upper_halves := weight.bfloat16())).all():
            weight = upper_halves.view(torch.int16)
        outputs, inputs = weight.shape
        values_per_word = 4 // weight.element_size()
        if outputs % PANEL or inputs % values_per_word:
            weight = F.pad(weight, (0, -inputs % values_per_word, 0, -outputs % PANEL))
        words = weight.contiguous().view(torch.int32)
        words = words.unflatten(0, (-1, PANEL)).transpose(1, 2)  # [panels, words, PANEL]
        return self.place(words).view(weight.dtype).view(*words.shape, values_per_word)

    def place(self, tensor: Tensor) -> Tensor:
        """Make a contiguous copy of `tensor`, next to the weights that came before."""
        size = -(-tensor.nbytes // 64) * 64  # rounded up, so that each weight begins on a cache line
        if size > len(self._free):
            machine.release_freed_memory()
            slab = mmap.mmap(-1, max(size, 64 * _HUGE_PAGE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # Linux may have been built without huge pages
                    slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(slab)
        piece = self._free[: tensor.nbytes]
        self._free = self._free[size:]
        return torch.frombuffer(piece, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
