"""Token choice by the Gumbel-max trick, with noise that is a pure function of seed, counter and token id."""

import torch
from torch import Tensor


def draw(
    scores: Tensor,  # [rows, vocab], float32
    knobs: Tensor,  # [rows, 3]: temperature (0 is greedy), top-k (vocab for none), top-p
    seeds: Tensor,  # [rows]
    counters: Tensor,  # [rows]; a seed must not use one counter for two draws
) -> Tensor:  # [rows]
    """Ties at the top-k or top-p border all stay in. A greedy tie goes to the lowest id."""
    temperature, top_k, top_p = knobs[:, 0:1], knobs[:, 1:2], knobs[:, 2:3]
    greedy = temperature == 0
    temperature = temperature.masked_fill(greedy, 1)

    ranked = scores.sort(descending=True).values
    top, floor = ranked[:, :1], ranked.gather(1, top_k.long() - 1)
    mass = (((ranked - top) / temperature).exp() * (ranked >= floor)).cumsum(1)
    border = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    floor = torch.where(top_p < 1, ranked.gather(1, border), floor)

    weights = ((scores - top) / temperature).exp() * (scores >= floor)
    return torch.where(greedy, scores, weights / _waits(seeds, counters, scores.shape[1])).argmax(1)


def draw_shape(scores: Tensor, knobs: Tensor, seeds: Tensor, counters: Tensor) -> Tensor:
    return seeds.new_empty(scores.shape[0])


def _waits(seeds: Tensor, counters: Tensor, vocab: int) -> Tensor:
    """Exp(1) noise, [rows, vocab]. Dividing a weight by it equals adding Gumbel noise to its logarithm."""
    words = _mix(_mix(_mix(seeds) + counters)[:, None] + torch.arange(vocab, device=seeds.device))
    uniform = (_shift(words, 32).float() + 0.5) * 2.0**-32
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))  # it can round up to 1, which would wait forever


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's output function, with its unsigned constants written as int64."""
    x = (x ^ _shift(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)
