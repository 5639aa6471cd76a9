"""FlashAttention over the paged cache, for sequences with many new rows. It needs no gathered keys and no mask."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts
# These keep a program within the 99 KB of shared memory that sm_86 and sm_89 allow.
_QUERY_TILE_BYTES = 32768
_KEY_TILE_BYTES = 16384


@triton.jit(do_not_specialize=["tables", "slots", "positions", "length", "pages", "block_size"])
def _attend_prefill(
    queries,
    keys,
    values,
    tables,
    slots,
    positions,
    mixed,
    length,
    pages,
    block_size,
    window: tl.constexpr,
    group: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    padded_dim: tl.constexpr,
    query_tile: tl.constexpr,
    key_tile: tl.constexpr,
    softcap: tl.constexpr,
):
    """Each program handles one KV head of one sequence, and a tile of the `length * group` queries that read it."""
    head = tl.program_id(1)
    first_row = tl.program_id(2).to(tl.int64) * length
    table = tables + tl.load(slots + first_row) * pages

    # A tile that reaches past the sequence's end repeats its last row, and does not store the repeats.
    index = tl.program_id(0) * query_tile + tl.arange(0, query_tile)
    row = first_row + tl.minimum(index // group, length - 1)  # [query_tile]
    position = tl.load(positions + row).to(tl.int32)
    d = tl.arange(0, padded_dim)[None, :]
    own = ((row * kv_heads + head) * group + index % group)[:, None] * dim + d  # [query_tile, padded_dim]
    query = tl.load(queries + own, d < dim, 0.0)

    # Only positions that some query of the tile sees are loaded. Any other may hold another request's NaN.
    start = tl.maximum(tl.min(position, 0) + 1 - window, 0) if window else 0
    stop = tl.max(position, 0) + 1
    # Online softmax: `top` is the highest score so far, `total` the sum of weights, `mix` the weighted sum of values.
    top = tl.full([query_tile], -1e30, tl.float32)
    total = tl.zeros([query_tile], tl.float32)
    mix = tl.zeros([query_tile, padded_dim], tl.float32)
    for first in range(start, stop, key_tile):
        seen = first + tl.arange(0, key_tile)
        block = tl.load(table + seen // block_size % pages, seen < stop, 0)
        places = ((block * kv_heads + head) * block_size + seen % block_size)[:, None] * dim + d
        live = (seen < stop)[:, None] & (d < dim)
        key = tl.load(keys + places, live, 0.0)  # [key_tile, padded_dim]
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * dim**-0.5  # [query_tile, key_tile]
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh, which triton.language lacks
        visible = seen[None, :] <= position[:, None]
        if window:
            visible &= seen[None, :] > position[:, None] - window
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(top - higher)
        value = tl.load(values + places, live, 0.0)
        mix = tl.dot(weights.to(value.dtype), value, mix * fade[:, None], input_precision="ieee")
        top = higher
        total = total * fade + tl.sum(weights, 1)

    real = (index < length * group)[:, None] & (d < dim)
    tl.store(mixed + own, (mix / total[:, None]).to(mixed.dtype.element_ty), real)


def attend_prefill(
    output: Tensor,  # [rows, heads * dim], which this writes
    queries: Tensor,  # [rows, heads, dim]
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    length: int,
    window: int,
    softcap: float,
) -> None:
    """Launch the kernel on sequences of `length` rows each. All tensors are contiguous."""
    rows, heads, dim = queries.shape
    _, kv_heads, block_size, _ = keys.shape
    group = heads // kv_heads
    padded_dim = max(triton.next_power_of_2(dim), MIN_DOT_SIZE)
    head_bytes = padded_dim * keys.itemsize
    # Float32 is multiplied without tensor cores, and so is float16 on the cards before Ampere, whose default it is.
    # That takes more registers, so both get smaller tiles and more warps.
    tensor_cores = keys.dtype == torch.bfloat16
    max_tile = 64 if tensor_cores else 32
    query_tile = min(max(_QUERY_TILE_BYTES // head_bytes, MIN_DOT_SIZE), max_tile)
    key_tile = min(max(_KEY_TILE_BYTES // head_bytes, MIN_DOT_SIZE), max_tile)
    _attend_prefill[triton.cdiv(length * group, query_tile), kv_heads, rows // length](
        queries,
        keys,
        values,
        tables,
        slots,
        positions,
        output,
        length,
        tables.shape[1],
        block_size,
        window,
        group,
        kv_heads,
        dim,
        padded_dim=padded_dim,
        query_tile=query_tile,
        key_tile=key_tile,
        softcap=softcap,
        num_warps=4 if tensor_cores else 8,
        num_stages=2,
    )
