"""What each hop between processes costs, on one machine. A figure is the median of runs taken in turns."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import omnirun
from benchmarks.helpers.paths import SENTENCES_FILE
from benchmarks.helpers.tables import print_table
from omnirun import Request
from omnirun.scale.connector.exchange import Exchange

Row = tuple[str, str, str]  # a hop, and the time without it and with it


def medians(rounds: int, **runs: Callable[[int], float]) -> dict[str, float]:
    times = [{name: run(number) for name, run in runs.items()} for number in range(rounds)]
    return {name: statistics.median(row[name] for row in times) for name in runs}


def milliseconds(run: Callable[[int], object]) -> Callable[[int], float]:
    def timed(number: int) -> float:
        started = time.perf_counter()
        run(number)
        return 1e3 * (time.perf_counter() - started)

    return timed


def wall_s(folder: Path, *command: str, **environment: str) -> float:
    output = f"output={folder / 'out'}", "overwrite=true"
    subprocess.run(
        [sys.executable, "-m", *command, *output], check=True, capture_output=True, env=os.environ | environment
    )
    return json.loads((folder / "out" / "metrics.json").read_text())["wall_s"]


def connector(folder: Path, rounds: int) -> Iterator[Row]:
    roles = {role: [f"connector.role={role}", f"connector.path={folder}"] for role in ("prefill", "decode")}
    engines = {name: omnirun.load("ar", "cache.prefix=false", *keys) for name, keys in {"one": [], **roles}.items()}

    def first_token(engine: omnirun.Engine) -> Callable[[int], float]:
        return milliseconds(lambda number: engine.generate([Request(token_ids=[number + 9] * 512, max_tokens=1)]))

    ms = medians(5 * rounds, **{name: first_token(engine) for name, engine in engines.items()})
    size = next(folder.iterdir()).stat().st_size / 1e6
    apart = f"{ms['prefill']:.0f} ms to prefill and send, then {ms['decode']:.0f} ms to receive and decode"
    yield f"KV of 512 SmolLM2 tokens ({size:.0f} MB): time to the first token", f"{ms['one']:.0f} ms", apart
    exchange, window = Exchange(folder, 2**30, {}), {"embeddings": torch.randn(104, 2048).bfloat16()}
    ms = medians(
        5 * rounds,
        send=milliseconds(lambda number: exchange.send(bytes([number]), window)),
        receive=milliseconds(lambda number: exchange.receive(bytes([number]))),
    )
    yield (
        "8 s of encoded audio, at Qwen3-Omni's width",
        "",
        f"{ms['send']:.1f} ms to send, {ms['receive']:.1f} ms to receive",
    )


def ranks(folder: Path, rounds: int) -> Iterator[Row]:
    """One thread for each process, so that both sides have the same arithmetic."""
    job = "omnirun", "+runner=ar", "task=bench", "bench.input_tokens=1", "bench.output_tokens=100"
    job += ("runner.drafter.max_tokens=0",)  # Only a single rank would draft.
    on_loopback = "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"
    torchrun = "torch.distributed.run", "--nproc-per-node=2", *on_loopback, "-m"
    environment = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    seconds = medians(
        rounds,
        one=lambda _: wall_s(folder, *job, **environment),
        two=lambda _: wall_s(folder, *torchrun, *job, "ranks.count=2", **environment),
    )
    yield (
        "a SmolLM2 step over two ranks of one thread",
        f"{10 * seconds['one']:.1f} ms",
        f"{10 * seconds['two']:.1f} ms",
    )


def workers(folder: Path, rounds: int) -> Iterator[Row]:
    (folder / "in.txt").write_text(SENTENCES_FILE.read_text() * 2)
    job = "omnirun", "+runner=ar_mtp", "request.seed=0", f"input={folder / 'in.txt'}"
    runs = {str(count): lambda _, count=count: wall_s(folder, *job, f"ray.workers={count}") for count in range(3)}
    alone, one, two = medians(rounds, **runs).values()
    yield (
        "164 sentences in the demo voice, through Ray",
        f"{alone:.1f} s",
        f"{one:.1f} s on one worker, {two:.1f} s on two",
    )


HOPS = {hop.__name__: hop for hop in (connector, ranks, workers)}


def measure(names: list[str], rounds: int) -> Iterator[Row]:
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            yield from HOPS[name](Path(scratch), rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=HOPS, default=list(HOPS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_table(["hop", "without", "with"], measure(args.only, args.rounds))
