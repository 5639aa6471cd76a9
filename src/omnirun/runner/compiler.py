"""The one place that calls torch.compile.

Each fused function compiles once. Its annotated dimensions are left unbacked, so one build serves every batch size,
one included, and no batch or cache size enters a cache key.
"""

import contextlib
import functools
import inspect
import logging
import os
import shutil
import subprocess
import tempfile
import time
import types
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, cast

import attrs
import torch

from omnirun import machine
from omnirun.checking import checked
from omnirun.errors import ConfigError, gist
from omnirun.kernels import PYTORCH, Kernels, native
from omnirun.models.backend import Function
from omnirun.runner.build_guard import guarded_build
from omnirun.runner.shortcut import Shortcut

logger = logging.getLogger(__name__)

_SIZE_HINT = 16  # what Inductor assumes of an unbacked dimension when it tiles and parallelizes loops
# Padding a product's shapes is chosen by timing, so two builds could round differently.
_OPTIONS: dict[str, Any] = {"size_asserts": False, "alignment_asserts": False, "shape_padding": False}
# One C++ file a graph builds faster than one a kernel. Trusting the processor's flags saves several trial builds.
_CPU_OPTIONS = {**_OPTIONS, "cpp_wrapper": True, "cpp.vec_isa_ok": True}


@attrs.frozen(kw_only=True, field_transformer=checked)
class CompileConfig:
    mode: Literal["auto", "inductor", "eager"] = "auto"
    cpu_kernels: bool = True
    gpu_kernels: bool = True
    cuda_graphs: bool = True


class Compiler:
    def __init__(self, config: CompileConfig, device: torch.device) -> None:
        self.mode = "eager" if config.mode == "eager" else "inductor"  # the one really in use
        self.recompiles = 0  # builds since `seal`
        self._config, self._device, self._sealed = config, device, False
        self._cache = machine.cache_root() / f"torch-{torch.__version__}-{machine.fingerprint()}"
        if self.mode == "inductor" and (obstacle := self._obstacle()):
            self._give_up(obstacle)

    def kernels(self, dtype: torch.dtype) -> Kernels:
        if self._device.type == "cuda":
            return self._gpu_kernels() if self._config.gpu_kernels else PYTORCH
        return self._cpu_kernels() if self._config.cpu_kernels and dtype in native.DTYPES else PYTORCH

    def _gpu_kernels(self) -> Kernels:
        try:
            from omnirun.kernels.gpu import choice
        except ImportError as error:
            logger.warning("using PyTorch's slower GPU kernels, since Triton cannot be imported: %s", gist(error))
            return PYTORCH
        return choice.load(self._device, self._own_cache)

    def _cpu_kernels(self) -> Kernels:
        try:
            self._cache.mkdir(parents=True, exist_ok=True)
            return native.load(self._cache)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = error.stderr if isinstance(error, subprocess.CalledProcessError) else error
            explained = self.mode == "eager" and self._config.mode != "eager"
            message = "using PyTorch's slower CPU kernels, since omnirun's did not build: %s"
            logger.log(logging.DEBUG if explained else logging.WARNING, message, gist(reason))
            return PYTORCH

    def fuse(self, function: Function, /) -> Function:
        if self.mode == "eager":
            return function
        ready: Callable[..., object] | None = None
        hints = typing.get_type_hints(function, include_extras=True)
        marks = [hints[name] for name in inspect.signature(function).parameters]
        shortcut = Shortcut([len(x.__metadata__) if typing.get_origin(x) is Annotated else 0 for x in marks])

        def fused(*args: object) -> object:
            nonlocal ready
            if ready is not None:
                return ready(*args) if ready is function else shortcut(ready, args)
            started = time.perf_counter()
            ready, result = self._first_call(function, args, marks, shortcut)
            logger.debug("%s was ready in %.1f s", function.__name__, time.perf_counter() - started)
            return result

        return cast(Function, fused)

    def seal(self) -> None:
        """Warm-up is over: count every build from now on."""
        self._sealed = True

    def _first_call(
        self, function: Any, args: tuple[object, ...], marks: list[Any], shortcut: Shortcut
    ) -> tuple[Callable[..., object], object]:
        def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            build = functools.partial(self._build, module, inputs)
            return shortcut.watch(module, build) if self._device.type == "cpu" else build()

        if self.mode == "inductor":
            with self._own_cache():
                from torch._dynamo.exc import BackendCompilerFailed
                from torch._inductor.exc import GPUTooOldForTriton, InductorError, TritonMissing

                # Dynamo keeps builds on the code object, eight at most. With a copy, engines never share that limit.
                twin = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
                compiled = torch.compile(twin, backend=backend, fullgraph=True, dynamic=False)
                try:
                    with guarded_build(self._cache / "inductor"):
                        return compiled, compiled(*map(_mark, args, marks))
                except (BackendCompilerFailed, InductorError, TritonMissing, GPUTooOldForTriton) as error:
                    logger.debug("Inductor failed on %s", function.__name__, exc_info=True)
                    self._give_up(f"Inductor failed ({gist(error)})")
        return function, function(*args)

    def _build(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        self.recompiles += self._sealed
        with self._own_cache():
            return compile_fx(graph, inputs, config_patches=_CPU_OPTIONS if self._device.type == "cpu" else _OPTIONS)

    @contextlib.contextmanager
    def _own_cache(self) -> Iterator[None]:
        """Inductor and Triton take their cache folders from the environment."""
        folders = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
        before = {name: os.environ.get(name) for name in folders}
        os.environ.update({name: str(self._cache / folder) for name, folder in folders.items()})
        try:
            yield
        finally:
            for name, value in before.items():
                os.environ.pop(name, None)
                if value is not None:
                    os.environ[name] = value

    def _obstacle(self) -> str | None:
        if self._device.type == "cpu" and not shutil.which(native.compiler()):
            return f"the C++ compiler '{native.compiler()}' was not found (install it, or set CXX)"
        if len(str(self._cache).split()) > 1:
            return f"Inductor cannot build in '{machine.cache_root()}', whose path has a space (set OMNIRUN_CACHE)"
        try:
            self._cache.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._cache).close()
        except OSError as error:
            return f"the cache folder cannot be written ({error}; set OMNIRUN_CACHE)"
        return None

    def _give_up(self, reason: str) -> None:
        if self._config.mode == "inductor":
            raise ConfigError(f"compile=inductor is not possible: {reason}. compile=eager needs no compiler.")
        logger.warning("running uncompiled, which is slower: %s", reason)
        self.mode = "eager"


def _mark(value: Any, hint: Any) -> Any:
    """`value` with the dimensions that `hint` names marked, on aliases so that the marks reach no other function."""
    if typing.get_origin(hint) is Annotated:
        value = value.detach()
        for dim, name in enumerate(hint.__metadata__):
            torch._dynamo.decorators.mark_unbacked(value, dim, hint_override=_SIZE_HINT, shape_id=name)
    elif typing.get_origin(hint) is tuple:
        value = tuple(_mark(item, typing.get_args(hint)[0]) for item in value)
    elif isinstance(hint, type) and issubclass(hint, tuple):
        value = hint(*map(_mark, value, typing.get_type_hints(hint, include_extras=True).values()))
    return value
