"""Chooses each request's next token, under that request's own settings."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import attrs
import torch
from msgspec import Meta
from torch import Tensor

from omnirun.checking import checked
from omnirun.models.backend import PerSlot, Rows
from omnirun.request.prepared import DrawSettings, PreparedRequest
from omnirun.runner.protocols import RunnerContext

DRAWS_PER_POSITION = 256  # room in the noise counter for a frame's codebooks


@attrs.frozen(kw_only=True, field_transformer=checked)
class DrawConfig:
    greedy_below: Annotated[float, Meta(ge=1e-30)] = 1e-5  # a lower temperature takes the best token


class DrawState(NamedTuple):
    """Each slot's arguments to the `draw` kernel. An unused slot is greedy."""

    knobs: PerSlot  # [slots, 3]
    seeds: PerSlot

    @classmethod
    def new(cls, context: RunnerContext) -> "DrawState":
        knobs = torch.tensor([0.0, 1.0, 1.0], dtype=torch.float32, device=context.backend.device)
        return cls(knobs.repeat(context.num_slots, 1), knobs.new_zeros(context.num_slots, dtype=torch.int64))

    def set(self, slot: int, settings: DrawSettings, seed: int, vocab: int, config: DrawConfig) -> None:
        temperature = settings.temperature if settings.temperature >= config.greedy_below else 0.0
        top_k = settings.top_k if 0 < settings.top_k < vocab else vocab
        self.knobs[slot] = torch.tensor([temperature, top_k, settings.top_p])
        self.seeds[slot] = seed


class SamplingMetadata(NamedTuple):
    draw: DrawState
    repetition_penalty: PerSlot  # [slots, 1]
    seen: PerSlot  # [slots, vocab]: the tokens that the penalty applies to
    stops: PerSlot  # [slots, vocab]: the tokens that are forbidden before `first_stop`
    first_stop: PerSlot  # [slots]: the first position whose sample may end the request
    forbidden: Tensor  # [vocab]


class GumbelSampler:
    """In float32: repetition penalty, forbidden tokens, temperature, top-k, top-p, then a seeded draw."""

    Config = DrawConfig

    def __init__(self, config: DrawConfig, context: RunnerContext) -> None:
        self._config, self._vocab = config, context.model.head.outputs
        self._penalizes_prompt = context.model.speech is None  # a talker's prompt is text, not codes
        flags = torch.zeros(context.num_slots, self._vocab, dtype=torch.bool, device=context.backend.device)
        self._metadata = SamplingMetadata(
            draw=DrawState.new(context),
            repetition_penalty=flags.new_ones(context.num_slots, 1, dtype=torch.float32),
            seen=flags,
            stops=flags.clone(),
            first_stop=flags.new_zeros(context.num_slots, dtype=torch.int64),
            forbidden=flags[0].clone(),
        )
        self._metadata.forbidden[sorted(context.model.forbidden_token_ids)] = True
        self._draw = context.backend.kernels.draw
        self._sample = context.backend.fuse(_sample)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        metadata, sampling, prompt = self._metadata, request.sampling, request.prompt
        metadata.draw.set(slot, sampling.draw, sampling.seed, self._vocab, self._config)
        metadata.repetition_penalty[slot] = sampling.repetition_penalty
        metadata.first_stop[slot] = prompt.length - 1 + sampling.min_tokens
        metadata.stops[slot] = False
        metadata.stops[slot, sorted(sampling.stop_token_ids)] = True
        metadata.seen[slot] = False
        if self._penalizes_prompt:
            metadata.seen[slot, torch.from_numpy(prompt.rows[:, 0])] = True

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        return self._sample(logits, slots, positions, self._metadata, self._draw)


def _sample(
    logits: Rows, slots: Rows, positions: Rows, metadata: SamplingMetadata, draw: Callable[..., Tensor]
) -> Tensor:
    scores, penalty = logits.float(), metadata.repetition_penalty[slots]
    scores = torch.where(metadata.seen[slots], torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    too_early = metadata.stops[slots] & (positions < metadata.first_stop[slots])[:, None]
    scores = scores.masked_fill(too_early | metadata.forbidden, -torch.inf)
    tokens = draw(scores, metadata.draw.knobs[slots], metadata.draw.seeds[slots], positions * DRAWS_PER_POSITION)
    metadata.seen[slots, tokens] = torch.ones_like(tokens, dtype=torch.bool)
    return tokens
