"""How many blocks the KV cache has, and how many of them may hold prefixes that no request is using."""

import torch

from omnirun.config.schema import CacheConfig
from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError
from omnirun.models.api import Model
from omnirun.system import machine


def count_blocks(config: EngineConfig, model: Model, device: torch.device, reserved: int = 0) -> int:
    """The size of the KV cache, if `reserved` bytes are to stay free for steps and graphs."""
    cache = config.cache
    most_ever_used = config.scheduler.max_batch * -(-model.max_len // cache.block_size)
    block_bytes = _block_bytes(cache, model)
    blocks_in_memory = max((machine.memory_bytes(device) - reserved) // block_bytes - 1, 0)  # less the scratch block
    count = cache.num_blocks or min(most_ever_used, int(cache.memory_fraction * blocks_in_memory))
    if not 0 < count <= blocks_in_memory:
        beside = f" beside the {reserved >> 20:,} MiB that steps need (see scheduler.max_batch)" if reserved else ""
        raise ConfigError(
            f"the KV cache would have {count} blocks, and {device} has memory for {blocks_in_memory}{beside}. "
            "Change cache.num_blocks, cache.memory_fraction or cache.block_size."
        )
    return count


def count_idle_blocks(cache: CacheConfig, model: Model, device: torch.device, num_blocks: int) -> int:
    """On a CPU there is a limit by default, because the host commits the cache's memory only as it is used."""
    if not cache.prefix:
        return 0
    if cache.prefix_mb is None and device.type == "cuda":
        return num_blocks
    return max((cache.prefix_mb or 256) * 2**20 // _block_bytes(cache, model), 1)


def _block_bytes(cache: CacheConfig, model: Model) -> int:
    """A model without attention has no KV, and its blocks only name prefixes. They count as a byte."""
    return max(cache.block_size * model.backbone.bytes_per_position, 1)
