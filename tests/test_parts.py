"""Swapping a part for a class of one's own."""

import attrs
import pytest

from omnirun import ConfigError, Request, parts
from tests.helpers.support import TINY_TTS, load


class CountingSampler:
    """Written against the Protocol alone: it counts up from `start`, a position at a time."""

    @attrs.frozen
    class Config:
        start: int = 0

    def __init__(self, config, context):
        self.start = config.start

    def admit(self, slot, request):
        pass

    def __call__(self, logits, slots, positions):
        return self.start + positions


class RepeatingHead(parts.CodePredictorHead):
    def __call__(self, hidden, first, slots, positions):
        return first[:, None].expand(-1, 16)


class Incomplete:
    Config = CountingSampler.Config

    def __init__(self, config, context):
        pass


def test_a_users_sampler(tiny_llama):
    engine = load("ar", tiny_llama, f"runner.sampler._target_={__name__}.CountingSampler", "+runner.sampler.start=100")
    results = engine.generate([Request(token_ids=[5], max_tokens=3), Request(token_ids=[5] * 8, max_tokens=2)])
    assert [result.token_ids for result in results] == [[100, 101, 102], [107, 108]]


def test_a_users_mtp_head():
    engine = load("ar_mtp", TINY_TTS, f"runner.mtp_head._target_={__name__}.RepeatingHead")
    [result] = engine.generate([Request(text="Hi.", max_tokens=3, ignore_eos=True, export=["codes"])])
    assert result.tensors["codes"].tolist() == [[token] * 16 for token in result.token_ids]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("runner.sampler._target_=nowhere.Sampler", "cannot import 'nowhere.Sampler'"),
        ("runner.sampler._target_=collections.Counter", "no attrs class named Config"),
        (f"runner.sampler._target_={__name__}.Incomplete", "lacks a method of omnirun.parts.Sampler"),
        ("+runner.sampler.start=1", "unknown key 'runner.sampler.start'"),
        ("runner.capture.buckets=[0]", "runner.capture.buckets"),
    ],
)
def test_a_wrong_part_is_named(tiny_llama, override, message):
    with pytest.raises(ConfigError, match=message):
        load("ar", tiny_llama, override)


class Follow:
    """A logits processor that makes each token the one before plus a step, which a request may choose."""

    def __init__(self, step):
        self.step = step

    def __call__(self, logits, token_ids, request):
        logits[token_ids[-1] + request.additional_information.get("step", self.step)] += 1000
        return logits


@pytest.mark.parametrize("extra", ["scheduler.overlap=true", "runner.drafter.max_tokens=3"])
def test_a_users_logits_processor(tiny_llama, extra):
    engine = load("ar", tiny_llama, f"+runner.logits_processors.mine={{_target_:{__name__}.Follow,step:1}}", extra)
    request = Request(token_ids=[5, 6, 7, 8, 50, 4], max_tokens=6)
    default, own, failed = engine.generate(
        attrs.evolve(request, additional_information=x) for x in (None, {"step": 10}, {"step": 900})
    )
    assert (default.token_ids, own.token_ids) == ([5, 6, 7, 8, 9, 10], [14, 24, 34, 44, 54, 64])
    assert "the logits processor Follow raised IndexError" in failed.error
