"""Benchmarks Pocket TTS against transformers and the makers' `pocket-tts` package on the CPU, in turns."""

import argparse
import statistics
from collections.abc import Iterator

import torch

from benchmarks.helpers import environments
from benchmarks.helpers.alternate import Side, Work, against_fastest, alternate, started
from benchmarks.helpers.tables import print_table
from omnirun.config.compose import compose
from omnirun.system import machine

TALKER = ["model=pocket_tts", "model.weights=random"]
NATIVE_DTYPE = str(machine.choose_dtype("auto", torch.device("cpu"))).removeprefix("torch.")
WORK = {"first audio": Work(1, 24, 1), "one stream": Work(1, 24, 48), "eight streams": Work(8, 24, 48)}


def sides() -> tuple[dict[str, Side], dict[str, Side]]:
    """The peers' and ours."""
    dims = compose(["+runner=ar_mtp", *TALKER])["model"]["dims"]
    dtypes = dict.fromkeys(("float32", NATIVE_DTYPE))
    peers = {f"transformers {dtype}": Side("hf_pocket", {"dims": dims, "dtype": dtype}) for dtype in dtypes}
    for name, quantize in ("float32", False), ("int8", True):
        settings = {"dims": dims, "quantize": quantize}
        peers[f"pocket-tts {name}"] = Side("makers_pocket", settings, python=environments.pocket_tts())
    ours = {}
    for name, recipe in (NATIVE_DTYPE, "null"), ("int8", "int8"):
        overrides = [*TALKER, f"model.quantize={recipe}", "device=cpu", "compile=inductor"]
        ours[f"omnirun {name}"] = Side("ours", {"runner": "ar_mtp", "overrides": overrides})
    return peers, ours


def measure(rounds: int) -> Iterator[tuple[str, ...]]:
    """Each of our rows is compared with the fastest peer, except that only a quantized one meets a quantized peer."""
    peers, ours = sides()
    with started(ours):  # a first start compiles, and would count the compiler's memory
        pass
    with started(peers | ours) as workers:
        times = [alternate(workers, work, rounds, warm_up=Work(work.requests, 24, 4)) for work in WORK.values()]
        peaks = {name: worker.peak_mb() for name, worker in workers.items()}
    for name, peak in peaks.items():
        rivals = [peer for peer in peers if "int8" in name or "int8" not in peer]
        cells = []
        for work, seconds in zip(WORK.values(), times, strict=True):
            speedup = f" (**{against_fastest(seconds, rivals, name):.2f}x**)" if name in ours else ""
            cells.append(work.as_speech(statistics.median(seconds[name])) + speedup)
        yield name, *cells, f"{peak:,} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    print_table(["engine", *WORK, "peak memory"], measure(parser.parse_args().rounds))


if __name__ == "__main__":
    main()
