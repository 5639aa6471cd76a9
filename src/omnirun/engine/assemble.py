"""Builds an engine from its config."""

import logging
from typing import Any

import attrs
import torch

from omnirun import machine
from omnirun.engine.cache_size import count_blocks, count_idle_blocks
from omnirun.engine.config import EngineConfig
from omnirun.engine.engine import Engine
from omnirun.engine.intake import Intake
from omnirun.engine.loop import StepLoop
from omnirun.errors import ConfigError, RequestError
from omnirun.kernels import PYTORCH, Kernels
from omnirun.models.backend import Backend
from omnirun.models.checkpoint import ModelConfig
from omnirun.models.loader import load_model
from omnirun.models.quantizer import Quantizer
from omnirun.request.request import Request
from omnirun.request.voices import VoiceFolder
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
    graph_bytes: int


def assemble(config: EngineConfig, probe: Request | None = None) -> Assembly:
    """Load, build and warm up. A `probe` that could not run is refused before the time to compile is spent."""
    device = machine.choose_device(config.device)
    try:
        with machine.own_modes(device):
            assembly = _assemble(config, probe, device)
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"{device} ran out of memory while the engine started. Free some, or lower scheduler.max_batch, "
            "scheduler.max_step_tokens or model.max_len."
        ) from error
    machine.release_worker_threads()
    return assembly


def _assemble(config: EngineConfig, probe: Request | None, device: torch.device) -> Assembly:
    compiler = Compiler(config.compile, device)
    backend = _backend(config.model, device, compiler)
    model = load_model(config.model, backend, speaks="mtp_head" in config.parts)
    machine.release_freed_memory()

    def checked_intake(num_blocks: int) -> Intake:
        intake = Intake(model, config.request, num_blocks * config.cache.block_size, VoiceFolder(config.voices_dir))
        try:
            intake.plan(probe or Request(token_ids=[0], max_tokens=1), "", quiet=True)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        return intake

    most_blocks = count_blocks(config, model, device)
    context = RunnerContext(
        model=model,
        backend=backend,
        max_batch=config.scheduler.max_batch,
        max_step_tokens=config.scheduler.max_step_tokens,
        max_len=checked_intake(most_blocks).max_len,
        block_size=config.cache.block_size,
        cuda_graphs=device.type == "cuda" and config.compile.cuda_graphs,
    )
    if model.notice:
        logger.info(model.notice)
    if compiler.mode == "inductor":
        logger.info("Warming up: some seconds, or a minute or more if this model has not been compiled here before.")
    runner = _build_runner(config, context)
    num_blocks = min(count_blocks(config, model, device, reserved=runner.profile()), most_blocks)
    intake, graph_bytes = checked_intake(num_blocks), runner.capture_model(num_blocks)
    compiler.seal()
    pool = BlockPool(num_blocks, context.block_size, count_idle_blocks(config.cache, model, device, num_blocks))
    loop = StepLoop(Scheduler(config.scheduler, pool), runner, intake)
    return Assembly(Engine(loop), loop, compiler, graph_bytes)


def _backend(config: ModelConfig, device: torch.device, compiler: Compiler) -> Backend:
    if device.type == "cuda" and "bfloat16" in (config.dtype, config.codec_dtype) and not machine.has_bfloat16(device):
        raise ConfigError(f"{device} has no bfloat16. Leave model.dtype and model.codec_dtype at auto.")
    dtype = machine.choose_dtype(config.dtype, device)
    kernels = compiler.kernels(dtype)
    quantizer = _quantizer(config, device, kernels)
    return Backend(device=device, dtype=dtype, quantizer=quantizer, kernels=kernels, fuse=compiler.fuse)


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
