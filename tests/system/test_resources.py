"""Containers' limits, and the cores that other processes hold."""

import os
import subprocess
import sys

import pytest
import torch

from omnirun import ConfigError, Request
from omnirun.system import resources, threads
from omnirun.system.threads import ThreadGovernor, Usage
from tests.helpers.support import build, load

GIB = 2**30
V2 = "0::/pod/app\n", "29 23 0:26 / {0} rw - cgroup2 cgroup2 rw\n"
# As under Docker without a cgroup namespace: the container's own group is mounted as the root.
V1 = (
    "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/\n",
    "30 29 0:27 /docker/abc {0}/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
    "31 29 0:28 /docker/abc {0}/memory rw - cgroup cgroup rw,memory\n",
)


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A host of 64 CPUs, on which the process holds 100 MiB of its own."""

    def enter(layout, files):
        page = os.sysconf("SC_PAGE_SIZE")
        statm = f"999999 {300 * 2**20 // page} {200 * 2**20 // page} 0 0 0 0"
        own = {"cgroup": layout[0], "mountinfo": layout[1].format(tmp_path), "statm": statm}
        for name, text in {**files, **{f"proc/{name}": text for name, text in own.items()}}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if name in files else text)
        monkeypatch.setattr(resources, "PROC", tmp_path / "proc")
        monkeypatch.setattr(resources, "allowed_cpus", lambda: set(range(64)))

    before = torch.get_num_threads()
    yield enter
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("layout", "files", "cores", "memory"),
    [
        (V2, {"pod/app/cpu.max": "250000 100000", "pod/app/memory.max": 2 * GIB}, 2, 2 * GIB),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "50000 100000", "pod/memory.high": GIB}, 1, GIB),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/app/memory.max": "max"}, 64, None),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4, None),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1, "memory/memory.limit_in_bytes": GIB}, 64, GIB),
        (V1, {"memory/memory.limit_in_bytes": 9223372036854771712}, 64, None),
    ],
)
def test_the_tightest_limit_of_any_enclosing_cgroup_counts(container, layout, files, cores, memory):
    container(layout, files)
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (resources.cores(), resources.memory_bytes()) == (cores, memory - 100 * 2**20 if memory else host)


def test_an_engine_fits_its_container(container, tiny_llama):
    container(V2, {"pod/app/cpu.max": "100000 100000", "pod/app/memory.max": 102 * 2**20})
    torch.set_num_threads(2)
    loop = build("ar", tiny_llama).loop
    block_bytes = 16 * loop.runner.context.model.backbone.bytes_per_position
    assert 0.9 * 2**20 < loop.scheduler.pool.size * block_bytes <= 2**20  # half of the 2 MiB that are left
    assert torch.get_num_threads() == 1


def test_the_threads_key(container, tiny_llama):
    container(V2, {"pod/app/cpu.max": "300000 100000"})
    for asked, expected in (2, 2), (8, 3), (1, 1):
        load("ar", tiny_llama, f"threads={asked}")
        assert torch.get_num_threads() == expected
    with pytest.raises(ConfigError, match="threads"):
        load("ar", tiny_llama, "threads=0")


def test_pinned_openmp_threads_keep_their_count():
    program = (
        "import torch; from omnirun.system.threads import *; before = torch.get_num_threads(); limit_threads(None); "
    )
    program += "assert torch.get_num_threads() == min(before, int(sys.argv[1]))"
    environment = os.environ | {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    subprocess.run(
        [sys.executable, "-c", f"import sys; {program}", str(resources.cores())], env=environment, check=True
    )


def test_steps_give_up_the_cores_that_others_hold_and_take_them_back(container, monkeypatch):
    container(V2, {"pod/app/cpu.max": "400000 100000"})
    torch.set_num_threads(4)
    usage = [Usage(0.0, 0.0, 0)]
    monkeypatch.setattr(threads, "read_usage", lambda: usage[-1])
    monkeypatch.setattr(threads.time, "monotonic", lambda: usage[-1].wall_s)
    governor = ThreadGovernor()

    def after_a_second(free_cores, preemptions):
        wall_s, available_s, before = usage[-1]
        usage.append(Usage(wall_s + 1, available_s + free_cores, before + preemptions))
        with governor.limiting():
            count = torch.get_num_threads()
        assert torch.get_num_threads() == 4
        return count

    assert after_a_second(3.8, 500) == 4  # a little other work
    assert after_a_second(1.0, 2) == 4  # much other work, which makes way
    assert after_a_second(3.0, 200) == 3
    assert after_a_second(3.0, 0) == 3
    assert after_a_second(0.2, 200) == 1
    assert after_a_second(60, 0) == 4
    with threads.side_work():
        assert after_a_second(60, 0) == 3
    assert after_a_second(60, 0) == 4


def test_the_number_of_threads_changes_no_bit(speech_engine, container):
    request = Request(text="Hello there.", seed=0, max_tokens=9, ignore_eos=True, export=["hidden"])
    results = []
    for count in 1, 2:
        torch.set_num_threads(count)
        results += speech_engine.generate([request])
    assert results[0].audio.tobytes() == results[1].audio.tobytes()
    assert torch.equal(results[0].tensors["hidden"], results[1].tensors["hidden"])


def test_a_call_leaves_no_thread_behind_and_pins_none(tiny_llama):
    script = f"""
