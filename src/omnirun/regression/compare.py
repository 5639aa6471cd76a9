"""Runs the benchmarks on both sides, in turns, until each has its verdict."""

import contextlib
import random
from pathlib import Path
from typing import Any

from omnirun.regression.cores import thread_limit
from omnirun.regression.launch import ImportCheck, Launch
from omnirun.regression.side import Side, SideLostError
from omnirun.regression.verdict import Run, Verdict

_TURN_S = 0.02  # Much shorter turns would time cold caches, and longer ones would let the machine's load change.


class _NotComparedError(Exception):
    """A benchmark has no comparison. With `fails`, that is the working tree's fault or the setup's, not the ref's."""

    def __init__(self, reason: str, *, fails: bool) -> None:
        super().__init__(reason)
        self.fails = fails


class _TestFailedError(_NotComparedError):
    """A test has raised an exception on one side."""


class Comparer:
    """Owns a pair of processes, which it starts when they are needed and replaces after `close`."""

    def __init__(self, tree: Launch, ref: Launch, check: ImportCheck, scratch: Path, timeout_s: float) -> None:
        self.thread_limits: list[int] = []  # one for each pair that started on a busy machine
        self._tree = tree
        self._ref = ref
        self._check = check
        self._scratch = scratch
        self._timeout_s = timeout_s
        self._exits = contextlib.ExitStack()
        self._sides: dict[Side, tuple[set[str], dict[str, str]]] = {}  # what each has collected, the tree's first
        self._used = False
        self._cannot_start: _NotComparedError | None = None

    def add_pair(self, key: str, verdict: Verdict) -> None:
        """Time one benchmark in the present pair of processes, for as many runs as its verdict needs."""
        verdict.pairs.append([])
        try:
            while verdict.needs_run():
                verdict.pairs[-1].append(self._run_or_restart(key, ref_first=len(verdict.runs) % 2 == 1))
        except _NotComparedError as error:
            verdict.problem = str(error)
            # A loss that has been seen must not turn into a skip because the ref fails later.
            verdict.problem_fails = error.fails or any(run.ratio > verdict.limit for run in verdict.runs)

    def close(self) -> None:
        self._sides = {}
        self._used = False
        self._exits.close()

    def _run_or_restart(self, key: str, ref_first: bool) -> Run:
        """A test may fail only because earlier runs have used up some state. New processes have all of it again."""
        used = self._used
        try:
            return self._run(key, ref_first)
        except SideLostError as error:
            self.close()
            raise self._lost(error) from None
        except _TestFailedError:
            if not used:
                raise
        self.close()
        return self._run_or_restart(key, ref_first)

    def _start(self) -> None:
        if self._cannot_start:
            raise self._cannot_start
        # With equal hash seeds, both sides go through their sets in the same order.
        variables = {"PYTHONHASHSEED": str(random.SystemRandom().randrange(2**32))}
        if threads := thread_limit():
            variables["OMP_NUM_THREADS"] = str(threads)
            self.thread_limits.append(threads)
        try:
            for launch in self._tree, self._ref:
                side = Side(launch, self._scratch, variables, self._timeout_s)
                self._exits.callback(side.close)
                self._sides[side] = side.collect()
        except SideLostError as error:
            self._cannot_start = self._lost(error)
            raise

    def _run(self, key: str, ref_first: bool) -> Run:
        if not self._sides:
            self._start()
        for side in self._sides:
            self._check_collected(side, key)
        self._used = True
        tree, ref = self._sides
        order = [ref, tree] if ref_first else [tree, ref]
        replies = {side: side.ask(key) for side in order}
        seconds = {tree: 0.0, ref: 0.0}
        calls = 0
        while replies[tree][0] == replies[ref][0] == "turn":
            # The sides must have made the same calls. That fails only where their numbers of rounds differ.
            if replies[tree][1] == replies[ref][1]:
                calls += replies[tree][1]
                seconds = {side: seconds[side] + replies[side][2] for side in order}
            wanted = _calls_for_a_turn(calls, max(seconds.values()))
            order.reverse()
            replies = {side: side.ask(wanted) for side in order}
        for side in order:
            while replies[side][0] == "turn":
                replies[side] = side.ask(0)
        self._check_endings(replies)
        if not min(seconds.values()) > 0:
            raise _NotComparedError("one side timed nothing", fails=False)
        return Run(seconds[tree] / calls, seconds[ref] / calls)

    def _check_collected(self, side: Side, key: str) -> None:
        keys, errors = self._sides[side]
        if key in keys:
            return
        is_tree = side.launch is self._tree
        file = Path(key.partition("::")[0])
        for name, error in errors.items():
            if file.is_relative_to(name):
                raise _NotComparedError(f"it fails in {self._name(side)}: {error}", fails=is_tree)
        if is_tree:
            raise _NotComparedError("its name changes from one process to the next", fails=True)
        raise _NotComparedError("the ref has no such benchmark", fails=False)

    def _check_endings(self, replies: dict[Side, Any]) -> None:
        for side in self._sides:
            _, _, _, modules = replies[side]
            if fault := self._check.fault(side.launch.root, modules):
                self.close()  # A side reports each module once, so the next test needs processes of its own.
                raise _NotComparedError(f"both sides would time the same code: {self._name(side)} {fault}", fails=True)
        for side in self._sides:
            _, outcome, detail, _ = replies[side]
            if outcome == "skipped":
                raise _NotComparedError(f"it is skipped in {self._name(side)}", fails=False)
            if outcome != "passed":
                raise _TestFailedError(f"it fails in {self._name(side)}: {detail}", fails=side.launch is self._tree)

    def _lost(self, error: SideLostError) -> _NotComparedError:
        return _NotComparedError(f"{self._name(error.side)}'s process {error}", fails=error.side.launch is self._tree)

    def _name(self, side: Side) -> str:
        return "the working tree" if side.launch is self._tree else "the ref"


def _calls_for_a_turn(calls: int, seconds: float) -> int:
    """As many calls as fill a turn at the pace so far, but no more than that pace was measured on."""
    filling = int(_TURN_S * calls / seconds) if seconds > 0 else calls
    return max(min(filling, calls), 1)
