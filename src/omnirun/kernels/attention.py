"""Causal attention over a paged KV cache."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from omnirun.kernels.registry import define_op

# Not cuDNN, which builds a plan for every new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MAX_GATHERED = 2**16  # positions whose keys and values are copied at once, unless one sequence has more


def _attend(
    queries: Tensor,  # [rows, heads, dim]
    keys: Tensor,  # [blocks, kv_heads, block_size, dim], this step's rows already written
    values: Tensor,
    tables: Tensor,  # [slots, pages]: each slot's blocks; positions past the last page wrap around
    slots: Tensor,  # [rows]
    positions: Tensor,  # [rows]
    groups: Tensor,  # [groups, 3], on the host: sequences, rows of each, a bound on the positions each attends to
    window: int,  # a row sees this many positions, its own included; 0 for all
) -> Tensor:  # [rows, heads * dim]
    _, kv_heads, block_size, dim = keys.shape
    head = torch.arange(kv_heads, device=keys.device)[:, None]
    results, start = [], 0
    for sequences, length, context in _bounded(groups):
        rows = slice(start, start + sequences * length)
        start = rows.stop
        own = positions[rows].view(sequences, length, 1)
        seen = own[:, -1:] + torch.arange(1 - context, 1, device=keys.device)  # [sequences, 1, context]
        visible = (seen >= 0) & (seen <= own)
        if window:
            visible &= seen > own - window
        # Masked columns repeat position 0. Another request's stale NaN would pass through a zero weight.
        seen = seen.clamp(min=0)
        block = tables[slots[rows][::length, None, None], seen // block_size % tables.shape[1]]
        where = block, head, seen % block_size
        # The heads that share a key become extra query rows, which every attention back end accepts.
        query = queries[rows].view(sequences, length, kv_heads, -1, dim).permute(0, 2, 3, 1, 4)
        mask = visible.repeat(1, query.shape[2], 1)[:, None]
        with sdpa_kernel(_BACKENDS):
            mixed = F.scaled_dot_product_attention(query.flatten(2, 3), keys[where], values[where], mask)
        results.append(mixed.unflatten(2, (-1, length)).permute(0, 3, 1, 2, 4).reshape(sequences * length, -1))
    return torch.cat(results)


def _bounded(groups: Tensor) -> Iterator[tuple[int, int, int]]:
    for sequences, length, context in groups.tolist():
        most = max(_MAX_GATHERED // context, 1)
        for first in range(0, sequences, most):
            yield min(most, sequences - first), length, context


def attend_shape(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape[0], queries.shape[1] * queries.shape[2])


attend = define_op("attend" + torch.library.infer_schema(_attend, mutates_args=()), attend_shape, _attend)


def store_and_attend(
    store: Callable[..., Tensor],
    attend: Callable[..., Tensor],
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
    """All of a layer's attention between its two projections."""
    queries = store(qkv, norm, rope, eps, keys, values, tables, slots, positions)
    return attend(queries, keys, values, tables, slots, positions, groups, window)