import os, time, omnirun
from omnirun.parts import GumbelSampler
from omnirun.system.threads import ThreadGovernor

ThreadGovernor._update = lambda *_: None  # on a busy machine, it would leave a step without workers

def threads():
    return {{int(name) for name in os.listdir("/proc/self/task")}}

allowed = os.sched_getaffinity(0)
engine = omnirun.load("ar", "model.path={tiny_llama}", "device=cpu", "compile=eager", "compile.cpu_kernels=true")
admit, seen = GumbelSampler.admit, []

def noting(*arguments):
    new = threads() - before
    seen.append((len(new) >= len(allowed) - 1, all(os.sched_getaffinity(x) == allowed for x in threads())))
    admit(*arguments)

GumbelSampler.admit = noting
before = threads()
for _ in range(2):
    engine.generate([omnirun.Request(token_ids=[5], max_tokens=2)])
    time.sleep(0.2)
    assert threads() <= before
assert seen == [(True, True)] * 2, seen
"""
    environment = {**os.environ, "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.skipif(sys.platform != "linux" or resources.cores() < 2, reason="needs two cores under Linux")
def test_a_thread_that_openmp_gives_no_workers_stays_on_its_core(tiny_llama):
    """Otherwise every step would bring all such processes together on the first core."""
    script = f"""
import ctypes, os, omnirun
from omnirun.kernels import native

omnirun.load("ar", "model.path={tiny_llama}", "device=cpu", "compile=eager", "compile.cpu_kernels=true")
start_workers = native.load(native.library_path()).start_workers
current_core = ctypes.CDLL(None).sched_getcpu
allowed, stayed = os.sched_getaffinity(0), 0
for _ in range(50):
    os.sched_setaffinity(0, {{max(allowed)}})
    os.sched_setaffinity(0, allowed)
    start_workers()
    stayed += current_core() == max(allowed)
assert stayed > 25, stayed
"""
    environment = {**os.environ, "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), "OMP_THREAD_LIMIT": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_loading_the_kernels_exposes_none_of_torchs_symbols(tiny_llama):
    """A library that is imported later, such as uvloop, would otherwise bind to torch's copies of its functions."""
    script = f"""
import ctypes, omnirun

omnirun.load("ar", "model.path={tiny_llama}", "device=cpu", "compile=eager", "compile.cpu_kernels=true")
process = ctypes.CDLL(None)
assert hasattr(process, "getpid")
assert not hasattr(process, "aoti_torch_empty_strided")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
