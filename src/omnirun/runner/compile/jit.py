"""Plain torch.compile: for a GPU, for functions from outside omnirun, and where building ahead of time fails."""

import contextlib
import os
import types
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from omnirun import disk_cache
from omnirun.kernels import native
from omnirun.runner.compile import torch_private
from omnirun.runner.compile.aot import Run
from omnirun.runner.compile.build_guard import guarded_build
from omnirun.runner.compile.signature import Signature


def _cache_folder() -> Path:
    return disk_cache.entry("jit", native.toolchain())


def compile_and_call(
    signature: Signature, tensors: list[Tensor], device: torch.device
) -> tuple[Run, tuple[Tensor, ...]]:
    """Compile a signature by calling it. Returns the compiled function, and its result for these tensors."""
    # Dynamo keeps builds on the code object. Each signature gets a copy of it, which then holds that one build.
    function = signature.function
    copy = types.FunctionType(
        function.__code__.replace(), function.__globals__, argdefs=function.__defaults__, closure=function.__closure__
    )
    with own_cache(), guarded_build(_cache_folder() / "inductor"):
        compiled = torch_private.compile_without_guards(copy, device)
        shapes = [spec.shape for spec in signature.tensors()]
        marked = list(map(torch_private.mark_dynamic, tensors, shapes))
        result = compiled(*signature.fill(marked))

    def run(tensors: list[Tensor]) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = compiled(*signature.fill(tensors))
        return outputs

    return run, result


@contextlib.contextmanager
def own_cache() -> Iterator[None]:
    """Point Inductor and Triton at omnirun's cache for a while. Both read their folders from the environment."""
    folders = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
    before = {name: os.environ.get(name) for name in folders}
    os.environ.update({name: str(_cache_folder() / folder) for name, folder in folders.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
