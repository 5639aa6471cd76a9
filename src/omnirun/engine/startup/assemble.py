"""Builds an engine from its config."""

import contextlib
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch

from omnirun import disk_cache, machine
from omnirun.engine.frontend.engine import Engine
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.pipeline.loop import Pipeline
from omnirun.engine.pipeline.processor import ThinkerInputProcessor
from omnirun.engine.pipeline.relay import Stages
from omnirun.engine.startup.cache_size import count_blocks, count_idle_blocks
from omnirun.engine.startup.config import EngineConfig, naming_stage
from omnirun.engine.startup.slot_size import check_slots, is_out_of_memory
from omnirun.engine.step.loop import Loop, StepLoop
from omnirun.errors import ConfigError, RequestError
from omnirun.kernels import PYTORCH, Kernels
from omnirun.models.api import Model
from omnirun.models.loading.backend import Backend, LayerShard
from omnirun.models.loading.checkpoint import ModelConfig, content_digest
from omnirun.models.loading.quantizer import Quantizer
from omnirun.models.loading.weight_cache import WeightCache
from omnirun.models.registry import load_model
from omnirun.request.request import PROBE, Request
from omnirun.request.voices import VoiceFolder
from omnirun.runner.compile.compiler import Compiler
from omnirun.runner.parts.audio_streamer import AudioStreamer
from omnirun.runner.parts.protocols import Parts, RunnerContext
from omnirun.runner.runner import Runner
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.scheduler import Scheduler
from omnirun.threads import limit_threads

if TYPE_CHECKING:
    from omnirun.runner.ranks.ring import Ring

logger = logging.getLogger(__name__)


@attrs.frozen
class Stage:
    loop: StepLoop
    compiler: Compiler
    graph_bytes: int


@attrs.frozen
class Assembly:
    """An engine, and the insides that tasks report on."""

    engine: Engine
    root: Loop
    stages: list[Stage]

    @property
    def loop(self) -> StepLoop:
        return self.stages[0].loop

    @property
    def compiler(self) -> Compiler:
        return self.stages[0].compiler

    @property
    def graph_bytes(self) -> int:
        return sum(stage.graph_bytes for stage in self.stages)

    @property
    def fell_back(self) -> bool:
        """Whether some stage runs without a build that its config asks for."""
        return any(stage.compiler.fell_back for stage in self.stages)

    def counts(self) -> dict[str, int]:
        """Of all stages together, but the encoder's are the first stage's."""
        total: Counter[str] = Counter()
        for stage in self.stages:
            total.update(stage.loop.counts(), recompiles=stage.compiler.recompiles)
        encoder = attrs.asdict(self.loop.scheduler.encoder.stats)
        return dict(total) | {f"encoder_{name}": count for name, count in encoder.items()}


@attrs.frozen
class _Loaded:
    stage: str | None
    config: EngineConfig
    model: Model
    backend: Backend
    compiler: Compiler
    ring: "Ring | None"
    most_blocks: int = sys.maxsize  # that every pipeline rank has room for

    def count_blocks(self, reserved: int = 0) -> int:
        return min(count_blocks(self.config, self.model, self.backend.device, reserved), self.most_blocks)

    def input_processor(self, num_blocks: int) -> InputProcessor:
        config = self.config
        return InputProcessor(
            self.model, config.request, num_blocks * config.cache.block_size, VoiceFolder(config.voices_dir)
        )


def assemble(config: EngineConfig, probe: Request | None = None, *, wait_for_compiler: bool = True) -> Assembly:
    """Load, build and warm up. A `probe` that could not run is refused before the time to compile is spent.

    Every model is loaded before any cache takes its share of the memory that is left.
    """
    limit_threads(config.threads)
    named: dict[str | None, EngineConfig] = (
        {"thinker": config, "talker": config.talker} if config.talker else {None: config}
    )
    with disk_cache.within_limit():
        loaded = [_load(name, own, wait_for_compiler) for name, own in named.items()]
        _checked_intake([x.input_processor(x.count_blocks()) for x in loaded], probe)
        stages = [_warm_up(x) for x in loaded]
    loops = [stage.loop for stage in stages]
    intake = _checked_intake([loop.input_processor for loop in loops], probe)
    root: Loop = loops[0]
    if isinstance(intake, ThinkerInputProcessor) and config.talker:
        root = Pipeline(Stages(intake, *loops), config.talker.max_lead)
    machine.release_worker_threads()
    forkable = all(x.backend.device.type == "cpu" and x.ring is None for x in loaded)
    return Assembly(Engine(root, forkable=forkable), root, stages)


def _checked_intake(intakes: list[InputProcessor], probe: Request | None) -> InputProcessor:
    intake = ThinkerInputProcessor(*intakes) if len(intakes) > 1 else intakes[0]
    try:
        intake.plan(probe or PROBE, "", quiet=True)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    return intake


@contextlib.contextmanager
def _starting(name: str | None, config: EngineConfig) -> Iterator[torch.device]:
    with naming_stage(name):
        device = machine.choose_device(config.device, by_rank=config.ranks.count > 1)
        try:
            with machine.own_modes(device):
                yield device
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise ConfigError(
                f"{device} ran out of memory while the engine started. Free some, or lower scheduler.max_batch, "
                "scheduler.max_step_tokens, model.max_len or any other size that you have raised."
            ) from error


