"""Step 2: fits the acoustic model to the recordings, and the codec to what that model renders."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from demo_voice.acoustic import Acoustic, save_acoustic
from demo_voice.bands import BANDS, STEPS
from demo_voice.codec import Codec, compress, expand
from demo_voice.recordings import Recordings

UPDATES, REALIGNMENTS = 5000, 10
SPANS, SPAN = 8, 128  # an update's runs of frames, and the length of each
HELD_OUT, CODEC_FRAMES = 4000, 60_000  # frames, at most
SLACK, CHUNK = 4, 1000  # steps: the furthest that realignment moves one, and how many it takes at a time


@torch.no_grad()
def realign(levels: Tensor, predicted: Tensor) -> Tensor:
    """Warps the teacher's steps onto the prediction. Its durations are rough, and averaging over them blurs."""
    source, target = levels.view(-1, BANDS), predicted.view(-1, BANDS)
    shifts = torch.arange(-SLACK, SLACK + 1)
    costs = torch.stack([(source.roll(-shift, 0) - target).square().mean(1) for shift in shifts.tolist()], 1)
    change = (shifts[:, None] - shifts).abs()
    moves = torch.where(change <= 1, 0.03 * change, torch.inf)  # a step may be repeated or skipped
    # Viterbi over the shifts, for all chunks at once: `total` and each origin are [chunks, shifts].
    total, origins = torch.zeros(len(source) // CHUNK, len(shifts)), []
    for cost in costs.view(-1, CHUNK, len(shifts)).unbind(1):
        total, origin = (total[:, None] + moves).min(2)
        total += cost + 0.003 * shifts.square()
        origins.append(origin)
    path = [total.argmin(1, keepdim=True)]
    for origin in origins[:0:-1]:
        path.append(origin.gather(1, path[-1]))
    chosen = torch.arange(len(source)) + shifts[torch.cat(path[::-1], 1).flatten()]
    return source[chosen % len(source)].view_as(levels)


def optimize(model: Acoustic, ids: Tensor, heard: Tensor, updates: int) -> None:
    """`ids` is [frames, STEPS], and `heard` the teacher's levels [frames, STEPS * BANDS]."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    warm_up = max(0.05, 2 / updates)  # OneCycleLR divides by zero if it lasts one update
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=updates, pct_start=warm_up)
    levels, held = heard, min(HELD_OUT, len(ids) // 10)
    for update in range(1, updates + 1):
        frames = (torch.randint(held, len(ids) - SPAN, (SPANS, 1)) + torch.arange(SPAN)).flatten()
        loss = F.mse_loss(model(ids[frames]), levels[frames])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if update % (updates // REALIGNMENTS) == 0:
            with torch.no_grad():
                levels = realign(heard, model(ids))
                held_loss = F.mse_loss(model(ids[:held]), levels[:held])
            print(f"update {update}: loss {loss.item():.3f}, held out {held_loss.item():.3f}", flush=True)


def fit(work: Path, updates: int) -> None:
    torch.manual_seed(0)
    recordings = Recordings.load(work)
    if updates < REALIGNMENTS:
        raise ValueError(f"{updates} updates are too few. Use at least {REALIGNMENTS}.")
    if (steps := len(recordings.phones) // CHUNK * CHUNK) < 2 * CHUNK:
        raise ValueError(f"the recordings have fewer than {2 * CHUNK // STEPS} frames. Record more.")
    phones, amplitudes = recordings.phones[:steps], torch.from_numpy(recordings.amplitudes)
    model = Acoustic(sorted(set(phones)), amplitudes[::8].quantile(0.99, dim=0) / expand(torch.tensor(4.0)))
    ids = model.ids(phones)
    optimize(model, ids, compress(amplitudes[:steps] / model.gain).view(-1, STEPS * BANDS), updates)
    with torch.no_grad():
        save_acoustic(work, model, Codec.fit(model.render(ids[:CODEC_FRAMES])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder of step 1")
    parser.add_argument("--updates", type=int, default=UPDATES)
    args = parser.parse_args()
    fit(args.work, args.updates)


if __name__ == "__main__":
    main()
