"""Chooses an engine's kernels, and how each of its compiled functions runs.

A function is built once for each Signature, which leaves batch and cache sizes open. On a CPU it is built ahead of
time (aot.py), and elsewhere by torch.compile (jit.py). All of that happens during warm-up, and never afterwards.
"""

import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar, cast

import attrs
import torch
from torch import Tensor

from omnirun import disk_cache
from omnirun.checking import checked
from omnirun.errors import ConfigError, gist
from omnirun.kernels import PYTORCH, Kernels, native
from omnirun.models.loading.backend import Function
from omnirun.runner.compile import aot, jit
from omnirun.runner.compile.progress import build_progress
from omnirun.runner.compile.signature import Binder, Signature
from omnirun.runner.compile.small_batches import fuse_small_batches

logger = logging.getLogger(__name__)

T = TypeVar("T")


@attrs.frozen(kw_only=True, field_transformer=checked)
class CompileConfig:
    """The settings under `compile`. If compiling fails, the mode "auto" runs uncompiled, and "inductor" raises."""

    mode: Literal["auto", "inductor", "eager"] = "auto"
    cpu_kernels: bool = True
    gpu_kernels: bool = True
    fused_products: bool = False  # whether the GPU kernels also replace a small batch's matrix products
    cuda_graphs: bool = True
    background: bool = True  # whether one short request from the command line may run before its builds exist


