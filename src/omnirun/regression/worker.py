"""What a side's process runs: a pytest session that runs a test when asked, and pauses between timed calls.

Messages hold only the standard library's types, because `omnirun` may be another version here.

| request                    | reply                                                                          |
| the launch                 | the keys of the collected tests, and the collection errors                     |
| a test's key               | ("turn", 0, 0.0) when the test has reached its benchmark                       |
| a number of calls to time  | ("turn", calls, seconds). After a request for 0 calls, the test runs to its end |

A test that has ended replies ("ended", outcome, detail, the modules that are newly imported) instead.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from omnirun.regression import plugin
from omnirun.regression.launch import key_of

# The user's own session selects the tests, writes the reports and talks to the terminal.
_OPTIONS = {
    **dict.fromkeys(["against", "xmlpath", "benchmark_json", "benchmark_save", "benchmark_autosave"]),
    **dict.fromkeys(["benchmark_cprofile", "usepdb", "trace", "stepwise", "maxfail", "deselect"]),
    **{"keyword": "", "markexpr": "", "benchmark_compare": [], "benchmark_compare_fail": [], "benchmark_histogram": []},
}
_SHARE_OF_MAX_TIME = 0.25  # A test runs at least four times, so `benchmark(f)` spreads its `max_time` over them.


def main(descriptor: str) -> None:
    connection = Connection(int(descriptor))
    os.set_inheritable(connection.fileno(), False)
    root, arguments, sys_path, files = connection.recv()
    sys.path[:] = map(str, sys_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "omnirun"]:
        del sys.modules[name]
    # With `plugin` registered already, pytest does not import it by its entry point from this side's omnirun.
    sys.exit(pytest.main(arguments, plugins=[plugin, Worker(connection, root, files)]))


class Worker:
    """The pytest plugin that replaces the session's loop over its tests."""

    def __init__(self, connection: Connection, root: Path, files: list[Path]) -> None:
        self._connection = connection
        self._root = root
        self._files = files
        self._collection_errors: dict[str, str] = {}
        self._reports: list[pytest.TestReport] = []
        self._reported_modules: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        vars(config.option).update(_OPTIONS)
        config.option.pyargs = False
        config.args = [str(self._root / file) for file in self._files if (self._root / file).exists()]

    def pytest_exception_interact(self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        if isinstance(node, pytest.Collector) and call.excinfo:
            error = call.excinfo.value.__cause__ or call.excinfo.value
            self._collection_errors[os.path.relpath(node.path, self._root)] = f"{type(error).__name__}: {error}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        _take_turns(self._connection)
        items = {key_of(item, self._root): item for item in session.items}
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send((set(items), self._collection_errors))
            while True:
                outcome, detail = self._run(items[self._connection.recv()])
                self._connection.send(("ended", outcome, detail, self._new_modules()))
        return True

    def _run(self, item: pytest.Item) -> tuple[str, str]:
        """Only the test's own fixtures are torn down after it. The wider ones last until a test has no use for them."""
        with contextlib.suppress(Exception, pytest.fail.Exception):  # Such an error is not this test's.
            item.session._setupstate.teardown_exact(item)
        self._reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        for report in self._reports:
            if not report.passed:
                crash = getattr(report.longrepr, "reprcrash", None)
                return report.outcome, crash.message if crash else report.longreprtext
        return "passed", ""

    def _new_modules(self) -> dict[str, str]:
        """Each module's file, by name. A module that was loaded from a path may not be in `sys.modules`."""
        files = {}
        for name in sys.modules.keys() - self._reported_modules:
            self._reported_modules.add(name)
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                # Ordinary attribute access would make a lazy module import itself.
                file = object.__getattribute__(sys.modules[name], "__dict__")["__file__"]
                if os.path.isfile(file):
                    files[name] = os.path.realpath(file)
        return files


class _Turn:
    """Adds up the timed calls of one test, and waits for the next turn whenever it has as many as were asked for."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._calls = 0
        self._seconds = 0.0
        self.wanted = 0
        self._end()

    def add(self, calls: int, seconds: float) -> None:
        self._calls += calls
        self._seconds += seconds
        if self._calls == self.wanted:
            self._end()

    def end_early(self) -> None:
        if self._calls and self.wanted:
            self._end()

    def _end(self) -> None:
        self._connection.send(("turn", self._calls, self._seconds))
        self._calls = 0
        self._seconds = 0.0
        self.wanted = self._connection.recv()


def _take_turns(connection: Connection) -> None:
    """Make pytest-benchmark's fixture pause between its rounds. It has no hook there, so two methods are replaced."""
    fixture_class: Any = sys.modules["pytest_benchmark.fixture"].BenchmarkFixture
    usual_pedantic = fixture_class._raw_pedantic

    def pedantic(fixture: Any, *args: Any, **kwargs: Any) -> Any:
        """The test's own rounds, setup and teardown run unchanged. Warm-up rounds never reach `update`."""
        turn = _Turn(connection)
        usual_make_stats = fixture._make_stats

        def make_stats(iterations: int) -> Any:
            stats = usual_make_stats(iterations)

            def update(seconds: float) -> None:
                type(stats).update(stats, seconds)
                turn.add(1, seconds / iterations)

            stats.update = update
            return stats

        fixture._make_stats = make_stats
        result = usual_pedantic(fixture, *args, **kwargs)
        turn.end_early()
        return result

    def calibrated(fixture: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The turns set the number of calls, because each side's own calibration would give the two different work."""
        time_calls = fixture._make_runner(function, args, kwargs)
        stats = fixture._make_stats(1)
        stats.update(time_calls(range(1)))  # This call warms up, and is not compared.
        turn = _Turn(connection)
        seconds_left = fixture._max_time * _SHARE_OF_MAX_TIME
        calls_left = fixture._min_rounds
        while turn.wanted and (seconds_left > 0 or calls_left > 0):
            calls = turn.wanted
            seconds = time_calls(range(calls))
            stats.update(seconds / calls)
            seconds_left -= seconds
            calls_left -= calls
            turn.add(calls, seconds)
        return function(*args, **kwargs)

    fixture_class._raw_pedantic = pedantic
    fixture_class._raw = calibrated
