"""Causal attention over a paged KV cache."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from omnirun.kernels.registry import define_op

# cuDNN is left out, because it builds a plan for every new length.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MAX_GATHERED = 2**16  # the most positions whose keys and values are copied at once, unless one sequence has more


def _attend(
    queries: Tensor,  # [rows, heads, dim]
    keys: Tensor,  # [blocks, kv_heads, block_size, dim], this step's rows already written
    values: Tensor,
    tables: Tensor,  # [slots, pages]: each slot's blocks; positions past the last page wrap around
    slots: Tensor,  # [rows]
    positions: Tensor,  # [rows]
    groups: Tensor,  # [groups, 3], on the host: the number of sequences, the rows of each, a bound on context length
    window: int,  # a row sees this many positions, its own included; 0 for all
    softcap: float = 0.0,  # unless it is 0, each score becomes softcap * tanh(score / softcap), as in Gemma 2
) -> Tensor:  # [rows, heads * dim]
    """Gather each group's keys and values into a dense batch, and run PyTorch's attention on it."""
    _, kv_heads, block_size, dim = keys.shape
    head_index = torch.arange(kv_heads, device=keys.device)[:, None]
    results = []
    start = 0
    for sequences, length, context in _split_groups(groups):
        rows = slice(start, start + sequences * length)
        start = rows.stop
        query_positions = positions[rows].view(sequences, length, 1)
        # [sequences, 1, context]: the `context` positions that end at each sequence's last row. Some may be negative.
        key_positions = query_positions[:, -1:] + torch.arange(1 - context, 1, device=keys.device)
        visible = (key_positions >= 0) & (key_positions <= query_positions)  # [sequences, length, context]
        if window:
            visible &= key_positions > query_positions - window

        # Negative positions read position 0 of the same sequence. They must not read stale memory, because another
        # request's NaN would pass through a zero weight.
        key_positions = key_positions.clamp(min=0)
        sequence_slots = slots[rows][::length, None, None]
        blocks = tables[sequence_slots, key_positions // block_size % tables.shape[1]]
        cache_index = (blocks, head_index, key_positions % block_size)  # gathers [sequences, kv_heads, context, dim]

        # The heads that share a key become extra query rows, which every attention back end accepts.
        query = queries[rows].view(sequences, length, kv_heads, -1, dim)
        query = query.permute(0, 2, 3, 1, 4)  # [sequences, kv_heads, heads / kv_heads, length, dim]
        mask = visible.repeat(1, query.shape[2], 1)[:, None]
        output = _masked_attention(query.flatten(2, 3), keys[cache_index], values[cache_index], mask, softcap)
        output = output.unflatten(2, (-1, length)).permute(0, 3, 1, 2, 4)  # [sequences, length, kv_heads, ..., dim]
        results.append(output.reshape(sequences * length, -1))
    return torch.cat(results)


def _masked_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, softcap: float) -> Tensor:
    """All but the mask are [sequences, kv_heads, rows or context, dim]. PyTorch's attention has no soft cap."""
    if not softcap:
        with sdpa_kernel(SDPA_BACKENDS):
            return F.scaled_dot_product_attention(queries, keys, values, mask)
    scores = queries.float() @ keys.float().mT * queries.shape[3] ** -0.5
    scores = softcap * torch.tanh(scores / softcap)
    return scores.masked_fill(~mask, -torch.inf).softmax(3).to(values.dtype) @ values


def _split_groups(groups: Tensor) -> Iterator[tuple[int, int, int]]:
    """The groups, split between sequences so that each gathers at most `_MAX_GATHERED` positions."""
    for sequences, length, context in groups.tolist():
        max_sequences = max(_MAX_GATHERED // context, 1)
        for first in range(0, sequences, max_sequences):
            yield min(max_sequences, sequences - first), length, context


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
    softcap: float = 0.0,
) -> Tensor:
    """A layer's attention between its two projections: `store` writes the KV cache, and `attend` reads it."""
    queries = store(qkv, norm, rope, eps, keys, values, tables, slots, positions)
    return attend(queries, keys, values, tables, slots, positions, groups, window, softcap)
