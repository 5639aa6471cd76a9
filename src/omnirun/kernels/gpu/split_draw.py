"""The draw for a vocabulary that is too large for one program's registers. It reads each score twice.

A row is cut into chunks, and each chunk is sorted on its own. A round of bisection is then a binary search in every
chunk, which reads a dozen of its scores whatever top-k and top-p are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels.gpu.gumbel import INF, best_of, find_floor, load_knobs, load_scores, noisy_weights

_CHUNK_BITS = tl.constexpr(10)
_CHUNK = tl.constexpr(1024)


@triton.jit
def _is_filtered(temperature, top_k, top_p, vocab: tl.constexpr):
    """Whether a row needs a floor. The others are not sorted."""
    return (temperature != 0) & ((top_k < vocab) | (top_p < 1))


@triton.jit(do_not_specialize=["knobs"])
def _sort_chunks(scores, knobs, peaks, ordered, cumulative, vocab: tl.constexpr, chunks: tl.constexpr):
    """Each program handles one chunk of one row. Weights are relative to the chunk's peak, its highest score."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    lanes = tl.arange(0, _CHUNK)
    temperature, top_k, top_p = load_knobs(knobs, row)
    x = load_scores(scores + row * vocab, chunk * _CHUNK + lanes, vocab)
    peak = tl.max(x, 0)
    tl.store(peaks + row * chunks + chunk, peak)
    if _is_filtered(temperature, top_k, top_p, vocab):
        descending = tl.sort(x, descending=True)
        weights = tl.where(descending > -INF, tl.exp((descending - peak) / temperature), 0.0)
        places = (row * chunks + chunk) * _CHUNK + lanes
        tl.store(ordered + places, descending)
        tl.store(cumulative + places, tl.cumsum(weights, 0))


@triton.jit
def _weigh_sorted(scores, pivot):
    """The `weigh` of `find_floor`. Each lane searches one chunk for the number of its scores at or above `pivot`."""
    ordered, cumulative, scales, live = scores  # each [padded_chunks]; the first two point at the chunks' starts
    counts = tl.zeros(live.shape, tl.int32)
    for bit in tl.static_range(_CHUNK_BITS, -1, -1):
        longer = counts + (1 << bit)
        last = tl.load(ordered + longer - 1, live & (longer <= _CHUNK), -INF)
        counts = tl.where(last >= pivot, longer, counts)
    weights = tl.load(cumulative + counts - 1, counts > 0, 0.0) * scales
    above = tl.load(ordered + counts - 1, counts > 0, INF)
    below = tl.load(ordered + counts, live & (counts < _CHUNK), -INF)
    return tl.sum(counts, 0), tl.sum(weights, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit(do_not_specialize=["knobs"])
def _find_limits(
    knobs, peaks, ordered, cumulative, limits, vocab: tl.constexpr, chunks: tl.constexpr, padded_chunks: tl.constexpr
):
    """Each program finds one row's floor and its top score."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, padded_chunks)
    live = lanes < chunks
    temperature, top_k, top_p = load_knobs(knobs, row)
    peak = tl.load(peaks + row * chunks + lanes, live, -INF)
    top = tl.max(peak, 0)
    floor = tl.full([], -INF, tl.float32)
    if _is_filtered(temperature, top_k, top_p, vocab):
        starts = (row * chunks + lanes) * _CHUNK
        scales = tl.exp((peak - top) / temperature)
        scores = (ordered + starts, cumulative + starts, scales, live)
        floor = find_floor(_weigh_sorted, scores, top, top_k, top_p, vocab)
    tl.store(limits + 2 * row, floor)
    tl.store(limits + 2 * row + 1, top)


@triton.jit(do_not_specialize=["knobs", "seeds", "counters"])
def _draw_in_chunks(scores, knobs, seeds, counters, limits, bests, winners, vocab: tl.constexpr, chunks: tl.constexpr):
    """Each program finds the winner of one chunk of one row."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    ids = chunk * _CHUNK + tl.arange(0, _CHUNK)
    temperature = load_knobs(knobs, row)[0]
    x = load_scores(scores + row * vocab, ids, vocab)
    if temperature != 0:
        floor = tl.load(limits + 2 * row)
        top = tl.load(limits + 2 * row + 1)
        x = noisy_weights(x, ids, floor, top, temperature, tl.load(seeds + row), tl.load(counters + row))
    best, winner = best_of(x, ids, vocab)
    tl.store(bests + row * chunks + chunk, best)
    tl.store(winners + row * chunks + chunk, winner)


@triton.jit
def _pick_winner(bests, winners, tokens, vocab: tl.constexpr, chunks: tl.constexpr, padded_chunks: tl.constexpr):
    """Each program chooses among one row's chunks."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, padded_chunks)
    values = tl.load(bests + row * chunks + lanes, lanes < chunks, -INF)
    ids = tl.load(winners + row * chunks + lanes, lanes < chunks, vocab - 1)
    tl.store(tokens + row, best_of(values, ids, vocab)[1].to(tl.int64))


def split_draw(scores: Tensor, knobs: Tensor, seeds: Tensor, counters: Tensor, tokens: Tensor) -> None:
    """Fill `tokens` [rows]. The other arguments are those of `draw`, and all must be contiguous."""
    rows, vocab = scores.shape
    chunks = triton.cdiv(vocab, _CHUNK.value)
    padded_chunks = triton.next_power_of_2(chunks)

    def per_row(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return scores.new_empty(rows, *shape, dtype=dtype)

    peaks = per_row(chunks)
    ordered = per_row(chunks, _CHUNK.value)
    cumulative = per_row(chunks, _CHUNK.value)
    limits = per_row(2)
    bests = per_row(chunks)
    winners = per_row(chunks, dtype=torch.int32)
    _sort_chunks[rows, chunks](scores, knobs, peaks, ordered, cumulative, vocab, chunks)
    # With fused multiply-adds, a warp's threads could round a sum differently, and part ways in the bisection.
    _find_limits[rows,](knobs, peaks, ordered, cumulative, limits, vocab, chunks, padded_chunks, enable_fp_fusion=False)
    _draw_in_chunks[rows, chunks](scores, knobs, seeds, counters, limits, bests, winners, vocab, chunks)
    _pick_winner[rows,](bests, winners, tokens, vocab, chunks, padded_chunks)
