"""Benchmarks a git ref and the working tree in turns. Exits with 1 if the working tree is slower past the limit."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.helpers.alternate import Side, Work, alternate, ratio, started
from benchmarks.helpers.paths import ROOT

# A runner, its overrides, and the work: short, so that there can be many rounds.
CASES = {
    "text": ("ar", ["model.weights=random"], [Work(1, 16, 32), Work(8, 32, 8)]),
    "speech": ("ar_mtp", ["model=qwen3_tts_0_6b", "model.weights=random"], [Work(1, 16, 7)]),
    "demo": ("ar_mtp", [], [Work(4, 16, 23)]),
}


def side(tree: Path, runner: str, overrides: list[str]) -> Side:
    source = str(tree / "src")
    return Side(
        "ours", {"runner": runner, "overrides": overrides, "source": source}, environment={"PYTHONPATH": source}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref")
    parser.add_argument("overrides", nargs="*", help="for both sides, such as model.dtype=float32")
    parser.add_argument("--limit", type=float, default=1.15, help="on the ratio of times (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=CASES)
    args = parser.parse_intermixed_args()

    slower = False
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(["git", "archive", args.ref, "src", "conf"], cwd=ROOT, stdout=subprocess.PIPE)
        if archive.returncode:
            parser.error(f"git cannot read '{args.ref}'")
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        for name in [args.only] if args.only else CASES:
            runner, overrides, works = CASES[name]
            trees = {"ref": Path(old), "tree": ROOT}
            with started({key: side(tree, runner, overrides + args.overrides) for key, tree in trees.items()}) as both:
                for work in works:
                    times = alternate(both, work, args.rounds)
                    change = ratio(times["tree"], times["ref"])
                    slower |= change > args.limit
                    before, after = (1e3 * statistics.median(times[key]) for key in trees)
                    verdict = "TOO SLOW" if change > args.limit else "ok"
                    print(
                        f"{name} {work}: {before:.0f} ms, now {after:.0f} ms; ratio {change:.2f} {verdict}", flush=True
                    )
    return int(slower)


if __name__ == "__main__":
    sys.exit(main())
