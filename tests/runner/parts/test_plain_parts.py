"""Each part can be written from its protocol alone: plain ones give what the default ones give."""

from collections import defaultdict

import attrs
import numpy as np
import pytest
import torch

from omnirun import Request
from tests.helpers import plain_parts
from tests.helpers.support import TINY_TTS, build, load

# Each part's plain class, and a method of it that the engine cannot do without.
PLAIN = {
    "request_store": (plain_parts.PlainStore, "append"),
    "input_batch": (plain_parts.PlainBatch, "prepare"),
    "sampler": (plain_parts.PlainSampler, "__call__"),
    "hidden_exporter": (plain_parts.PlainExporter, "collect"),
    "mtp_head": (plain_parts.PlainHead, "__call__"),
    "audio_streamer": (plain_parts.PlainStreamer, "step"),
    "capture": (plain_parts.PlainCapture, "wrap"),
}
GREEDY = Request(
    temperature=0,
    mtp={"temperature": 0},
    repetition_penalty=1,
    ignore_eos=True,
    export=["codes", "hidden", "hidden.1", "token_ids"],
)
REQUESTS = [
    attrs.evolve(GREEDY, text="Read as it is spoken.", text_layout="incremental", max_tokens=12),
    attrs.evolve(GREEDY, text="Hi.", text_layout="whole", max_tokens=10),
    attrs.evolve(GREEDY, text="This one makes way.", text_layout="incremental", max_tokens=10),
    attrs.evolve(GREEDY, text="A stop token ends it.", text_layout="whole", max_tokens=8, stop_token_ids=[52]),
]
# No prompt fits in a step, and three requests outgrow the cache.
TIGHT = "scheduler.max_batch=3", "scheduler.max_step_tokens=8", "cache.block_size=4", "cache.num_blocks=12"


def targets(names):
    return [f"runner.{name}._target_={plain_parts.__name__}.{PLAIN[name][0].__name__}" for name in names]


@pytest.fixture(scope="module")
def expected():
    results = load("ar_mtp", TINY_TTS).generate(REQUESTS)
    assert [result.finish_reason for result in results] == ["length", "length", "length", "stop"]
    return results


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of those methods, by part."""
    calls = defaultdict(list)

    def recorded(name, method):
        def run(self, *arguments):
            calls[name].append(arguments)
            return method(self, *arguments)

        return run

    for name, (cls, method) in PLAIN.items():
        monkeypatch.setattr(cls, method, recorded(name, getattr(cls, method)))
    return calls


@pytest.mark.parametrize(
    ("names", "overlap"),
    [
        *(pytest.param([name], False, id=name) for name in PLAIN),
        pytest.param(list(PLAIN), False, id="all"),
        pytest.param(list(PLAIN), True, id="all_with_overlap"),
    ],
)
def test_plain_parts_give_what_the_default_ones_give(expected, calls, names, overlap):
    assembly = build("ar_mtp", TINY_TTS, *TIGHT, f"scheduler.overlap={overlap}", *targets(names))
    results = assembly.engine.generate(REQUESTS)
    for result, right in zip(results, expected, strict=True):
        assert (result.error, result.token_ids) == (None, right.token_ids)
        torch.testing.assert_close(result.tensors, right.tensors, atol=1e-4, rtol=0)
        np.testing.assert_allclose(result.audio, right.audio, atol=1e-5, rtol=0, strict=True)
    assert assembly.counts()["preemptions"] > 0
    assert set(calls) == set(names)
    if "input_batch" in names:
        steps = [spans for (spans,) in calls["input_batch"]]
        assert any(len(spans) > 1 for spans in steps), "nothing was batched"
        assert any(not span.samples for spans in steps for span in spans), "no prompt was chunked"
        assert any(span.request.num_output for spans in steps for span in spans), "nothing came back with output"


def test_plain_parts_verify_a_text_models_drafts(tiny_llama, text_engine):
    names = "request_store", "input_batch", "sampler", "hidden_exporter", "capture"
    assembly = build("ar", tiny_llama, "runner.drafter.max_tokens=3", "runner.drafter.min_match=1", *targets(names))
    requests = [Request(token_ids=[5, 6, n] * 3, max_tokens=20, temperature=0, export=["hidden"]) for n in (7, 8)]
    for result, right in zip(assembly.engine.generate(requests), text_engine.generate(requests), strict=True):
        assert (result.error, result.token_ids) == (None, right.token_ids)
        torch.testing.assert_close(result.tensors, right.tensors, atol=1e-4, rtol=0)
    assert assembly.counts()["draft_tokens"] > 0


def test_a_sampler_gets_float32_logits_from_a_model_in_bfloat16(tiny_llama, calls):
    engine = load("ar", tiny_llama, "model.dtype=bfloat16", *targets(["sampler", "capture"]))
    engine.generate([Request(token_ids=[5], max_tokens=2)])
    assert {logits.dtype for logits, _, _ in calls["sampler"]} == {torch.float32}
