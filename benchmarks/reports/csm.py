"""Benchmarks CSM-1B, and its codec Mimi alone, against transformers on the CPU, in turns."""

import argparse
import statistics
from collections.abc import Iterator

import torch

from benchmarks.helpers.alternate import Side, Work, alternate, ratio, started
from omnirun import machine
from omnirun.compose import compose

TALKER = ["model=csm_1b", "model.weights=random"]
NATIVE_DTYPE = str(machine.choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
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


def measure(job: str, rounds: int) -> Iterator[str]:
    peers, ours = csm_sides() if job == "csm" else mimi_sides()
    with started(peers | ours) as workers:
        times = alternate(workers, WORK[job], rounds)
    for name, seconds in times.items():
        line = f"{job:5} {name:24} {WORK[job].as_speech(statistics.median(seconds))}"
        if name in ours:
            line += "".join(f"; {ratio(times[peer], seconds):.2f}x {peer}" for peer in peers)
        yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORK)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"{machine.processor()}, {torch.get_num_threads()} threads", flush=True)
    for job in [args.only] if args.only else WORK:
        for line in measure(job, args.rounds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
