"""Ahead-of-time compilation for the CPU: finds and loads builds, and starts the processes that make them.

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
_BUILDER_BYTES = 3 << 29  # 1.5 GiB: the memory that one builder and its C++ compiler need

_loaded: dict[str, Run] = {}  # by op namespace, which a process can register only once
_loading = threading.Lock()


class BuildJob(NamedTuple):
    signature: Signature
    library: Path  # where the build is, or will be
    threads: int  # the most threads that the build's loops may use


def find_job(signature: Signature) -> BuildJob | None:
    """The job that builds this signature, whether or not it has run.

    Returns None if the call involves code from outside omnirun. The cache key does not cover such code, so a change to
    it could leave a stale build in use.
    """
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
            op = getattr(torch.ops, namespace).run.default
            _loaded[namespace] = functools.partial(_run, op)
        return _loaded[namespace]


def _run(op: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> tuple[Tensor, ...]:
    try:
        outputs = op(tensors)
    except RuntimeError:
        registry.raise_lost_error()
        raise
    return outputs if isinstance(outputs, tuple) else (outputs,)


def build(jobs: Sequence[BuildJob], report: Callable[[int], None]) -> None:
    """Build in other processes, one for each core. `report` is told how many jobs are done. Raises BuildError."""
    jobs = sorted(jobs, key=lambda job: -len(job.signature.tensors()))  # the slowest to build goes first
    builders_in_memory = resources.memory_bytes() // _BUILDER_BYTES
    num_builders = max(min(len(jobs), resources.cores(), builders_in_memory), 1)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="omnirun-", ignore_cleanup_errors=True)))
        # Other engines wait for whoever holds a lock in the cache. A process at the lowest priority may get no CPU
        # time, so it keeps its locks in its own folder.
        locks = scratch if os.nice(0) >= LOWEST_PRIORITY else jobs[0].library.parent
        _write_jobs(scratch, locks, jobs)
        log = stack.enter_context((scratch / "log").open("a+", errors="replace"))
        builders = [_start_builder(scratch, log, stack) for _ in range(num_builders)]
        while True:
            statuses = [builder.poll() for builder in builders]
            done = sum(job.library.exists() for job in jobs)
            report(done)
            if done == len(jobs):
                return
            if None not in statuses:  # All have exited. While any builder lives, it takes over the jobs of dead ones.
                log.seek(0)
                raise BuildError(log.read())
            time.sleep(0.05)


class BuildError(RuntimeError):
    """The builders exited with jobs unfinished. The message is everything that they printed."""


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
    # A builder kills itself and its C++ compiler when its stdin closes, which also happens if this process is killed.
    builder = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0)
    return stack.enter_context(builder)


def _write_jobs(scratch: Path, locks: Path, jobs: Sequence[BuildJob]) -> None:
    # Paths become strings, because `_Pickler` refuses classes from outside omnirun.
    plain_jobs = [(job.signature, str(job.library), job.threads) for job in jobs]
    (scratch / "jobs").write_bytes(_dumps((disk_cache.SOURCE, str(locks), plain_jobs)))


def read_jobs(scratch: Path) -> tuple[str, Path, list[BuildJob]]:
    """Returns the digest of omnirun's source as the engine saw it, the folder for the jobs' locks, and the jobs."""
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
        """Refuse classes and functions from outside omnirun. Save torch's ops by name, as they cannot be pickled."""
        if isinstance(value, type | types.FunctionType):
            if value is not functools.partial and not value.__module__.startswith("omnirun."):
                raise pickle.PicklingError(f"{value} is not part of omnirun")
        elif isinstance(value, type(torch.ops.aten.add.default)):
            return str(value)
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> object:
        return functools.reduce(getattr, name.split("."), torch.ops)
