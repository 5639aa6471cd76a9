"""Chooses each request's next token, under that request's own settings."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from omnirun.config.parts import DrawConfig
from omnirun.kernels.draw import DRAWS_PER_POSITION, score_range
from omnirun.models.loading.backend import PerSlot
from omnirun.request.prepared import (
    ABSENT,
    MAX_BAD_PHRASES,
    MAX_PHRASE_TOKENS,
    PreparedRequest,
    SamplingParams,
)
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.sampling.seeded_draw import SeededDraw
from omnirun.runner.transfer import write

# These stand in for a token id when bad phrases are matched against the end of the output. draw.cpp has them too.
_ANY = -1  # in a phrase: matches every token
_NONE = -2  # in the output: a position before the output began
_NEVER = -3  # in a phrase: matches no token, and so marks an unused phrase


class SamplingMetadata(NamedTuple):
    """Each slot's sampling settings, and what the penalties and bans need to know of its tokens so far."""

    # [slots, 5]: the repetition, frequency and presence penalties; min-p as a gap below the top score; 1 for any bias
    scalars: PerSlot
    bias: PerSlot  # [slots, vocab]; -inf for a token that is never allowed
    counts: PerSlot  # [slots, vocab]: twice a token's count in the output, plus 1 if it is in a penalized prompt
    stops: PerSlot  # [slots, vocab]: true for the stop tokens, which are forbidden before `first_stop`
    first_stop: PerSlot  # [slots]: the first position whose sample may end the request
    phrases: PerSlot  # [slots, phrases, tokens]: bad words, padded on the left with _ANY
    recent: PerSlot  # [slots, tokens - 1]: the end of the output, padded on the left with _NONE


