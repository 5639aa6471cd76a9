"""A continuous talker's fused decode against the parts one by one, which a request gets by exporting hidden states."""

import random

import attrs
import numpy as np
import pytest
import torch

from omnirun import Request
from omnirun.engine.step.protocols import ABORT, Submission
from omnirun.parts import FlowHead
from tests.helpers.support import assert_idle, build, in_mode, joined, prepared
from tests.helpers.tiny_pocket import TinyPocket


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return TinyPocket(tmp_path_factory.mktemp("pocket")).folder


def ask(seed, **fields):
    return Request(**{"text": "This one has five words.", "seed": seed, "export": ["latents"], **fields})


def by_parts(engine, request):
    return engine.generate([attrs.evolve(request, export=["latents", "hidden"])])[0]


def add(loop, request):
    """Adds it as `generate` does, with nobody listening. Returns its key, and the list that its result joins."""
    chunks = []
    unheard = attrs.evolve(prepared(loop.input_processor, request), wants_whole_chunks=True)
    loop.add(Submission(request=unheard, deliver=chunks.append, streams=False))
    return unheard.key, chunks


def assert_same(result, expected):
    assert result.error is None
    assert result.finish_reason == expected.finish_reason
    assert torch.equal(result.tensors["latents"], expected.tensors["latents"])
    np.testing.assert_array_equal(result.audio, expected.audio)


def spy(monkeypatch, owner, name):
    """The list of the method's calls."""
    calls = []
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or method(*args, **kwargs))
    return calls


@pytest.mark.parametrize(
    ("setting", "mode"),
    [
        in_mode("model.dtype=float32", "kernels"),
        in_mode("model.dtype=float32", "compiled", slow=True),
        in_mode("model.dtype=bfloat16", "compiled", slow=True),
    ],
)
def test_it_gives_the_same_bits_as_the_parts(folder, setting, mode, monkeypatch):
    assembly = build("ar_mtp", folder, setting, "scheduler.max_batch=4", mode=mode)
    engine = assembly.engine
    requests = [ask(seed, max_tokens=40) for seed in range(3)] + [ask(3, max_tokens=40, ignore_eos=True)]
    forwards = spy(monkeypatch, assembly.loop.runner, "run_backbone")
    expected = [by_parts(engine, request) for request in requests]
    assert len(forwards) > 40
    forwards.clear()

    for request, in_batch, own in zip(requests, engine.generate(requests), expected, strict=True):
        assert_same(in_batch, own)
        assert_same(engine.generate([request])[0], own)
        assert_same(joined(list(engine.stream(request))), own)
    assert len(forwards) <= 1 + 2 * len(requests)  # only the prompts
    assert assembly.loop.runner.compiler.recompiles == 0


@pytest.mark.parametrize("overlap", ["false", "true"])
@pytest.mark.parametrize(("block_size", "num_blocks"), [(3, 34), (16, 7)])
def test_frames_that_were_made_ahead_survive_arrivals_aborts_and_preemption(folder, block_size, num_blocks, overlap):
    settings = f"cache.block_size={block_size}", f"cache.num_blocks={num_blocks}", f"scheduler.overlap={overlap}"
    assembly = build("ar_mtp", folder, *settings, "scheduler.max_batch=2", mode="kernels")
    loop = assembly.loop
    requests = [ask(seed, max_tokens=8 + 5 * seed, ignore_eos=seed > 1, priority=-seed) for seed in range(5)]
    expected = [by_parts(assembly.engine, request) for request in requests]
    rng = random.Random(0)
    kept = []
    for _ in range(30):
        number = rng.randrange(len(requests))
        key, chunks = add(loop, requests[number])
        for _ in range(rng.randrange(1, 24)):
            loop.step()
        if rng.random() < 0.3:
            loop.finish(key, ABORT)
        else:
            kept.append((chunks, expected[number]))
    while loop.has_work:
        loop.step()
    for chunks, own in kept:
        assert_same(joined(chunks), own)
    assert loop.scheduler.counts.preemptions > 0
    assert_idle(loop)


def test_a_request_gets_none_of_the_frames_that_were_made_for_the_one_before_it_in_its_slot(folder):
    assembly = build("ar_mtp", folder, "scheduler.max_batch=1", "cache.block_size=64", mode="kernels")
    loop = assembly.loop
    longer = ask(2, text="This one has five wordss.", max_tokens=6)  # Its first decode is the other's second.
    expected = by_parts(assembly.engine, longer)
    key, _ = add(loop, ask(1))
    loop.step()
    loop.step()
    loop.finish(key, ABORT)
    assert_same(assembly.engine.generate([longer])[0], expected)


def test_it_runs_ahead_only_for_a_lone_request_without_a_listener_and_never_past_the_end(folder, monkeypatch):
    assembly = build("ar_mtp", folder, "cache.block_size=64", mode="kernels")
    loop = assembly.loop
    calls = spy(monkeypatch, FlowHead, "__call__")
    for request in ask(1), ask(2), ask(1, max_tokens=3), ask(1, max_tokens=4):
        calls.clear()
        [result] = assembly.engine.generate([request])
        assert len(calls) == len(result.tensors["latents"]) + (result.finish_reason == "stop")

    def count_calls_in_two_steps(*requests):
        calls.clear()
        for request in requests:
            loop.add(Submission(request=request, deliver=lambda chunk: None, streams=False))
        loop.step()
        loop.step()
        loop.abort_all()
        return len(calls)

    def request(*, unheard):
        return attrs.evolve(prepared(loop.input_processor, ask(1)), wants_whole_chunks=unheard)

    assert count_calls_in_two_steps(request(unheard=True)) > 2
    assert count_calls_in_two_steps(request(unheard=False)) == 2
    assert count_calls_in_two_steps(request(unheard=True), request(unheard=True)) == 2


class CountingHead(FlowHead):
    num_calls = 0

    def __call__(self, *inputs):
        self.num_calls += 1
        return super().__call__(*inputs)


def test_a_part_of_ones_own_is_called_once_in_every_step(folder):
    loop = build("ar_mtp", folder, f"runner.mtp_head._target_={__name__}.CountingHead", mode="kernels").loop
    head = loop.runner.parts.mtp_head
    head.num_calls = 0
    add(loop, ask(1, max_tokens=8, ignore_eos=True))
    for step in range(1, 9):
        loop.step()
        assert head.num_calls == step


def test_the_first_audio_waits_for_one_frame_even_if_only_one_row_of_the_prompt_is_not_cached(folder, monkeypatch):
    assembly = build("ar_mtp", folder, "cache.block_size=8", mode="kernels")
    engine = assembly.engine
    request = ask(1, text="Two or one.", max_tokens=6)
    assert prepared(assembly.loop.input_processor, request).prompt.length % 8 == 1
    calls = spy(monkeypatch, FlowHead, "__call__")
    frames_before = []
    engine.set_first_audio_sink(lambda *_: frames_before.append(len(calls)))
    for _ in range(2):
        calls.clear()
        engine.generate([request])
    assert frames_before == [1, 1]
