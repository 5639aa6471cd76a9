"""Builds an engine's compiled functions, and notes how each part runs.

A function is built once for each Variant, which leaves batch and cache sizes open. On a CPU it is built ahead of
time (aot.py), and elsewhere by torch.compile (jit.py). All of that happens during warm-up, and never afterwards.
"""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import torch

from omnirun.config.schema import CompileConfig
from omnirun.errors import ConfigError, gist
from omnirun.kernels import native
from omnirun.models.loading.backend import Function
from omnirun.runner import sections
from omnirun.runner.compile import aot, jit
from omnirun.runner.compile.function import Call, CompiledFunction, PlainFunction, RunsAs, slowest
from omnirun.runner.compile.policy import BuildPolicy
from omnirun.runner.compile.progress import build_progress
from omnirun.runner.compile.reads import at_line
from omnirun.runner.compile.small_batches import fuse_small_batches
from omnirun.runner.compile.trace import NeedsPythonError, UntraceableError, trace
from omnirun.system import disk_cache, files

logger = logging.getLogger(__name__)

T = TypeVar("T")

_GRAPH_ADVICE = "Keep a value that changes in a tensor and write to that in place, or set compile.cuda_graphs=false."


class _Unbuilt(NamedTuple):
    """A variant that warm-up has called, and that has no build yet."""

    call: Call
    part: str
    library: Path | None  # None on a GPU

    @property
    def untraceable_path(self) -> Path | None:
        """The file that says why it cannot be traced. That names a line, so its key also covers where the code lies."""
        codes = [outside.code for outside in self.call.variant.reads.outside]
        places = [(code.co_filename, code.co_firstlineno, code.co_linetable) for code in codes]
        return self.library and disk_cache.entry("builds", self.library.name, places, suffix=".eager")


