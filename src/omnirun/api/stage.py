"""Starts one model in two phases: `load_stage` reads its weights, and `warm_up_stage` builds its step loop."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs
import torch

from omnirun.audio.voices import VoiceFolder
from omnirun.config.schema import ModelConfig
from omnirun.engine.inputs.processor import InputProcessor, InputSettings
from omnirun.engine.startup.cache_size import count_blocks, count_idle_blocks
from omnirun.engine.startup.config import EngineConfig, naming_stage
from omnirun.engine.startup.parts import build_parts, extra_exports
from omnirun.engine.startup.slot_size import check_slots, is_out_of_memory
from omnirun.engine.startup.speculation import build_drafter, build_head_drafter, drafter_context
from omnirun.engine.startup.state_size import allocate_states
from omnirun.engine.step.loop import StepLoop
from omnirun.errors import ConfigError
from omnirun.kernels import PYTORCH, Kernels
from omnirun.models.api import Model
from omnirun.models.layers.recurrent import state_shapes
from omnirun.models.layers.steering import HasSites, Offer
from omnirun.models.loading.backend import Backend, LayerShard
from omnirun.models.loading.context import codec_matrix_dtype
from omnirun.models.loading.fingerprints import content_digest
from omnirun.models.loading.quantizer import Quantizer
from omnirun.models.loading.weight_cache import WeightCache
from omnirun.models.registry import default_dtype, load_model
from omnirun.runner.compile.compiler import Compiler
from omnirun.runner.compile.kernel_choice import choose_kernels
from omnirun.runner.forward import Forward, LocalForward
from omnirun.runner.parts.protocols import RunnerContext
from omnirun.runner.parts.sampler import GumbelSampler
from omnirun.runner.recurrent import RecurrentForward
from omnirun.runner.runner import Runner
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.scheduler import Scheduler
from omnirun.system import machine

if TYPE_CHECKING:
    from omnirun.scale.ranks.ring import Ring

logger = logging.getLogger(__name__)

_BEFORE_AMPERE = (
    "%s is older than Ampere, so Triton does not support it, and uses no tensor cores there. "
    "If a kernel cannot be built, set compile=eager."
)


@attrs.frozen
class LoadedStage:
    """A model whose weights are in memory, and which has no parts and no KV cache yet."""

    name: str | None  # "thinker" or "talker" in a pipeline
    config: EngineConfig
    model: Model
    backend: Backend
    compiler: Compiler
    ring: "Ring | None"
    offers: dict[int, Offer]  # of the layers in `runner.steering.layers`
    most_blocks: int = sys.maxsize  # the KV cache blocks that every rank has room for

    def count_blocks(self, reserved: int = 0) -> int:
        return min(count_blocks(self.config, self.model, self.backend.device, reserved), self.most_blocks)

    def input_processor(self, num_blocks: int) -> InputProcessor:
        config = self.config
        settings = InputSettings(
            defaults=config.request,
            cache_positions=num_blocks * config.cache.block_size,
            voices=VoiceFolder(config.voices_dir),
            extra_exports=extra_exports(config.parts),
            offers=self.offers,
            max_steering_vectors=config.max_steering_vectors,
            has_stock_sampler=config.parts["sampler"].target is GumbelSampler,
            prefill_only=config.connector.role in ("encode", "prefill"),
        )
        return InputProcessor(self.model, settings)


@attrs.frozen
class Stage:
    """One model's step loop, and what the metrics report about it."""

    loop: StepLoop
    compiler: Compiler
    graph_bytes: int
    codec_dtype: torch.dtype | None


def load_stage(name: str | None, config: EngineConfig, wait_for_compiler: bool) -> LoadedStage:
    """Read a model's weights. On a rank other than 0, it then serves that rank's layers and never returns."""
    with _starting(name, config) as device:
        compiler = Compiler(config.compile, device, wait=wait_for_compiler)
        backend = _backend(config.model, device, compiler)
        ring = None
        weights_backend = backend
        if config.ranks.count > 1:
            from omnirun.scale.ranks.forward import join

            ring, weights_backend = join(config.ranks.count, backend)
        elif config.connector.role == "encode":  # it runs only the encoder, so it loads no layers
            weights_backend = attrs.evolve(backend, shard=LayerShard(lambda depth: range(0), backend))
        model = load_model(config.model, weights_backend, has_mtp_head="mtp_head" in config.parts)
        offers = _list_layers(model, config.steered_layers)
        machine.release_freed_memory()
        loaded = LoadedStage(name, config, model, backend, compiler, ring, offers)
        return _among_ranks(loaded, ring) if ring else loaded


