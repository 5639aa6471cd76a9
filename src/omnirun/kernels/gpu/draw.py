"""Top-k, top-p and the seeded draw in one launch, with the same noise as kernels/draw.py.

Instead of sorting the scores, it searches for the thresholds of top-k and top-p by bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels.draw import draw_shape

_MAX_CHUNK = 8192
_INF = tl.constexpr(float("inf"))


@triton.jit
def _mix(x):
    """SplitMix64's output function."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _waits(key, ids):
    """Exp(1) noise for these token ids."""
    word = (_mix(key + ids.to(tl.uint64)) >> 32).to(tl.uint32)
    uniform = tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    rest = 1 - uniform  # the quotient below undoes this rounding, as log1p would
    return tl.where(rest == 1, uniform, tl.log(rest) * uniform / tl.minimum(rest - 1, -(2.0**-25)))


@triton.jit
def _weigh(scores, pivot, top, temperature, vocab: tl.constexpr, chunk: tl.constexpr):
    """Returns the total weight of the scores at or above `pivot`, and the nearest score on each side of `pivot`.

    Without a temperature every score weighs 1, so the total is a count, as top-k needs.
    """
    mass = tl.zeros([chunk], tl.float32)
    below = mass - _INF
    above = mass + _INF
    for first in range(0, vocab, chunk):
        ids = first + tl.arange(0, chunk)
        x = tl.load(scores + ids, ids < vocab, -_INF)
        weight = 1.0 if temperature is None else tl.exp((x - top) / temperature)
        mass += tl.where(x >= pivot, weight, 0.0)
        below = tl.where((x < pivot) & (x > below), x, below)
        above = tl.where((x >= pivot) & (x < above), x, above)
    return tl.sum(mass, 0), tl.max(below, 0), tl.min(above, 0)


@triton.jit
def _threshold(scores, target, low, top, temperature, vocab: tl.constexpr, chunk: tl.constexpr):
    """The highest score from `low` up such that the scores at or above it weigh at least `target`.

    Each round of bisection moves one end of the range inward onto an actual score, so a dozen rounds usually suffice.
    """
    high = top
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        mass, below, above = _weigh(scores, pivot, top, temperature, vocab, chunk)
        low = tl.where(mass >= target, above, low)
        high = tl.where(mass >= target, high, below)
    return low


@triton.jit(do_not_specialize=["knobs", "seeds", "counters"])
def _draw(scores, knobs, seeds, counters, tokens, vocab: tl.constexpr, chunk: tl.constexpr):
    """Each program draws for one row. For any scores, even NaN, it terminates and gives an id below `vocab`."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, chunk)
    scores += row * vocab
    temperature = tl.load(knobs + 3 * row)
    top_k = tl.load(knobs + 3 * row + 1)
    top_p = tl.load(knobs + 3 * row + 2)
    best = tl.full([chunk], -_INF, tl.float32)
    least = tl.full([chunk], _INF, tl.float32)
    winners = tl.zeros([chunk], tl.int32)
    for first in range(0, vocab, chunk):
        x = tl.load(scores + first + lanes, first + lanes < vocab, -_INF)
        winners = tl.where(x > best, first + lanes, winners)
        best = tl.where(x > best, x, best)
        least = tl.where((x < least) & (x > -_INF), x, least)

    if temperature != 0:
        top = tl.max(best, 0)
        floor = tl.min(least, 0)
        if top_k < vocab:
            floor = _threshold(scores, top_k, floor, top, None, vocab, chunk)
        if top_p < 1:
            total = _weigh(scores, floor, top, temperature, vocab, chunk)[0]
            floor = _threshold(scores, top_p * total, floor, top, temperature, vocab, chunk)
        key = _mix(_mix(tl.load(seeds + row).to(tl.uint64)) + tl.load(counters + row).to(tl.uint64))
        best = tl.zeros([chunk], tl.float32)
        for first in range(0, vocab, chunk):
            x = tl.load(scores + first + lanes, first + lanes < vocab, -_INF)
            rate = tl.where(x >= floor, tl.exp((x - top) / temperature), 0.0) / _waits(key, first + lanes)
            winners = tl.where(rate > best, first + lanes, winners)
            best = tl.where(rate > best, rate, best)
    tl.store(tokens + row, tl.min(tl.where(best == tl.max(best, 0), winners, vocab - 1), 0).to(tl.int64))


@torch.library.custom_op("omnirun::draw_triton", mutates_args=())
def _launch(scores: Tensor, knobs: Tensor, seeds: Tensor, counters: Tensor) -> Tensor:
    rows, vocab = scores.shape
    tokens = draw_shape(scores, knobs, seeds, counters)
    chunk = min(triton.next_power_of_2(vocab), _MAX_CHUNK)
    _draw[rows,](
        scores.contiguous(),
        knobs.contiguous(),
        seeds.contiguous(),
        counters.contiguous(),
        tokens,
        vocab,
        chunk,
        num_warps=16 if chunk == _MAX_CHUNK else 8,
    )
    return tokens


_launch.register_fake(draw_shape)
draw = torch.ops.omnirun.draw_triton.default