def _load(stage: str | None, config: EngineConfig, wait_for_compiler: bool) -> _Loaded:
    """On a pipeline rank other than 0, it never returns."""
    with _starting(stage, config) as device:
        compiler = Compiler(config.compile, device, wait=wait_for_compiler)
        backend = held = _backend(config.model, device, compiler)
        ring = None
        if config.ranks.count > 1:
            from omnirun.runner.ranks import forward as ranks

            ring, held = ranks.join(config.ranks.count, backend)
        elif config.connector.role == "encode":
            held = attrs.evolve(backend, shard=LayerShard(lambda depth: range(0), backend))
        model = load_model(config.model, held, speaks="mtp_head" in config.parts)
        machine.release_freed_memory()
        loaded = _Loaded(stage, config, model, backend, compiler, ring)
        return _among_ranks(loaded, ring) if ring else loaded


def _among_ranks(loaded: _Loaded, ring: "Ring") -> _Loaded:
    from omnirun.runner.ranks import forward as ranks

    model, block_size = loaded.config.model, loaded.config.cache.block_size
    settings = content_digest(model), loaded.backend.dtype, model.quantize, loaded.model.max_len, block_size
    if ring.rank == 0:
        return attrs.evolve(loaded, most_blocks=ranks.agree(ring, settings, loaded.count_blocks()))
    with contextlib.suppress(ConnectionError):  # that is how rank 0's end reaches the others
        ranks.agree(ring, settings, loaded.count_blocks())
        rank = ranks.OtherRank(loaded.model, block_size, loaded.backend.device)
        loaded.compiler.warm_up(rank.warm_up)
        rank.serve(ring)
    raise SystemExit(0)


def meet_ranks(config: EngineConfig) -> None:
    """Before a command's task, which may end without an engine. It returns only on rank 0."""
    if config.ranks.count > 1:
        from omnirun.runner.ranks.ring import connect

        if connect(config.ranks.count, machine.choose_device(config.device, by_rank=True)).rank:
            assemble(config)


def _warm_up(loaded: _Loaded) -> Stage:
    config, model, compiler = loaded.config, loaded.model, loaded.compiler
    with _starting(loaded.stage, config) as device:
        check_slots(config, model, device)
        most_blocks = loaded.count_blocks()
        context = RunnerContext(
            model=model,
            backend=loaded.backend,
            max_batch=config.scheduler.max_batch,
            max_step_tokens=config.scheduler.max_step_tokens,
            max_len=loaded.input_processor(most_blocks).max_len,
            block_size=config.cache.block_size,
            cuda_graphs=device.type == "cuda" and config.compile.cuda_graphs,
        )
        if model.notice:
            logger.info(model.notice.replace("model=", "stages.talker.model=") if loaded.stage else model.notice)
        runner = _build_runner(config, context, loaded.ring)
        reserved = compiler.warm_up(runner.profile)
        num_blocks = min(loaded.count_blocks(reserved), most_blocks)
        graph_bytes = runner.capture_model(num_blocks)
    pool = BlockPool(num_blocks, context.block_size, count_idle_blocks(config.cache, model, device, num_blocks))
    scheduler = Scheduler(config.scheduler, pool, config.cache.encoder_tokens)
    if config.connector.role:
        from omnirun.engine.connector.connector import ConnectedLoop

        return Stage(
            ConnectedLoop(scheduler, runner, loaded.input_processor(num_blocks), config), compiler, graph_bytes
        )
    return Stage(StepLoop(scheduler, runner, loaded.input_processor(num_blocks)), compiler, graph_bytes)


def _backend(config: ModelConfig, device: torch.device, compiler: Compiler) -> Backend:
    if device.type == "cuda" and "bfloat16" in (config.dtype, config.codec_dtype) and not machine.has_bfloat16(device):
        raise ConfigError(f"{device} has no bfloat16. Leave model.dtype and model.codec_dtype at auto.")
    dtype = machine.choose_dtype(config.dtype, device)
    kernels = compiler.kernels(dtype, quantized=config.quantize is not None)
    quantizer = _quantizer(config, device, kernels)
    cache = None
    if device.type == "cpu" and (quantizer or kernels is not PYTORCH):  # otherwise the weights are used as stored
        cache = WeightCache((dtype, config.quantize, kernels is PYTORCH), kernels.place)
    return Backend(
        device=device, dtype=dtype, quantizer=quantizer, kernels=kernels, weight_cache=cache, compile=compiler.compile
    )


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
    return Quantizer(config.quantize)


def _build_runner(config: EngineConfig, context: RunnerContext, ring: "Ring | None") -> Runner:
    built: dict[str, Any] = {name: part.build(context) for name, part in config.parts.items()}
    streamer = None
    if speech := context.model.speech:
        rows, capture = built["request_store"].rows, built["capture"]
        streamer = AudioStreamer(config.audio_streamer, context, speech.codec, rows, capture)
    parts = Parts(**built, logits_processors=config.logits_processors)
    if ring:
        from omnirun.runner.ranks.forward import LastRankRunner

        return LastRankRunner(context, parts, streamer, ring, config.ranks.timeout_s)
    return Runner(context, parts, streamer)