class Compiler:
    """Provides one engine's `Backend.compile`. It collects the variants that warm-up calls, and then builds them."""

    def __init__(self, config: CompileConfig, device: torch.device, *, wait: bool = True) -> None:
        """The arguments are those of its BuildPolicy."""
        self.policy = BuildPolicy(config, device, wait=wait)
        self.recompiles = 0  # variants that were first seen after warm-up, and so run uncompiled
        self.warmed_up = False
        self._config = config
        self._device = device
        self._has_graphs = device.type == "cuda" and config.cuda_graphs
        self._functions: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()
        self._missing: list[_Unbuilt] = []
        self._runs_as: defaultdict[str, set[RunsAs]] = defaultdict(set)  # by part
        self._warnings: set[str] = set()

    @property
    def mode(self) -> str:
        """The mode in effect, which is "eager" if nothing can be built."""
        return "inductor" if self.policy.compiles else "eager"

    @property
    def fell_back(self) -> bool:
        return self.policy.fell_back

    @property
    def skipped_builds(self) -> bool:
        return self.policy.skipped_builds

    def compile(self, function: Function, /, *, is_kernel: bool = False, is_fixed: bool = False) -> Function:
        """Wrap `function` so that each call runs the build for its variant, or runs uncompiled if there is none."""
        wrapped: PlainFunction
        if is_kernel:
            wrapped = PlainFunction(function, self, "kernel")
        elif self.policy.compiles or self._has_graphs:  # a graph bakes in what a build does, so that is watched too
            wrapped = CompiledFunction(function, self, is_fixed=is_fixed)
            self._functions.add(wrapped)
        else:
            wrapped = PlainFunction(function, self, "eager")
        if self.policy.fuses_products and not is_kernel:
            return fuse_small_batches(cast(Function, wrapped), lambda: self.policy.compiles and not self.warmed_up)
        return cast(Function, wrapped)

    def warm_up(self, call_everything: Callable[[], T]) -> T:
        """Make every build that `call_everything` needs, and return its result. From then on nothing is compiled."""
        result = call_everything()
        if self._missing:
            missing = self._missing
            self._missing = []
            if self._has_graphs:
                _refuse_side_effects(missing)
            if self.policy.compiles and self.policy.decide_to_build():
                self._build(missing)
            for call, part, _ in missing:
                self._runs_as[part].add("compiled" if call.variant.run else "eager")
            if self.policy.compiles:
                result = call_everything()
        self.warmed_up = True
        return result

    def runs_as(self, part: str) -> RunsAs:
        return slowest(self._runs_as[part])

    def note_graphs_recorded(self) -> None:
        for function in self._functions:
            function.accept_changes()

    def note_new_formats(self) -> None:
        """Some weights have changed their dtype. A function that was built for the old one runs eagerly from now on."""
        for function in self._functions:
            function.forget_bindings()

    def refuse_changes(self) -> None:
        """Raise RuntimeError if the CUDA graphs are out of date. A replay runs no Python, and so would not notice."""
        for function in self._functions:
            if path := function.find_change():
                raise RuntimeError(f"{path} has changed since the CUDA graphs were recorded. {_GRAPH_ADVICE}")

    def add(self, call: Call) -> None:
        library = aot.library_path(call.variant) if self._device.type == "cpu" else None
        missing = _Unbuilt(call, _current_part(), library)
        if library and library.exists():
            self._load(missing, library)
        if call.variant.run:
            self.note("compiled")
        elif (path := missing.untraceable_path) and path.exists():
            self._give_up(missing, path.read_text())
            self.note("eager")
        else:
            self._missing.append(missing)

    def note(self, runs_as: RunsAs) -> None:
        self._runs_as[_current_part()].add(runs_as)

    def note_new_variant(self, changed: str | None) -> None:
        self.note("eager")
        if self.policy.compiles:
            self.recompiles += 1
            cause = f"{changed} has changed since it was compiled" if changed else "warm-up did not see these shapes"
            self._warn(f"the {_current_part()} runs eagerly, since {cause}")

    def _build(self, missing: list[_Unbuilt]) -> None:
        """One function that fails takes no other with it."""
        with build_progress("the model", len(missing)) as report:
            if self._device.type == "cpu":
                missing = self._build_ahead(missing, report)
            for done, one in enumerate(missing, start=1):
                try:
                    one.call.variant.run = jit.build(one.call, self._device)
                except torch.OutOfMemoryError:
                    raise
                except UntraceableError as error:
                    self._give_up(one, str(error))
                except Exception as error:  # Inductor and Triton have no common base class
                    logger.debug("torch.compile failed on the %s", one.part, exc_info=True)
                    cause = f"Inductor failed ({gist(error.__context__ or error)})"
                    self._give_up(one, at_line(one.call.variant.reads.line_of(), cause))
                    self.policy.fell_back = True
                report(done)

    def _build_ahead(self, missing: list[_Unbuilt], report: Callable[[int], None]) -> list[_Unbuilt]:
        """Trace, build and load. Returns those that are left to torch.compile."""
        jobs: dict[Path, aot.BuildJob] = {}  # Several functions may share a library, as two MTP layers do.
        traceable = []
        failure: object = None
        for one in missing:
            assert one.library
            assert one.untraceable_path
            try:
                if one.library not in jobs and not aot.refusal_path(one.library).exists():
                    jobs[one.library] = aot.BuildJob(trace(one.call), one.library)
            except UntraceableError as error:
                self._give_up(one, str(error))
                files.write_bytes(one.untraceable_path, str(error).encode(errors="replace"))
                continue
            except NeedsPythonError as error:
                files.write_bytes(aot.refusal_path(one.library), str(error).encode(errors="replace"))
            except Exception as error:  # Dynamo itself has failed
                logger.debug("tracing the %s failed", one.part, exc_info=True)
                failure = error
            traceable.append((one.library, one))
        try:
            if jobs:
                aot.build(list(jobs.values()), report)
        except (aot.BuildError, OSError) as error:
            logger.debug("building ahead of time failed: %s", error)
            failure = error
        for library, one in traceable:
            if library.exists():
                self._load(one, library)
            else:
                refusal = aot.refusal_path(library)
                self._report_no_library(one, refusal.read_text() if refusal.exists() else failure)
        return [one for _, one in traceable if one.call.variant.run is None]

    def _load(self, missing: _Unbuilt, library: Path) -> None:
        try:
            missing.call.variant.run = aot.load(library)
        except (OSError, AttributeError) as error:
            logger.warning("discarding a build that does not load: %s", gist(error))
            native.discard(library)

    def _report_no_library(self, missing: _Unbuilt, cause: object) -> None:
        self._warn(
            f"using torch.compile for the {missing.part}, which starts slower, since building ahead of time failed on "
            f"torch {torch.__version__}: {gist(cause)}"
        )
        self.policy.fell_back = True

    def _give_up(self, missing: _Unbuilt, reason: str) -> None:
        """compile=inductor insists on omnirun's own code. Other code need not have been written to be compiled."""
        if self._config.mode == "inductor" and not missing.call.variant.reads.outside:
            self.policy.report_failure(reason)
        self._warn(f"the {missing.part} cannot be compiled, and runs eagerly: {reason}")

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)


def _refuse_side_effects(missing: list[_Unbuilt]) -> None:
    for call, part, _ in missing:
        if call.variant.reads.outside and (side_effect := call.find_side_effect()):
            raise ConfigError(f"a CUDA graph cannot replay the {part}: {side_effect}. {_GRAPH_ADVICE}")


def _current_part() -> str:
    """The runner calls the others itself. The codec is called by the audio streamer, in any section."""
    name = sections.current.name
    return name if name in ("backbone", "sampler", "mtp_head", "drafter") else "codec"
