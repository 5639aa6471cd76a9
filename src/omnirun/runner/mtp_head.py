"""Completes a frame: from codebook zero and the talker's hidden state, one short pass for each other codebook."""

import itertools
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.models.backend import Rows
from omnirun.models.decoder import Groups, LayerCache, Stack, Tables, run_stack
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.protocols import RunnerContext
from omnirun.runner.sampler import DRAWS_PER_POSITION, DrawConfig, DrawState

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
        self._books = torch.arange(codebooks, device=backend.device)
        self._draw = backend.kernels.draw
        self._run_pass = backend.fuse(_run_pass)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        vocab = self._predictor.heads[0].outputs
        self._state.set(slot, request.sampling.mtp, request.sampling.seed, vocab, self._config)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        predictor, batch, books = self._predictor, len(slots), self._books
        counters = (positions * DRAWS_PER_POSITION + books[:, None]).unbind()
        places, rows = books[:, None].repeat(1, batch).unbind(), torch.arange(batch, device=slots.device)
        groups = torch.tensor(
            [[[batch, 1 + (book == 1), book + 1]] for book in range(len(books))], device="cpu"
        ).unbind()
        # The first pass reads the hidden state too, as the row before each request's codebook zero.
        x = torch.stack([hidden, predictor.embeddings[0][first]], 1).flatten(0, 1)
        opening = slots.repeat_interleave(2), books[:2].repeat(batch), 2 * rows + 1
        codes, shared = [first], (predictor.projection, predictor.decoder.stack, self._cache, self._state, self._draw)
        for book, head in enumerate(predictor.heads, start=1):
            layout = opening if book == 1 else (slots, places[book], rows)
            own = x, *layout, counters[book], self._tables, groups[book], head, predictor.embeddings[book], *shared
            code, x = self._run_pass(*own)
            codes.append(code)
        return torch.stack(codes, 1)


def _run_pass(
    x: Rows,
    slots: Rows,
    places: Rows,
    last_rows: PerRequest,
    counters: PerRequest,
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
    x = run_stack(x if projection is None else linear(x, projection), tables, slots, places, groups, stack, cache)[-1]
    slots = slots[last_rows]
    code = draw(linear(x[last_rows], head).float(), state.knobs[slots], state.seeds[slots], counters)
    return code, embeddings[code]
