"""pytest-benchmark suites for the step and its units, at the presets' dimensions with random weights."""

import os
import shlex

import pytest
import torch

from omnirun import Request
from omnirun.compose import compose
from omnirun.engine.startup.assemble import assemble
from omnirun.engine.startup.config import EngineConfig
from omnirun.engine.step.loop import abort
from omnirun.engine.step.request_state import RequestState

PRESETS = {"text": ("+runner=ar",), "speech": ("+runner=ar_mtp", "model=qwen3_tts_0_6b")}
OVERRIDES = "model.weights=random", "scheduler.max_batch=8", *shlex.split(os.environ.get("OMNIRUN_BENCH", ""))
batches = pytest.mark.parametrize("batch", [1, 8])


@pytest.fixture(scope="module")
def assemblies():
    def build(preset):
        return assemble(EngineConfig.from_tree(compose([*preset, *OVERRIDES]).tree))

    built = {name: build(preset) for name, preset in PRESETS.items()}
    yield built
    assert [assembly.compiler.recompiles for assembly in built.values()] == [0, 0]


@pytest.fixture
def decoding(assemblies):
    """Gives a step loop whose first `batch` slots hold requests that have just read their prompts."""

    def start(model, batch, **sampling):
        loop = assemblies[model].loop
        for seed in range(batch):
            request = Request(token_ids=[seed] * 32, max_tokens=999, ignore_eos=True, seed=seed, **sampling)
            loop.add(
                [
                    RequestState(
                        loop.input_processor.plan(request, ""), loop.input_processor.model, seed, bool, streams=False
                    )
                ]
            )
        loop.step()
        return loop

    yield start
    for assembly in assemblies.values():
        abort(assembly.loop, assembly.loop.trackers.values())


def timed(benchmark, loop, function, *arguments, rounds):
    def run():
        with torch.no_grad():
            result = function(*arguments)
        if loop.runner.context.backend.device.type == "cuda":
            torch.cuda.synchronize()
        return result

    return benchmark.pedantic(run, rounds=rounds, warmup_rounds=1)


def inputs(loop, batch, width):
    """Activations [batch, width], slots and positions."""
    backend = loop.runner.context.backend
    x = torch.randn(batch, width, generator=torch.Generator().manual_seed(0)).to(backend.device, backend.dtype)
    return x, torch.arange(batch, device=backend.device), torch.full((batch,), 40, device=backend.device)


@batches
@pytest.mark.parametrize("model", PRESETS)
def test_step(benchmark, decoding, model, batch):
    """A speech step includes the codec whenever a chunk is due, so read its mean, not its median."""
    loop = decoding(model, batch)
    timed(benchmark, loop, loop.step, rounds=32)
    assert len(loop.scheduler.schedule().num_scheduled_tokens) == batch


@batches
@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"top_k": 50}, {"top_p": 0.9}], ids=lambda settings: next(iter(settings))
)
def test_sampler(benchmark, decoding, sampling, batch):
    loop = decoding("text", batch, **{"temperature": 0.9, **sampling})
    logits, *places = inputs(loop, batch, loop.runner.context.model.head.outputs)
    assert timed(benchmark, loop, loop.runner.parts.sampler, logits.float(), *places, rounds=200).shape == (batch,)


@batches
def test_mtp_head(benchmark, decoding, batch):
    loop = decoding("speech", batch)
    hidden, slots, positions = inputs(loop, batch, 1024)
    codes = timed(benchmark, loop, loop.runner.parts.mtp_head, hidden, slots + 1, slots, positions, rounds=16)
    assert codes.shape == (batch, 16)


@pytest.mark.parametrize(("batch", "frames"), [(1, 1), (1, 8), (8, 8)])
def test_codec(benchmark, assemblies, batch, frames):
    loop = assemblies["speech"].loop
    codec, (_, slots, starts) = loop.runner.context.model.speech.codec, inputs(loop, batch, 1)
    codes, state = slots.new_ones(batch, frames, 16), codec.new_state(9, 8)
    audio = timed(benchmark, loop, codec.decode, codes, state, slots, starts * 0, rounds=5)
    assert audio.shape == (batch, 1920 * frames)
