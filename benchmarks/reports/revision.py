"""Compares the working tree's speed and memory with those of a git revision, in turns."""

import argparse
import contextlib
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.helpers import ceilings, floors
from benchmarks.helpers.alternate import Side, Work, Worker, alternate, in_turns, ratio, started
from benchmarks.helpers.noise import signal_to_noise_db
from benchmarks.helpers.paths import ROOT
from benchmarks.helpers.tables import print_table
from omnirun.regression.checkout import Checkout, find_commit

TALKER = ["model=qwen3_tts_0_6b", "model.weights=random", "model.quantize=int8"]
# The same codec in float32 and in plain PyTorch. Its talker never runs, so one layer will do.
EXACT_CODEC = [
    *TALKER[:2],
    "model.dtype=float32",
    "compile=eager",
    "compile.cpu_kernels=false",
    "model.dims.config.talker_config.num_hidden_layers=1",
]
GPT2 = ["model.path=openai-community/gpt2", "model.quantize=int8"]
LAST = {"export_positions": "last"}
SIDES = "before", "after"

Row = tuple[str, str, str, str, str]


class Pair(NamedTuple):
    """Starts one side from each of the two sources."""

    before: Path
    after: Path
    overrides: list[str]
    rounds: int

    def side(self, name: str, module: str, overrides: list[str], **settings: str) -> Side:
        own = {"overrides": ["device=cpu", "compile=inductor", *self.overrides, *overrides], **settings}
        return Side(module, own, source=self.before if name == "before" else self.after)

    @contextlib.contextmanager
    def engines(self, runner: str, overrides: list[str]) -> Iterator[dict[str, Worker]]:
        """Each is started twice. The first start fills the cache, and compiling would count towards the peak memory."""
        sides = {name: self.side(name, "ours", overrides, runner=runner) for name in SIDES}
        for side in sides.values():
            Worker(side).close()
        with started(sides) as workers:
            yield workers

    def speed(
        self, title: str, workers: dict[str, Worker], work: Work, figure: Callable[[float], str], floor: str = ""
    ) -> Row:
        warm_up = Work(work.requests, work.input_tokens, min(work.output_tokens, 8))
        before, after = alternate(workers, work, self.rounds, warm_up=warm_up).values()
        figures = [figure(statistics.median(seconds)) for seconds in (before, after)]
        return title, *figures, f"**{ratio(before, after):.2f}x**", floor

    def share(self, title: str, workers: dict[str, Worker], work: Work, baseline: Work) -> Row:
        """On each side, the speed of `work` over that of `baseline`."""
        shares = []
        for worker in workers.values():
            worker.seconds(work)
            runs = {name: functools.partial(worker.seconds, x) for name, x in (("baseline", baseline), ("work", work))}
            shares.append(f"{ratio(*in_turns(runs, self.rounds).values()):.2f}x")
        return title, *shares, "", ""


def memory(title: str, workers: dict[str, Worker]) -> Row:
    return f"{title}, peak memory", *(f"{worker.peak_mb():,} MB" for worker in workers.values()), "", ""


def codec(pair: Pair) -> Iterator[Row]:
    probes = ceilings.Probes()
    with tempfile.TemporaryDirectory() as folder:
        Worker(pair.side("before", "codec", EXACT_CODEC, recording=f"{folder}/exact.npy")).close()
        sides = {name: pair.side(name, "codec", TALKER, recording=f"{folder}/{name}.npy") for name in SIDES}
        with started(sides) as workers:
            for title, work in ("one stream", Work(1, 0, 48)), ("8 streams", Work(8, 0, 16)):
                floor = work.output_tokens / 8 * floors.codec_alone(8 * work.requests, "int16", probes.steady())
                yield pair.speed(f"0.6B int8, codec, {title}", workers, work, work.as_speech, work.as_speech(floor))
        exact = np.load(f"{folder}/exact.npy")
        decibels = [signal_to_noise_db(exact, np.load(f"{folder}/{name}.npy")) for name in SIDES]
    yield "0.6B int8, codec, signal to noise against float32", *(f"{x:.0f} dB" for x in decibels), "", ""


def speech(pair: Pair) -> Iterator[Row]:
    probes = ceilings.Probes()
    with pair.engines("ar_mtp", TALKER) as workers:
        for title, work in ("one stream", Work(1, 24, 50)), ("8 streams", Work(8, 24, 25)):
            floor = floors.speech(work, "int8", "int16", probes.steady())
            yield pair.speed(f"0.6B int8, {title}", workers, work, work.as_speech, work.as_speech(floor))
        yield memory("0.6B int8", workers)


def gpt2(pair: Pair) -> Iterator[Row]:
    work = Work(1, 32, 128)
    with pair.engines("ar", GPT2) as workers:
        yield pair.speed("GPT-2 int8, one stream", workers, work, work.as_text)
        yield memory("GPT-2 int8", workers)


def features(pair: Pair) -> Iterator[Row]:
    with pair.engines("ar", ["runner.drafter.max_tokens=0"]) as workers:
        shallow, last = (Work(32, 64, 0, fields={"export": [name], **LAST}) for name in ("hidden.6", "hidden"))
        yield pair.share("SmolLM2, exporting layer 6 of 30 against the last", workers, shallow, last)
        constrained = Work(32, 16, 64, fields={"regex": r"([a-z]+[ ,.]){200}"})
        yield pair.share("SmolLM2, 32 streams under a regex against none", workers, constrained, Work(32, 16, 64))
        yield memory("SmolLM2", workers)


MEASURES = {measure.__name__: measure for measure in (codec, speech, gpt2, features)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("overrides", nargs="*", help="for every engine")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Checkout(*find_commit(ROOT, args.revision), Path(scratch))
        pair = Pair(checkout.root / "src", ROOT / "src", args.overrides, args.rounds)
        rows = (row for name in args.only for row in MEASURES[name](pair))
        print_table(["work", args.revision, "this tree", "speed", "roofline"], rows)


if __name__ == "__main__":
    main()
