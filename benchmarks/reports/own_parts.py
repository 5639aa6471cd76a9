"""What a user's own parts and layers cost against the stock ones, timed in turns."""

import argparse
import os
import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.helpers.alternate import Side, Work, alternate, ratio, started
from benchmarks.helpers.paths import ROOT
from benchmarks.helpers.tables import print_table
from benchmarks.reports.startup import seconds, warm_start

SAMPLER = "runner.sampler._target_=my_parts.SigmaSampler"
DECODERS = {
    "the stock layer in Python": ["compile.fused_decoder=false"],
    "`GatedLayer`": ["model.layer._target_=gated_layer.GatedLayer"],
}
WORKS = {"1 stream": Work(1, 16, 64), "8 streams": Work(8, 16, 32), "prefill": Work(1, 512, 1)}


def starts(folder: Path, rounds: int) -> Iterator[tuple[str, str, str]]:
    """The sampler is the tutorial's, and the one-pass head is fitted as its example says."""
    [source] = re.findall(
        r"```python\n(# my_parts.py.*?)```", (ROOT / "docs" / "experiments.md").read_text(), re.DOTALL
    )
    (folder / "my_parts.py").write_text(source)
    weights = folder / "head.safetensors"
    seconds(str(ROOT / "examples" / "one_pass_head.py"), str(weights))
    one_pass = "runner.mtp_head._target_=one_pass_head.OnePassHead", f"+runner.mtp_head.weights={weights}"
    parts = {
        "stock": [],
        "`SigmaSampler` and `OnePassHead`": [SAMPLER, *one_pass],
        "`SigmaSampler` and `ShallowHead`": [SAMPLER, "runner.mtp_head._target_=shallow_head.ShallowHead"],
    }
    measures = {name: warm_start("+runner=ar_mtp", "request.max_tokens=8", *keys) for name, keys in parts.items()}
    times: dict[str, list[float]] = {name: [] for name in parts}
    for _ in range(rounds):
        for name, measure in measures.items():
            times[name].append(measure())
    for name, own in times.items():
        yield name, f"{statistics.median(own):.2f} s", f"{ratio(own, times['stock']):.2f}x"


def decoders(weights: str, rounds: int) -> Iterator[list[str]]:
    common = weights, "runner.drafter.max_tokens=0"  # Only the fused decoder would draft by default.
    choices = {"fused": [], **DECODERS}
    sides = {name: Side("ours", {"runner": "ar", "overrides": [*common, *keys]}) for name, keys in choices.items()}
    with started(sides) as workers:
        times = [alternate(workers, work, rounds) for work in WORKS.values()]
    for name in DECODERS:
        yield [name, weights.partition("=")[2], *(f"{ratio(own['fused'], own[name]):.2f}x" for own in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["starts", "decoders"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--weights", nargs="+", default=["model.dtype=float32"], help="such as model.quantize=int8")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYTHONPATH"] = os.pathsep.join([folder, str(ROOT / "examples"), os.environ.get("PYTHONPATH", "")])
        if args.only != "decoders":
            print_table(["parts", "warm start", "against stock"], starts(Path(folder), args.rounds))
        if args.only != "starts":
            rows = (row for weights in args.weights for row in decoders(weights, args.rounds))
            print_table(["layers", "weights", *WORKS], rows)


if __name__ == "__main__":
    main()
