"""All of a layer's attention in one launch, for sequences that lie in one small block.

The MTP head's sequences do, and it runs this 75 times for each audio frame.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels.gpu.overlap import can_overlap, let_next_start, wait_for_inputs
from omnirun.kernels.gpu.store import turned

MAX_POSITIONS = 32  # a program holds the whole block in registers


@triton.jit(do_not_specialize=["tables", "slots", "positions"])
def _store_and_attend(
    qkv,
    norm,
    rope,
    eps,
    keys,
    values,
    tables,
    slots,
    positions,
    mixed,
    length: tl.constexpr,
    block_size: tl.constexpr,
    group: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    padded_block: tl.constexpr,
    padded_dim: tl.constexpr,
):
    """Each program handles one query head of one sequence, and goes through the `length` new rows in order."""
    let_next_start()
    wait_for_inputs()
    first_row = tl.program_id(0).to(tl.int64) * length
    query_head = tl.program_id(1)
    head = query_head // group
    start = tl.load(positions + first_row).to(tl.int32)
    block = tl.load(tables + tl.load(slots + first_row))
    seen = tl.arange(0, padded_block)
    d = tl.arange(0, padded_dim)[None, :]
    places = ((block * kv_heads + head) * block_size + seen[:, None]) * dim + d
    earlier = (seen[:, None] < start) & (d < dim)
    key = tl.load(keys + places, earlier, 0.0)
    value = tl.load(values + places, earlier, 0.0)

    key_head = group * kv_heads + head + tl.arange(0, 1)
    query_heads = query_head + tl.arange(0, 1)
    for step in tl.static_range(length):
        row = first_row + step
        position = start + step
        source = qkv + row * (group + 2) * kv_heads * dim
        angles = rope + position * dim
        new_key = turned(source, norm, angles, eps, key_head, key_head >= 0, dim, padded_dim)
        new_value = tl.load(source + (key_head[:, None] + kv_heads) * dim + d, d < dim, 0.0)
        key = tl.where(seen[:, None] == position, new_key.to(key.dtype), key)
        value = tl.where(seen[:, None] == position, new_value, value)

        query = turned(source, norm, angles, eps, query_heads, query_heads >= 0, dim, padded_dim)
        scores = tl.sum(query * key.to(tl.float32), 1) * dim**-0.5  # [padded_block]
        scores = tl.where(seen <= position, scores, -float("inf"))
        weights = tl.exp(scores - tl.max(scores, 0))
        mix = tl.sum(weights[:, None] * value.to(tl.float32), 0) / tl.sum(weights, 0)
        own = (row * kv_heads * group + query_head) * dim + d
        tl.store(mixed + own, mix[None, :].to(mixed.dtype.element_ty), d < dim)

    # The first of a KV head's programs writes the new rows, which none of the others reads from the cache.
    new = (seen[:, None] >= start) & (seen[:, None] < start + length) & (d < dim)
    if query_head % group == 0:
        tl.store(keys + places, key, new)
        tl.store(values + places, value, new)


@torch.library.custom_op("omnirun::store_and_attend_triton", mutates_args=("keys", "values"))
def _launch(
    qkv: Tensor,
    norm: Tensor | None,
    rope: Tensor,
    eps: float,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
    groups: Tensor,
    window: int,
) -> Tensor:
    """Requires that `groups` has one entry, that each slot has one page, and that there is no window."""
    _, kv_heads, block_size, dim = keys.shape
    [(sequences, length, _)] = groups.tolist()
    group = qkv.shape[1] // kv_heads - 2  # the query heads for each KV head
    output = _empty_output(qkv, norm, rope, eps, keys)
    _store_and_attend[sequences, kv_heads * group](
        qkv.contiguous(),
        norm,
        rope,
        eps,
        keys,
        values,
        tables,
        slots.contiguous(),
        positions.contiguous(),
        output,
        length,
        block_size,
        group,
        kv_heads,
        dim,
        padded_block=triton.next_power_of_2(block_size),
        padded_dim=triton.next_power_of_2(dim),
        num_warps=2,
        launch_pdl=can_overlap(),
    )
    return output


def _empty_output(qkv: Tensor, norm: Tensor | None, rope: Tensor, eps: float, keys: Tensor, *_: object) -> Tensor:
    return qkv.new_empty(qkv.shape[0], (qkv.shape[1] - 2 * keys.shape[1]) * qkv.shape[2])


_launch.register_fake(_empty_output)
store_and_attend = torch.ops.omnirun.store_and_attend_triton.default
