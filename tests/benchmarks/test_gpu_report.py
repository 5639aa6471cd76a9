"""benchmarks/reports/gpu.py, which has to work on the rare machine that cannot be tried twice."""

import os
import subprocess
import sys

import pytest

from benchmarks.reports import gpu


def test_the_report_goes_on_past_a_failing_and_a_hanging_part(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "_GRACE_S", 0.1)
    hang = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print('so far'); time.sleep(3600)"
    plan = [(0.01, {"a": ["-c", "1 / 0"], "b": ["-u", "-c", hang]}), (1, {"c": ["-c", "print('a figure')"]})]
    report = tmp_path / "report.txt"
    assert not gpu.run_all(plan, dict(os.environ), 300, report)
    _, a, b, c = report.read_text().split("== ")
    assert (a[:9], b[:14], c[:5]) == ("a: FAILED", "b: OUT OF TIME", "c: ok")
    assert ("ZeroDivisionError" in a, "so far" in b, "a figure" in c) == (True, True, True)
    assert gpu.run_all(plan[1:], dict(os.environ), 300, report)


@pytest.mark.slow
@pytest.mark.parametrize(("part", "last"), [("parity", "frames alike"), ("graphs", "100%"), ("speed", "x eager")])
def test_each_part_runs_on_the_cpu(part, last):
    arguments = part, "device=cpu", "compile=eager", "--frames", "3", "--streams", "1", "2"
    command = [sys.executable, "-m", "benchmarks.helpers.gpu_parts", *arguments]
    run = subprocess.run(command, cwd=gpu.ROOT, capture_output=True)
    assert run.returncode == 0, run.stderr[-3000:]
    assert last in run.stdout.decode().splitlines()[-1]
