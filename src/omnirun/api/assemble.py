"""Builds an engine from its config."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import attrs

from omnirun.api import routing
from omnirun.api.engine import Engine
from omnirun.api.stage import Stage, load_stage, warm_up_stage
from omnirun.config.schema import ModelConfig
from omnirun.engine.driver import Driver
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.startup.config import EngineConfig
from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.protocols import Loop
from omnirun.errors import ConfigError, RequestError
from omnirun.request.request import Request
from omnirun.runner.compile.compiler import Compiler
from omnirun.system import disk_cache, machine
from omnirun.system.threads import limit_threads


@attrs.frozen
class Occupancy:
    """The load on an engine's stages at one moment."""

    running: int  # the requests that hold a slot
    waiting: int  # those that hold none
    kv_usage: float  # the share of the blocks that requests hold, in the fullest cache


@attrs.frozen
class Assembly:
    """An engine, and the insides that tasks report on."""

    engine: Engine
    driver: Driver
    root: Loop  # what the engine drives: the one stage's loop, or the pipeline
    stages: list[Stage]

    @property
    def loop(self) -> StepLoop:
        return self.stages[0].loop

    def speech_engine(self) -> Engine:
        """An engine that speaks given texts. In a pipeline, they go straight to the talker, and share its batches."""
        return Engine(self.driver, self.stages[-1].loop) if len(self.stages) > 1 else self.engine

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

    @property
    def parts(self) -> dict[str, str]:
        return dict(self.root.describe_parts())

    def occupancy(self) -> Occupancy:
        """How full the stages are now. It may be read while a step runs."""
        loops = [stage.loop for stage in self.stages]
        running = sum(loop.scheduler.num_running for loop in loops)
        num_requests = sum(len(loop.requests) for loop in loops)
        pools = [loop.scheduler.pool for loop in loops]
        kv_usage = max(1 - pool.num_free / pool.size for pool in pools)
        return Occupancy(running, max(num_requests - running, 0), kv_usage)

    def counts(self) -> dict[str, int]:
        """The sums over all stages. The encoder's counts are those of the first stage alone."""
        total: Counter[str] = Counter()
        for stage in self.stages:
            total.update(stage.loop.counts(), recompiles=stage.compiler.recompiles)
        encoder = attrs.asdict(self.loop.scheduler.encoder.stats)
        return dict(total) | {f"encoder_{name}": count for name, count in encoder.items()}


def assemble(config: EngineConfig, probe: Request | None = None, *, wait_for_compiler: bool = True) -> Assembly:
    """Load, build and warm up. A `probe` that could not run is refused before the time to compile is spent.

    Every model is loaded before any cache takes its share of the memory that is left.
    """
    limit_threads(config.threads)
    configs: dict[str | None, EngineConfig] = {None: config}
    if config.talker:
        configs = {"thinker": config, "talker": _talker_config(config, config.talker)}
    with disk_cache.within_limit():
        loaded = [load_stage(name, own, wait_for_compiler) for name, own in configs.items()]
        planned = [stage.input_processor(stage.count_blocks()) for stage in loaded]
        _check_probe(planned, probe)
        stages = [warm_up_stage(stage) for stage in loaded]
    loops = [stage.loop for stage in stages]
    processors = [loop.input_processor for loop in loops]
    if [x.settings.cache_positions for x in processors] != [x.settings.cache_positions for x in planned]:
        _check_probe(processors, probe)  # Warming up has left the caches less room.
    root: Loop = loops[0]
    if config.talker:
        from omnirun.omni.pipeline import Pipeline

        root = Pipeline(loops[0], loops[1], config.talker.max_lead)
    machine.release_worker_threads()
    forkable = all(stage.backend.device.type == "cpu" and stage.ring is None for stage in loaded)
    description = " spoken by ".join(_describe(stage.config.model) for stage in loaded)
    driver = Driver(root, forkable=forkable)
    return Assembly(Engine(driver, root, description), driver, root, stages)


def _talker_config(config: EngineConfig, talker: EngineConfig) -> EngineConfig:
    from omnirun.omni.processor import talker_defaults

    with _as_config_error():
        return attrs.evolve(talker, request=talker_defaults(config.request))


def _describe(model: ModelConfig) -> str:
    """What an engine's repr calls a model."""
    words = [model.path]
    if model.adapter:
        words.append(f"with {model.adapter}")
    if model.weights == "random":
        words.append("with random weights")
    if model.quantize:
        words.append(f"in {model.quantize}")
    return " ".join(words)


def _check_probe(processors: list[InputProcessor], probe: Request | None) -> None:
    """The engine whose stages have these input processors must accept the `probe`."""
    processor = processors[0]
    if len(processors) > 1:
        from omnirun.omni.processor import ThinkerInputProcessor

        processor = ThinkerInputProcessor(*processors)
    with _as_config_error():
        routing.prepare(processor, probe or processor.probe, "", quiet=True)


@contextlib.contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ConfigError(str(error)) from None


def meet_ranks(config: EngineConfig) -> None:
    """Connect the ranks before a command's task, since that may end without an engine. It returns only on rank 0."""
    if config.ranks.count > 1:
        from omnirun.scale.ranks.ring import connect

        if connect(config.ranks.count, machine.choose_device(config.device, by_rank=True)).rank:
            assemble(config)
