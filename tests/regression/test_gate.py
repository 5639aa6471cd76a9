"""`pytest --against`, run on small repositories. Their benchmarks advance a fake clock, so each ratio is exact."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
import time
import tomllib
from pathlib import Path

import psutil
import pytest

import omnirun
from omnirun.regression.verdict import Run, Verdict
from tests.helpers.support import ROOT

PLUGIN = "omnirun.regression.plugin"
CLOCK = """
import os

_now = 0.0

def spend(seconds):
    global _now
    _now += seconds

def now():
    spend(1e-9)  # pytest-benchmark waits for a tick, to learn the clock's precision
    return _now

def note(*words):
    with open(os.environ["NOTES"], "a") as file:
        print(os.getpid(), *words, file=file)
"""
# pytest-benchmark takes a second to describe the processor.
NO_CPU_INFO = "import pytest_benchmark.plugin\npytest_benchmark.plugin.get_cpu_info = dict\n"
SUITE = """
import work

def test_work(benchmark):
    benchmark.pedantic(work.run, rounds=6)
"""


def costing(seconds):
    return f"import clock\ndef run():\n    clock.spend({seconds})\n"


class Project:
    """A user's repository. The clock is installed outside it."""

    def __init__(self, folder):
        self.root = folder / "project"
        self.site = folder / "site"
        self.temporary = folder / "temporary"
        self.notes_file = folder / "notes"
        for each in self.root, self.site, self.temporary:
            each.mkdir()
        (self.site / "clock.py").write_text(CLOCK)
        (self.site / "no_cpu_info.py").write_text(NO_CPU_INFO)
        self.python_path = [Path(omnirun.__file__).parents[1], self.site]
        self.threads = "1"
        self.git("init", "-q")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text))

    def commit(self, files):
        self.write(files)
        self.git("add", ".")
        self.git("commit", "-qm", "A commit")

    def start(self, *arguments, folder=None):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, self.python_path))
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        environment["TMPDIR"] = str(self.temporary)
        environment["OMP_NUM_THREADS"] = self.threads
        environment["NOTES"] = str(self.notes_file)
        environment["GIT_CEILING_DIRECTORIES"] = str(self.root.parent)
        plugins = ["-p", PLUGIN, "-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider", "-p", "no_cpu_info"]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "pytest", *plugins, "--benchmark-timer=clock.now", *map(str, arguments)],
            cwd=folder or self.root,
            env={name: value for name, value in environment.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def gate(self, *arguments, folder=None):
        """The exit status, and the summary's line for each benchmark. The whole output is kept in `output`."""
        process = self.start("--against=HEAD", *arguments, folder=folder)
        self.output, _ = process.communicate(timeout=120)
        print(self.output)
        lines = re.findall(r"^\S*::(\S+) +(?:\S+ \w?s +\S+ \w?s +(\S+) +\d+ +)?(.+)$", self.output, re.MULTILINE)
        return process.returncode, {name: f"{ratio} {rest}".strip() for name, ratio, rest in lines}

    def notes(self):
        return [line.split() for line in self.notes_file.read_text().splitlines()]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path.resolve())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_the_benchmarks_that_lost_fail(project, tmp_path):
    suite = """
        import clock, pytest, work

        @pytest.fixture(scope="module")
        def costs():
            clock.note("fixture")
            return work.COSTS

        @pytest.mark.parametrize("name", ["same", "slower", "faster"])
        def test_call(benchmark, costs, name):
            assert benchmark(lambda *, cost: clock.spend(cost) or 7, cost=costs[name]) == 7

        def test_setup_is_not_timed(benchmark, costs):
            benchmark.pedantic(clock.spend, setup=lambda: clock.spend(costs["slower"]) or ((0.01,), {}), rounds=5)

        def test_warm_up_is_not_timed(benchmark, costs):
            times = iter([costs["slower"] * 50, 0.01, 0.01])
            benchmark.pedantic(lambda: clock.spend(next(times)), rounds=2, warmup_rounds=1)

        def test_a_rare_call_counts(benchmark, costs):
            times = iter([0.001] * 7 + [costs["rare"]])
            benchmark.pedantic(lambda: clock.spend(next(times)), rounds=8)

        def test_no_benchmark():
            clock.note("plain")
    """
    project.commit({"test_it.py": suite, "work.py": "COSTS = dict(same=0.01, slower=0.01, faster=0.01, rare=0.003)"})
    project.write({"work.py": "COSTS = dict(same=0.01, slower=0.0125, faster=0.005, rare=0.006)"})
    status, lines = project.gate(f"--benchmark-json={tmp_path / 'saved.json'}", "--benchmark-autosave")
    assert lines == {
        "test_call[same]": "1.00 ok",
        "test_call[slower]": "1.25 SLOWER",
        "test_call[faster]": "0.50 ok",
        "test_setup_is_not_timed": "1.00 ok",
        "test_warm_up_is_not_timed": "1.00 ok",
        "test_a_rare_call_counts": "1.30 SLOWER",
    }
    assert status == 1
    assert "2 failed, 5 passed" in project.output
    # The fixture is set up in this session, in a first pair of processes, and in the pair that confirms the losses.
    assert sorted(word for _, word in project.notes()) == ["fixture"] * 5 + ["plain"]
    saved = {each["name"]: each for each in json.loads((tmp_path / "saved.json").read_text())["benchmarks"]}
    assert saved["test_call[slower]"]["stats"]["mean"] == pytest.approx(0.0125)
    assert saved["test_call[slower]"]["extra_info"]["ratio"] == pytest.approx(1.25)
    assert len(list(project.root.glob(".benchmarks/*/*.json"))) == 1


