"""Facts about the machine that omnirun runs on."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from omnirun.errors import ConfigError
from omnirun.system import resources


def processor() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def cpu_flags() -> frozenset[str]:
    return frozenset((_cpu_info().get("flags") or _cpu_info().get("Features", "")).split())


def fingerprint() -> str:
    """A short hash that differs between processors that cannot share a native build."""
    return hashlib.sha256(f"{processor()} {sorted(cpu_flags())}".encode()).hexdigest()[:12]


@functools.cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    return dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))


def choose_device(name: str, *, by_rank: bool = False) -> torch.device:
    """Resolve the `device` setting. With `by_rank`, plain "cuda" gives each of torchrun's processes its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and by_rank:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise ConfigError(f"device '{name}' is not supported. Use auto, cpu, cuda or cuda:<index>.")
    index = match[1]
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise ConfigError(
            f"device '{name}' is not available: PyTorch {torch.__version__} sees {count} CUDA devices. "
            "Use device=cpu, or check the driver and the PyTorch build."
        )
    return torch.device("cuda", int(index or torch.cuda.current_device()))


@contextlib.contextmanager
def own_modes(device: torch.device) -> Iterator[None]:
    """Run the block in the torch modes that the engine was warmed up in, whatever the calling thread has set."""
    with contextlib.ExitStack() as modes:  # Every step enters it, so it sets only those that differ.
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.set_grad_enabled(False))
        if torch.is_autocast_enabled(device.type):
            modes.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            modes.enter_context(torch.cuda.device(device))
            modes.enter_context(torch.cuda.stream(torch.cuda.default_stream(device)))
        yield


def release_worker_threads() -> None:
    """Stop the calling thread's OpenMP workers. Its next parallel op starts new ones.

    Each thread that runs torch has its own team. With more workers than cores in all teams together, idle or not, GNU
    OpenMP sleeps between ops instead of spinning, and a decode step takes three times as long.
    """
    if pause := _c_function("omp_pause_resource_all"):
        pause(1)  # omp_pause_soft


def set_openmp_threads(count: int) -> None:
    """Set the OpenMP thread count of the calling thread alone.

    torch.set_num_threads also rebuilds a thread pool, which is too slow to do in every step.
    """
    if set_threads := _c_function("omp_set_num_threads"):
        set_threads(count)


def release_freed_memory() -> None:
    """Return freed heap memory to the system.

    glibc keeps memory that is freed between live allocations. While a model loads, that is hundreds of megabytes.
    """
    if trim := _c_function("malloc_trim"):
        trim(0)


@functools.cache
def _c_function(name: str) -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL(None)[name]
    except AttributeError:  # This torch was built without OpenMP, or the C library is not glibc.
        return None


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return "avx512_bf16" in cpu_flags()


def triton_supports(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def overlaps_kernels(device: torch.device) -> bool:
    """Whether a kernel can start before the one before it has ended, as from Hopper on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def memory_bytes(device: torch.device) -> int:
    """The memory that a cache may use: a GPU's free memory, or the host's memory, which is committed only on use."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return resources.memory_bytes()


def working_bytes(device: torch.device, run: Callable[[], object]) -> int:
    """Call `run`, and return its peak GPU memory, measured as what the allocator keeps reserved afterwards."""
    if device.type != "cuda":
        run()
        return 0
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    run()
    return max(torch.cuda.memory_reserved(device) - before, 0)
