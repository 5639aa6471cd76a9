"""How many threads a step runs on.

Every parallel op ends at a barrier, so one thread that is waiting for a core stalls all the others, hundreds of times
a step. Fewer threads that each have a core are several times faster. The count therefore follows the cores that other
processes leave free.
"""

import contextlib
import os
import resource
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from omnirun.system import machine, resources

_INTERVAL_S = 0.1  # The kernel counts a core's time in hundredths of a second, so a shorter interval would be noise.
_TOLERATED_SHARE = 0.35  # Other processes may use this fraction of one core before a step gives up a thread.
_PREEMPTIONS_PER_S = 30  # A thread that shares a core is preempted at least this often.
_BRIEF_S = 0.005  # Side work that is shorter than this is over before a step could make way for it.

_side_work: dict[int, float] = {}  # Thread id -> the time at which its side work began.


@contextlib.contextmanager
def side_work() -> Iterator[None]:
    """Marks work in another thread of this process that may be long. Steps leave it a core while it lasts."""
    thread = threading.get_ident()
    if thread in _side_work:  # An outer block has already marked this thread.
        yield
        return
    _side_work[thread] = time.monotonic()
    try:
        yield
    finally:
        _side_work.pop(thread, None)


os.register_at_fork(after_in_child=_side_work.clear)


def limit_threads(asked: int | None) -> None:
    """Set torch's thread count for the process: as asked, or else as it is, and never past the process's cores."""
    count = min(asked or torch.get_num_threads(), resources.cores())
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


class Usage(NamedTuple):
    """Running totals of this process's CPU use. Only the difference between two readings has a meaning."""

    wall_s: float
    available_s: float  # The core time that this process used, or could have used.
    preemptions: int


class ThreadGovernor:
    """Lowers the thread count of steps while other processes hold cores, and raises it again when they let go."""

    def __init__(self) -> None:
        self._max_count = resources.cores()
        self._count = self._max_count
        self._last = read_usage()

    @contextlib.contextmanager
    def limiting(self) -> Iterator[None]:
        """Limit the calling thread's OpenMP thread count to the free cores, for the duration of the block."""
        usual = torch.get_num_threads()
        now = time.monotonic()
        if now - self._last.wall_s >= _INTERVAL_S:
            self._update(usual)
        long_side_work = [began for began in _side_work.copy().values() if now - began > _BRIEF_S]
        count = max(self._count - len(long_side_work), 1)
        if count >= usual:
            yield
            return
        machine.set_openmp_threads(count)
        try:
            yield
        finally:
            machine.set_openmp_threads(usual)

    def _update(self, usual: int) -> None:
        now = read_usage()
        elapsed = now.wall_s - self._last.wall_s
        free_cores = int((now.available_s - self._last.available_s) / elapsed + _TOLERATED_SHARE)
        # Lower the count only if this process is also being preempted. Other processes may fill the cores that it
        # leaves idle and still make way for it, as they do under cgroup weights.
        contended = (now.preemptions - self._last.preemptions) / elapsed >= _PREEMPTIONS_PER_S
        if free_cores > self._count or (contended and free_cores < usual):
            self._count = max(min(free_cores, self._max_count), 1)
        self._last = now


def read_usage() -> Usage:
    names = {f"cpu{number}" for number in resources.allowed_cpus()}
    spare_ticks = 0
    try:
        with open("/proc/stat") as file:
            lines = [line.split() for line in file if line.startswith("cpu")]
    except OSError:
        return Usage(time.monotonic(), 0.0, 0)  # With these constant totals, the thread count never changes.
    for name, _user, nice, _system, idle, iowait, *_ in lines:
        if name in names:
            spare_ticks += int(idle) + int(iowait)
            if os.nice(0) <= 0:  # Work at a lower priority makes way for this process, so its time counts as spare.
                spare_ticks += int(nice)
    available_s = time.process_time() + spare_ticks / os.sysconf("SC_CLK_TCK")
    return Usage(time.monotonic(), available_s, resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw)
