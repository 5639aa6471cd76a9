"""Speech that reaches a limit that its caller did not set is made again, or fails."""

import attrs
import numpy as np
import pytest

from omnirun import Request
from omnirun.engine.handle import derived_seed
from omnirun.models.text import speech_text
from omnirun.request.result import join
from tests.helpers.support import TINY_TTS, assert_idle, build, by_segment

CAP = 4  # frames


@pytest.fixture(autouse=True)
def short_cap(monkeypatch):
    monkeypatch.setattr(speech_text, "MIN_FRAME_CAP", CAP)
    monkeypatch.setattr(speech_text, "FRAMES_PER_TOKEN", 0)


@pytest.fixture(scope="module")
def coin(speech_assembly):
    """Settings under which each step ends the speech with a chance of one in three."""
    [eos] = speech_assembly.loop.input_processor.model.eos_token_ids
    return {"allowed_token_ids": [eos, 1, 2], "temperature": 1e5, "min_tokens": 1, "text_layout": "incremental"}


def attempts(engine, coin, text, seed, segment=0):
    """The number of the first attempt that ends, and its audio. The explicit limit keeps each from being retried."""
    seeds = (derived_seed(seed, segment, number) for number in range(3))
    results = engine.generate(Request(text=text, seed=x, max_tokens=CAP, **coin) for x in seeds)
    return next(((n, x.audio) for n, x in enumerate(results) if x.finish_reason == "stop"), (None, None))


def assert_never_ended(result, place=""):
    assert (result.finish_reason, result.error_kind) == ("error", "engine")
    assert result.error.startswith(f"{place}the speech did not end")


@pytest.fixture
def seeds(speech_engine, coin):
    """For each attempt that can be the first to end, and for None: a seed, and the audio of that attempt."""
    found = {}
    for seed in range(300):
        number, audio = attempts(speech_engine, coin, "a", seed)
        found.setdefault(number, (seed, audio))
        if len(found) == 4:
            return found
    pytest.fail("the seeds do not cover every case")


def test_a_short_text_is_retried_until_some_of_it_has_been_heard(speech_engine, coin, seeds):
    for number, (seed, audio) in seeds.items():
        request = Request(text="a", seed=seed, **coin)
        [result] = speech_engine.generate([request])
        if number is None:
            assert_never_ended(result)
        else:
            assert (result.finish_reason, result.seed, result.warnings) == ("stop", seed, [])
            np.testing.assert_allclose(result.audio, audio, atol=1e-5)

    request = Request(text="a", seed=seeds[1][0], **coin)
    assert_never_ended(join(list(speech_engine.stream(request))))
    with speech_engine.open(request) as live:
        live.end()
        assert_never_ended(join(list(live)))
    speech_engine.set_first_audio_sink(lambda *_: True)
    try:
        assert_never_ended(speech_engine.generate([request])[0])
    finally:
        speech_engine.set_first_audio_sink(None)


def test_a_segment_is_retried_and_then_fails_its_text_after_those_before_it(speech_engine, coin):
    expected = []
    while (found := attempts(speech_engine, coin, "a", 1, len(expected)))[0] is not None:
        expected.append(found)
    assert {number for number, _ in expected} > {0}
    count = len(expected) + 2
    request = Request(text="a\n\n" * count, split="sentence", paragraph_pause_s=0, seed=1, **coin)
    (*segments, last), _ = by_segment(speech_engine, request)
    assert_never_ended(last, f"segment {len(expected) + 1} of {count}: ")
    for segment, (_, audio) in zip(segments, expected, strict=True):
        np.testing.assert_allclose(segment.audio, audio, atol=1e-5)
    assert join(list(speech_engine.stream(request))).finish_reason == "error"


def test_a_stored_take_that_never_ended_is_not_used(speech_engine, coin, seeds):
    seed, audio = seeds[1]
    request = Request(text="a", split="sentence", seed=seed, **coin)
    endless = attrs.evolve(request, max_tokens=2, ignore_eos=True)
    [take], store = by_segment(speech_engine, endless)
    [again], _ = by_segment(speech_engine, request, store)
    assert (take.finish_reason, again.finish_reason) == ("length", "stop")
    np.testing.assert_allclose(again.audio, audio, atol=1e-5)


def test_an_utterance_of_an_answer_is_retried_and_max_len_is_not_the_callers_limit(tiny_omni, coin, seeds):
    assembly = build(
        "omni", tiny_omni.folder, f"stages.talker.model.path={TINY_TTS}", "model.max_len=64", mode="kernels"
    )
    engine = assembly.engine
    asked = Request(text="?", max_tokens=1, allowed_token_ids=tiny_omni.tokenizer.encode("a"), talker=coin)
    retried, failed = engine.generate(attrs.evolve(asked, seed=seeds[number][0]) for number in (2, None))
    np.testing.assert_allclose(retried.audio, seeds[2][1], atol=1e-5)
    assert_never_ended(failed, "talker: ")
    assert_never_ended(join(list(engine.stream(attrs.evolve(asked, seed=seeds[2][0])))), "talker: ")
    endless = {"max_tokens": 100, "ignore_eos": True, "temperature": 0}
    assert_never_ended(engine.generate([attrs.evolve(asked, talker=endless)])[0], "talker: ")
    assert_idle(assembly.stages[1].loop)
