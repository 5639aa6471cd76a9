"""Times a patching sweep of GPT-2 against nnsight and TransformerLens, in turns, and an update of SmolLM2's weights."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

import omnirun
from benchmarks.helpers import environments
from benchmarks.helpers.alternate import Side, Work, against_fastest, alternate, started
from benchmarks.helpers.tables import print_table
from benchmarks.reports.research import GPT2, SMOLLM2

SWEEP = Work(2, 16, 0)  # a clean prompt and a corrupted one
PEERS = {"nnsight": environments.NNSIGHT, "TransformerLens": environments.TRANSFORMER_LENS}
LAYERS_IN_A_BATCH = 1, 4
OURS = {"omnirun": [], "omnirun, `cache.block_size=1`": ["cache.block_size=1"]}


def sweep(rounds: int) -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as scratch:

        def settings(library: str, name: object, **own: object) -> dict[str, object]:
            return {"library": library, "saved": f"{scratch}/{library} {name}", "path": GPT2, **own}

        peers = {
            f"{library}, batches of {count * SWEEP.input_tokens}": Side(
                "patching", settings(library, count, layers_in_a_batch=count), environments.with_our_torch(requirement)
            )
            for library, requirement in PEERS.items()
            for count in LAYERS_IN_A_BATCH
        }
        ours = {name: Side("patching", settings("omnirun", name, overrides=own)) for name, own in OURS.items()}
        with started(peers | ours) as workers:
            times = alternate(workers, SWEEP, rounds, warm_up=Work(2, 2, 0))
        first, *others = map(torch.load, Path(scratch).iterdir())
    for logits in others:
        torch.testing.assert_close(logits, first, atol=5e-3, rtol=0)
    for name, seconds in times.items():
        speedup = f"**{against_fastest(times, peers, name):.2f}x**" if name in ours else ""
        yield name, f"{statistics.median(seconds):.2f} s", speedup


def update(rounds: int) -> Iterator[tuple[str, str]]:
    tensors = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).state_dict()
    seconds = []
    with omnirun.load("ar", f"model.path={SMOLLM2}", "model.dtype=float32", "device=cpu") as engine:
        for _ in range(1 + rounds):
            for tensor in tensors.values():
                tensor *= 1.0001
            begun = time.perf_counter()
            engine.update_weights(tensors)
            seconds.append(time.perf_counter() - begun)
    yield "the first, which widens the weights", f"{seconds[0]:.2f} s"
    yield "a later one", f"{statistics.median(seconds[1:]):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sweep", "update"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.only != "update":
        print_table(["patching sweep of GPT-2", "time", "against the fastest peer"], sweep(args.rounds))
    if args.only != "sweep":
        print_table(["update of all SmolLM2-135M's weights", "time"], update(args.rounds))


if __name__ == "__main__":
    main()
