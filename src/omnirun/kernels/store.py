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
    _, kv_heads, block_size, _ = keys.shape
    blocks, offsets = tables[slots, positions // block_size % tables.shape[1]], positions % block_size
    qk = qkv[:, :-kv_heads]
    qk = _rotate(qk if norm is None else rms_norm(qk, norm, eps), rope[positions])
    keys[blocks, :, offsets] = qk[:, -kv_heads:]
    values[blocks, :, offsets] = qkv[:, -kv_heads:]
    return qk[:, :-kv_heads].contiguous()


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn the two halves of each head. x: [rows, heads, dim]; rope: [rows, 2, dim / 2]"""
    halves: Tensor = x.unflatten(2, (2, -1)).float()
    sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (halves * rope[:, None, :1] + halves.flip(2) * sign * rope[:, None, 1:]).flatten(2).to(x.dtype)
