"""Copies a request's keys and values into the KV cache or out of it, as a shipped voice and a connector need.

Outside the cache they are [layers * 2, positions, kv_heads, dim]: each layer's keys and then its values.
"""

import torch
from torch import Tensor

from omnirun.models.layers.backbone import Cache
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.transfer import upload


def read_kv(context: RunnerContext, cache: Cache, block_ids: list[int], length: int) -> Tensor:
    """The first `length` positions of the request that has these blocks."""
    blocks, offsets = _locate(context, block_ids, range(length))
    kv = [view[blocks, :, offsets] for view in context.model.backbone.cache_views(cache)]
    return torch.stack(kv) if kv else torch.empty(0, length)


def write_kv(context: RunnerContext, cache: Cache, block_ids: list[int], positions: range, kv: Tensor) -> None:
    """Write these positions of `kv`, which is on the host and begins at position 0."""
    blocks, offsets = _locate(context, block_ids, positions)
    given = upload(kv[:, positions.start : positions.stop], context.device, kv.dtype)
    for view, values in zip(context.model.backbone.cache_views(cache), given, strict=True):
        view[blocks, :, offsets] = values.to(view.dtype)


def _locate(context: RunnerContext, block_ids: list[int], positions: range) -> tuple[Tensor, Tensor]:
    """Each position's block, and its offset in that block."""
    index = torch.arange(positions.start, positions.stop, device=context.device)
    return upload(block_ids, context.device)[index // context.block_size], index % context.block_size
