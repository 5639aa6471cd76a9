"""The hooks of a session with `--against`: compare first, then run the tests as usual and fail those that lost."""

import contextlib
import os
import statistics
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from omnirun.regression.checkout import Checkout, find_commit
from omnirun.regression.compare import Comparer
from omnirun.regression.launch import ImportCheck, key_of, launches
from omnirun.regression.verdict import Verdict


class Gate:
    """The comparison ends before this process sets up any fixture, so at most two copies of a model are in memory."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._tree, self._commit = find_commit(_suite_folder(config), config.option.against)
        self._ref = config.option.against
        self._sys_path = [Path(entry).absolute() for entry in sys.path]  # Collection will add the tests' folders.
        self._verdicts: dict[pytest.Item, Verdict] | None = None
        self._same_files = False
        self._fewest_threads: int | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        option = self._config.option
        stops_at_errors = session.testsfailed and not option.continue_on_collection_errors
        if option.collectonly or option.setuponly or stops_at_errors:
            return
        items = [item for item in session.items if "benchmark" in getattr(item, "fixturenames", ())]
        verdicts = {item: Verdict(option.against_limit) for item in items}
        if verdicts:
            with tempfile.TemporaryDirectory(prefix="omnirun-against-") as scratch:
                self._compare(verdicts, Path(scratch).resolve())
        self._verdicts = verdicts

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        yield  # A test that fails by itself raises here, and keeps its own error.
        verdict = (self._verdicts or {}).get(item)
        if verdict is None:
            return
        if verdict.problem:
            message = f"not compared with {self._ref}: {verdict.problem}"
            if verdict.problem_fails or not self._compared():
                pytest.fail(message, pytrace=False)
            raise pytest.skip.Exception(message, _use_item_location=True)
        item.funcargs["benchmark"].extra_info.update(against=self._commit, ratio=verdict.ratio)  # type: ignore[attr-defined]
        if verdict.slower:
            message = f"takes {verdict.ratio:.2f} times as long as at {self._ref}, and the limit is {verdict.limit:g}"
            pytest.fail(message, pytrace=False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._verdicts is None or session.exitstatus != pytest.ExitCode.OK:
            return
        # A loss fails the session even if its test is marked xfail.
        if not self._compared() or any(verdict.slower for verdict in self._compared()):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._verdicts is None:
            return
        write = terminalreporter.write_line
        terminalreporter.section(f"against {self._ref} ({self._commit[:7]}), limit {self._config.option.against_limit}")
        width = max((len(item.nodeid) for item in self._verdicts), default=0)
        if self._compared():
            write(f"{'':{width}}  {'ref':>9}  {'tree':>9}  ratio  runs")
        for item, verdict in self._verdicts.items():
            if verdict.problem:
                write(f"{item.nodeid:{width}}  not compared: {verdict.problem.splitlines()[0]}", yellow=True)
            else:
                write(f"{item.nodeid:{width}}  {_figures(verdict)}", red=verdict.slower)
        if self._fewest_threads:
            write(f"The machine was busy, so both sides ran with OMP_NUM_THREADS={self._fewest_threads}.", yellow=True)
        if not self._compared():
            write("No benchmark was compared, so the gate fails.", red=True)
        elif self._same_files:
            write(f"The working tree has not changed any file of {self._ref}.", yellow=True)

    def _compared(self) -> list[Verdict]:
        return [verdict for verdict in (self._verdicts or {}).values() if not verdict.problem]

    def _compare(self, verdicts: dict[pytest.Item, Verdict], scratch: Path) -> None:
        checkout = Checkout(self._tree, self._commit, scratch)
        self._same_files = not checkout.changed
        files = dict.fromkeys(Path(os.path.relpath(item.path.resolve(), self._tree)) for item in verdicts)
        tree, ref = launches(self._config, checkout, self._sys_path, list(files))
        comparer = Comparer(tree, ref, ImportCheck(checkout), scratch, self._config.option.against_timeout)
        while items := [item for item, verdict in verdicts.items() if verdict.needs_pair()]:
            with contextlib.closing(comparer):
                for item in items:
                    again = " again, in new processes" if verdicts[item].pairs else ""
                    self._say(f"timing {item.nodeid} against {self._ref}{again}")
                    comparer.add_pair(key_of(item, self._tree), verdicts[item])
        self._fewest_threads = min(comparer.thread_limits, default=None)

    def _say(self, line: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter and self._config.option.verbose >= 0:
            reporter.write_line(line)
            reporter.flush()


def _suite_folder(config: pytest.Config) -> Path:
    """The folder of the first path on the command line, or else the working directory."""
    folder = config.invocation_params.dir
    path = folder / config.args[0].partition("::")[0] if config.args else folder
    if not path.exists():
        return folder
    return path if path.is_dir() else path.parent


def _figures(verdict: Verdict) -> str:
    ref = _duration(statistics.median(run.ref_s for run in verdict.runs))
    tree = _duration(statistics.median(run.tree_s for run in verdict.runs))
    word = "SLOWER" if verdict.slower else "ok"
    return f"{ref:>9}  {tree:>9}  {verdict.ratio:5.2f}  {len(verdict.runs):4}  {word}"


def _duration(seconds: float) -> str:
    for unit, size in ("s", 1), ("ms", 1e-3), ("us", 1e-6):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds / 1e-9:.2f} ns"