def warm_up_stage(loaded: LoadedStage) -> Stage:
    """Build the parts, compile, give the KV cache the memory that is left, and capture."""
    config = loaded.config
    model = loaded.model
    with _starting(loaded.name, config) as device:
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
            logger.info(model.notice.replace("model=", "stages.talker.model=") if loaded.name else model.notice)
        parts = build_parts(config.parts, config.logits_processors, context)
        forward = _forward(loaded)
        for_drafts = drafter_context(config, context, parts, forward)
        parts = attrs.evolve(parts, drafter=build_drafter(config, for_drafts))
        head_drafter = build_head_drafter(config, for_drafts, parts)
        runner = Runner(
            context, parts, forward, loaded.compiler, loaded.offers, config.max_steering_vectors, head_drafter
        )
        num_states, reserved = None, 0
        if isinstance(forward, RecurrentForward):
            num_states, reserved = allocate_states(config, context, parts, forward, most_blocks)
        reserved += loaded.compiler.warm_up(runner.profile)
        num_blocks = min(loaded.count_blocks(reserved), most_blocks)
        graph_bytes = runner.capture_model(num_blocks)

    connector = None
    if config.connector.role:
        from omnirun.scale.connector.connector import FolderConnector

        connector = FolderConnector(config, runner)
    max_idle = count_idle_blocks(config.cache, model, device, num_blocks)
    pool = BlockPool(num_blocks, context.block_size, max_idle, num_states)
    external_tokens = connector.external_tokens if connector else None
    scheduler = Scheduler(config.scheduler, pool, config.cache.encoder_tokens, external_tokens)
    processor = loaded.input_processor(num_blocks)
    loop = StepLoop(scheduler, runner, processor, connector, adapts_drafts=config.speculation.adaptive)
    codec_dtype = codec_matrix_dtype(config.model, loaded.backend) if model.speech else None
    return Stage(loop, loaded.compiler, graph_bytes, codec_dtype)


@contextlib.contextmanager
def _starting(name: str | None, config: EngineConfig) -> Iterator[torch.device]:
    """Sets torch's modes for the stage's device, and turns a lack of memory into a ConfigError."""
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


def _list_layers(model: Model, layers: tuple[int, ...]) -> dict[int, Offer]:
    backbone = model.backbone
    depth = backbone.spec.num_hidden_layers
    if max(layers, default=0) >= depth:
        raise ConfigError(f"runner.steering.layers: this model has the layers 0 to {depth - 1}. List only those.")
    if layers and backbone.layers and isinstance(backbone, HasSites):
        return backbone.list_layers(layers)
    return dict.fromkeys(layers, Offer())


def _among_ranks(loaded: LoadedStage, ring: "Ring") -> LoadedStage:
    from omnirun.scale.ranks.forward import OtherRank, agree

    config = loaded.config.model
    block_size = loaded.config.cache.block_size
    settings = content_digest(config), loaded.backend.dtype, config.quantize, loaded.model.max_len, block_size
    if ring.rank == 0:
        return attrs.evolve(loaded, most_blocks=agree(ring, settings, loaded.count_blocks()))
    with contextlib.suppress(ConnectionError):  # that is how the other ranks learn that rank 0 has ended
        agree(ring, settings, loaded.count_blocks())
        rank = OtherRank(loaded.model, block_size, loaded.backend.device)
        loaded.compiler.warm_up(rank.warm_up)
        rank.serve(ring)
    raise SystemExit(0)


def _forward(loaded: LoadedStage) -> Forward:
    block_size = loaded.config.cache.block_size
    if state_shapes(loaded.model.backbone):
        return RecurrentForward(loaded.model, block_size)
    if loaded.ring is None:
        return LocalForward(loaded.model, block_size)
    from omnirun.scale.ranks.forward import DistributedForward

    return DistributedForward(loaded.model, block_size, loaded.ring, loaded.config.ranks.timeout_s)


def _backend(config: ModelConfig, device: torch.device, compiler: Compiler) -> Backend:
    if device.type == "cuda" and "bfloat16" in (config.dtype, config.codec_dtype) and not machine.has_bfloat16(device):
        raise ConfigError(f"{device} has no bfloat16. Leave model.dtype and model.codec_dtype at auto.")
    if device.type == "cuda" and not machine.triton_supports(device):
        logger.warning(_BEFORE_AMPERE, device)
    dtype = machine.choose_dtype(default_dtype(config, device), device)
    kernels = choose_kernels(compiler.policy, dtype, quantized=config.quantize is not None)
    quantizer = _quantizer(config, device, kernels)
    cache = None
    if device.type == "cpu" and (quantizer or kernels is not PYTORCH):  # otherwise the weights are used as stored
        # Only the kernels that fuse ops repack the weights, so `fuses` tells the two layouts apart.
        cache = WeightCache((dtype, config.quantize, kernels.fuses), kernels.place)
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
