"""Token choice by the Gumbel-max trick, with noise that is a pure function of seed, counter and token id."""

import math

import torch
from torch import Tensor

DRAWS_PER_POSITION = 256  # room in the noise counter for a frame's codebooks


def draw(
    scores: Tensor,  # [rows, vocab], float32
    knobs: Tensor,  # [rows, 3]: temperature (0 is greedy), top-k (vocab for none), top-p
    seeds: Tensor,  # [rows]
    counters: Tensor,  # [rows]; a seed must not use one counter for two draws
) -> Tensor:  # [rows]
    """Draw a token for each row. Ties at the top-k or top-p border all stay in. A greedy tie takes the lowest id."""
    temperature = knobs[:, 0:1]
    greedy = temperature == 0
    temperature = temperature.masked_fill(greedy, 1)
    top, floor = score_range(scores, temperature, top_k=knobs[:, 1:2], top_p=knobs[:, 2:3])
    weights = ((scores - top) / temperature).exp() * (scores >= floor)
    noisy_weights = weights / _exponential_noise(seeds, counters, scores.shape[1])
    return torch.where(greedy, scores, noisy_weights).argmax(1)


def score_range(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best score, and the lowest that top-k and then top-p leave. All but `scores` are [rows, 1]."""
    sorted_scores = scores.sort(descending=True).values
    top = sorted_scores[:, :1]
    floor = sorted_scores.gather(1, top_k.long() - 1)
    cumulative = (((sorted_scores - top) / temperature).exp() * (sorted_scores >= floor)).cumsum(1)
    top_p_index = (cumulative < top_p * cumulative[:, -1:]).sum(1, keepdim=True)
    return top, torch.where(top_p < 1, sorted_scores.gather(1, top_p_index), floor)


def draw_code(
    logits: Tensor,  # [rows, vocab], in any float dtype
    last_rows: Tensor,  # [requests]: the row from which each request draws
    slots: Tensor,  # [rows]
    positions: Tensor,  # [rows], within the frame
    talker_positions: Tensor,  # [requests]
    knobs: Tensor,  # [slots, 3]
    seeds: Tensor,  # [slots]
    table: Tensor,  # [vocab, width]
) -> tuple[Tensor, Tensor]:
    """The end of one pass of an MTP head: each request's code [requests], and its embedding [requests, width]."""
    slots = slots[last_rows]
    counters = talker_positions * DRAWS_PER_POSITION + positions[last_rows]
    codes = draw(logits[last_rows].float(), knobs[slots], seeds[slots], counters)
    return codes, table[codes]


def draw_shape(scores: Tensor, knobs: Tensor, seeds: Tensor, counters: Tensor) -> Tensor:
    return seeds.new_empty(scores.shape[0])


def normal_noise(seeds: Tensor, counters: Tensor) -> Tensor:
    """Standard normal noise [rows, length], for seeds [rows] and int64 counters [rows, length].

    Each value depends on its seed and its counter alone, so it is the same in any batch and in any chunk.
    """
    random_bits = _mix(_mix(~seeds)[:, None] + counters)  # the complement keeps it apart from the sampler's noise
    uniform = (_shift(random_bits, 41).float() + 0.5) * 2.0**-23  # 23 bits keep it strictly between 0 and 1
    return math.sqrt(2) * torch.erfinv(2 * uniform - 1)


def _exponential_noise(seeds: Tensor, counters: Tensor, vocab: int) -> Tensor:
    """Exp(1) noise, [rows, vocab]. Dividing a weight by it equals adding Gumbel noise to its logarithm."""
    row_keys = _mix(_mix(seeds) + counters)
    random_bits = _mix(row_keys[:, None] + torch.arange(vocab, device=seeds.device))
    uniform = (_shift(random_bits, 32).float() + 0.5) * 2.0**-32
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))  # `uniform` can round up to 1, which would give infinity


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's output function, with its unsigned constants written as int64."""
    x = (x ^ _shift(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """Shift right as if the int64 were unsigned."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)
