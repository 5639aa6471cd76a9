"""task=profile: runs a benchmark, and then one more repeat that is timed by part."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from omnirun.api.assemble import Assembly
from omnirun.cli.tasks.bench import Report, run_bench
from omnirun.jobs.job import Job
from omnirun.runner import sections

_OTHER = "other"  # the time in a step that is in no part: reading the output, stops, detokenizing and pacing


class Timeline:
    """Listens to the steps' sections. A section's seconds leave out those of the sections inside it."""

    def __init__(self, devices: set[torch.device]) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.num_steps = 0
        self.events: list[dict[str, Any]] = []  # in Chrome's trace format, which Perfetto reads
        self._gpus = [device for device in devices if device.type == "cuda"]
        self._open: list[tuple[str, float]] = []  # each section's name and start, the innermost last
        self._origin = time.perf_counter()
        self._last = self._origin

    def __call__(self, name: str, begins: bool) -> None:
        for gpu in self._gpus:  # the host runs ahead, so the time of a part's kernels would fall to a later one
            torch.cuda.synchronize(gpu)
        now = time.perf_counter()
        if self._open:
            innermost, _ = self._open[-1]
            self.seconds[_OTHER if innermost == "step" else innermost] += now - self._last
        self._last = now
        if begins:
            self._open.append((name, now))
            return
        _, start = self._open.pop()
        self.num_steps += name == "step"
        microseconds = {"ts": 1e6 * (start - self._origin), "dur": 1e6 * (now - start)}
        self.events.append({"name": name, "ph": "X", "pid": os.getpid(), "tid": 0, **microseconds})


def run_profile(job: Job) -> int:
    return run_bench(job, Report(("profile.json", "trace.json"), _profile))


def _profile(assembly: Assembly, run_once: Callable[[], object]) -> list[bytes]:
    contexts = [stage.loop.runner.context for stage in assembly.stages]
    timeline = Timeline({context.device for context in contexts})
    sections.current.listener = timeline
    try:
        run_once()
    finally:
        sections.current.listener = None
    seconds = dict(sorted(timeline.seconds.items(), key=lambda item: -item[1]))
    _print_table(seconds, timeline.num_steps, assembly.parts)
    if "mtp_head" in assembly.parts and "mtp_head" not in seconds:
        print("The sampler's CUDA graph holds the MTP head too. compile.cuda_graphs=false times them apart.")
    profile = json.dumps(seconds, indent=2)
    trace = json.dumps({"traceEvents": sorted(timeline.events, key=lambda event: event["ts"])})
    return [f"{profile}\n".encode(), trace.encode()]


def _print_table(by_part: dict[str, float], num_steps: int, runs_as: dict[str, str]) -> None:
    figures = [Column(name, justify="right") for name in ("seconds", "share", "ms a step")]
    table = Table("part", "ran as", *figures, box=None)
    total = sum(by_part.values())
    for name, seconds in *by_part.items(), (f"{num_steps} steps", total):
        cells = f"{seconds:.3f}", f"{seconds / total:.1%}", f"{1e3 * seconds / num_steps:.3f}"
        table.add_row(name, runs_as.get(name, ""), *cells)
    Console().print(table)
