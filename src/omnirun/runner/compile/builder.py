"""The process that builds functions ahead of time: torch.export, then AOTInductor, then the C++ compiler.

aot.py starts several, each with the same list of jobs, and they share the list out by locking one job at a time.
A job is a traced graph and the shapes of its inputs, so a builder loads no weights and runs none of a user's code.
"""

import contextlib
import gc
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor

from omnirun.kernels import native
from omnirun.models.layers import decoder  # noqa: F401  # it defines the op through which an MTP head calls its decoder
from omnirun.runner.compile import torch_private
from omnirun.runner.compile.aot import MAX_THREADS, BuildJob, is_done, op_namespace, refusal_path
from omnirun.runner.compile.trace import FlatGraph
from omnirun.system import disk_cache, files

_PRELUDE = Path(__file__).with_name("prelude.h")
# Added to Inductor's own flags. Every build defines the same symbols, so none may be visible outside its library.
_FLAGS = ["-g0", "-w", "-fvisibility=hidden"]
_REGISTRATION = """
STABLE_TORCH_LIBRARY({namespace}, library) {{ library.def("run(Tensor[] inputs) -> ({outputs})"); }}
STABLE_TORCH_LIBRARY_IMPL({namespace}, CPU, library) {{ library.impl("run", &omnirun::run); }}
"""


class _OpsAsLoops(torch.overrides.TorchFunctionMode):
    """Rewrites two ops that Inductor would leave to a library, so that they fuse with the loops around them."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A product with one output, such as a gate's, costs less than the library takes to prepare for it.
        if function is F.linear and len(args) == 3 and args[1].shape[:-1] == (1,):
            x, weight, bias = args
            product = (x.float() * weight[0].float()).sum(-1, keepdim=True)
            return (product if bias is None else product + bias).to(x.dtype)
        # This op has no C interface. For one sample, ATen computes it in this way too, so the draws are the same.
        if function in (torch.multinomial, Tensor.multinomial) and args:
            weights = args[0]
            num_samples = args[1] if len(args) > 1 else kwargs.get("num_samples")
            if num_samples == 1 and "generator" not in kwargs:
                return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
        return function(*args, **kwargs)


class _FlatFunction(torch.nn.Module):
    """A graph as a module, for torch.export."""

    def __init__(self, graph: FlatGraph) -> None:
        super().__init__()
        self._function = graph.function()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _OpsAsLoops():
            return self._function(*tensors)


def _end_with_parent(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever written, so it returns when the pipe closes
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(scratch: Path) -> None:
    threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
    source, locks, jobs = pickle.loads((scratch / "jobs").read_bytes())
    if source != disk_cache.SOURCE:
        raise RuntimeError("omnirun's source has changed since the engine's process started")
    for job in _claim(jobs, locks):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            try:
                _build(job, Path(folder))
            except torch_private.UnsupportedGraphError as error:
                files.write_bytes(refusal_path(job.library), str(error).encode())
            except Exception:  # the other jobs may still succeed
                traceback.print_exc()


def _claim(jobs: list[BuildJob], locks: Path) -> Iterator[BuildJob]:
    """Yield each job that is still to be built, and hold its lock while the caller builds it.

    The first pass takes the jobs that nobody is working on. The second waits for the rest, in case their builder dies.
    """
    untried = list(jobs)
    for blocking in False, True:
        for job in list(untried):
            lock = FileLock(locks / job.library.with_suffix(".lock").name, blocking=blocking)
            with contextlib.suppress(Timeout), lock:
                untried.remove(job)
                if not is_done(job):
                    yield job


def _build(job: BuildJob, folder: Path) -> None:
    program, inputs = _export(job.graph)
    code = torch_private.generate_cpp(program, inputs, folder, MAX_THREADS)
    outputs = ", ".join(["Tensor"] * len(program.graph_signature.user_outputs))
    source = folder / "function.cpp"
    source.write_text(code.source + _REGISTRATION.format(namespace=op_namespace(job.library), outputs=outputs))
    native.link(job.library, [*code.flags, *_FLAGS, "-include", _PRELUDE, source])


def _export(graph: FlatGraph) -> tuple["torch.export.ExportedProgram", list[Tensor]]:
    specs = graph.specs
    names = {size for spec in specs for size in spec.shape if isinstance(size, str)}
    dims = {name: torch.export.Dim(name, min=1) for name in names}
    inputs = []
    dynamic = []  # for each input: the index of a dynamic dimension -> its Dim
    for spec in specs:
        shape = [torch_private.SIZE_HINT if isinstance(size, str) else size for size in spec.shape]
        example = torch.empty(shape, dtype=spec.dtype)  # never touched, so it takes no memory
        inputs.append(torch.empty_strided(shape, spec.strides, dtype=spec.dtype) if spec.strides else example)
        dynamic.append({dim: dims[size] for dim, size in enumerate(spec.shape) if isinstance(size, str)})
    program = torch.export.export(_FlatFunction(graph), tuple(inputs), dynamic_shapes=(tuple(dynamic),))
    return program, inputs


if __name__ == "__main__":
    gc.set_threshold(200_000)  # tracing makes objects so fast that the usual collections are a fifth of its time
    with torch.no_grad():
        main(Path(sys.argv[1]))
    os._exit(0)  # taking Inductor's modules apart would keep the engine waiting for another second
