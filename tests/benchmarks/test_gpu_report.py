"""benchmarks/reports/gpu.py, which has to work on the rare machine that cannot be tried twice."""

import argparse
import os
import re
import subprocess
import sys

import pytest
import torch

from benchmarks.helpers import gpu_parts
from benchmarks.helpers.alternate import RefusedError, Side, Worker
from benchmarks.helpers.ceilings import Ceilings
from benchmarks.helpers.paths import ROOT
from benchmarks.reports import gpu


def test_the_report_goes_on_past_a_failing_and_a_hanging_part(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "GRACE_S", 0.1)
    hang = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print('so far'); time.sleep(3600)"
    plan = [(0.01, {"a": ["-c", "1 / 0"], "b": ["-u", "-c", hang]}), (1, {"c": ["-c", "print('a figure')"]})]
    report = tmp_path / "report.txt"
    assert not gpu.run_all(plan, dict(os.environ), 300, report)
    _, a, b, c = report.read_text().split("== ")
    assert (a[:9], b[:14], c[:5]) == ("a: FAILED", "b: OUT OF TIME", "c: ok")
    assert ("ZeroDivisionError" in a, "so far" in b, "a figure" in c) == (True, True, True)
    assert gpu.run_all(plan[1:], dict(os.environ), 300, report)


def test_a_card_runs_every_test_of_its_kernels_and_graphs():
    paths = [*ROOT.glob("tests/kernels/**/test_*.py"), *ROOT.glob("tests/runner/test_*.py")]
    marked = [path for path in paths if re.search(r"mark\.(triton|replay)", path.read_text(encoding="utf-8"))]
    assert {path.relative_to(ROOT).as_posix() for path in marked} <= set(gpu.TEST_FILES)


def test_speed_is_reported_on_a_card_of_16_gb(monkeypatch, capsys):
    held = []

    class Engine:
        """It takes the 1.7B model's memory: 4.2 GB of weights, 2 GB for steps, and 21 MB for each stream."""

        def __init__(self, side):
            [streams] = [int(x.split("=")[1]) for x in side.settings["overrides"] if "max_batch" in x]
            self.gigabytes = 6.2 + 0.021 * streams
            if sum(held) + self.gigabytes > 16:
                raise RefusedError("cuda:0 has memory for 100 blocks")
            held.append(self.gigabytes)

        def seconds(self, work):
            return 1.0

        def close(self):
            held.remove(self.gigabytes)

    monkeypatch.setattr(gpu_parts, "Worker", Engine)
    monkeypatch.setattr(gpu_parts, "measure_ceilings", lambda *_: Ceilings(3e11, {"float32": 1e13}, of_cpu=False))
    overrides = ["model=qwen3_tts_1_7b", "model.dtype=float32"]
    assert gpu_parts.speed(
        argparse.Namespace(overrides=overrides, streams=[1, 64, 512], frames=63), torch.device("cpu")
    )
    lines = capsys.readouterr().out.splitlines()
    assert "512 streams do not fit in memory" in lines
    for start in "256 at once: omnirun", "256 at once: eager", "1 at once: fused products", "first audio: eager":
        assert any(line.startswith(start) for line in lines)


def test_a_worker_passes_on_why_its_engine_was_refused():
    with pytest.raises(RefusedError, match="MiB"):
        Worker(Side("ours", {"runner": "ar_mtp", "overrides": ["compile=eager", "scheduler.max_batch=100000000"]}))


@pytest.mark.slow
@pytest.mark.parametrize(("part", "last"), [("parity", "frames alike"), ("graphs", "100%"), ("speed", "x eager")])
def test_each_part_runs_on_the_cpu(part, last):
    arguments = part, "device=cpu", "compile=eager", "--frames", "3", "--streams", "1", "2"
    command = [sys.executable, "-m", "benchmarks.helpers.gpu_parts", *arguments]
    run = subprocess.run(command, cwd=gpu.ROOT, capture_output=True)
    assert run.returncode == 0, run.stderr[-3000:]
    assert last in run.stdout.decode().splitlines()[-1]
