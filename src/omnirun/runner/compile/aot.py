"""Ahead-of-time compilation for the CPU: finds and loads builds, and starts the processes that make them.

A build is a shared library that registers one torch op. Loading it takes milliseconds, and imports nothing.
"""

import contextlib
import ctypes
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnirun.kernels import native, registry
from omnirun.runner.compile.function import Run, Variant
from omnirun.runner.compile.trace import FlatGraph
from omnirun.system import disk_cache, resources

MAX_THREADS = os.cpu_count() or 1  # the most that a build's loops may use
LOWEST_PRIORITY = 19
_BUILDER_BYTES = 3 << 29  # 1.5 GiB: the memory that one builder and its C++ compiler need

_loaded: dict[str, Run] = {}  # by op namespace, which a process can register only once
_loading = threading.Lock()


class BuildJob(NamedTuple):
    graph: FlatGraph
    library: Path  # where the build will be


def library_path(variant: Variant) -> Path:
    """Where the variant's build is, or will be. Its description covers the code from outside omnirun that it runs."""
    versions = disk_cache.SOURCE, native.toolchain(), sys.implementation.cache_tag, MAX_THREADS
    return disk_cache.entry("builds", versions, variant.inputs, variant.description, suffix=".so")


def refusal_path(library: Path) -> Path:
    """The file that says why this library cannot be built ahead of time, so that no later start tries again."""
    return library.with_suffix(".jit")


def op_namespace(library: Path) -> str:
    return f"omnirun_{library.stem}"


def load(library: Path) -> Run:
    namespace = op_namespace(library)
    with _loading:
        if namespace not in _loaded:
            native.load_library(library)
            ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "omnirun_kernels").value = native.library_handle()
            op = getattr(torch.ops, namespace).run.default
            _loaded[namespace] = functools.partial(_run, op)
        return _loaded[namespace]


def _run(op: Callable[[list[Tensor]], Any], args: Sequence[Any], tensors: list[Tensor]) -> tuple[Tensor, ...]:
    try:
        outputs = op(tensors)
    except RuntimeError:
        registry.raise_lost_error()
        raise
    return outputs if isinstance(outputs, tuple) else (outputs,)


def build(jobs: Sequence[BuildJob], report: Callable[[int], None]) -> None:
    """Build in other processes, one for each core. `report` is told how many jobs are done. Raises BuildError."""
    jobs = sorted(jobs, key=lambda job: -len(job.graph.source))  # the slowest to build goes first
    builders_in_memory = resources.memory_bytes() // _BUILDER_BYTES
    num_builders = max(min(len(jobs), resources.cores(), builders_in_memory), 1)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="omnirun-", ignore_cleanup_errors=True)))
        # Other engines wait for whoever holds a lock in the cache. A process at the lowest priority may get no CPU
        # time, so it keeps its locks in its own folder.
        locks = scratch if os.nice(0) >= LOWEST_PRIORITY else jobs[0].library.parent
        (scratch / "jobs").write_bytes(pickle.dumps((disk_cache.SOURCE, locks, jobs)))
        log = stack.enter_context((scratch / "log").open("a+", errors="replace"))
        builders = [_start_builder(scratch, log, stack) for _ in range(num_builders)]
        while True:
            statuses = [builder.poll() for builder in builders]
            done = sum(map(is_done, jobs))
            report(done)
            if done == len(jobs):
                return
            if None not in statuses:  # All have exited. While any builder lives, it takes over the jobs of dead ones.
                log.seek(0)
                raise BuildError(log.read())
            time.sleep(0.05)


def is_done(job: BuildJob) -> bool:
    return job.library.exists() or refusal_path(job.library).exists()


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
