"""Decides whether an engine builds the code that its cache lacks, and what happens when it cannot."""

import functools
import logging
import shutil
import tempfile

import torch

from omnirun.config.schema import CompileConfig
from omnirun.errors import ConfigError
from omnirun.kernels import native
from omnirun.system import disk_cache, machine

logger = logging.getLogger(__name__)


class BuildPolicy:
    """One engine's choice between building and running uncompiled, for its kernels and its functions alike."""

    def __init__(self, config: CompileConfig, device: torch.device, *, wait: bool = True) -> None:
        """With `wait=False`, compile=auto on a CPU uses the builds that exist, and does not wait for new ones."""
        self.config = config
        self.device = device
        self.compiles = config.mode != "eager"  # it turns false once the engine has to go on uncompiled
        self.fell_back = False  # whether a build failed, was not possible or was skipped
        self.skipped_builds = False  # whether a build was skipped to avoid waiting for it
        may_skip_builds = device.type == "cpu" and config.mode == "auto" and config.background
        self._wait = wait or not may_skip_builds

    @functools.cached_property
    def fuses_products(self) -> bool:
        """`compile.fused_products`, or its default on this device."""
        if self.config.fused_products is None:
            return self.config.fused_decoder and machine.overlaps_kernels(self.device)
        return self.config.fused_products

    def decide_to_build(self, *, must_wait: bool = False) -> bool:
        """Returns whether to build now. If not, the engine goes on uncompiled, or compile=inductor raises."""
        if obstacle := self._obstacle():
            self.report_failure(obstacle)
        elif not (must_wait or self._wait):
            self.skipped_builds = True
            self._fall_back_to_eager()
        return self.compiles

    def report_failure(self, reason: str) -> None:
        if self.config.mode == "inductor":
            raise ConfigError(f"compile=inductor is not possible: {reason}. compile=eager needs no compiler.")
        logger.warning("running uncompiled, which is slower: %s", reason)
        self._fall_back_to_eager()

    def _obstacle(self) -> str | None:
        """The reason why nothing can be built on this machine, if there is one."""
        if self.device.type == "cpu" and not shutil.which(native.compiler()):
            return f"the C++ compiler '{native.compiler()}' was not found (install it, or set CXX)"
        try:
            builds = disk_cache.root() / "builds"
            builds.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=builds).close()
        except OSError as error:
            return f"the cache folder cannot be written ({error}; set OMNIRUN_CACHE)"
        return None

    def _fall_back_to_eager(self) -> None:
        self.compiles = False
        self.fell_back = True
