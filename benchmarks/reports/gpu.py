"""Tests and benchmarks the GPU path without a network, within a time limit, and writes a report.

It needs only the standard library, so it can start where omnirun's dependencies are still to be installed.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.helpers.paths import ROOT

TEST_FILES = (
    "tests/kernels/gpu/test_triton.py",
    "tests/kernels/gpu/test_triton_draw.py",
    "tests/kernels/gpu/test_products.py",
    "tests/kernels/test_convolution.py",
    "tests/runner/test_cuda.py",
    "tests/runner/test_cuda_libraries.py",
    "tests/runner/test_layer_inputs.py",
    "tests/models/families/test_speech_parity.py",
    "tests/models/text/test_text_parity.py",
    "tests/engine/test_traffic.py",
)
GRACE_S = 5  # from Ctrl-C, at which pytest prints its failures, to the kill

Parts = dict[str, list[str]]  # by title: the arguments of a Python process


def stages(args: argparse.Namespace) -> list[tuple[float, Parts]]:
    """The parts that run together, after the share of the time by which they must end. Timed parts run alone."""
    small, large = args.models

    def part(name: str, model: str) -> list[str]:
        work = "--frames", str(args.frames), "--streams", *map(str, args.streams)
        return ["-m", "benchmarks.helpers.gpu_parts", name, f"model={model}", *args.overrides, *work]

    tests = ["-m", "pytest", "-q", "--tb=short", "-m", "(triton or replay) and not slow", "-k", "not builds_once"]
    tests += ["--numprocesses", str(min(os.cpu_count() or 1, 8)), *TEST_FILES]
    checks = {
        "machine": part("machine", small),
        "tests": tests,
        f"parity with the CPU, {small}": part("parity", small),
        f"graph against eager, {large}": part("graphs", large),
    }
    speeds = [{f"speed, {model}": part("speed", model)} for model in (large, small)]
    return [(0.55, checks), (0.8, speeds[0]), (1.0, speeds[1])]


def run(title: str, arguments: list[str], environment: dict[str, str], deadline: float) -> tuple[bool, str]:
    """Whether the part passed, and its section of the report. A part that is stopped keeps what it has printed."""
    started, stopped = time.monotonic(), False
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=output, stderr=log, start_new_session=True
        )
        try:
            process.wait(max(deadline - GRACE_S - started, 0))
        except subprocess.TimeoutExpired:
            stopped = True
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        verdict = (
            "OUT OF TIME" if stopped else f"FAILED with status {process.returncode}" if process.returncode else "ok"
        )
        output.seek(0)
        log.seek(0)
        heading = f"== {title}: {verdict}, {time.monotonic() - started:.0f} s"
        return verdict == "ok", f"{heading}\n{output.read()}{log.read()[-6000:]}\n"


def run_all(plan: list[tuple[float, Parts]], environment: dict[str, str], seconds: float, report: Path) -> bool:
    started, passed = time.monotonic(), True
    with report.open("w", encoding="utf-8") as file, ThreadPoolExecutor(max(len(parts) for _, parts in plan)) as pool:
        for share, parts in plan:
            own = {**environment, "OMP_NUM_THREADS": "2"} if len(parts) > 1 else environment
            for future in [pool.submit(run, *part, own, started + share * seconds) for part in parts.items()]:
                ok, section = future.result()
                passed &= ok
                for stream in file, sys.stdout:
                    print(section, end="", file=stream, flush=True)
    return passed


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every engine; device=cpu rehearses")
    parser.add_argument("--wheels", type=Path, help="a folder from gather_wheels.sh, to install for this run alone")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu"))
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--models", nargs=2, default=["qwen3_tts_0_6b", "qwen3_tts_1_7b"])
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 8, 64, 512])
    parser.add_argument("--frames", type=int, default=63, help="in each stream (default: %(default)s, or 5 s)")
    args = parser.parse_intermixed_args()
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        if args.wheels:
            install = "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site
            subprocess.run([sys.executable, *install, *args.wheels.glob("*.whl")], check=True)
        paths = os.pathsep.join(filter(None, [str(ROOT / "src"), site, os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        left = 60 * args.minutes - (time.monotonic() - started)
        passed = run_all(stages(args), environment, left, report := args.output / "report.txt")
    print(f"Wrote {report}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
