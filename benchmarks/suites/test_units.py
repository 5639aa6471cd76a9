"""pytest-benchmark suites for the step and its parts, at the presets' dimensions with random weights.

They use only public names, so any of them can be copied to time a part of your own.
"""

import os
import shlex

import pytest

from omnirun.models import CodecBatch
from omnirun.testing import Harness

OVERRIDES = "model.weights=random", "scheduler.max_batch=8", *shlex.split(os.environ.get("OMNIRUN_BENCH", ""))
batches = pytest.mark.parametrize("batch", [1, 8])


@pytest.fixture(scope="module")
def text():
    harness = Harness("ar", *OVERRIDES)
    yield harness
    assert harness.recompiles == 0


@pytest.fixture(scope="module")
def speech():
    harness = Harness("ar_mtp", "model=qwen3_tts_0_6b", *OVERRIDES)
    yield harness
    assert harness.recompiles == 0


@batches
@pytest.mark.parametrize("model", ["text", "speech"])
def test_step(benchmark, request, model, batch):
    """A speech step includes the codec whenever a chunk is due, so read its mean, not its median."""
    harness = request.getfixturevalue(model)
    harness.start(batch, max_tokens=999)
    benchmark.pedantic(harness.step, rounds=32, warmup_rounds=1)


@batches
@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"top_k": 50}, {"top_p": 0.9}], ids=lambda settings: next(iter(settings))
)
def test_sampler(benchmark, text, sampling, batch):
    step = text.start(batch, **{"temperature": 0.9, **sampling})
    sample = text.synchronized(text.parts.sampler)
    tokens = benchmark.pedantic(sample, (step.logits, step.slots, step.positions), rounds=200, warmup_rounds=1)
    assert tokens.shape == (batch,)


@batches
def test_mtp_head(benchmark, speech, batch):
    step = speech.start(batch)
    head = speech.synchronized(speech.parts.mtp_head)
    codes = benchmark.pedantic(head, (step.hidden, step.tokens, step.slots, step.positions), rounds=16, warmup_rounds=1)
    assert codes.shape == (batch, 16)


@pytest.mark.parametrize(("batch", "frames"), [(1, 1), (1, 8), (8, 8)])
def test_codec(benchmark, speech, batch, frames):
    slots = speech.start(batch, prompt_tokens=1).slots
    codec = speech.context.model.speech.codec
    state = codec.new_state(speech.context.num_slots, 8)
    chunk = CodecBatch(codes=slots.new_ones(batch, frames, 16), slots=slots, starts=slots * 0, seeds=slots)
    audio = benchmark.pedantic(speech.synchronized(codec.decode), (chunk, state), rounds=5, warmup_rounds=1)
    assert audio.shape == (batch, 1920 * frames)
