"""A voice that stops by itself before it has read all its text is tried again, or fails."""

import attrs
import numpy as np
import pytest

from omnirun import Request
from omnirun.engine.handle import derived_seed
from omnirun.engine.step.speech_output import DROPPED_TEXT, STOPPED_EARLY
from omnirun.jobs.store.writer import retry_seed
from omnirun.request.result import join
from tests.helpers.support import TINY_TTS, assert_idle, build, by_segment

TEXT = "qzq"


@pytest.fixture(scope="module")
def eos(speech_assembly):
    [token_id] = speech_assembly.loop.input_processor.model.eos_token_ids
    return token_id


@pytest.fixture(scope="module")
def coin(eos):
    """Settings under which each step but the first ends the speech with a chance of one in two."""
    return {"allowed_token_ids": [eos, 1], "temperature": 1e5, "min_tokens": 1, "text_layout": "incremental"}


@pytest.fixture(scope="module")
def seeds(speech_engine, coin, eos):
    """For each attempt that can be the first to read all the text, and for None: a seed, and that attempt's audio."""
    found = {}
    for seed in range(100):
        attempts = (Request(text=TEXT, seed=derived_seed(seed, 0, n), stop_token_ids=[eos], **coin) for n in range(3))
        results = speech_engine.generate(attempts)
        assert [result.finish_reason for result in results] == ["stop"] * 3
        whole = ((n, result.audio) for n, result in enumerate(results) if STOPPED_EARLY not in result.warnings)
        number, audio = next(whole, (None, None))
        found.setdefault(number, (seed, audio))
        if len(found) == 4:
            return found
    pytest.fail("the seeds do not cover every case")


def assert_dropped(result, place=""):
    assert (result.finish_reason, result.error_kind) == ("error", "engine")
    assert result.error == place + DROPPED_TEXT.message
    assert retry_seed(result) is not None


@pytest.mark.parametrize(("split", "place"), [("none", ""), ("sentence", "segment 1 of 1: ")])
def test_it_is_retried_until_some_of_it_has_been_heard(speech_engine, coin, seeds, split, place):
    for number, (seed, audio) in seeds.items():
        [result] = speech_engine.generate([Request(text=TEXT, seed=seed, split=split, max_tokens=50, **coin)])
        if number is None:
            assert_dropped(result, place)
        else:
            assert (result.finish_reason, result.seed, result.warnings) == ("stop", seed, [])
            np.testing.assert_allclose(result.audio, audio, atol=1e-5)
    request = Request(text=TEXT, seed=seeds[1][0], split=split, **coin)
    assert_dropped(join(list(speech_engine.stream(request))), place)


@pytest.mark.parametrize(
    "given", [{"token_ids": [40]}, {"text": "Some words "}, {"text": "Some words ", "split": "sentence"}]
)
def test_an_open_request_fails_if_its_voice_stops_before_its_input_does(speech_engine, eos, given):
    with speech_engine.open(Request(min_tokens=0, allowed_token_ids=[eos], **given)) as live:
        assert_dropped(join(list(live)))


def test_a_stop_that_was_asked_for_is_no_failure(speech_engine):
    request = Request(text=TEXT, text_layout="incremental", min_tokens=0, allowed_token_ids=[5])
    results = speech_engine.generate([attrs.evolve(request, stop_token_ids=[5]), attrs.evolve(request, max_tokens=1)])
    assert [result.finish_reason for result in results] == ["stop", "length"]


def test_a_stored_take_that_dropped_text_is_not_used(speech_engine, coin, seeds, eos):
    seed, audio = seeds[1]
    request = Request(text=TEXT, split="sentence", seed=seed, **coin)
    _, store = by_segment(speech_engine, attrs.evolve(request, stop_token_ids=[eos]))
    [again], store = by_segment(speech_engine, request, store)
    np.testing.assert_allclose(again.audio, audio, atol=1e-5)
    _, store = by_segment(speech_engine, request, store)
    assert [segment.is_reused for segment in store.segments] == [True]


def test_an_utterance_of_an_answer_is_retried(tiny_omni, coin, seeds):
    assembly = build("omni", tiny_omni.folder, f"stages.talker.model.path={TINY_TTS}", mode="kernels")
    engine = assembly.engine
    asked = Request(text="?", max_tokens=8, regex=TEXT, talker=coin)
    retried, failed = engine.generate(attrs.evolve(asked, seed=seeds[number][0]) for number in (2, None))
    np.testing.assert_allclose(retried.audio, seeds[2][1], atol=1e-5)
    assert_dropped(failed, "talker: ")
    assert_dropped(join(list(engine.stream(attrs.evolve(asked, seed=seeds[2][0])))), "talker: ")
    assert_idle(assembly.stages[1].loop)
