"""Chooses each request's next token, under that request's own settings."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import attrs
import numpy as np
import numpy.typing as npt
import torch
from msgspec import Meta
from torch import Tensor

from omnirun.checking import checked
from omnirun.models.loading.backend import PerSlot, Rows
from omnirun.request.prepared import (
    ABSENT,
    MAX_BAD_PHRASES,
    MAX_PHRASE_TOKENS,
    DrawSettings,
    PreparedRequest,
    SamplingParams,
)
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.transfer import write

DRAWS_PER_POSITION = 256  # room in the noise counter for a frame's codebooks
_ANY, _NONE, _NEVER = -1, -2, -3  # in place of a token id: matches all; before the output began; matches nothing


@attrs.frozen(kw_only=True, field_transformer=checked)
class DrawConfig:
    greedy_below: Annotated[float, Meta(ge=1e-30)] = 1e-5  # a lower temperature takes the best token


class DrawState(NamedTuple):
    """Each slot's arguments to the `draw` kernel. An unused slot is greedy."""

    knobs: PerSlot  # [slots, 3]
    seeds: PerSlot

    @classmethod
    def new(cls, context: RunnerContext) -> "DrawState":
        knobs = torch.tensor([0.0, 1.0, 1.0], dtype=torch.float32, device=context.device)
        return cls(knobs.repeat(context.num_slots, 1), knobs.new_zeros(context.num_slots, dtype=torch.int64))

    def set(self, slot: int, settings: DrawSettings, seed: int, vocab: int, config: DrawConfig) -> None:
        temperature = settings.temperature if settings.temperature >= config.greedy_below else 0.0
        top_k = settings.top_k if 0 < settings.top_k < vocab else vocab
        write(self.knobs[slot], [temperature, top_k, settings.top_p])
        self.seeds[slot].fill_(seed)


class SamplingMetadata(NamedTuple):
    draw: DrawState
    scalars: PerSlot  # [slots, 4]: the repetition, frequency and presence penalties; min-p as a gap below the top score
    bias: PerSlot  # [slots, vocab]; -inf for a token that is never allowed
    counts: PerSlot  # [slots, vocab]: twice the times in the output, plus one if in a prompt that is penalized
    stops: PerSlot  # [slots, vocab]: the tokens that are forbidden before `first_stop`
    first_stop: PerSlot  # [slots]: the first position whose sample may end the request
    phrases: PerSlot  # [slots, phrases, tokens]: bad words, padded on the left with _ANY
    recent: PerSlot  # [slots, tokens - 1]: the end of the output, padded on the left with _NONE


class GumbelSampler:
    """In float32: bans and biases, penalties, temperature, min-p, top-k, top-p, then a seeded draw."""

    Config = DrawConfig

    def __init__(self, config: DrawConfig, context: RunnerContext) -> None:
        self._config, self._vocab = config, context.vocab_size
        self._penalizes_prompt = context.model.speech is None  # a talker's prompt is text, not codes

        def per_slot(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(context.num_slots, *shape, dtype=dtype, device=context.device)

        self._metadata = SamplingMetadata(
            draw=DrawState.new(context),
            scalars=per_slot(torch.float32, 4) + 1,
            bias=per_slot(torch.float32, self._vocab),
            counts=per_slot(torch.int32, self._vocab),
            stops=per_slot(torch.bool, self._vocab),
            first_stop=per_slot(torch.int64),
            phrases=per_slot(torch.int32, MAX_BAD_PHRASES, MAX_PHRASE_TOKENS),
            recent=per_slot(torch.int32, MAX_PHRASE_TOKENS - 1),
        )
        self._forbidden = np.array(sorted(context.model.forbidden_token_ids), np.int64)
        self._draw = context.backend.kernels.draw(self._vocab)
        self._sample = context.backend.compile(_sample)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        if not request.max_tokens:
            return
        metadata, sampling, length = self._metadata, request.sampling, request.prompt.length
        prompt, output = np.split(request.prompt.rows[: length + request.num_output, 0], [length])
        metadata.draw.set(slot, sampling.draw, sampling.seed, self._vocab, self._config)
        metadata.first_stop[slot].fill_(length - 1 + sampling.min_tokens)

        gap = -sampling.draw.temperature * math.log(sampling.min_p) if sampling.min_p else math.inf
        scalars = [sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty, gap]
        counts = np.zeros(self._vocab, np.int32)
        counts[prompt[prompt != ABSENT]] = self._penalizes_prompt
        np.add.at(counts, output, 2)
        stops = np.zeros(self._vocab, np.bool_)
        stops[sampling.stop_ids] = True
        phrases = np.zeros(metadata.phrases.shape[1:], np.int32)
        phrases[:, 0] = _NEVER
        for row, phrase in zip(phrases, sampling.bad_phrases, strict=False):
            row[:] = [_ANY] * (MAX_PHRASE_TOKENS - len(phrase)) + phrase
        recent = np.concatenate([np.full(MAX_PHRASE_TOKENS, _NONE), output])[1 - MAX_PHRASE_TOKENS :]
        for tensor, values in (
            (metadata.scalars, np.array(scalars)),
            (metadata.bias, self._bias(sampling)),
            (metadata.counts, counts),
            (metadata.stops, stops),
            (metadata.phrases, phrases),
            (metadata.recent, recent),
        ):
            write(tensor[slot], values)

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        return self._sample(logits, slots, positions, self._metadata, self._draw)[0]

    def _bias(self, sampling: SamplingParams) -> npt.NDArray[np.float32]:
        bias = np.full(self._vocab, 0 if sampling.allowed_token_ids is None else -np.inf, np.float32)
        bias[sampling.allowed_ids] = 0
        bias[sampling.biased_ids] += sampling.biases
        bias[self._forbidden] = -np.inf
        return bias


def _sample(
    logits: Rows, slots: Rows, positions: Rows, metadata: SamplingMetadata, draw: Callable[..., Tensor]
) -> tuple[Tensor]:
    repetition, frequency, presence, gap = metadata.scalars[slots].split(1, 1)
    counts, phrases, recent = metadata.counts[slots], metadata.phrases[slots], metadata.recent[slots]

    scores = logits.float() + metadata.bias[slots]
    scores = torch.where(counts > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    scores = scores - frequency * (counts >> 1) - presence * (counts > 1)
    scores = scores.masked_fill(metadata.stops[slots] & (positions < metadata.first_stop[slots])[:, None], -torch.inf)
    begun = ((phrases[..., :-1] == recent[:, None]) | (phrases[..., :-1] == _ANY)).all(2)
    scores = scores.scatter_add(1, phrases[..., -1].long(), torch.where(begun, -torch.inf, 0.0).float())
    top = scores.amax(1, keepdim=True)
    scores = scores.masked_fill(top - scores > gap, -torch.inf)

    tokens = draw(scores, metadata.draw.knobs[slots], metadata.draw.seeds[slots], positions * DRAWS_PER_POSITION)
    metadata.counts[slots, tokens] += 2
    metadata.recent[slots] = torch.cat([recent[:, 1:], tokens.int()[:, None]], 1)
    return (torch.where(top[:, 0].isfinite(), tokens, -1),)
