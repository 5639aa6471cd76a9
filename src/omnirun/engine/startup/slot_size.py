"""Whether the tensors that every slot has would fit in memory."""

import torch

from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError
from omnirun.models.api import Model
from omnirun.request.prepared import MAX_BAD_PHRASES, MAX_PHRASE_TOKENS
from omnirun.system import machine

_BYTES_PER_TOKEN = 13  # for each token of the vocabulary: its logit, and the sampler's bias, count and stop flag
_ALLOCATOR_SAYS = "can't allocate memory", "Storage size calculation overflowed", "integer multiplication overflow"


def check_slots(config: EngineConfig, model: Model, device: torch.device) -> None:
    """Estimate before allocating, since the host grants more memory than it has and kills the process later."""
    slot_bytes = _BYTES_PER_TOKEN * model.vocab_size + 4 * MAX_BAD_PHRASES * MAX_PHRASE_TOKENS
    keys = "scheduler.max_batch"
    if model.speech and config.max_chunk_frames:
        # The codec's state grows in step with the chunk, so two small ones tell the size of a large one.
        one, two = (sum(x.nbytes for x in model.speech.codec.new_state(1, frames).per_slot()) for frames in (1, 2))
        slot_bytes += one + (two - one) * (config.max_chunk_frames - 1)
        keys += " or runner.audio_streamer.chunk_frames"
    slots = config.scheduler.max_batch
    memory = machine.memory_bytes(device)
    if slots * slot_bytes > memory:
        raise ConfigError(
            f"a batch of {slots:,} needs at least {slots * slot_bytes >> 20:,} MiB, "
            f"and {device} has {memory >> 20:,} MiB. Lower {keys}."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(x in str(error) for x in _ALLOCATOR_SAYS)
