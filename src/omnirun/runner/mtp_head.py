"""Completes a frame: from codebook zero and the talker's hidden state, one short pass for each other codebook."""

from collections.abc import Callable

import torch
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.models.backend import Rows
from omnirun.models.decoder import Placement
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.protocols import RunnerContext
from omnirun.runner.sampler import DRAWS_PER_POSITION, DrawConfig, DrawState


class CodePredictorHead:
    Config = DrawConfig

    def __init__(self, config: DrawConfig, context: RunnerContext) -> None:
        if context.model.speech is None:
            raise ValueError("an MTP head needs a speech model")
        self._config, self._predictor = config, context.model.speech.predictor
        backend, codebooks = context.backend, len(self._predictor.embeddings)
        self._state = DrawState.new(context)
        # A frame's passes are one sequence in one block, and the next frame overwrites it.
        self._cache = self._predictor.decoder.new_cache(context.num_slots, codebooks)
        self._tables = torch.arange(context.num_slots, device=backend.device)[:, None]
        self._steps = torch.arange(codebooks, device=backend.device)
        self._draw = backend.kernels.draw
        self._choose = backend.fuse(_choose)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        vocab = self._predictor.heads[0].outputs
        self._state.set(slot, request.sampling.mtp, request.sampling.seed, vocab, self._config)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        predictor, batch = self._predictor, len(slots)
        counters = positions * DRAWS_PER_POSITION + self._steps[:, None]  # [codebooks, batch]
        codes = [first]
        x = torch.stack([hidden, predictor.embeddings[0][first]], 1).flatten(0, 1)
        for book, head in enumerate(predictor.heads, start=1):
            rows = 2 if book == 1 else 1  # the first pass reads the hidden state too
            placement = Placement(
                self._tables,
                slots.repeat_interleave(2) if book == 1 else slots,
                self._steps[book + 1 - rows : book + 1].repeat(batch),
                torch.tensor([[batch, rows, book + 1]], device="cpu"),
            )
            x = x if predictor.projection is None else linear(x, predictor.projection)
            x = predictor.decoder(x, self._cache, placement)[-1]
            if book == 1:
                x = x[1::2].clone(memory_format=torch.contiguous_format)
            code, x = self._choose(x, head, predictor.embeddings[book], self._state, slots, counters[book], self._draw)
            codes.append(code)
        return torch.stack(codes, 1)


def _choose(
    x: Rows, head: Linear, table: Tensor, state: DrawState, slots: Rows, counters: Rows, draw: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    code = draw(linear(x, head).float(), state.knobs[slots], state.seeds[slots], counters)
    return code, table[code]
