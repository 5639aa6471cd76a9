"""q/k norm, rope and the KV write in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirun.kernels.gpu.overlap import can_overlap, let_next_start, wait_for_inputs


@triton.jit
def turned(row, norm, angles, eps, heads, real, dim: tl.constexpr, padded_dim: tl.constexpr):
    """Norm and rotate the given `heads` of one row. Returns [heads, padded_dim] in float32, with zeros as padding."""
    d = tl.arange(0, padded_dim)[None, :]
    own = heads[:, None] * dim + d
    partner = heads[:, None] * dim + (d + dim // 2) % dim
    mask = real[:, None] & (d < dim)
    x = tl.load(row + own, mask, 0.0).to(tl.float32)
    y = tl.load(row + partner, mask, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / dim + eps)[:, None]
        x = tl.where(mask, x * scale * tl.load(norm + own, mask, 0.0).to(tl.float32), 0.0)
        y = tl.where(mask, y * scale * tl.load(norm + partner, mask, 0.0).to(tl.float32), 0.0)
    cos = tl.load(angles + d % (dim // 2))
    sin = tl.load(angles + dim // 2 + d % (dim // 2))
    return x * cos + tl.where(d < dim // 2, -y, y) * sin


@triton.jit(do_not_specialize=["tables", "slots", "positions", "pages", "block_size"])
def _store(
    qkv,
    norm,
    rope,
    eps,
    keys,
    values,
    tables,
    slots,
    positions,
    queries,
    pages,
    block_size,
    group: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_dim: tl.constexpr,
):
    """Each program handles one KV head of one row, and the `group` query heads that read it."""
    let_next_start()
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    position = tl.load(positions + row).to(tl.int32)
    block = tl.load(tables + tl.load(slots + row) * pages + position // block_size % pages)
    place = ((block * kv_heads + head) * block_size + position % block_size) * dim
    source = qkv + row * (group + 2) * kv_heads * dim

    # the key follows its queries
    member = tl.arange(0, padded_heads)
    d = tl.arange(0, padded_dim)[None, :]
    heads = tl.where(member < group, head * group + member, group * kv_heads + head)
    x = turned(source, norm, rope + position * dim, eps, heads, member <= group, dim, padded_dim)
    x = x.to(keys.dtype.element_ty)
    tl.store(queries + (row * group * kv_heads + heads[:, None]) * dim + d, x, (member < group)[:, None] & (d < dim))
    tl.store(tl.broadcast_to(keys + place + d, x.shape), x, (member == group)[:, None] & (d < dim))
    tl.store(values + place + d, tl.load(source + ((group + 1) * kv_heads + head) * dim + d, d < dim), d < dim)


@torch.library.custom_op("omnirun::store_triton", mutates_args=("keys", "values"))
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
) -> Tensor:
    _, kv_heads, block_size, dim = keys.shape
    queries = _empty_queries(qkv, norm, rope, eps, keys)
    group = queries.shape[1] // kv_heads  # the query heads for each KV head
    _store[len(qkv), kv_heads](
        qkv.contiguous(),
        norm,
        rope,
        eps,
        keys,
        values,
        tables,
        slots.contiguous(),
        positions.contiguous(),
        queries,
        tables.shape[1],
        block_size,
        group,
        kv_heads,
        dim,
        padded_heads=triton.next_power_of_2(group + 1),
        padded_dim=triton.next_power_of_2(dim),
        num_warps=2,
        launch_pdl=can_overlap(),
    )
    return queries


def _empty_queries(qkv: Tensor, norm: Tensor | None, rope: Tensor, eps: float, keys: Tensor, *_: object) -> Tensor:
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * keys.shape[1], qkv.shape[2])


_launch.register_fake(_empty_queries)
store = torch.ops.omnirun.store_triton.default
