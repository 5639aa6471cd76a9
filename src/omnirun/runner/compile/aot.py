"""Functions that are built ahead of time for the CPU: finding, loading and ordering their builds.

A build is a shared library that registers one torch op. Loading it takes milliseconds, and imports nothing.
"""

import contextlib
import functools
import io
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnirun import disk_cache, resources
from omnirun.kernels import native, registry
from omnirun.runner.compile.signature import Signature

Run = Callable[[list[Tensor]], tuple[Tensor, ...]]  # takes the tensors in the order of `Signature.tensors`

LOWEST_PRIORITY = 19
_BUILDER_BYTES = 3 << 29  # what a builder and its C++ compiler need

_loaded: dict[str, Run] = {}  # by op namespace, which a process can register only once
_loading = threading.Lock()


class BuildJob(NamedTuple):
    signature: Signature
    library: Path  # where the build is, or will be
    threads: int


def find_job(signature: Signature) -> BuildJob | None:
    """None if the call involves code from outside omnirun, since a change to that could leave a stale build in use."""
    try:
        pickled = _dumps(signature)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    threads = os.cpu_count() or 1
    library = disk_cache.entry("builds", disk_cache.SOURCE, native.toolchain(), threads, pickled, suffix=".so")
    return BuildJob(signature, library, threads)


def op_namespace(library: Path) -> str:
    return f"omnirun_{library.stem}"


def load(job: BuildJob) -> Run:
    namespace = op_namespace(job.library)
    with _loading:
        if namespace not in _loaded:
            torch.ops.load_library(str(job.library))
            _loaded[namespace] = functools.partial(_run, getattr(torch.ops, namespace).run.default)
        return _loaded[namespace]


def _run(op: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> tuple[Tensor, ...]:
    try:
        outputs = op(tensors)
    except RuntimeError:
        registry.raise_lost_error()
        raise
    return outputs if isinstance(outputs, tuple) else (outputs,)


def build(jobs: Sequence[BuildJob], report: Callable[[int], None]) -> None:
    """Build in other processes, one for each core. `report` is told how many are done. Raises RuntimeError."""
    jobs = sorted(jobs, key=lambda job: -len(job.signature.tensors()))  # the longest first
    count = max(min(len(jobs), resources.cores(), resources.memory_bytes() // _BUILDER_BYTES), 1)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="omnirun-", ignore_cleanup_errors=True)))
        # Other engines wait for the holder of a shared lock, and must not wait for a process that gets no CPU time.
        locks = scratch if os.nice(0) >= LOWEST_PRIORITY else jobs[0].library.parent
        (scratch / "jobs").write_bytes(_dumps((disk_cache.SOURCE, str(locks), [_plain(job) for job in jobs])))
        log = stack.enter_context((scratch / "log").open("a+", errors="replace"))
        builders = [_start_builder(scratch, log, stack) for _ in range(count)]
        while True:
            statuses = [builder.poll() for builder in builders]
            done = sum(job.library.exists() for job in jobs)
            report(done)
            if done == len(jobs):
                return
            if None not in statuses:  # while one lives, it takes over the jobs of those that died
                log.seek(0)
                raise BuildError(log.read())
            time.sleep(0.05)


class BuildError(RuntimeError):
    """Holds all that the builders printed."""


def _start_builder(scratch: Path, log: Any, stack: contextlib.ExitStack) -> "subprocess.Popen[bytes]":
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONWARNINGS": "ignore",
        "TMPDIR": str(scratch),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "SYMPY_CACHE_SIZE": "100000",  # Inductor simplifies the same index expressions in every layer
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-P", "-m", "omnirun.runner.compile.builder", str(scratch)]
    # It ends itself and its C++ compiler when its input closes, which also happens if this process is killed.
    builder = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0)
    return stack.enter_context(builder)


def _plain(job: BuildJob) -> tuple[Signature, str, int]:
    return job.signature, str(job.library), job.threads


def read_jobs(scratch: Path) -> tuple[str, Path, list[BuildJob]]:
    """The digest of the source that ordered the builds, the folder for their locks, and the jobs."""
    with (scratch / "jobs").open("rb") as file:
        source, locks, jobs = _Unpickler(file).load()
    return source, Path(locks), [BuildJob(signature, Path(library), threads) for signature, library, threads in jobs]


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, protocol=4)
    pickler.fast = True  # no references to earlier objects, so equal values give equal bytes
    pickler.dump(value)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        """Torch's ops cannot be pickled, and go by their names."""
        if isinstance(value, type | types.FunctionType):
            if value is not functools.partial and not value.__module__.startswith("omnirun."):
                raise pickle.PicklingError(f"{value} is not part of omnirun")
        elif isinstance(value, type(torch.ops.aten.add.default)):
            return str(value)
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> object:
        return functools.reduce(getattr, name.split("."), torch.ops)
