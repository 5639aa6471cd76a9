"""What one request brings, a slow grammar, a long list, code that raises or a fork, must not reach the others."""

import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import attrs
import jsonschema
import llguidance
import numpy as np
import pytest
import torch
import transformers

from omnirun import Request
from omnirun.models.text.grammar import Matcher
from tests.helpers.support import TINY_TTS, assert_idle, build, joined, load, submit

FREE = Request(id="free", token_ids=[5, 6], max_tokens=12, ignore_eos=True)
DIGITS = Request(token_ids=[9] * 20, regex="[0-9]{8}", temperature=1, seed=3, export=["hidden", "token_ids"])


@pytest.fixture(scope="module")
def folder(make_text_model):
    _, folder = make_text_model(vocab_size=380)
    transformers.Qwen2TokenizerFast.from_pretrained(TINY_TTS).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return load("ar", folder)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_late_mask_delays_only_its_request_and_changes_nothing(folder, engine, overlap, monkeypatch):
    [expected] = engine.generate([DIGITS])
    loop, jobs = build("ar", folder, f"scheduler.overlap={overlap}", "scheduler.max_step_tokens=16").loop, []
    bound, bound_chunks = submit(loop, DIGITS)

    def postpone(_, job):
        jobs.append((future := Future(), job))
        return future

    monkeypatch.setattr(ThreadPoolExecutor, "submit", postpone)
    while bound.key in loop.requests:
        free, _ = submit(loop, attrs.evolve(FREE, max_tokens=4))
        while free.key in loop.requests:
            loop.step()
        while jobs:  # one mask for each whole request of the neighbour's
            future, job = jobs.pop()
            future.set_result(job())
    result = joined(bound_chunks)
    assert re.fullmatch("[0-9]{8}", result.text)
    assert (result.token_ids, result.finish_reason) == (expected.token_ids, "stop")
    torch.testing.assert_close(result.tensors, expected.tensors, atol=1e-4, rtol=0)
    assert_idle(loop)


def test_masks_that_hang_hold_up_none_of_those_queued_behind_them(folder, engine, monkeypatch):
    [expected] = engine.generate([DIGITS])
    earlier_threads = set(threading.enumerate())
    loop = build("ar", folder).loop
    streams = [submit(loop, DIGITS) for _ in range(5)]
    hanging = [loop.requests[submission.key].matcher for submission, _ in streams[:3]]
    released, compute_mask = threading.Event(), Matcher.compute_mask

    def hang_or_compute(matcher):
        if matcher in hanging:
            assert released.wait(120)
        compute_mask(matcher)

    monkeypatch.setattr(Matcher, "compute_mask", hang_or_compute)
    while len(loop.requests) > len(hanging):
        loop.step()
    released.set()
    while loop.has_work:
        loop.step()
    assert [joined(chunks).token_ids for _, chunks in streams] == [expected.token_ids] * 5
    for thread in set(threading.enumerate()) - earlier_threads:
        if thread.name.startswith("omnirun-grammar"):
            thread.join(120)
            assert not thread.is_alive()


