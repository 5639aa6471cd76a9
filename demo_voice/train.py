"""Step 3: trains the talker and its MTP head on fresh random text, as the acoustic model speaks it."""

import argparse
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
import numpy as np
import torch
from attrs.validators import gt, optional

from demo_voice.acoustic import load_acoustic
from demo_voice.batches import Batches
from demo_voice.lexicon import load_words
from demo_voice.muon import Muon
from demo_voice.talker import FILE, Talker

UPDATES, WARM_UP, SAVE_EVERY = 3800, 50, 50
MUON_RATE, ADAM_RATE = 0.012, 3e-3
LENGTHS = {32: 0.04, 64: 0.12, 128: 0.36, 256: 0.34, 512: 0.08, 1024: 0.06}
LOSS_WEIGHTS = {"first": 0.3, "rest": 0.5, "phones": 1.0, "points": 3.0}


@attrs.frozen(kw_only=True)
class TrainConfig:
    updates: int = attrs.field(default=UPDATES, validator=gt(0))  # the length of the learning-rate schedule
    stop_at: int | None = attrs.field(default=None, validator=optional(gt(0)))
    positions: int = 4096  # in one update
    lengths: Mapping[int, float] = LENGTHS  # of an update's sequences, each with its probability
    compile: bool = True


def optimize(
    talker: Talker, batches: Batches, rng: np.random.Generator, config: TrainConfig
) -> Iterator[dict[str, float]]:
    """Yields each update's losses. Muon moves the layers' matrices, and AdamW the rest."""
    matrices = {name: p for name, p in talker.named_parameters() if ".layers." in name and p.ndim == 2}
    others = [p for name, p in talker.named_parameters() if name not in matrices]
    muon, adam = Muon(list(matrices.values())), torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.01)
    for done in range(config.updates)[: config.stop_at]:
        length = int(rng.choice(list(config.lengths), p=list(config.lengths.values())))
        losses = talker.losses(batches.draw(config.positions // length, length))
        talker.zero_grad()
        torch.stack([LOSS_WEIGHTS[name] * loss for name, loss in losses.items()]).sum().backward()
        torch.nn.utils.clip_grad_norm_(talker.parameters(), 2.0)
        share = min((done + 1) / WARM_UP, 1, (config.updates - done) / (0.7 * config.updates))
        muon.step(share * MUON_RATE)
        adam.param_groups[0]["lr"] = share * ADAM_RATE
        adam.step()
        yield {name: loss.item() for name, loss in losses.items()}


def train(work: Path, config: TrainConfig) -> list[dict[str, float]]:
    """Saves the talker in `work` as it goes, and returns each update's losses."""
    torch.manual_seed(0)
    acoustic, codec = load_acoustic(work)
    talker, rng = Talker(codec, len(acoustic.index)), np.random.default_rng(3)
    if config.compile:
        for layer in talker.model.layers:
            layer.compile(dynamic=True)
    batches, start = Batches(load_words(work), acoustic, codec, rng), time.monotonic()
    history: list[dict[str, float]] = []

    def save() -> None:
        torch.save(talker.state_dict(), work / FILE)
        means = (f"{name} {np.mean([losses[name] for losses in history[-SAVE_EVERY:]]):.3f}" for name in LOSS_WEIGHTS)
        print(f"update {len(history)} at {time.monotonic() - start:.0f} s: {', '.join(means)}", flush=True)

    for losses in optimize(talker, batches, rng, config):
        history.append(losses)
        if len(history) % SAVE_EVERY == 0:
            save()
    if len(history) % SAVE_EVERY:
        save()
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder of steps 1 and 2")
    parser.add_argument("--updates", type=int, default=UPDATES, help="the length of the learning-rate schedule")
    parser.add_argument("--stop-at", type=int, help="end after this many of them")
    parser.add_argument("--eager", action="store_true", help="do not compile the layers")
    args = parser.parse_args()
    train(args.work, TrainConfig(updates=args.updates, stop_at=args.stop_at, compile=not args.eager))


if __name__ == "__main__":
    main()
