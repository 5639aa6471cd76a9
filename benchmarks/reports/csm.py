"""Benchmarks CSM-1B, and its codec Mimi alone, against transformers on the CPU, in turns."""

import argparse
import statistics
from collections.abc import Iterator

import torch

from benchmarks.helpers.alternate import Side, Work, against_fastest, alternate, started
from benchmarks.helpers.tables import print_table
from omnirun.config.compose import compose
from omnirun.system import machine

TALKER = ["model=csm_1b", "model.weights=random"]
NATIVE_DTYPE = str(machine.choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
MODELS = {"csm": "CSM-1B", "mimi": "Mimi"}
WORK = {"csm": Work(1, 24, 12), "mimi": Work(1, 0, 376)}  # 376 frames are 30 seconds


def csm_sides() -> tuple[dict[str, Side], dict[str, Side]]:
    """The peers' and ours. The checkpoint is published in float32; bfloat16 runs too where the processor has it."""
    dims = compose(["+runner=ar_mtp", *TALKER])["model"]["dims"]
    dtypes = dict.fromkeys(("float32", NATIVE_DTYPE))
    peers = {f"transformers {dtype}": Side("hf_csm", {"dims": dims, "dtype": dtype}) for dtype in dtypes}
    ours = {}
    for recipe in "int8", "int4":
        overrides = [*TALKER, f"model.quantize={recipe}", "device=cpu", "compile=inductor", "scheduler.max_batch=1"]
        ours[f"omnirun {recipe}"] = Side("ours", {"runner": "ar_mtp", "overrides": overrides})
    return peers, ours


def mimi_sides() -> tuple[dict[str, Side], dict[str, Side]]:
    peers = {"transformers, one pass": Side("mimi", {"chunk": None})}
    ours = {f"omnirun, chunks of {chunk}": Side("mimi", {"chunk": chunk}) for chunk in (1, 3, 8)}
    return peers, ours


def measure(job: str, rounds: int) -> Iterator[tuple[str, ...]]:
    peers, ours = csm_sides() if job == "csm" else mimi_sides()
    with started(peers | ours) as workers:
        times = alternate(workers, WORK[job], rounds)
    for name, seconds in times.items():
        speedup = f"**{against_fastest(times, peers, name):.2f}x**" if name in ours else ""
        yield MODELS[job], name, WORK[job].as_speech(statistics.median(seconds)), speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORK)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = (row for job in ([args.only] if args.only else WORK) for row in measure(job, args.rounds))
    print_table(["model", "engine", "measured", "against the fastest peer"], rows)


if __name__ == "__main__":
    main()
