"""A talker's codec alone, through omnirun's public names. It makes up the codes, and reads nothing from the prompts."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.helpers.sides import Generate
from omnirun.models import CodecBatch
from omnirun.testing import Harness

CHUNK = 8  # frames in a call, as in a stream that is under way


def load(overrides: list[str], recording: str) -> Generate:
    """It saves the audio of some fixed codes in the file `recording`, so that two codecs can be compared."""
    harness = Harness("ar_mtp", *overrides)
    codec = harness.context.model.speech.codec
    state = codec.new_state(harness.context.num_slots, CHUNK)
    decode = harness.synchronized(codec.decode)

    def chunks(streams: int, frames: int) -> Iterator[torch.Tensor]:
        """Each is [streams, samples]."""
        rng = torch.Generator().manual_seed(0)
        slots = torch.arange(streams)
        for start in range(0, frames, CHUNK):
            codes = torch.randint(2048, (streams, CHUNK, 16), generator=rng)
            yield decode(CodecBatch(codes, slots, torch.full_like(slots, start), seeds=slots), state)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        samples = sum(chunk.shape[1] for chunk in chunks(len(prompts), count))
        return [samples // 1920] * len(prompts)

    np.save(recording, np.concatenate([chunk[0].tolist() for chunk in chunks(1, 3 * CHUNK)]))
    return generate
