"""How many OpenMP threads the sides get on a busy machine.

A parallel op waits for its slowest thread. When that thread has no core, a call of microseconds takes milliseconds on
both sides alike, which hides any loss.
"""

import os
import sys
import time
from pathlib import Path

_WATCH_S = 0.25
_TOLERATED_SHARE = 0.35  # Other processes may use this fraction of a core that still counts as free.


def thread_limit() -> int | None:
    """None if the user has chosen a count, or if every core is free."""
    if "OMP_NUM_THREADS" in os.environ or sys.platform != "linux":
        return None
    cpus = os.sched_getaffinity(0)
    idle_before = _idle_seconds(cpus)
    began = time.monotonic()
    time.sleep(_WATCH_S)
    free = int((_idle_seconds(cpus) - idle_before) / (time.monotonic() - began) + _TOLERATED_SHARE)
    if free >= len(cpus):
        return None
    # PyTorch's default is one thread for two hyperthreads, and a limit must not raise that.
    return max(min(free, len(cpus) // 2), 1)


def _idle_seconds(cpus: set[int]) -> float:
    names = {f"cpu{number}" for number in cpus}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines() if line.startswith("cpu")]
    ticks = sum(int(idle) + int(iowait) for name, _user, _nice, _system, idle, iowait, *_ in rows if name in names)
    return ticks / os.sysconf("SC_CLK_TCK")
