"""Plain torch.compile: for a GPU, and where building ahead of time fails."""

import contextlib
import os
from collections.abc import Iterator

import torch

from omnirun.kernels import native
from omnirun.runner.compile import torch_private
from omnirun.runner.compile.build_guard import guarded_build
from omnirun.runner.compile.function import Call, Run
from omnirun.runner.compile.trace import first_call
from omnirun.system import disk_cache


def build(call: Call, device: torch.device) -> Run:
    """Compile a variant by calling it. Raises UntraceableError, or whatever Inductor raises."""
    with own_cache():
        compiled = torch_private.compile_without_guards(call.variant.function, device)
        first_call(compiled, call)
    return lambda args, tensors: compiled(*args)  # Dynamo's code fetches the state's tensors by itself


@contextlib.contextmanager
def own_cache() -> Iterator[None]:
    """Point Inductor and Triton at omnirun's cache for a while. Both read their folders from the environment."""
    cache = disk_cache.entry("jit", native.toolchain())
    folders = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
    before = {name: os.environ.get(name) for name in folders}
    os.environ.update({name: str(cache / folder) for name, folder in folders.items()})
    try:
        with guarded_build(cache):
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
