"""How many recurrent states an engine has: those of its slots, and those of its prefix cache."""

import torch

from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError
from omnirun.models.layers.recurrent import StateSizes, state_shapes
from omnirun.parts import Parts, RunnerContext
from omnirun.runner.recurrent import RecurrentForward
from omnirun.system import machine


def allocate_states(
    config: EngineConfig, context: RunnerContext, parts: Parts, forward: RecurrentForward, most_blocks: int
) -> tuple[int, int]:
    """Returns the states that the prefix cache may hold, and the bytes that the device does not yet count as used."""
    entry_bytes = sum(shape.nbytes for shape in state_shapes(context.model.backbone).values())
    saved = min((config.cache.state_mb << 20) // max(entry_bytes, 1), most_blocks) if config.cache.prefix else 0
    # A step may be taken back by one position, after a stop or a late grammar mask, or else by all of its drafts.
    max_drafts = min(parts.drafter.max_tokens, context.max_step_tokens) if parts.drafter else 0
    sizes = StateSizes(context.num_slots, ring=1 + max(max_drafts, 1), saved=saved)
    needed = sizes.entries * entry_bytes
    _check_memory(needed, context.device)
    forward.allocate_states(sizes, most_blocks, context.device)
    return saved, needed if context.device.type == "cpu" else 0


def _check_memory(needed: int, device: torch.device) -> None:
    memory = machine.memory_bytes(device)
    if needed > memory:
        raise ConfigError(
            f"the model's recurrent states need {needed >> 20:,} MiB, and {device} has {memory >> 20:,} MiB. "
            "Lower scheduler.max_batch, cache.state_mb or runner.drafter.max_tokens."
        )
