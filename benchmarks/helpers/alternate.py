"""Times several engines on the same work, in turns, so that a machine's drift falls on all of them alike."""

import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.helpers.paths import ROOT

_SETTLE_S = 0.05  # OpenMP threads spin for a while after their work


@dataclass(frozen=True)
class Work:
    """Seeded token ids in, a fixed number of tokens or frames out, all requests at once."""

    requests: int
    input_tokens: int
    output_tokens: int
    shortest_input: int | None = None  # with it, the lengths are spread evenly from this up to `input_tokens`
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # of each request, if the side is ours

    def as_text(self, seconds: float) -> str:
        """The tokens that come out in a second or, for a prefill, those that go in."""
        tokens = self.output_tokens if self.output_tokens > 1 else self.input_tokens
        return f"{self.requests * tokens / seconds:,.0f} tokens/s"

    def as_speech(self, seconds: float) -> str:
        """The usual figure for doing this work in `seconds`, if its outputs are frames."""
        if self.output_tokens == 1:
            return f"{1e3 * seconds:.1f} ms"
        audio_s = self.requests * self.output_tokens / 12.5
        return f"RTF {seconds / audio_s:.3f}" if self.requests == 1 else f"{audio_s / seconds:.2f} audio s/s"


@dataclass(frozen=True)
class Side:
    module: str  # in sides/
    settings: dict[str, Any]
    python: str = sys.executable
    source: Path | None = None  # the folder that omnirun is imported from, if not this tree's


class RefusedError(RuntimeError):
    """A side would not start with its settings, and has said why."""


class Worker:
    """A side in a process of its own, loaded once."""

    def __init__(self, side: Side) -> None:
        command = [side.python, "-m", "benchmarks.helpers.worker", side.module, json.dumps(side.settings)]
        environment = {**os.environ, "PYTHONPATH": str(side.source)} if side.source else None
        self._process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        if (reply := self._reply().strip()) != "ready":
            self._process.communicate()
            raise RefusedError(reply)

    def seconds(self, work: Work) -> float:
        time.sleep(_SETTLE_S)
        print(json.dumps(asdict(work)), file=self._process.stdin, flush=True)
        return float(self._reply())

    def peak_mb(self) -> int:
        """The most memory that the process has held."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) >> 10

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _reply(self) -> str:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{' '.join(self._process.args)} ended with status {self._process.wait()}")
        return line


@contextlib.contextmanager
def started(sides: Mapping[str, Side]) -> Iterator[dict[str, Worker]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(contextlib.closing(Worker(side))) for name, side in sides.items()}


def in_turns(runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """The seconds that each run reports in each round. Every other round goes in reverse, starting with the first."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in runs if number % 2 else reversed(runs):
            times[name].append(runs[name]())
    return times


def alternate(
    workers: Mapping[str, Worker], work: Work, rounds: int, *, warm_up: Work | None = None
) -> dict[str, list[float]]:
    """Each side's seconds in each round, after one round that is not counted.

    That first round may do less work, if `warm_up` says so.
    """
    for worker in workers.values():
        worker.seconds(warm_up or work)
    return in_turns({name: functools.partial(worker.seconds, work) for name, worker in workers.items()}, rounds)


def ratio(numerators: list[float], denominators: list[float]) -> float:
    """The median over rounds, so that each time is compared only with its neighbour."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def against_fastest(times: Mapping[str, list[float]], peers: Iterable[str], name: str) -> float:
    """How many times as fast as the fastest of the `peers` the side `name` is."""
    return min(ratio(times[peer], times[name]) for peer in peers)
