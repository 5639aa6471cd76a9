"""Paged attention in which each row reads only its real context. Long prefills go to PyTorch's own attention."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels import attention as definition

# The number of programs to aim for: a few for each multiprocessor. If there are too few rows for that, each row's
# context is split between several programs.
_PROGRAMS = 512
_MAX_SPLITS = 16
_TILE_BYTES = 16384
_MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts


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
        scores = tl.dot(query, tl.trans(tl.load(keys + places, live, 0.0)), input_precision="ieee") * dim**-0.5
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh, which triton.language lacks
        scores = tl.where((seen < stop)[None, :], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(top - higher)
        value = tl.load(values + places, live, 0.0)
        mix = mix * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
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
    """The kernel takes the first group if it holds decodes or if there is a window. PyTorch takes the other rows."""
    sequences, length, context = groups.tolist()[0]
    kernel_rows = sequences * length if length == 1 or window else 0
    results = []
    if kernel_rows:
        output = _row_by_row(queries[:kernel_rows], keys, values, tables, slots, positions, context, window, softcap)
        results.append(output)
    if kernel_rows < len(queries):
        rest = slice(kernel_rows, None)
        other_groups = groups[1:] if kernel_rows else groups
        output = definition.attend(
            queries[rest], keys, values, tables, slots[rest], positions[rest], other_groups, window, softcap
        )
        results.append(output)
    return torch.cat(results) if len(results) > 1 else results[0]


def _row_by_row(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    context: int,
    window: int,
    softcap: float,
) -> Tensor:
    """Launch the kernel on queries [rows, heads, dim]. Returns [rows, heads * dim]."""
    rows, heads, dim = queries.shape
    _, kv_heads, block_size, _ = keys.shape
    group = heads // kv_heads
    padded_dim = max(triton.next_power_of_2(dim), _MIN_DOT_SIZE)
    tile = _TILE_BYTES // (padded_dim * keys.itemsize)  # the positions that a program reads at a time
    tile = min(max(tile, _MIN_DOT_SIZE), 64)
    splits_to_fill_gpu = _PROGRAMS // (rows * kv_heads)
    splits_of_two_tiles = (window or context) // (2 * tile)
    splits = max(min(splits_to_fill_gpu, splits_of_two_tiles, _MAX_SPLITS), 1)

    output = definition.attend_shape(queries)
    if splits > 1:
        parts = queries.new_empty(rows, heads, splits, dim, dtype=torch.float32)
        log_sums = parts.new_empty(rows, heads, splits)
    else:
        parts = output
        log_sums = None
    _attend[rows, kv_heads, splits](
        queries.contiguous(),
        keys,
        values,
        tables,
        slots.contiguous(),
        positions.contiguous(),
        parts,
        log_sums,
        tables.shape[1],
        block_size,
        window,
        group,
        kv_heads,
        dim,
        padded_group=max(triton.next_power_of_2(group), _MIN_DOT_SIZE),
        padded_dim=padded_dim,
        tile=tile,
        softcap=softcap,
        num_warps=4,
        num_stages=3,
    )
    if splits > 1:
        _merge[rows * heads,](parts, log_sums, output, splits, dim, _MAX_SPLITS, padded_dim, num_warps=2)
    return output


_launch.register_fake(definition.attend_shape)
attend = torch.ops.omnirun.attend_triton.default
