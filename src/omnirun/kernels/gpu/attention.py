"""Paged attention in which each row reads only its real context. Long prefills go to prefill_attention.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels import attention as definition
from omnirun.kernels.gpu.overlap import can_overlap, let_next_start, wait_for_inputs
from omnirun.kernels.gpu.prefill_attention import MIN_DOT_SIZE, attend_prefill

# The number of programs to aim for: a few for each multiprocessor. If there are too few rows for that, each row's
# context is split between several programs.
_PROGRAMS = 512
_MAX_SPLITS = 16
_TILE_BYTES = 16384
_MIN_PREFILL_ROWS = 32  # a sequence with fewer rows would leave most of a tile of queries empty


@triton.jit
def _product(a, b):
    """[m, k] times [k, n], in full precision. Unlike tl.dot, it takes a single row."""
    if a.shape[0] == 1:  # noqa: SIM108
        result = tl.sum(tl.trans(a) * b, 0)[None, :]
    else:
        result = tl.dot(a, b, input_precision="ieee")
    return result


@triton.jit(do_not_specialize=["tables", "slots", "positions", "pages", "block_size"])
def _attend(
    queries,
    keys,
    values,
    tables,
    slots,
    positions,
    mixed,
    log_sums,
    pages,
    block_size,
    window: tl.constexpr,
    group: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    padded_group: tl.constexpr,
    padded_dim: tl.constexpr,
    tile: tl.constexpr,
    softcap: tl.constexpr,
):
    """Each program handles one row, one KV head with its `group` query heads, and one split of the row's context."""
    let_next_start()
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    end = tl.load(positions + row).to(tl.int32) + 1
    begin = tl.maximum(end - window, 0) if window else 0
    share = tl.cdiv(end - begin, splits * tile) * tile
    start = begin + split * share
    stop = tl.minimum(start + share, end)
    table = tables + tl.load(slots + row) * pages

    member = tl.arange(0, padded_group)
    d = tl.arange(0, padded_dim)[None, :]
    heads = (row * kv_heads + head) * group + member
    real = (member < group)[:, None] & (d < dim)
    query = tl.load(queries + heads[:, None] * dim + d, real, 0.0)
    # Online softmax: `top` is the highest score so far, `total` the sum of weights, `mix` the weighted sum of values.
    top = tl.full([padded_group], -1e30, tl.float32)
    total = tl.zeros([padded_group], tl.float32)
    mix = tl.zeros([padded_group, padded_dim], tl.float32)
    for first in range(start, stop, tile):
        seen = first + tl.arange(0, tile)
        block = tl.load(table + seen // block_size % pages, seen < stop, 0)
        places = ((block * kv_heads + head) * block_size + seen % block_size)[:, None] * dim + d
        live = (seen < stop)[:, None] & (d < dim)
        key = tl.load(keys + places, live, 0.0)  # [tile, padded_dim]
        scores = _product(query, tl.trans(key)) * dim**-0.5  # [padded_group, tile]
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh, which triton.language lacks
        scores = tl.where((seen < stop)[None, :], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(top - higher)
        value = tl.load(values + places, live, 0.0)
        mix = mix * fade[:, None] + _product(weights.to(value.dtype), value)
        top = higher
        total = total * fade + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # a split with no positions gives zeros, at a weight of zero
    parts = heads * splits + split
    tl.store(mixed + parts[:, None] * dim + d, (mix / total[:, None]).to(mixed.dtype.element_ty), real)
    if log_sums is not None:
        tl.store(log_sums + parts, top + tl.log(total), member < group)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, log_sums, mixed, splits, dim: tl.constexpr, padded_splits: tl.constexpr, padded_dim: tl.constexpr):
    """Each program merges the splits of one query head of one row, weighting them by their log-sum-exp."""
    let_next_start()
    wait_for_inputs()
    head = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, padded_splits)
    d = tl.arange(0, padded_dim)
    own = head * splits + split
    log_sum = tl.load(log_sums + own, split < splits, -float("inf"))
    weights = tl.exp(log_sum - tl.max(log_sum, 0))
    mix = tl.load(parts + own[:, None] * dim + d[None, :], (split < splits)[:, None] & (d < dim)[None, :], 0.0)
    result = tl.sum(mix * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(mixed + head * dim + d, result.to(mixed.dtype.element_ty), d < dim)


@torch.library.custom_op("omnirun::attend_triton", mutates_args=())
def _launch(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    groups: Tensor,
    window: int,
    softcap: float = 0.0,
) -> Tensor:
    """Each group is one launch: row by row for decodes and the codec's chunks, and in tiles for long prefills."""
    queries = queries.contiguous()
    slots = slots.contiguous()
    positions = positions.contiguous()
    output = definition.attend_shape(queries)
    start = 0
    for sequences, length, context in groups.tolist():
        rows = slice(start, start + sequences * length)
        start = rows.stop
        tensors = output[rows], queries[rows], keys, values, tables, slots[rows], positions[rows]
        if length < _MIN_PREFILL_ROWS:
            _row_by_row(*tensors, context, window, softcap)
        else:
            attend_prefill(*tensors, length, window, softcap)
    return output


def _row_by_row(
    output: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    context: int,
    window: int,
    softcap: float,
) -> None:
    """Launch the kernel on queries [rows, heads, dim], and write `output` [rows, heads * dim]. All are contiguous."""
    rows, heads, dim = queries.shape
    _, kv_heads, block_size, _ = keys.shape
    group = heads // kv_heads
    # Tensor cores multiply the padding for free. Float32 does not use them, so there a lone query head is not padded.
    lone_head = group == 1 and keys.dtype == torch.float32
    padded_group = 1 if lone_head else max(triton.next_power_of_2(group), MIN_DOT_SIZE)
    padded_dim = max(triton.next_power_of_2(dim), MIN_DOT_SIZE)
    tile = _TILE_BYTES // (padded_dim * keys.itemsize)  # the positions that a program reads at a time
    tile = min(max(tile, MIN_DOT_SIZE), 64)
    splits_to_fill_gpu = _PROGRAMS // (rows * kv_heads)
    splits_of_two_tiles = (window or context) // (2 * tile)
    splits = max(min(splits_to_fill_gpu, splits_of_two_tiles, _MAX_SPLITS), 1)

    if splits > 1:
        parts = queries.new_empty(rows, heads, splits, dim, dtype=torch.float32)
        log_sums = parts.new_empty(rows, heads, splits)
    else:
        parts = output
        log_sums = None
    _attend[rows, kv_heads, splits](
        queries,
        keys,
        values,
        tables,
        slots,
        positions,
        parts,
        log_sums,
        tables.shape[1],
        block_size,
        window,
        group,
        kv_heads,
        dim,
        padded_group=padded_group,
        padded_dim=padded_dim,
        tile=tile,
        softcap=softcap,
        num_warps=4,
        num_stages=3,
        launch_pdl=can_overlap(),
    )
    if splits > 1:
        _merge[rows * heads,](
            parts, log_sums, output, splits, dim, _MAX_SPLITS, padded_dim, num_warps=2, launch_pdl=can_overlap()
        )


_launch.register_fake(definition.attend_shape)
attend = torch.ops.omnirun.attend_triton.default
