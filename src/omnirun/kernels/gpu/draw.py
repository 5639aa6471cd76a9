"""Top-k, top-p and the seeded draw, as kernels/draw.py defines them.

For a small vocabulary that is one launch, which reads each score once and then bisects for the thresholds of top-k and
top-p in registers. For any scores, even NaN, a draw ends and gives an id within the vocabulary.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels.draw import DRAWS_PER_POSITION, draw_shape
from omnirun.kernels.gpu.gumbel import INF, best_of, find_floor, load_knobs, load_scores, noisy_weights
from omnirun.kernels.gpu.overlap import can_overlap, let_next_start, wait_for_inputs
from omnirun.kernels.gpu.split_draw import split_draw

MAX_SMALL_VOCAB = 4096  # 16 scores for each thread
_WARPS = 8


@triton.jit
def _weigh(scores, pivot):
    """The `weigh` of `find_floor`, for scores in registers."""
    x, weights = scores
    kept = x >= pivot
    count = tl.sum(kept.to(tl.int32), 0)
    weight = tl.sum(tl.where(kept, weights, 0.0), 0)
    return count, weight, tl.min(tl.where(kept, x, INF), 0), tl.max(tl.where(kept, -INF, x), 0)


@triton.jit
def _draw_row(scores, knobs, seed, counter, vocab: tl.constexpr, padded_vocab: tl.constexpr):
    """The token for the row that `scores` points at."""
    temperature, top_k, top_p = knobs
    ids = tl.arange(0, padded_vocab)
    x = load_scores(scores, ids, vocab)
    if temperature != 0:
        top = tl.max(x, 0)
        weights = tl.exp((x - top) / temperature)
        floor = find_floor(_weigh, (x, weights), top, top_k, top_p, vocab)
        x = noisy_weights(x, ids, floor, top, temperature, seed, counter)
    return best_of(x, ids, vocab)[1].to(tl.int64)


@triton.jit(do_not_specialize=["knobs", "seeds", "counters"])
def _draw(scores, knobs, seeds, counters, tokens, vocab: tl.constexpr, padded_vocab: tl.constexpr):
    """Each program draws for one row."""
    row = tl.program_id(0).to(tl.int64)
    seed = tl.load(seeds + row)
    counter = tl.load(counters + row)
    token = _draw_row(scores + row * vocab, load_knobs(knobs, row), seed, counter, vocab, padded_vocab)
    tl.store(tokens + row, token)


@triton.jit(do_not_specialize=["last_rows", "slots", "positions", "talker_positions", "knobs", "seeds", "table_rows"])
def _draw_code(
    logits,
    last_rows,
    slots,
    positions,
    talker_positions,
    knobs,
    seeds,
    table,
    table_rows,
    codes,
    embeddings,
    draws_per_position: tl.constexpr,
    vocab: tl.constexpr,
    width: tl.constexpr,
    padded_vocab: tl.constexpr,
    padded_width: tl.constexpr,
):
    """Each program draws one request's code, and copies that code's row of the table."""
    let_next_start()
    wait_for_inputs()
    request = tl.program_id(0).to(tl.int64)
    row = tl.load(last_rows + request)
    slot = tl.load(slots + row)
    seed = tl.load(seeds + slot)
    counter = tl.load(talker_positions + request) * draws_per_position + tl.load(positions + row)
    code = _draw_row(logits + row * vocab, load_knobs(knobs, slot), seed, counter, vocab, padded_vocab)
    tl.store(codes + request, code)

    columns = tl.arange(0, padded_width)
    places = code * width + columns
    embedding = tl.load(table + places, (columns < width) & (places < table_rows * width), 0.0)
    tl.store(embeddings + request * width + columns, embedding, columns < width)


@torch.library.custom_op("omnirun::draw_triton", mutates_args=())
def _launch(scores: Tensor, knobs: Tensor, seeds: Tensor, counters: Tensor) -> Tensor:
    rows, vocab = scores.shape
    tokens = draw_shape(scores, knobs, seeds, counters)
    tensors = [x.contiguous() for x in (scores, knobs, seeds, counters, tokens)]
    if vocab <= MAX_SMALL_VOCAB:
        _draw[rows,](*tensors, vocab, triton.next_power_of_2(vocab), num_warps=_WARPS)
    else:
        split_draw(*tensors)
    return tokens


@torch.library.custom_op("omnirun::draw_code_triton", mutates_args=())
def _launch_code(
    logits: Tensor,
    last_rows: Tensor,
    slots: Tensor,
    positions: Tensor,
    talker_positions: Tensor,
    knobs: Tensor,
    seeds: Tensor,
    table: Tensor,
) -> tuple[Tensor, Tensor]:
    """It is meant for a vocabulary of at most MAX_SMALL_VOCAB."""
    inputs = [x.contiguous() for x in (logits, last_rows, slots, positions, talker_positions, knobs, seeds, table)]
    codes, embeddings = _empty_outputs(*inputs)
    vocab = logits.shape[1]
    table_rows, width = table.shape
    _draw_code[len(codes),](
        *inputs,
        table_rows,
        codes,
        embeddings,
        DRAWS_PER_POSITION,
        vocab,
        width,
        padded_vocab=triton.next_power_of_2(vocab),
        padded_width=triton.next_power_of_2(width),
        num_warps=_WARPS,
        launch_pdl=can_overlap(),
    )
    return codes, embeddings


def _empty_outputs(logits: Tensor, last_rows: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    table = others[-1]
    requests = last_rows.shape[0]
    return last_rows.new_empty(requests), table.new_empty(requests, table.shape[1])


_launch.register_fake(draw_shape)
_launch_code.register_fake(_empty_outputs)
draw = torch.ops.omnirun.draw_triton.default
draw_code = torch.ops.omnirun.draw_code_triton.default