class GumbelSampler:
    """The default `Sampler`: draws one token for each row of logits, under its request's own sampling settings.

    It works in float32, in this order: bans and biases, penalties, temperature, min-p, top-k, top-p, then a draw by the
    Gumbel-max trick. The noise depends only on the request's seed, the position and the token id, so a seed gives the
    same draws in any batch. All of its state is in tensors indexed by slot, so that a CUDA graph can hold the call.
    """

    Config = DrawConfig

    def __init__(self, config: DrawConfig, context: RunnerContext) -> None:
        self._vocab = context.vocab_size
        self._penalizes_prompt = context.model.speech is None  # a talker's prompt is text, not codes

        def per_slot(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(context.num_slots, *shape, dtype=dtype, device=context.device)

        self._metadata = SamplingMetadata(
            scalars=per_slot(torch.float32, 5) + 1,
            bias=per_slot(torch.float32, self._vocab),
            counts=per_slot(torch.int32, self._vocab),
            stops=per_slot(torch.bool, self._vocab),
            first_stop=per_slot(torch.int64),
            phrases=per_slot(torch.int32, MAX_BAD_PHRASES, MAX_PHRASE_TOKENS),
            recent=per_slot(torch.int32, MAX_PHRASE_TOKENS - 1),
        )
        self._forbidden = np.array(sorted(context.model.forbidden_token_ids), np.int64)
        self._draw = SeededDraw(context, self._vocab, config.greedy_below)
        self._sample_kernel = context.backend.kernels.sample

    def admit(self, slot: int, request: PreparedRequest) -> None:
        if not request.max_tokens:
            return
        metadata = self._metadata
        sampling = request.sampling
        prompt_length = request.prompt.length
        token_ids = request.prompt.rows[: prompt_length + request.num_output, 0]
        prompt, output = np.split(token_ids, [prompt_length])
        self._draw.admit(slot, sampling.draw, sampling.seed)
        metadata.first_stop[slot].fill_(prompt_length - 1 + sampling.min_tokens)

        min_p_gap = -sampling.draw.temperature * math.log(sampling.min_p) if sampling.min_p else math.inf
        penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty

        counts = np.zeros(self._vocab, np.int32)
        if self._penalizes_prompt:
            counts[prompt[prompt != ABSENT]] = 1
        np.add.at(counts, output, 2)

        stops = np.zeros(self._vocab, np.bool_)
        stops[sampling.stop_ids] = True

        phrases = np.zeros(metadata.phrases.shape[1:], np.int32)
        phrases[:, 0] = _NEVER
        for row, phrase in zip(phrases, sampling.bad_phrases, strict=False):
            row[:] = [_ANY] * (MAX_PHRASE_TOKENS - len(phrase)) + phrase
        padded_output = np.concatenate([np.full(MAX_PHRASE_TOKENS, _NONE), output])
        recent = padded_output[-(MAX_PHRASE_TOKENS - 1) :]
        bias = self._bias(sampling)

        write(metadata.scalars[slot], np.array([*penalties, min_p_gap, bias.any()]))
        write(metadata.bias[slot], bias)
        write(metadata.counts[slot], counts)
        write(metadata.stops[slot], stops)
        write(metadata.phrases[slot], phrases)
        write(metadata.recent[slot], recent)

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Logits [rows, vocab], with each row's slot and position [rows] -> token ids [rows].

        A row whose best score is not finite, as when every token is banned, gets -1, which fails its request.
        """
        metadata = self._metadata
        if self._sample_kernel is not None:  # it does the same as the rest of this method
            logits = logits if logits.dtype == torch.bfloat16 else logits.float()
            inputs = logits.contiguous(), slots.contiguous(), positions.contiguous()
            return self._sample_kernel(*inputs, DRAWS_PER_POSITION, *metadata, *self._draw.state)

        scores = self.scores(logits, slots, positions)
        top = scores.amax(1, keepdim=True)
        tokens = self._draw(self._after_min_p(scores, top, slots), slots, positions)
        metadata.counts[slots, tokens] += 2
        metadata.recent[slots] = torch.cat([metadata.recent[slots][:, 1:], tokens.int()[:, None]], 1)
        return torch.where(top[:, 0].isfinite(), tokens, -1)

    def scores(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """The logits [rows, vocab] after the bans, biases and penalties that the next call will apply."""
        metadata = self._metadata
        repetition, frequency, presence, _, _ = metadata.scalars[slots].split(1, 1)  # each [rows, 1]
        counts = metadata.counts[slots]  # [rows, vocab]
        phrases = metadata.phrases[slots]  # [rows, phrases, tokens]
        recent = metadata.recent[slots]  # [rows, tokens - 1]

        scores: Tensor = logits.float() + metadata.bias[slots]  # [rows, vocab]

        # The repetition penalty applies to the prompt and the output. The other two apply to the output alone,
        # whose count is `counts >> 1`.
        seen = counts > 0
        penalized = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(seen, penalized, scores)
        scores = scores - frequency * (counts >> 1) - presence * (counts > 1)

        early_stops = metadata.stops[slots] & (positions < metadata.first_stop[slots])[:, None]
        scores = scores.masked_fill(early_stops, -torch.inf)

        # Ban a bad phrase's last token if the output ends with the rest of the phrase.
        prefixes = phrases[..., :-1]
        prefix_matches = ((prefixes == recent[:, None]) | (prefixes == _ANY)).all(2)  # [rows, phrases]
        last_tokens = phrases[..., -1].long()
        return scores.scatter_add(1, last_tokens, torch.where(prefix_matches, -torch.inf, 0.0).float())

    def as_drawn(self, scores: Tensor, slots: Tensor, tokens: Tensor, *, sorts: bool) -> Tensor:
        """`scores` -> the logits of the distribution that `tokens` [rows] were drawn from.

        A drawn token always stays, though a kernel that rounds in its own way may have found it just within a cutoff.
        Without `sorts`, top-k and top-p are left out.
        """
        temperature, top_k, top_p = self._draw.state.knobs[slots].split(1, 1)  # each [rows, 1]
        greedy = temperature == 0
        temperature = temperature.masked_fill(greedy, 1)
        kept = self._after_min_p(scores, scores.amax(1, keepdim=True), slots)
        is_cut = greedy | kept.isneginf()
        if sorts:
            is_cut |= kept < score_range(kept, temperature, top_k, top_p)[1]
        is_cut.scatter_(1, tokens.clamp(min=0)[:, None], False)
        return torch.masked_fill(scores / temperature, is_cut, -torch.inf)

    def _after_min_p(self, scores: Tensor, top: Tensor, slots: Tensor) -> Tensor:
        min_p_gap = self._metadata.scalars[slots][:, 3:4]
        return scores.masked_fill(top - scores > min_p_gap, -torch.inf)

    def _bias(self, sampling: SamplingParams) -> npt.NDArray[np.float32]:
        bias = np.full(self._vocab, 0 if sampling.allowed_token_ids is None else -np.inf, np.float32)
        bias[sampling.allowed_ids] = 0
        bias[sampling.biased_ids] += sampling.biases
        bias[self._forbidden] = -np.inf
        return bias
