"""Completes a frame: from codebook zero and the talker's hidden state, one short pass for each other codebook."""

from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.config.parts import DrawConfig
from omnirun.errors import ConfigError
from omnirun.kernels import CodeShape
from omnirun.kernels.linear import linear
from omnirun.models.layers.backbone import AttentionMetadata
from omnirun.models.loading.backend import PerSlot
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.sampling.seeded_draw import SeededDraw


class _FrameLayout(NamedTuple):
    """Indices that are made once, since a build would spend a launch on each use of an `arange`."""

    tables: PerSlot  # [slots, 1]: 0, 1, 2... Each slot has one block of KV, which the next frame overwrites.
    positions: tuple[PerSlot, ...]  # for each pass, [slots, 2 or 1]: the positions that it feeds, the same in each row
    codebooks: Tensor  # 0, 1, 2...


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
        decoder = weights.decoder
        codebooks = len(weights.embeddings)
        vocab = weights.heads[0].outputs
        self._decoder = decoder
        self._projection = weights.projection
        self._heads = tuple(weights.heads)
        self._cache = decoder.new_cache(context.num_slots, codebooks)
        fed = [[0, 1], *([book] for book in range(2, codebooks))]
        self._layout = _FrameLayout(
            tables=torch.arange(context.num_slots, device=context.device)[:, None],
            positions=tuple(torch.tensor([own] * context.num_slots, device=context.device) for own in fed),
            codebooks=torch.arange(codebooks, device=context.device),
        )
        self._draw = SeededDraw(context, vocab, config.greedy_below)
        self._draw_code = context.backend.kernels.draw_code(CodeShape(vocab, decoder.spec.hidden_size, decoder.dtype))
        self._first_embeddings = weights.embeddings[0]
        self._embeddings = tuple(weights.embeddings[1:])
        if self._draw_code is not None:
            self._embeddings = tuple(map(self._project, self._embeddings))

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._draw.admit(slot, request.sampling.mtp, request.sampling.seed)

    def __call__(self, hidden: Tensor, first: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """`first` is the sampler's code for each request."""
        batch = len(slots)
        x = self._project(torch.stack([hidden, self._first_embeddings[first]], 1).flatten(0, 1))  # [2 * batch, width]
        # Filling in a column at a time compiles to one launch, where stacking the codes would take one for each.
        columns = self._layout.codebooks
        codes = first[:, None]
        for book, (head, embeddings) in enumerate(zip(self._heads, self._embeddings, strict=True), start=1):
            length = 2 if book == 1 else 1
            row_slots = slots.repeat_interleave(2) if book == 1 else slots
            row_positions = self._layout.positions[book - 1].narrow(0, 0, batch).flatten()
            groups = torch.tensor([[batch, length, book + 1]], device="cpu")
            metadata = AttentionMetadata(self._layout.tables, row_slots, row_positions, groups)
            x = self._decoder.last_state(x, self._cache, metadata)  # [length * batch, width]
            if self._draw_code is None:
                code = self._draw(linear(x[length - 1 :: length], head), slots, positions, book)
                x = embeddings[code]
                x = self._project(x) if book < len(self._heads) else x
            else:
                logits = linear(x, head)  # the first pass has rows to spare, which cost less than a launch to drop them
                requests = self._layout.tables[:, 0].narrow(0, 0, batch)
                last_rows = 2 * requests + 1 if book == 1 else requests
                knobs, seeds = self._draw.state
                code, x = self._draw_code(
                    logits, last_rows, row_slots, row_positions, positions, knobs, seeds, embeddings
                )
            codes = torch.where(columns == book, code[:, None], codes)
        return codes

    def _project(self, x: Tensor) -> Tensor:
        """From the talker's width and dtype to the decoder's."""
        x = x.to(self._decoder.dtype)
        return x if self._projection is None else linear(x, self._projection)