class Compiler:
    """Provides one engine's `Backend.kernels` and `Backend.compile`."""

    def __init__(self, config: CompileConfig, device: torch.device, *, wait: bool = True) -> None:
        """With `wait=False`, compile=auto on a CPU uses the builds that exist, and does not wait for new ones."""
        self.mode = "eager" if config.mode == "eager" else "inductor"  # "eager" if any function runs uncompiled
        self.fell_back = False  # whether a build failed, was not possible or was skipped
        self.skipped_builds = False  # whether a build was skipped to avoid waiting for it
        self.recompiles = 0  # signatures that were first seen after warm-up, and so run uncompiled
        self._config = config
        self._device = device
        may_skip_builds = device.type == "cpu" and config.mode == "auto" and config.background
        self._wait = wait or not may_skip_builds
        self._compiles = config.mode != "eager"
        self._ahead_of_time = device.type == "cpu"
        self._warmed_up = False
        self._missing: dict[Path, aot.BuildJob] = {}  # by library: the builds that warm-up asked for and did not find

    def kernels(self, dtype: torch.dtype, *, quantized: bool = False) -> Kernels:
        """The fastest kernels that work here.

        A `quantized` model always waits for the CPU kernels to be built, because it is very slow without them.
        """
        if self._device.type == "cuda":
            return self._gpu_kernels() if self._config.gpu_kernels else PYTORCH
        if not self._config.cpu_kernels or dtype not in native.DTYPES:
            return PYTORCH
        return self._cpu_kernels(wait=self._wait or quantized)

    def compile(self, function: Function, /) -> Function:
        """Wrap `function` so that each call runs the build for its signature, or runs uncompiled if there is none."""
        compiled = self._compile(function)
        if self._config.fused_products:
            return fuse_small_batches(compiled, is_building=lambda: self._compiles and not self._warmed_up)
        return compiled

    def _compile(self, function: Function) -> Function:
        if not self._compiles:
            return function
        binder = Binder(function)
        builds: dict[object, aot.Run | None] = {}  # None for a signature that runs uncompiled

        def compiled(*args: object) -> tuple[Tensor, ...]:
            key, tensors = binder.bind(args)
            if key in builds:
                run = builds[key]
                return run(tensors) if run else function(*args)
            signature = binder.signature(args)
            job = aot.find_job(signature) if self._ahead_of_time else None
            if job and not job.library.exists() and self._compiles and not self._warmed_up:
                self._missing[job.library] = job  # warm_up builds all of these at once, then calls again
                return function(*args)
            run, result = self._first_call(signature, job, tensors)
            builds[key] = run
            return result

        return cast(Function, compiled)

    def warm_up(self, call_everything: Callable[[], T]) -> T:
        """Make every build that `call_everything` needs, and return its result. From then on nothing is compiled."""
        result = call_everything()
        if self._missing:
            self._build_missing()
            if self._compiles:
                result = call_everything()
        self._warmed_up = True
        return result

    def _first_call(
        self, signature: Signature, job: aot.BuildJob | None, tensors: list[Tensor]
    ) -> tuple[aot.Run | None, tuple[Tensor, ...]]:
        """Load or compile a new signature, and call it. Returns the build (None if uncompiled) and the result."""
        if self._warmed_up and self._compiles:
            self.recompiles += 1
            logger.warning("%s runs uncompiled for shapes that warm-up did not see", signature.function.__name__)
            return None, signature.function(*signature.fill(tensors))
        if job and job.library.exists():
            run = self._load(job)
            if run is not None:
                return run, run(tensors)
        if self._compiles and self._decide_to_build(wait=True):
            logger.info("Compiling %s with torch.compile.", signature.function.__name__)
            try:
                return jit.compile_and_call(signature, tensors, self._device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Dynamo, Inductor and Triton have no common base class
                logger.debug("torch.compile failed on %s", signature.function.__name__, exc_info=True)
                self._report_failure(f"Inductor failed ({gist(error)})")
        return None, signature.function(*signature.fill(tensors))

    def _load(self, job: aot.BuildJob) -> aot.Run | None:
        try:
            return aot.load(job)
        except (OSError, AttributeError) as error:
            native.discard(job.library)
            self._disable_aot(error)
            return None

    def _build_missing(self) -> None:
        jobs = list(self._missing.values())
        self._missing.clear()
        if not self._decide_to_build():
            return
        try:
            with build_progress("the model", len(jobs)) as report:
                aot.build(jobs, report)
        except (aot.BuildError, OSError) as error:
            self._disable_aot(error)

    def _disable_aot(self, error: Exception) -> None:
        logger.debug("building ahead of time failed: %s", error)
        message = "using torch.compile, which starts slower, since building ahead of time failed on torch %s: %s"
        logger.warning(message, torch.__version__, gist(error))
        self._ahead_of_time = False
        self.fell_back = True

    def _gpu_kernels(self) -> Kernels:
        try:
            from omnirun.kernels.gpu import choice
        except ImportError as error:
            logger.warning("using PyTorch's slower GPU kernels, since Triton cannot be imported: %s", gist(error))
            return PYTORCH
        return choice.load(self._device, jit.own_cache, fused_products=self._config.fused_products)

    def _cpu_kernels(self, *, wait: bool) -> Kernels:
        library = native.library_path()
        try:
            if not library.exists():
                if self._compiles and not self._decide_to_build(wait=wait):
                    return PYTORCH
                with build_progress("omnirun's CPU kernels", len(native.SOURCES)) as report:
                    native.build(library, report)
            return native.load(library)
        except OSError as error:
            logger.warning("using PyTorch's slower CPU kernels, since omnirun's did not build: %s", gist(error))
            self.fell_back = True
            return PYTORCH

    def _decide_to_build(self, *, wait: bool = False) -> bool:
        """Returns whether to build now. If not, the engine goes on uncompiled, or compile=inductor raises."""
        if obstacle := self._obstacle():
            self._report_failure(obstacle)
        elif not (wait or self._wait):
            self.skipped_builds = True
            self._fall_back_to_eager()
        return self._compiles

    def _obstacle(self) -> str | None:
        """The reason why nothing can be built on this machine, if there is one."""
        if self._device.type == "cpu" and not shutil.which(native.compiler()):
            return f"the C++ compiler '{native.compiler()}' was not found (install it, or set CXX)"
        try:
            builds = disk_cache.root() / "builds"
            builds.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=builds).close()
        except OSError as error:
            return f"the cache folder cannot be written ({error}; set OMNIRUN_CACHE)"
        return None

    def _report_failure(self, reason: str) -> None:
        if self._config.mode == "inductor":
            raise ConfigError(f"compile=inductor is not possible: {reason}. compile=eager needs no compiler.")
        logger.warning("running uncompiled, which is slower: %s", reason)
        self._fall_back_to_eager()

    def _fall_back_to_eager(self) -> None:
        self.mode = "eager"
        self.fell_back = True
        self._compiles = False