def test_requests_with_one_grammar_share_its_build(folder, monkeypatch):
    builders = []  # the thread that made each of llguidance's matchers

    def note_builder(*_, **__):
        builders.append(threading.current_thread())
        return mock.DEFAULT

    monkeypatch.setattr(llguidance, "LLMatcher", mock.Mock(wraps=llguidance.LLMatcher, side_effect=note_builder))
    load("ar", folder).generate([DIGITS])
    num_alone = len(builders)
    builders.clear()
    results = load("ar", folder).generate(attrs.evolve(DIGITS, seed=n) for n in range(4))
    assert len({result.text for result in results}) == 4
    assert len(builders) == num_alone > 0
    assert threading.current_thread() not in builders


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "((a{1000}){1000}){1000}"}, "limit of 20,000 bytes"),
        ({"regex": "a{1000000}"}, "limit of 20,000 bytes"),
        ({"json_schema": {"type": "string", "pattern": "^(-{1000}){1000}$"}}, "limit of 20,000 bytes"),
        ({"regex": "[ab]c{1000000}"}, "too complex"),
        ({"regex": "a" * 1_000_001}, "the limit is 1,000,000"),
        ({"json_schema": {"multipleOf": 9999.83}}, "over 200,000"),
        ({"json_schema": {"allOf": [{"multipleOf": 997}, {"multipleOf": 991}]}}, "over 200,000"),
        ({"logit_bias": dict.fromkeys(range(300_001), 1)}, "logit_bias has 300,001 entries, and the limit is 300,000"),
        ({"stop_token_ids": [1] * 5_000_000}, "the limit is 300,000"),
        ({"allowed_token_ids": np.ones(300_001, int)}, "the limit is 300,000"),
        ({"bad_words": ["a"] * 300_001}, "the limit is 300,000"),
        ({"messages": [{}] * 50_001}, "the limit is 50,000"),
        ({"export": ["hidden"] * 1001}, "the limit is 1,000"),
        ({"export": ["h" * 1001]}, "length <= 1000"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_too_much_fails_alone_with_the_limit(engine, fields, cause):
    good, bad = engine.generate([FREE, attrs.evolve(FREE, **fields)])
    assert (good.finish_reason, bad.finish_reason) == ("length", "error")
    assert cause in bad.error


def test_a_schema_as_programs_write_them_passes(engine):
    fields = {
        "price": {"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 9},
        "bytes": {"type": "integer", "multipleOf": 65536, "minimum": 0, "maximum": 0},
        "minutes": {"type": "integer", "multipleOf": 15, "minimum": 0, "maximum": 60},
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
        "city": {"$ref": "#/$defs/city"},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    schema["$defs"] = {"city": {"enum": [f"town {n}" for n in range(5000)]}}
    [result] = engine.generate([Request(token_ids=[9], json_schema=schema, max_tokens=200)])
    jsonschema.validate(json.loads(result.text), schema)


def test_lists_over_a_whole_large_vocabulary_work(make_text_model):
    size = 151_936
    _, folder = make_text_model(vocab_size=size, hidden_size=8, tie_word_embeddings=True)
    request = Request(
        token_ids=[5],
        max_tokens=3,
        min_tokens=1,
        logit_bias=dict.fromkeys(range(size), -1.0) | {size - 1: 300.0, size - 2: 200.0, 7: 100.0},
        allowed_token_ids=list(range(size - 1)),
        stop_token_ids=list(range(8, size)),
    )
    [result] = load("ar", folder).generate([request])
    assert (result.token_ids, result.finish_reason) == ([7, size - 2], "stop")


class Raising:
    """A logits processor and a drafter that raise `error` for a prompt that starts with token 9."""

    error = None
    max_tokens = 2

    @attrs.frozen
    class Config:
        pass

    def __init__(self, *_):
        pass

    def __call__(self, *inputs):
        is_drafter = len(inputs) == 1
        if inputs[0 if is_drafter else 1][0] == 9:
            raise self.error
        return itertools.repeat(5) if is_drafter else inputs[0]


@pytest.mark.parametrize("key", ["runner.drafter", "+runner.logits_processors.own", "sink"])
def test_a_users_code_fails_its_own_request_with_any_exception_but_ctrl_c(tiny_llama, key, monkeypatch):
    if key == "sink":
        engine = load("ar_mtp", TINY_TTS)
        engine.set_first_audio_sink(lambda name, *_: Raising()([9]) if name == "bad" else False)
    else:
        engine = load("ar", tiny_llama, f"{key}._target_={__name__}.Raising")
    good = attrs.evolve(FREE, max_tokens=4, seed=1)
    requests = [good, attrs.evolve(good, id="bad", token_ids=[9])]
    [alone] = engine.generate([good])

    def check(results):
        assert (results[0].token_ids, results[0].finish_reason) == (alone.token_ids, "length")
        assert f"raised {Raising.error.__name__}" in results[1].error

    for error in SystemExit, asyncio.CancelledError, GeneratorExit:
        monkeypatch.setattr(Raising, "error", error)
        check(engine.generate(requests))
    monkeypatch.setattr(Raising, "error", KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(requests)
    check(asyncio.run(engine.agenerate(requests)))  # Ctrl-C never comes to a background thread


FORKS = """
import os, signal, sys, threading, torch
from tests.helpers.support import TINY_TTS, load
from omnirun import Request

def in_child(*jobs):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(100)
    for job in jobs:
        try:
            print(job(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
    sys.exit()

def speak(engine):
    return engine.generate([Request(text="Hi.", seed=1, max_tokens=3, ignore_eos=True)])[0].token_ids

def parallel_op():
    return torch.ones(2**20).exp().sum() > 0

engine = load("ar_mtp", TINY_TTS)
torch.set_num_threads(2)
print(speak(engine), flush=True)
parallel_op()
in_child(lambda: parallel_op() and speak(engine))

reached, forked = threading.Event(), threading.Event()
engine.set_first_audio_sink(lambda *_: reached.set() or not forked.wait())
live = engine.open(Request(text="Hello there, and "))
reached.wait()
in_child(lambda: speak(engine), lambda: next(live), live.end, lambda: speak(load("ar_mtp", TINY_TTS)))
forked.set()
print(speak(engine), flush=True)
"""


def test_after_a_fork_an_engine_works_or_says_why_not():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_WAIT_POLICY": "passive"}
    run = subprocess.run([sys.executable, "-c", FORKS], env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    before, at_rest, *refusals, loaded_anew, after = run.stdout.splitlines()
    assert before == at_rest == loaded_anew == after
    assert ["was in the middle of a request" in line for line in refusals] == [True] * 3
