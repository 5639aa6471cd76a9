"""Swapping a part for a class of one's own."""

import attrs
import pytest
from support import TINY_TTS, load

from omnirun import ConfigError, Request, parts


class CountingSampler:
    """Written against the Protocol alone: it counts up from `start`, a position at a time."""

    @attrs.frozen
    class Config:
        greedy_below: float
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
