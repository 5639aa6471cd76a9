"""Times several engines on the same work, in turns, so that a machine's drift falls on all of them alike."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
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


class RefusedError(RuntimeError):
    """A side would not start with its settings, and has said why."""


class Worker:
    """A side in a process of its own, loaded once."""

    def __init__(self, side: Side) -> None:
        command = [side.python, "-m", "benchmarks.helpers.worker", side.module, json.dumps(side.settings)]
        self._process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if (reply := self._reply().strip()) != "ready":
            self._process.communicate()
            raise RefusedError(reply)

    def seconds(self, work: Work) -> float:
        time.sleep(_SETTLE_S)
        print(json.dumps(asdict(work)), file=self._process.stdin, flush=True)
        return float(self._reply())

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


def alternate(
    workers: Mapping[str, Worker],
    work: Work,
    rounds: int,
    before_each: Callable[[], object] = lambda: None,
    *,
    warm_up: Work | None = None,
) -> dict[str, list[float]]:
    """Each side's seconds in each round, after one round that is not counted. Every other round runs in reverse.

    That first round may do less work, if `warm_up` says so.
    """
    times: dict[str, list[float]] = {name: [] for name in workers}
    for number in range(rounds + 1):
        for name in reversed(times) if number % 2 else times:
            before_each()
            times[name].append(workers[name].seconds(work if number else warm_up or work))
    return {name: seconds[1:] for name, seconds in times.items()}


def ratio(numerators: list[float], denominators: list[float]) -> float:
    """The median over rounds, so that each time is compared only with its neighbour."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def against_fastest(times: Mapping[str, list[float]], peers: Iterable[str], name: str) -> float:
    """How many times as fast as the fastest of the `peers` the side `name` is."""
    return min(ratio(times[peer], times[name]) for peer in peers)
