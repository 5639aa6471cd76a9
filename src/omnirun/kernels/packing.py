"""Lays weights out in the order that the C++ kernels read them, on huge pages where the system has them."""

import contextlib
import mmap
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun import machine
from omnirun.kernels.quantized import PANEL

_HUGE_PAGE = 2 << 20


class Packer:
    """Packs one engine's weights, one after another, into large slabs of memory."""

    def __init__(self) -> None:
        self._free = memoryview(b"")  # the unused end of the current slab

    def pack(self, weight: Tensor, taps: int) -> Tensor:
        """[outputs, taps * inputs] -> [panels, words, PANEL, values per word], where a word is four bytes.

        A weight whose inputs do not fill whole words stays in the plain layout.
        """
        if weight.dtype == torch.uint8:  # A quantized weight is in order already. Four dimensions mark it as packed.
            return self.place(weight).view(*weight.shape[:2], -1, 64)
        outputs, columns = weight.shape
        inputs = columns // taps
        values_per_word = 4 // weight.element_size()
        if inputs % values_per_word:
            return weight.contiguous()
        if outputs % PANEL:
            weight = F.pad(weight, (0, 0, 0, -outputs % PANEL))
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
