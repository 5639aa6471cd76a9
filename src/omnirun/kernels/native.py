"""Builds the C++ kernels for this processor on first use, and lays weights out for them."""

import contextlib
import hashlib
import mmap
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from omnirun import machine
from omnirun.kernels import Attention, Kernels
from omnirun.kernels.attention import attend_shape
from omnirun.kernels.draw import draw_shape
from omnirun.kernels.quantized import PANEL
from omnirun.kernels.store import store

DTYPES = (torch.float32, torch.bfloat16)

_SOURCES = Path(__file__).with_name("cpu")
_FLAGS = ("-O3", "-march=native", "-std=c++20", "-fopenmp", "-fno-trapping-math", "-shared", "-fPIC")
_HUGE_PAGE = 2 << 20

_library = torch.library.Library("omnirun", "FRAGMENT")
for _schema in (
    "linear_cpu(Tensor x, Tensor weight, int outputs, int taps, int dilation) -> Tensor",
    "quantized_linear_cpu(Tensor x, Tensor weight, int outputs) -> Tensor",
    "attend_cpu(Tensor queries, Tensor keys, Tensor values, Tensor tables, Tensor slots, Tensor positions,"
    " Tensor groups, int window) -> Tensor",
    "draw_cpu(Tensor scores, Tensor knobs, Tensor seeds, Tensor counters) -> Tensor",
):
    _library.define(_schema, tags=(torch.Tag.needs_contiguous_strides,))


def _linear_shape(x: Tensor, weight: Tensor, outputs: int, taps: int = 1, dilation: int = 1) -> Tensor:
    return x.new_empty(*x.shape[:-2], x.shape[-2] - (taps - 1) * dilation, outputs)


_SHAPES: dict[str, Callable[..., Tensor]] = {
    "linear": _linear_shape,
    "quantized_linear": _linear_shape,
    "attend": attend_shape,
    "draw": draw_shape,
}
for _name, _shape in _SHAPES.items():
    torch.library.register_fake(f"omnirun::{_name}_cpu", _shape)


def compiler() -> str:
    """The C++ compiler, chosen as Inductor chooses it."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def load(cache: Path) -> Kernels:
    """Raises OSError or CalledProcessError where the build fails."""
    source = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir())) + repr(_FLAGS).encode()
    built = cache / f"cpu-{hashlib.sha256(source).hexdigest()[:16]}.so"
    if not built.exists():  # one that exists needs no lock, so a read-only cache serves
        _build(built)
    if not torch._C._dispatch_has_kernel_for_dispatch_key("omnirun::draw_cpu", "CPU"):  # once a process
        torch.ops.load_library(str(built))
    attention = Attention.of(store, torch.ops.omnirun.attend_cpu.default)
    return Kernels(_Packer(), lambda shape: attention, lambda vocab: torch.ops.omnirun.draw_cpu.default)


def _build(library: Path) -> None:
    root, partial, main = Path(torch.__file__).parent, library.with_suffix(".partial"), str(_SOURCES / "library.cpp")
    paths = f"-I{root / 'include'}", main, f"-L{root / 'lib'}", "-ltorch_cpu", "-o", str(partial)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            subprocess.run([compiler(), *_FLAGS, *paths], check=True, capture_output=True, text=True)
            partial.replace(library)


class _Packer:
    """Rewrites weights in the order that the kernel reads them, on huge pages where the system has them."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def __call__(self, weight: Tensor, taps: int) -> Tensor:
        if weight.dtype == torch.uint8:  # quantized, and so in order already
            return (
                self._allocate(weight.nbytes).view(torch.uint8).copy_(weight.flatten()).view(*weight.shape[:2], -1, 64)
            )
        outputs, depth = weight.shape
        per_word = 4 // weight.element_size()
        if depth // taps % per_word:
            return weight.contiguous()
        if outputs % PANEL:
            weight = F.pad(weight, (0, 0, 0, -outputs % PANEL))
        words = weight.contiguous().view(torch.int32).unflatten(0, (-1, PANEL)).transpose(1, 2)
        packed = self._allocate(weight.nbytes).view(words.shape).copy_(words)
        return packed.view(weight.dtype).view(*words.shape, per_word)

    def _allocate(self, size: int) -> Tensor:
        if size > len(self._free):
            machine.release_freed_memory()
            slab = mmap.mmap(-1, max(size, 64 * _HUGE_PAGE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # a kernel built without huge pages
                    slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(slab)
        piece, self._free = self._free[:size], self._free[size:]
        return torch.frombuffer(piece, dtype=torch.int32)
