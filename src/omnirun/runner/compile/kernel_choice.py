"""Chooses an engine's kernels: our C++ ones, our Triton ones, or PyTorch's."""

import logging

import torch

from omnirun.errors import gist
from omnirun.kernels import PYTORCH, Kernels, native
from omnirun.runner.compile import jit
from omnirun.runner.compile.policy import BuildPolicy
from omnirun.runner.compile.progress import build_progress

logger = logging.getLogger(__name__)


def choose_kernels(policy: BuildPolicy, dtype: torch.dtype, *, quantized: bool = False) -> Kernels:
    """The fastest kernels that work here.

    A `quantized` model always waits for the CPU kernels to be built, because it is very slow without them.
    """
    config = policy.config
    if policy.device.type == "cuda":
        return _gpu_kernels(policy) if config.gpu_kernels else PYTORCH
    if not config.cpu_kernels or dtype not in native.DTYPES:
        return PYTORCH
    kernels = _cpu_kernels(policy, must_wait=quantized)
    if kernels.fuses_decoder and not config.fused_decoder:
        return kernels._replace(fuses_decoder=False)
    return kernels


def _gpu_kernels(policy: BuildPolicy) -> Kernels:
    try:
        from omnirun.kernels.gpu import choice
    except ImportError as error:
        logger.warning("using PyTorch's slower GPU kernels, since Triton cannot be imported: %s", gist(error))
        return PYTORCH
    return choice.load(policy.device, jit.own_cache, fused_products=policy.fuses_products)


def _cpu_kernels(policy: BuildPolicy, *, must_wait: bool) -> Kernels:
    library = native.library_path()
    try:
        if not library.exists():
            if policy.compiles and not policy.decide_to_build(must_wait=must_wait):
                return PYTORCH
            with build_progress("omnirun's CPU kernels", len(native.SOURCES)) as report:
                native.build(library, report)
        return native.load(library)
    except OSError as error:
        logger.warning("using PyTorch's slower CPU kernels, since omnirun's did not build: %s", gist(error))
        policy.fell_back = True
        return PYTORCH
