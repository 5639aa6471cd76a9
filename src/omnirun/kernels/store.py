"""From a layer's projections to its queries and its KV cache: q/k norm, rope and the write."""

import torch
from torch import Tensor

from omnirun.kernels.norm import rms_norm


def store(
    qkv: Tensor,  # [rows, heads + 2 * kv_heads, dim]
    norm: Tensor | None,  # [heads + kv_heads, dim]
    rope: Tensor,  # [positions, 2, dim / 2]: cosines and sines, in float32
    eps: float,
    keys: Tensor,  # attention.py gives the other shapes
    values: Tensor,
    tables: Tensor,
    slots: Tensor,
    positions: Tensor,
) -> Tensor:  # the queries, [rows, heads, dim]
    """Norm and rotate the queries and keys, write the keys and values to the cache, and return the queries."""
    _, kv_heads, block_size, _ = keys.shape
    blocks = tables[slots, positions // block_size % tables.shape[1]]  # [rows]
    offsets = positions % block_size
    qk = qkv[:, :-kv_heads]  # [rows, heads + kv_heads, dim]
    if norm is not None:
        qk = rms_norm(qk, norm, eps)
    qk = rotate(qk, rope[positions])
    keys[blocks, :, offsets] = qk[:, -kv_heads:]
    values[blocks, :, offsets] = qkv[:, -kv_heads:]
    return qk[:, :-kv_heads].contiguous()


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Apply the rotary embedding `rope` [rows, 2, dim / 2] to the two halves of each head of `x` [rows, heads, dim]."""
    halves: Tensor = x.unflatten(2, (2, -1)).float()  # [rows, heads, 2, dim / 2]
    sign = torch.arange(-1, 2, 2, device=x.device)[:, None]  # [[-1], [1]]
    cos = rope[:, None, :1]
    sin = rope[:, None, 1:]
    return (halves * cos + halves.flip(2) * sign * sin).flatten(2).to(x.dtype)
