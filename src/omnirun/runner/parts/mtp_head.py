"""Completes a frame: from codebook zero and the talker's hidden state, one short pass for each other codebook."""

import functools
import itertools
from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels.linear import Linear, linear
from omnirun.models.layers.decoder import Groups, LayerCache, Stack, Tables, run_stack
from omnirun.models.layers.fused import FusedStack
from omnirun.models.loading.backend import Rows
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.parts.sampler import DRAWS_PER_POSITION, DrawConfig, DrawState

PerRequest = Annotated[Tensor, "requests"]


class CodePredictorHead:
    """The default MTPHead, which runs the model's MTPWeights.

    A frame is a short sequence of its own: the talker's hidden state at position 0, and codebook `n` at `n + 1`.
    The first pass feeds two positions of each request, and each later pass feeds one.
    """

    Config = DrawConfig

    def __init__(self, config: DrawConfig, context: RunnerContext) -> None:
        speech = context.model.speech
        if speech is None or speech.mtp is None:
            raise ConfigError("this model has no weights for an MTP head. Give your own in runner.mtp_head._target_.")
        self._config = config
        self._weights = speech.mtp
        self._state = DrawState.new(context)
        self._draw = context.backend.kernels.draw(speech.mtp.heads[0].outputs)
        self._run_pass = context.backend.compile(_run_pass)

        # Each slot has one block of KV, which the next frame overwrites.
        codebooks = len(speech.mtp.embeddings)
        self._cache = tuple(itertools.chain(*speech.mtp.decoder.new_cache(context.num_slots, codebooks)))
        self._tables = torch.arange(context.num_slots, device=context.device)[:, None]

        # The indices of every pass, for the largest batch. They are made once, and sliced.
        self._rows = torch.arange(context.max_batch, device=context.device)
        self._second_rows = 2 * self._rows + 1
        self._frame_positions = [torch.full_like(self._rows, book) for book in range(codebooks)]
        self._frame_positions[1] = torch.arange(2 * context.max_batch, device=context.device) % 2

    def admit(self, slot: int, request: PreparedRequest) -> None:
        vocab_size = self._weights.heads[0].outputs
        self._state.set(slot, request.sampling.mtp, request.sampling.seed, vocab_size, self._config)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """`first` is the sampler's code for each request."""
        weights = self._weights
        batch = len(slots)
        groups = _groups(batch, len(self._frame_positions))
        rows = self._rows[:batch]
        x = torch.stack([hidden, weights.embeddings[0][first]], 1).flatten(0, 1)  # [2 * batch, width]
        codes = [first]
        for book, head in enumerate(weights.heads, start=1):
            code, x = self._run_pass(
                x,
                slots.repeat_interleave(2) if book == 1 else slots,
                self._frame_positions[book][: x.shape[0]],
                self._second_rows[:batch] if book == 1 else rows,
                positions,
                self._tables,
                groups[book],
                head,
                weights.embeddings[book],
                weights.projection,
                weights.decoder.stack,
                self._cache,
                self._state,
                self._draw,
            )
            codes.append(code)
        return torch.stack(codes, 1)


@functools.cache
def _groups(batch: int, codebooks: int) -> tuple[Tensor, ...]:
    """The attention groups of the pass that draws each codebook."""
    groups = [[[batch, 2 if book == 1 else 1, book + 1]] for book in range(codebooks)]
    return torch.tensor(groups, device="cpu").unbind()


def _run_pass(
    x: Rows,
    slots: Rows,
    frame_positions: Rows,
    last_rows: PerRequest,
    talker_positions: PerRequest,
    tables: Tables,
    groups: Groups,
    head: Linear,
    embeddings: Tensor,
    projection: Linear | None,
    stack: Stack | FusedStack,
    cache: tuple[LayerCache, ...],
    state: DrawState,
    draw: Callable[..., Tensor],
) -> tuple[Tensor, Tensor]:
    """One codebook's codes [requests], and their embeddings [requests, width]."""
    x = x.to(cache[0].keys.dtype)
    if projection is not None:
        x = linear(x, projection)
    x = run_stack(x, tables, slots, frame_positions, groups, stack, cache)[-1]
    slots = slots[last_rows]
    counters = talker_positions * DRAWS_PER_POSITION + frame_positions[last_rows]  # they seed the noise
    code = draw(linear(x[last_rows], head).float(), state.knobs[slots], state.seeds[slots], counters)
    return code, embeddings[code]
