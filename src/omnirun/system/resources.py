"""How many cores and how much memory this process may use. In a container, that is less than the host has."""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc/self")
_PINNING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"


def allowed_cpus() -> set[int]:
    # When OpenMP pins its threads, the calling thread's mask is one CPU and says nothing of the process's.
    pinned = any(os.environ.get(name, "").lower() not in ("", "false") for name in _PINNING_VARIABLES)
    if pinned or sys.platform != "linux":
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0)


def cores() -> int:
    """How many CPUs this process may run on, or fewer if a cgroup's quota would throttle that many threads."""
    limits = [float(len(allowed_cpus()))]
    for group in _cgroups("cpu"):
        version_2 = _read(group / "cpu.max")
        version_1 = _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        match version_2 or version_1:
            case [quota, period] if quota.isdigit():  # A cgroup without a quota shows "max" or -1.
                limits.append(int(quota) / int(period))
    return max(math.floor(min(limits)), 1)


def peak_bytes() -> int:
    """The most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def memory_bytes() -> int:
    """The host's total memory or, under a lower cgroup limit, that limit minus what this process already holds."""
    page = os.sysconf("SC_PAGE_SIZE")
    host = os.sysconf("SC_PHYS_PAGES") * page
    limits = []
    for group in _cgroups("memory"):
        for name in "memory.max", "memory.high", "memory.limit_in_bytes":
            limits += [int(word) for word in _read(group / name) if word.isdigit()]
    limit = min(limits, default=host)
    if limit >= host:
        return host
    # Pages that are mapped from files do not count, because the system can drop them.
    resident, mapped = map(int, _read(PROC / "statm")[1:3])
    return max(limit - (resident - mapped) * page, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroups and of all their visible ancestors, since each may set a limit."""
    own: dict[str, Path] = {}  # File system type ("cgroup" or "cgroup2") -> this process's cgroup in it.
    for line in _lines(PROC / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines(PROC / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        mount_root, mount_point = mount.split()[3:5]
        kind, *_, options = file_system.split()
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            inner = own[kind].relative_to(mount_root) if own[kind].is_relative_to(mount_root) else Path()
            yield from (Path(mount_point) / group for group in (inner, *inner.parents))


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").splitlines()
    return []


def _read(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
