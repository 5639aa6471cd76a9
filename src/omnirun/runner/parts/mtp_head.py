"""Completes a frame: from codebook zero and the talker's hidden state, one short pass for each other codebook."""

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.kernels import CodeShape, DrawCode
from omnirun.kernels.draw import DRAWS_PER_POSITION
from omnirun.kernels.linear import Linear, linear
from omnirun.models.layers.backbone import LayerCache
from omnirun.models.layers.decoder import Groups, Stack, Tables, run_stack
from omnirun.models.layers.fused import FusedStack
from omnirun.models.loading.backend import Rows
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.parts.sampler import DrawConfig, DrawState

PerRequest = Annotated[Tensor, "requests"]


class _Pass(NamedTuple):
    """What the pass that draws one codebook needs for any batch. A compiled call checks such a tuple only once."""

    projection: Linear | None  # None if the pass's input is projected already
    stack: Stack | FusedStack
    cache: tuple[LayerCache, ...]
    tables: Tables
    head: Linear
    state: DrawState
    draw: Callable[..., Tensor]
    draw_code: DrawCode | None
    embeddings: Tensor


class _Layout(NamedTuple):
    """The rows of one pass, for one batch size."""

    positions: Rows  # within the frame
    last_rows: PerRequest
    groups: Groups


class CodePredictorHead:
    """The default MTPHead, which runs the model's MTPWeights.

    A frame is a short sequence of its own: the talker's hidden state at position 0, and codebook `n` at `n + 1`.
    The first pass feeds two positions of each request, and each later pass feeds one.

    Where there is a `draw_code` kernel, as on a GPU, the code embeddings are projected once, at load. A pass then ends
    in one launch, which draws the code and writes the next pass's input. A CPU is better off without those tables.
    """

    Config = DrawConfig

    def __init__(self, config: DrawConfig, context: RunnerContext) -> None:
        speech = context.model.speech
        if speech is None or speech.mtp is None:
            raise ConfigError("this model has no weights for an MTP head. Give your own in runner.mtp_head._target_.")
        weights = speech.mtp
        self._config = config
        self._first_embeddings = weights.embeddings[0]
        self._state = DrawState.new(context)
        self._run_pass = context.backend.compile(_run_pass)

        # Each slot has one block of KV, which the next frame overwrites.
        codebooks = len(weights.embeddings)
        cache = tuple(itertools.chain(*weights.decoder.new_cache(context.num_slots, codebooks)))
        tables = torch.arange(context.num_slots, device=context.device)[:, None]

        decoder = weights.decoder
        vocab = weights.heads[0].outputs
        draw = context.backend.kernels.draw(vocab)
        draw_code = context.backend.kernels.draw_code(CodeShape(vocab, decoder.spec.hidden_size, decoder.dtype))
        self._project = functools.partial(_project, projection=weights.projection, dtype=decoder.dtype)
        projection = weights.projection
        embeddings = weights.embeddings[1:]
        if draw_code is not None:
            projection = None
            embeddings = [self._project(table) for table in embeddings]
        self._passes = [
            _Pass(projection, decoder.stack, cache, tables, head, self._state, draw, draw_code, table)
            for head, table in zip(weights.heads, embeddings, strict=True)
        ]

        # The indices of every pass, for the largest batch. They are made once, and sliced.
        self._rows = torch.arange(context.max_batch, device=context.device)
        self._second_rows = 2 * self._rows + 1
        self._positions = [torch.full_like(self._rows, book) for book in range(codebooks)]
        self._positions[1] = torch.arange(2 * context.max_batch, device=context.device) % 2
        self._layouts: dict[int, list[_Layout]] = {}  # by batch size

    def admit(self, slot: int, request: PreparedRequest) -> None:
        vocab_size = self._passes[0].head.outputs
        self._state.set(slot, request.sampling.mtp, request.sampling.seed, vocab_size, self._config)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """`first` is the sampler's code for each request."""
        batch = len(slots)
        if batch not in self._layouts:
            self._layouts[batch] = [self._layout(batch, book) for book in range(1, len(self._positions))]
        x = torch.stack([hidden, self._first_embeddings[first]], 1).flatten(0, 1)  # [2 * batch, width]
        if self._passes[0].draw_code is not None:
            x = self._project(x)
        row_slots = slots.repeat_interleave(2)
        codes = [first]
        for layout, inputs in zip(self._layouts[batch], self._passes, strict=True):
            code, x = self._run_pass(x, row_slots, positions, layout, inputs)
            row_slots = slots
            codes.append(code)
        return torch.stack(codes, 1)

    def _layout(self, batch: int, book: int) -> _Layout:
        length, last_rows = (2, self._second_rows) if book == 1 else (1, self._rows)
        groups = torch.tensor([[batch, length, book + 1]], device="cpu")
        return _Layout(self._positions[book][: batch * length], last_rows[:batch], groups)


def _project(x: Tensor, projection: Linear | None, dtype: torch.dtype) -> Tensor:
    """From the talker's width and dtype to the decoder's."""
    x = x.to(dtype)
    return x if projection is None else linear(x, projection)


def _run_pass(
    x: Rows, slots: Rows, talker_positions: PerRequest, layout: _Layout, inputs: _Pass
) -> tuple[Tensor, Tensor]:
    """One codebook's codes [requests], and their embeddings [requests, width]."""
    positions, last_rows, groups = layout
    x = _project(x, inputs.projection, inputs.cache[0].keys.dtype)
    x = run_stack(x, inputs.tables, slots, positions, groups, inputs.stack, inputs.cache)[-1]
    if inputs.draw_code is not None:
        logits = linear(x, inputs.head)  # the first pass has rows to spare, which cost less than a launch to drop them
        knobs, seeds = inputs.state
        return inputs.draw_code(logits, last_rows, slots, positions, talker_positions, knobs, seeds, inputs.embeddings)
    logits = linear(x[last_rows], inputs.head).float()
    slots = slots[last_rows]
    counters = talker_positions * DRAWS_PER_POSITION + positions[last_rows]  # they seed the noise
    code = inputs.draw(logits, inputs.state.knobs[slots], inputs.state.seeds[slots], counters)
    return code, inputs.embeddings[code]
