"""Benchmarks what researchers do with a language model, against transformers on the CPU, in turns."""

import argparse
import dataclasses
import statistics
from collections.abc import Iterator

from benchmarks.helpers.alternate import Side, Work, against_fastest, alternate, started
from benchmarks.helpers.tables import print_table

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAM = Work(1, 32, 128)
STATES = Work(512, 48, 0, shortest_input=4)
PEER_BATCH_SIZES = 8, 32

Row = tuple[str, str, str, str]


def ours(path: str, *overrides: str, **fields: object) -> Side:
    settings = [f"model.path={path}", "model.dtype=float32", "device=cpu", "runner.drafter.max_tokens=0", *overrides]
    return Side("ours", {"runner": "ar", "overrides": settings, "fields": fields})


def compare(job: str, work: Work, peers: dict[str, Side], sides: dict[str, Side], rounds: int) -> Iterator[Row]:
    with started(peers | sides) as workers:
        times = alternate(workers, work, rounds, warm_up=dataclasses.replace(work, requests=min(work.requests, 64)))
    for name, seconds in times.items():
        rate = work.requests * max(work.output_tokens, 1) / statistics.median(seconds)
        speedup = f"**{against_fastest(times, peers, name):.2f}x**" if name in sides else ""
        yield job, name, f"{rate:.1f} {'tokens' if work.output_tokens else 'prompts'}/s", speedup


def stream(rounds: int) -> Iterator[Row]:
    peers = {"transformers": Side("hf_transformers", {"path": GPT2, "dtype": "float32"})}
    sides = {"omnirun": ours(GPT2), "omnirun int8": ours(GPT2, "model.quantize=int8")}
    yield from compare("GPT-2, one stream", STREAM, peers, sides, rounds)


def states(rounds: int) -> Iterator[Row]:
    for name, path in ("GPT-2", GPT2), ("SmolLM2", SMOLLM2):
        peers = {
            f"transformers, batches of {size}": Side("hf_states", {"path": path, "batch_size": size})
            for size in PEER_BATCH_SIZES
        }
        sides = {"omnirun": ours(path, export=["hidden"], export_positions="last")}
        yield from compare(f"{name}, hidden states", STATES, peers, sides, rounds)


def steering(rounds: int) -> Iterator[Row]:
    for name, path, depth, width in ("GPT-2", GPT2, 12, 768), ("SmolLM2", SMOLLM2, 30, 576):
        sides = {}
        for label, layers in ("one layer", [depth // 2]), ("every layer", list(range(depth))):
            steer = [{"layer": layer, "vector": [0.01] * width} for layer in layers]
            allowed = f"runner.steering.layers=[{','.join(map(str, layers))}]"
            sides[f"steered at {label}"] = ours(path, allowed, steer=steer)
        yield from compare(f"{name}, steering", STREAM, {"unsteered": ours(path)}, sides, rounds)


JOBS = {"stream": (stream, 3), "states": (states, 1), "steering": (steering, 5)}  # each with its number of rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args()
    jobs = [JOBS[name] for name in args.only]
    rows = (row for job, rounds in jobs for row in job(args.rounds or rounds))
    print_table(["work", "engine", "measured", "against the fastest baseline"], rows)


if __name__ == "__main__":
    main()
