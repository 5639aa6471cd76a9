"""Builds an engine from its config."""

import logging
from typing import Any

import attrs
import torch

from omnirun import machine
from omnirun.engine.config import CacheConfig, EngineConfig
from omnirun.engine.engine import Engine
from omnirun.engine.intake import Intake
from omnirun.engine.loop import StepLoop
from omnirun.errors import ConfigError, RequestError
from omnirun.kernels import PYTORCH, Kernels
from omnirun.models.backend import Backend
from omnirun.models.checkpoint import ModelConfig
from omnirun.models.loader import load_model
from omnirun.models.model import Model
from omnirun.models.quantizer import Quantizer
from omnirun.request.request import Request
from omnirun.runner.audio_streamer import AudioStreamer
from omnirun.runner.compiler import Compiler
from omnirun.runner.protocols import Parts, RunnerContext
from omnirun.runner.runner import Runner
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


@attrs.frozen
class Assembly:
    """An engine, and the insides that tasks report on."""

    engine: Engine
    loop: StepLoop
    compiler: Compiler


def assemble(config: EngineConfig, probe: Request | None = None) -> Assembly:
    """Load, build and warm up. A `probe` that could not run is refused before the time to compile is spent."""
    device = machine.choose_device(config.device)
    with machine.own_modes(device):
        assembly = _assemble(config, probe, device)
    machine.release_worker_threads()
    return assembly


def _assemble(config: EngineConfig, probe: Request | None, device: torch.device) -> Assembly:
    dtype = machine.choose_dtype(config.model.dtype, device)
    compiler = Compiler(config.compile, device)
    kernels = compiler.kernels(dtype)
    quantizer = _quantizer(config.model, device, kernels)
    backend = Backend(device=device, dtype=dtype, quantizer=quantizer, kernels=kernels, fuse=compiler.fuse)
    model = load_model(config.model, backend, speaks="mtp_head" in config.parts)
    machine.release_freed_memory()

    block_size, num_blocks = config.cache.block_size, _count_blocks(config, model, device)
    intake = Intake(model, config.request, num_blocks * block_size)
    try:
        intake.prepare(probe or Request(token_ids=[0], max_tokens=1), "", quiet=True)
    except RequestError as error:
        raise ConfigError(str(error)) from None

    context = RunnerContext(
        model=model,
        backend=backend,
        max_batch=config.scheduler.max_batch,
        max_len=intake.max_len,
        num_blocks=num_blocks,
        block_size=block_size,
        cuda_graphs=device.type == "cuda" and compiler.mode == "inductor",
    )
    if model.notice:
        logger.info(model.notice)
    if compiler.mode == "inductor":
        logger.info("Warming up: some seconds, or a minute or more if this model has not been compiled here before.")
    runner = _build_runner(config, context)
    runner.capture_model()
    compiler.seal()
    pool = BlockPool(num_blocks, block_size, _count_idle_blocks(config.cache, context))
    loop = StepLoop(Scheduler(config.scheduler, pool), runner, intake)
    return Assembly(Engine(loop), loop, compiler)


def _quantizer(config: ModelConfig, device: torch.device, kernels: Kernels) -> Quantizer | None:
    if config.quantize is None:
        return None
    if device.type != "cpu":
        raise ConfigError("model.quantize works only on a CPU. Remove it, or set device=cpu.")
    if kernels is PYTORCH:
        logger.warning(
            "without omnirun's CPU kernels, model.quantize saves memory and is slow. "
            "They need a C++ compiler, compile.cpu_kernels=true, and float32 or bfloat16."
        )
    return Quantizer(config.quantize, machine.cache_root() / "quantized")


def _build_runner(config: EngineConfig, context: RunnerContext) -> Runner:
    built: dict[str, Any] = {name: part.build(context) for name, part in config.parts.items()}
    streamer = None
    if speech := context.model.speech:
        rows, capture = built["request_store"].rows, built["capture"]
        streamer = AudioStreamer(config.audio_streamer, context, speech.codec, rows, capture)
    return Runner(context, Parts(**built, logits_processors=config.logits_processors), streamer)


def _count_blocks(config: EngineConfig, model: Model, device: torch.device) -> int:
    cache = config.cache
    usable = config.scheduler.max_batch * -(-model.max_len // cache.block_size)
    blocks_in_memory = machine.memory_bytes(device) // (cache.block_size * model.backbone.bytes_per_position)
    count = cache.num_blocks or min(usable, int(cache.memory_fraction * blocks_in_memory))
    if not 0 < count <= blocks_in_memory:
        raise ConfigError(
            f"the KV cache would have {count} blocks, and {device} has memory for {blocks_in_memory}. "
            "Change cache.num_blocks, cache.memory_fraction or cache.block_size."
        )
    return count


def _count_idle_blocks(cache: CacheConfig, context: RunnerContext) -> int:
    """The host commits the cache's memory only as it is used, so there a prefix cache without a limit would grow."""
    if not cache.prefix:
        return 0
    if cache.prefix_mb is None and context.backend.device.type == "cuda":
        return context.num_blocks
    return max((cache.prefix_mb or 256) * 2**20 // (cache.block_size * context.model.backbone.bytes_per_position), 1)
