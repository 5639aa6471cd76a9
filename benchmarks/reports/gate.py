"""How often the regression gate is right beside a spinning process, on unchanged code and on a 25% slowdown."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.helpers.tables import print_table

HEADINGS = "working tree", "the gate passed", "the gate failed", "ratios", "median time"
PARTS = """\
import time

import torch
from omnirun import parts

EXTRA = {extra}


class SigmaSampler(parts.GumbelSampler):
    def __call__(self, logits, slots, positions):
        floor = logits.amax(1, keepdim=True) - logits.std(1, keepdim=True)
        return super().__call__(logits.masked_fill(logits < floor, -torch.inf), slots, positions)


def step(harness):
    # The extra work is counted in CPU time. On a busy machine, a wait on the wall clock would overshoot.
    began = time.thread_time()
    harness.step()
    ended = time.thread_time()
    while time.thread_time() < ended + EXTRA * (ended - began):
        pass
"""
SUITE = """\
import pytest
from omnirun.testing import Harness

import my_parts


@pytest.fixture(scope="module")
def harness():
    sampler = "runner.sampler._target_=my_parts.SigmaSampler"
    return Harness("ar_mtp", "compile=eager", "compile.cpu_kernels=true", sampler)


def test_step(benchmark, harness):
    harness.start(4)
    benchmark.pedantic(my_parts.step, (harness,), rounds=32, warmup_rounds=1)
"""
# It ends by itself if this process is killed.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent:\n    sum(range(100_000))"


def commit_suite(folder: Path) -> None:
    (folder / "my_parts.py").write_text(PARTS.format(extra=0))
    (folder / "test_speed.py").write_text(SUITE)
    identity = ["-c", "user.name=omnirun", "-c", "user.email=omnirun@example.com"]
    for arguments in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Time a step"]:
        subprocess.run(["git", *arguments], cwd=folder, check=True)


def run_gate(folder: Path) -> tuple[bool, float, float]:
    """Whether the gate passed, the ratio that it found, and the seconds that it took."""
    with tempfile.NamedTemporaryFile("r", suffix=".json") as saved:
        command = ["pytest", "-p", "omnirun.regression.plugin", "--against", "HEAD", f"--benchmark-json={saved.name}"]
        began = time.monotonic()
        done = subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True)
        seconds = time.monotonic() - began
        try:
            ratio = json.load(saved)["benchmarks"][0]["extra_info"]["ratio"]
        except (ValueError, LookupError):
            sys.exit(f"the gate compared nothing:\n{done.stdout}{done.stderr}")
    print(next(line for line in done.stdout.splitlines() if line.startswith("test_speed.py::")), file=sys.stderr)
    return done.returncode == 0, ratio, seconds


def trials(folder: Path, count: int) -> Iterator[tuple[object, ...]]:
    for name, extra in ("unchanged", 0), ("25% slower", 0.25):
        (folder / "my_parts.py").write_text(PARTS.format(extra=extra))
        passed, ratios, seconds = zip(*(run_gate(folder) for _ in range(count)), strict=True)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        yield name, sum(passed), count - sum(passed), spread, f"{statistics.median(seconds):.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--spinners", type=int, default=1)
    args = parser.parse_args()
    spinners = [subprocess.Popen([sys.executable, "-c", SPIN]) for _ in range(args.spinners)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            commit_suite(Path(folder))
            print_table(HEADINGS, trials(Path(folder), args.trials))
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


if __name__ == "__main__":
    main()
