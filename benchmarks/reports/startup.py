"""Whole commands, timed in turns with `python -c "import torch"`.

It works in a cache of its own, which it fills first. A figure is the median over rounds of a command's time over the
mean of the two imports on either side of it.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from benchmarks.helpers.alternate import Side, Work, ratio, started
from benchmarks.helpers.paths import ROOT
from benchmarks.helpers.tables import print_table
from omnirun.config.compose import compose
from omnirun.engine.startup.config import EngineConfig
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.weights import RandomWeights
from omnirun.models.registry import load_model

Figure = tuple[str, float, float, float]  # a name, seconds, a ratio, and the most that the ratio may be

DEMO_VOICE = ROOT / "src" / "omnirun" / "voices" / "demo"


def seconds(*arguments: str) -> float:
    began = time.perf_counter()
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return time.perf_counter() - began


def against_import(name: str, measure: Callable[[], float], rounds: int, target: float) -> Figure:
    imports, times = [seconds("-c", "import torch")], []
    for _ in range(rounds):
        times.append(measure())
        imports.append(seconds("-c", "import torch"))
    around = [statistics.mean(imports[number : number + 2]) for number in range(rounds)]
    return name, statistics.median(times), ratio(times, around), target


def warm_start(*overrides: str) -> Callable[[], float]:
    """Fills the cache, and gives a function that times the command less its job."""
    seconds("-m", "omnirun", *overrides, "task=warm_up")

    def measure() -> float:
        with tempfile.TemporaryDirectory() as output:
            whole = seconds("-m", "omnirun", *overrides, f"output={output}")
            metrics = json.loads(Path(output, "metrics.json").read_text())
        assert (metrics["compile"], metrics["recompiles"]) == ("inductor", 0)
        return whole - metrics["wall_s"]

    return measure


def first_wav() -> float:
    """Until the file is there. The background build is left to finish, so that it disturbs no later timing."""
    with tempfile.TemporaryDirectory() as folder:
        wav, log = Path(folder, "out", "0.wav"), Path(folder, "cache", "background.log")
        command = [sys.executable, "-m", "omnirun", "+runner=ar_mtp", f"output={wav.parent}"]
        began = time.perf_counter()
        environment = os.environ | {"OMNIRUN_CACHE": str(log.parent)}
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
            while not wav.exists():
                assert process.poll() is None or wav.exists(), "the command ended without a WAV file"
                time.sleep(0.01)
            elapsed = time.perf_counter() - began
        while log.exists():
            assert time.perf_counter() - began < 600, log.read_text()
            time.sleep(0.5)
        time.sleep(2)  # it has yet to exit
        return elapsed


def cold_warm_up() -> float:
    shutil.rmtree(os.environ["OMNIRUN_CACHE"], ignore_errors=True)
    return seconds("-m", "omnirun", "+runner=ar_mtp", "task=warm_up")


def save_random_checkpoint(preset: str, folder: Path) -> None:
    """A talker's random weights as files, in the published dtypes, with the demo voice's tokenizer."""
    config = EngineConfig.from_tree(compose(["+runner=ar_mtp", f"model={preset}", "model.weights=random"])).model
    taken: dict[RandomWeights, dict[str, torch.Tensor]] = {}
    take = RandomWeights.take

    def record(weights: RandomWeights, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return taken.setdefault(weights, {}).setdefault(name, take(weights, name, shape))

    with mock.patch.object(RandomWeights, "take", record):
        load_model(config, Backend(device=torch.device("meta"), dtype=torch.float32), has_mtp_head=True)
    talker, codec = taken.values()
    (folder / "speech_tokenizer").mkdir(parents=True)
    save_file(talker, folder / "model.safetensors")
    save_file({name: x.float() for name, x in codec.items()}, folder / "speech_tokenizer" / "model.safetensors")
    for stem in "config", "speech_tokenizer/config":
        (folder / f"{stem}.json").write_text(json.dumps(config.dims[stem]))
    for name in "vocab.json", "merges.txt", "tokenizer_config.json":
        shutil.copyfile(DEMO_VOICE / name, folder / name)


def beside_a_spinner(name: str, overrides: list[str], work: Work, rounds: int) -> Figure:
    quiet, busy = [], []
    with started({"ours": Side("ours", {"runner": "ar_mtp", "overrides": overrides})}) as sides:
        for _ in range(rounds):
            sides["ours"].seconds(work)  # it takes back the core that it gave up in the last round
            quiet.append(sides["ours"].seconds(work))
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
                try:
                    busy.append(sides["ours"].seconds(work))
                finally:
                    spinner.kill()
    return f"{name} beside a spinning process", statistics.median(busy), ratio(busy, quiet), 2.3


def figures(parts: list[str], rounds: int, checkpoint: Path) -> Iterator[Figure]:
    large = [f"model.path={checkpoint}", "model.quantize=int8", "request.max_tokens=4"]
    if "cold" in parts:
        yield against_import("empty cache: the default job's WAV", first_wav, 1, 4.5)
        yield against_import("empty cache: `task=warm_up`", cold_warm_up, 1, 30)
    if {"warm", "busy"} & {*parts} and not checkpoint.exists():
        save_random_checkpoint("qwen3_tts_0_6b", checkpoint)
    if "warm" in parts:
        yield against_import("`--help`", lambda: seconds("-m", "omnirun", "--help"), rounds, 0.3)
        yield against_import("warm: `+runner=ar_mtp`", warm_start("+runner=ar_mtp"), rounds, 2)
        yield against_import("warm: `+runner=ar`", warm_start("+runner=ar", "request.max_tokens=16"), rounds, 3)
        yield against_import("warm: 0.6B on disk, int8", warm_start("+runner=ar_mtp", *large), rounds, 4)
    if "busy" in parts:
        yield beside_a_spinner("the demo voice", [], Work(1, 45, 53), rounds)
        yield beside_a_spinner("0.6B in int8", large, Work(1, 24, 25), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["cold", "warm", "busy"], default=["cold", "warm", "busy"])
    parser.add_argument("--rounds", type=int, default=5, help="for all but the empty cache, which is timed once")
    parser.add_argument("--checkpoint", type=Path, help="a 0.6B talker's folder; by default, one of random weights")
    parser.add_argument("--check", action="store_true", help="exit with status 1 if a command misses its target")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # as in an ordinary install
        os.environ["OMNIRUN_CACHE"] = str(Path(scratch, "cache"))
        found = list(figures(args.only, args.rounds, args.checkpoint or Path(scratch, "model")))
    rows = (
        (name, f"{taken:.2f} s", f"{times:.2f}x", f"{target}x, missed" if times > target else f"{target}x")
        for name, taken, times, target in found
    )
    print_table(["command", "time", "ratio", "target"], rows)
    if args.check and any(times > target for _, _, times, target in found):
        sys.exit(1)


if __name__ == "__main__":
    main()
