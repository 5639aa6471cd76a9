"""The steps of a draw, which the kernels for small and for large vocabularies share. The noise is kernels/draw.py's."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
_LOWEST_FINITE = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def load_scores(scores, ids, vocab: tl.constexpr):
    """The scores of these token ids in float32. NaN and the ids past the vocabulary get -inf, and are never drawn."""
    x = tl.load(scores + ids, ids < vocab, -INF).to(tl.float32)
    return tl.where(x > -INF, x, -INF)


@triton.jit
def load_knobs(knobs, row):
    """Temperature, top-k and top-p."""
    return tl.load(knobs + 3 * row), tl.load(knobs + 3 * row + 1), tl.load(knobs + 3 * row + 2)


@triton.jit
def find_floor(weigh: tl.constexpr, scores, top, top_k, top_p, vocab: tl.constexpr):
    """The lowest score that top-k and then top-p let through.

    `weigh(scores, pivot)` returns the number and the total weight of the scores at or above `pivot`, the least of
    them, and the greatest of the others.
    """
    floor = weigh(scores, tl.full([], _LOWEST_FINITE, tl.float32))[2]
    if top_k < vocab:
        floor = _bisect(weigh, scores, top_k, floor, top, False)
    if top_p < 1:
        total = weigh(scores, floor)[1]
        floor = _bisect(weigh, scores, top_p * total, floor, top, True)
    return floor


@triton.jit
def _bisect(weigh: tl.constexpr, scores, target, low, high, by_weight: tl.constexpr):
    """The highest score from `low` to `high` such that the scores at or above it number, or weigh, at least `target`.

    Each round moves one end of the range inward onto an actual score, so it always ends, usually in a dozen rounds.
    """
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        count, weight, above, below = weigh(scores, pivot)
        enough = (weight if by_weight else count) >= target
        low = tl.where(enough, above, low)
        high = tl.where(enough, high, below)
    return low


@triton.jit
def noisy_weights(x, ids, floor, top, temperature, seed, counter):
    """The token for which this is greatest is the one drawn. It is never NaN, even if `top` is infinite."""
    key = _mix(_mix(seed.to(tl.uint64)) + counter.to(tl.uint64))
    noisy = tl.exp((x - top) / temperature) / _exponential_noise(key, ids)
    return tl.where((x >= floor) & (noisy > 0), noisy, 0.0)


@triton.jit
def best_of(values, ids, vocab: tl.constexpr):
    """The greatest value, and the lowest id that has it. That id is always below `vocab`."""
    best = tl.max(values, 0)
    return best, tl.min(tl.where(values == best, ids, vocab - 1), 0)


@triton.jit
def _mix(x):
    """SplitMix64's output function."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _exponential_noise(key, ids):
    """Exp(1) noise for these token ids."""
    word = (_mix(key + ids.to(tl.uint64)) >> 32).to(tl.uint32)
    uniform = tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    rest = 1 - uniform  # the quotient below undoes this rounding, as log1p would
    return tl.where(rest == 1, uniform, tl.log(rest) * uniform / tl.minimum(rest - 1, -(2.0**-25)))