def test_the_limit_is_an_option_and_the_repository_is_left_alone(project):
    writer = SUITE + "    if 'checkout' in __file__:\n        open('data.txt', 'a').write('!')\n"
    project.commit({"test_it.py": writer, "work.py": costing(0.01), ".gitignore": "__pycache__\n.benchmarks"})
    project.write({"work.py": costing(0.0125), "data.txt": "data"})
    project.git("add", "work.py")

    def files():
        paths = [path for path in project.root.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        return {path: path.read_bytes() for path in paths}

    before = files()
    assert project.gate("--against-limit=1.3") == (0, {"test_work": "1.25 ok"})
    assert files() == before
    assert list(project.temporary.iterdir()) == []


def test_the_sides_make_the_same_calls_and_never_run_at_once(project):
    suite = """
        import clock, itertools, os, psutil, time

        def test_work(benchmark):
            calls = itertools.count()

            def call():
                others = [x for x in psutil.Process().parent().children() if "-c" in x.cmdline()[2:3]]
                others = [x for x in others if x.pid != os.getpid()]
                deadline = time.monotonic() + 20  # A signal takes a moment to arrive.
                while any(x.status() != "stopped" for x in others) and time.monotonic() < deadline:
                    time.sleep(0.001)
                clock.note(next(calls), *(x.status() for x in others))
                clock.spend(0.1)

            benchmark(call)
    """
    project.commit({"test_it.py": suite})
    assert project.gate() == (0, {"test_work": "1.00 ok"})
    assert "has not changed any file" in project.output
    notes = project.notes()
    tree, ref, _ = dict.fromkeys(pid for pid, *_ in notes)
    assert [rest for pid, *rest in notes if pid == tree] == [rest for pid, *rest in notes if pid == ref]
    assert {rest[-1] for pid, *rest in notes if pid == tree} == {"stopped"}
    assert [pid for pid, *_ in notes[:6]] == [tree, ref, ref, tree, tree, ref]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/stat")
@pytest.mark.parametrize(("asked", "given"), [(None, "1"), ("2", "2")])
def test_on_a_busy_machine_the_sides_get_fewer_threads_unless_a_count_is_set(project, asked, given):
    suite = SUITE + "    import clock, os\n    clock.note(os.environ.get('OMP_NUM_THREADS'))\n"
    project.commit({"test_it.py": suite, "work.py": costing(0.01)})
    project.threads = asked
    cpu = min(os.sched_getaffinity(0))
    pin = f"import os; os.sched_setaffinity(0, [{cpu}])"
    (project.site / "sitecustomize.py").write_text(pin)
    with subprocess.Popen([sys.executable, "-c", f"{pin}\nwhile True: pass"]) as spinner:
        try:
            assert project.gate() == (0, {"test_work": "1.00 ok"})
        finally:
            spinner.kill()
    *sides, _ = project.notes()
    assert {threads for _, threads in sides} == {given}
    assert ("The machine was busy" in project.output) == (asked is None)


FINDER = """
import importlib.machinery, sys

class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{folder!r}]) if name == "work" else None

sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("route", ["PYTHONPATH", "editable path", "editable hook", "ini"])
def test_the_ref_imports_its_own_package(project, route):
    """Its subprocesses do too. The command comes from outside the repository, with an absolute path."""
    suite = """
        import clock, pathlib, subprocess, sys, work

        def test_work(benchmark):
            cost = float(pathlib.Path(__file__).with_name("scale.txt").read_text()) * work.COST
            benchmark.pedantic(clock.spend, (cost,))

        def test_subprocess(benchmark):
            cost = subprocess.check_output([sys.executable, "-c", "import work; print(work.COST)"])
            benchmark.pedantic(clock.spend, (float(cost),))
    """
    source = str(project.root / "src")
    ini = "[pytest]\npythonpath = src" if route == "ini" else "[pytest]"
    project.commit({"speed/test_it.py": suite, "src/work/__init__.py": "COST = 0.01", "pytest.ini": ini})
    project.write({"src/work/__init__.py": "COST = 0.015", "speed/scale.txt": "2"})
    if route == "PYTHONPATH":
        project.python_path.append(source)
    elif route == "editable path":
        (project.site / "sitecustomize.py").write_text(f"import sys; sys.path.append({source!r})")
    elif route == "editable hook":
        (project.site / "sitecustomize.py").write_text(FINDER.format(folder=source))
    _, lines = project.gate(project.root / "speed", folder=project.site)
    assert lines == {"test_work": "1.50 SLOWER", "test_subprocess": "1.50 SLOWER"}


def test_the_ref_may_be_an_omnirun_without_the_gate(project):
    suite = "import clock, omnirun\ndef test_work(benchmark):\n    benchmark.pedantic(clock.spend, (omnirun.COST,))"
    project.commit({"test_it.py": suite, "src/omnirun/__init__.py": "COST = 0.01"})
    project.write({"src/omnirun/__init__.py": "COST = 0.005"})
    gate = project.python_path[0] / "omnirun" / "regression"
    project.write({f"src/omnirun/regression/{path.name}": path.read_text() for path in gate.glob("*.py")})
    project.python_path[0] = project.root / "src"
    assert project.gate() == (0, {"test_work": "0.50 ok"})


def test_a_submodule_is_at_the_refs_commit(project, tmp_path):
    (tmp_path / "other").mkdir()
    library = Project(tmp_path / "other")
    library.commit({"work.py": costing(0.01)})
    project.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library.root, "library")
    project.commit({"test_it.py": SUITE, "pytest.ini": "[pytest]\npythonpath = library"})
    project.write({"library/work.py": costing(0.005)})
    assert project.gate() == (0, {"test_work": "0.50 ok"})


@pytest.mark.parametrize("fault", ["absolute path", "installed copy"])
def test_timing_the_same_code_twice_is_a_failure(project, fault):
    first_line = f"import sys; sys.path.insert(0, {str(project.root / 'src')!r})" if fault == "absolute path" else ""
    project.commit({"test_it.py": first_line + SUITE, "src/work.py": costing(0.01)})
    project.write({"src/work.py": costing(0.025)})
    (project.site / "work.py").write_text(costing(0.01))
    status, lines = project.gate()
    assert status == 1
    assert "both sides would time the same code" in lines["test_work"]
    assert "work.py" in lines["test_work"]


def test_what_the_ref_cannot_run_is_reported(project):
    suite = """
        import clock, os, pytest, time, work

        @pytest.mark.parametrize("name", work.NAMES)
        def test_work(benchmark, name):
            if work.OLD and name == "raises":
                raise ValueError("an old bug")
            if work.OLD and name == "crashes":
                os._exit(7)
            benchmark.pedantic(clock.spend, (0.01,))
    """
    old = "OLD, NAMES = True, ['raises', 'crashes', 'fine']"
    project.commit({"test_it.py": suite, "work.py": old, "test_more.py": "import untracked"})
    more = "import untracked\ndef test_more(benchmark):\n    benchmark.pedantic(untracked.run)"
    project.write({"test_more.py": more, "untracked.py": costing(0.01)})
    project.write({"work.py": "OLD, NAMES = False, ['raises', 'crashes', 'fine', 'new']"})
    status, lines = project.gate()
    assert lines == {
        "test_work[raises]": "not compared: it fails in the ref: ValueError: an old bug",
        "test_work[crashes]": "not compared: the ref's process ended with status 7",
        "test_work[fine]": "1.00 ok",
        "test_work[new]": "not compared: the ref has no such benchmark",
        "test_more": "not compared: it fails in the ref: ModuleNotFoundError: No module named 'untracked'",
    }
    assert status == 0
    assert "1 passed, 4 skipped" in project.output


@pytest.mark.parametrize("suite", [SUITE, "def test_plain():\n    pass"], ids=["uncommitted", "no benchmark"])
def test_comparing_nothing_is_a_failure(project, suite):
    project.commit({"work.py": costing(0.01)})
    project.write({"test_it.py": suite})
    assert project.gate()[0] == 1
    assert "No benchmark was compared" in project.output


def test_a_test_that_can_run_only_once_gets_new_processes(project):
    suite = """
        import clock

        times = iter([0.01] * 3)

        def test_work(benchmark):
            benchmark.pedantic(lambda: clock.spend(next(times)), rounds=3)
    """
    project.commit({"test_it.py": suite})
    assert project.gate() == (0, {"test_work": "1.00 ok"})


HANGS = """
import clock, subprocess, time

def run():
    clock.note(subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_process_outlives_pytest(project, ending):
    project.commit({"test_it.py": SUITE, "work.py": HANGS})
    project.write({"work.py": costing(0.01)})
    process = project.start("--against=HEAD")
    eventually(lambda: project.notes_file.exists() and project.notes())
    started = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    assert set(map(int, project.notes()[0])) < set(started)
    process.send_signal(ending)
    process.communicate(timeout=60)
    eventually(lambda: all(map(is_gone, started)))


def test_a_ref_that_hangs_is_given_up(project):
    project.commit({"test_it.py": SUITE, "work.py": HANGS})
    project.write({"work.py": costing(0.01)})
    status, lines = project.gate("--against-timeout=2")
    assert status == 1
    assert "gave no answer in 2 s" in lines["test_work"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--against=nowhere", "'nowhere' is not a commit"),
        ("--against-limit=0.1", "a ratio of times above 1"),
        ("--benchmark-disable", "nothing to time"),
        ("../site", "not a git repository"),
    ],
)
def test_usage_errors(project, argument, message):
    project.commit({"test_it.py": SUITE, "work.py": costing(0.01)})
    assert project.gate(argument)[0] == pytest.ExitCode.USAGE_ERROR
    assert message in project.output


def test_the_plugin_is_idle_without_its_option_and_needs_no_pytest_benchmark(tmp_path):
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    [plugin] = entry_points["pytest11"].values()
    loaded = "{'torch', 'hydra', 'omnirun.regression.gate'} & set(sys.modules)"
    (tmp_path / "test_it.py").write_text(f"import sys\ndef test_imports():\n    assert not {loaded}")
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment["PYTHONPATH"] = str(Path(omnirun.__file__).parents[1])
    command = [sys.executable, "-m", "pytest", "-p", plugin]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    refused = subprocess.run([*command, "--against=HEAD"], cwd=tmp_path, env=environment, capture_output=True)
    assert b"needs pytest-benchmark" in refused.stderr


def judge(ratio_in_pair):
    """Follows the gate's loop, with `ratio_in_pair(number)` as the result of each run."""
    verdict = Verdict(limit=1.12)
    while verdict.needs_pair():
        verdict.pairs.append([])
        while verdict.needs_run():
            verdict.pairs[-1].append(Run(ratio_in_pair(len(verdict.pairs) - 1), 1.0))
    return verdict


@pytest.mark.parametrize(
    ("ratios", "slower"),
    [([1.0], False), ([1.3, 1.3], True), ([1.3, 1.0, 1.0], False), ([1.1, 1.25, 1.25], True), ([1.1, 1.1], False)],
)
def test_one_biased_pair_of_processes_does_not_decide(ratios, slower):
    verdict = judge(ratios.__getitem__)
    assert (verdict.slower, len(verdict.pairs)) == (slower, len(ratios))


@pytest.mark.parametrize("ratio", [1.0, 1.25])
def test_noise_costs_runs_and_not_the_verdict(ratio):
    """Each run is off by about 10%, and one in ten is off threefold."""
    rng = random.Random(0)

    def noisy(_):
        return ratio * rng.lognormvariate(0, 0.1) * rng.choices([1, 3, 1 / 3], [18, 1, 1])[0]

    verdicts = [judge(noisy) for _ in range(1000)]
    assert sum(verdict.slower != (ratio > 1) for verdict in verdicts) <= 10
    assert sum(len(verdict.runs) for verdict in verdicts) > 1000 * len(judge(lambda _: ratio).runs)
