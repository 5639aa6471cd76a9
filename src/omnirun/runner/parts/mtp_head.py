"""Completes a frame: from codebook zero and the talker's hidden state, one short pass for each other codebook."""

import functools
import itertools
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.models.layers.decoder import Groups, LayerCache, Stack, Tables, run_stack
from omnirun.models.loading.backend import Rows
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.parts.sampler import DRAWS_PER_POSITION, DrawConfig, DrawState

PerRequest = Annotated[Tensor, "requests"]


class CodePredictorHead:
    Config = DrawConfig

    def __init__(self, config: DrawConfig, context: RunnerContext) -> None:
        if context.model.speech is None:
            raise ValueError("an MTP head needs a speech model")
        self._config, self._predictor = config, context.model.speech.predictor
        backend, codebooks = context.backend, len(self._predictor.embeddings)
        self._state = DrawState.new(context)
        # A frame's passes are one sequence in one block, and the next frame overwrites it.
        self._cache = tuple(itertools.chain(*self._predictor.decoder.new_cache(context.num_slots, codebooks)))
        self._tables = torch.arange(context.num_slots, device=backend.device)[:, None]
        self._rows = torch.arange(context.max_batch, device=backend.device)
        self._places = [torch.full_like(self._rows, book) for book in range(codebooks)]
        # The first pass reads the hidden state too, as the row before each request's codebook zero.
        self._places[1] = torch.arange(2 * context.max_batch, device=backend.device) % 2
        self._second_rows = 2 * self._rows + 1
        self._draw = backend.kernels.draw(self._predictor.heads[0].outputs)
        self._run_pass = backend.compile(_run_pass)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        vocab = self._predictor.heads[0].outputs
        self._state.set(slot, request.sampling.mtp, request.sampling.seed, vocab, self._config)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        predictor, batch = self._predictor, len(slots)
        groups, rows = _groups(batch, len(self._places)), self._rows[:batch]
        x = torch.stack([hidden, predictor.embeddings[0][first]], 1).flatten(0, 1)
        opening = slots.repeat_interleave(2), self._places[1][: 2 * batch], self._second_rows[:batch]
        codes, shared = [first], (predictor.projection, predictor.decoder.stack, self._cache, self._state, self._draw)
        for book, head in enumerate(predictor.heads, start=1):
            layout = opening if book == 1 else (slots, self._places[book][:batch], rows)
            own = x, *layout, positions, self._tables, groups[book], head, predictor.embeddings[book], *shared
            code, x = self._run_pass(*own)
            codes.append(code)
        return torch.stack(codes, 1)


@functools.cache
def _groups(batch: int, codebooks: int) -> tuple[Tensor, ...]:
    return torch.tensor([[[batch, 1 + (book == 1), book + 1]] for book in range(codebooks)], device="cpu").unbind()


def _run_pass(
    x: Rows,
    slots: Rows,
    places: Rows,
    last_rows: PerRequest,
    positions: PerRequest,
    tables: Tables,
    groups: Groups,
    head: Linear,
    embeddings: Tensor,
    projection: Linear | None,
    stack: Stack,
    cache: tuple[LayerCache, ...],
    state: DrawState,
    draw: Callable[..., Tensor],
) -> tuple[Tensor, Tensor]:
    """One codebook's codes, and their embeddings."""
    x = x.to(stack.final_norm.dtype)
    x = run_stack(x if projection is None else linear(x, projection), tables, slots, places, groups, stack, cache)[-1]
    slots, counters = slots[last_rows], positions * DRAWS_PER_POSITION + places[last_rows]
    code = draw(linear(x[last_rows], head).float(), state.knobs[slots], state.seeds[slots], counters)
    return code, embeddings[code]
