"""Measures this machine's memory bandwidth and arithmetic peaks, on x86-64."""

import ctypes
import mmap
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch  # noqa: F401  # so that the probes run on torch's OpenMP threads

from omnirun.kernels.native import compiler

_ARITHMETIC = "float32", "bfloat16", "int16", "int8"
_BITS = {"float32": 32, "bfloat16": 16, "int16": 16, "int8": 8.25, "int4": 4.5}  # for each weight, with its scale


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    products_per_s: dict[str, float]  # multiply-adds, by format
    of_cpu: bool = True

    def floor_s(self, kind: str, weights: float, rows: float) -> float:
        """The least time for a product: its bytes or its arithmetic, whichever binds."""
        bits = _BITS[kind.partition(" as ")[0]]
        arithmetic = kind.rpartition(" as ")[2]
        return max(weights * bits / 8 / self.bytes_per_s, weights * rows / self.products_per_s[arithmetic])

    def __str__(self) -> str:
        peaks = ", ".join(f"{2e-9 * self.products_per_s[kind]:.0f} in {kind}" for kind in _ARITHMETIC)
        return f"memory reads {self.bytes_per_s / 1e9:.1f} GB/s; GFLOP/s: {peaks}"


class Probes:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(__file__).with_suffix(".cpp"), "-o", f"{folder}/probes.so"
            subprocess.run([compiler(), "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", *paths], check=True)
            self._library = ctypes.CDLL(f"{folder}/probes.so")
        memory = mmap.mmap(-1, size := 2**29, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        ctypes.memset(data := (ctypes.c_char * size).from_buffer(memory), 1, size)
        ways = [(data, ctypes.c_int64(size), streams, ctypes.c_int64(x)) for streams in (1, 4, 8) for x in (0, 512)]
        self._fastest = max(ways, key=lambda way: statistics.median(self._run("bytes", *way) for _ in range(9)))

    def measure(self) -> Ceilings:
        """A shared machine's ceilings drift, so take them next to what they are compared with."""
        peaks = {kind: self._run(kind) for kind in _ARITHMETIC}
        return Ceilings(self._run("bytes", *self._fastest), {**peaks, "int4": peaks["int8"]})

    def steady(self) -> Ceilings:
        """The median of a few measurements."""
        return median([self.measure() for _ in range(7)])

    def _run(self, name: str, *arguments: object) -> float:
        (probe := self._library[f"{name}_per_s"]).restype = ctypes.c_double
        return probe(*arguments)


def median(samples: list[Ceilings]) -> Ceilings:
    peaks = {kind: statistics.median(x.products_per_s[kind] for x in samples) for kind in samples[0].products_per_s}
    return Ceilings(statistics.median(x.bytes_per_s for x in samples), peaks)
