"""The draw that the sampler and the MTP head share, which depends on a request's seed and not on its batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.config.parts import GREEDY_BELOW
from omnirun.kernels.draw import DRAWS_PER_POSITION
from omnirun.models.loading.backend import PerSlot
from omnirun.request.prepared import DrawSettings
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.transfer import write


class DrawState(NamedTuple):
    """Each slot's arguments to the `draw` kernel. An unused slot is greedy."""

    knobs: PerSlot  # [slots, 3]: temperature, top-k and top-p
    seeds: PerSlot  # [slots]


class SeededDraw:
    """Draws a token for each row of scores, with its request's temperature, top-k, top-p and seed.

    The noise depends only on the seed, the position, the codebook and the token id. So a request draws the same in any
    batch and after a preemption, which it would not with torch's generator.
    """

    def __init__(self, context: RunnerContext, vocab_size: int, greedy_below: float = GREEDY_BELOW) -> None:
        self._vocab_size = vocab_size
        self._greedy_below = greedy_below
        self._kernel = context.backend.kernels.draw(vocab_size)
        greedy = torch.tensor([0.0, 1.0, 1.0], dtype=torch.float32, device=context.device)
        self.state = DrawState(
            knobs=greedy.repeat(context.num_slots, 1), seeds=greedy.new_zeros(context.num_slots, dtype=torch.int64)
        )

    def admit(self, slot: int, settings: DrawSettings, seed: int) -> None:
        """Call it from the part's `admit`, with `request.sampling.draw` or `.mtp`, and `request.sampling.seed`."""
        temperature = settings.temperature if settings.temperature >= self._greedy_below else 0.0
        top_k = settings.top_k if 0 < settings.top_k < self._vocab_size else self._vocab_size
        write(self.state.knobs[slot], [temperature, top_k, settings.top_p])
        self.state.seeds[slot].fill_(seed)

    def __call__(self, scores: Tensor, slots: Tensor, positions: Tensor, codebook: int = 0) -> Tensor:
        """Scores [rows, vocab], with each row's slot and position [rows] -> token ids [rows].

        Each draw at one position needs its own `codebook`, which is below 256. The sampler's is 0.
        """
        if scores.shape[1] != self._vocab_size:
            raise ValueError(f"this draw was made for {self._vocab_size} tokens, and got scores for {scores.shape[1]}")
        counters = positions * DRAWS_PER_POSITION + codebook
        return self._kernel(scores.float().contiguous(), self.state.knobs[slots], self.state.seeds[slots], counters)
