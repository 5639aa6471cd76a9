"""The Python API, and the independence of a request from whatever runs beside it."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import attrs
import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

from omnirun import Request
from omnirun.engine.step.protocols import ABORT
from tests.helpers.support import TINY_TTS, assert_idle, build, load, submit

SPOKEN = Request(text="Say it the same way.", seed=11, max_tokens=12, ignore_eos=True, export=["codes"])


def prompts(*lengths, **fields):
    rng = random.Random(0)
    return [Request(token_ids=rng.choices(range(3, 300), k=n), ignore_eos=True, **fields) for n in lengths]


def test_results_keep_the_order_of_their_requests(text_engine):
    requests = [Request(token_ids=[5], max_tokens=n, ignore_eos=True) for n in (9, 1, 4, 2, 7, 3)]
    results = text_engine.generate(requests)
    assert [(r.id, len(r.token_ids)) for r in results] == [("0", 9), ("1", 1), ("2", 4), ("3", 2), ("4", 7), ("5", 3)]
    assert next(text_engine.generate_iter(requests, ordered=False)).id == "1"


def test_an_endless_iterable_is_read_lazily(text_engine):
    counter = itertools.count()
    results = text_engine.generate_iter(Request(token_ids=[n % 300], max_tokens=2) for n in counter)
    assert [result.index for result in itertools.islice(results, 10)] == list(range(10))
    results.close()
    assert next(counter) <= 10 + 4


def test_a_seed_gives_one_utterance_alone_and_among_strangers(speech_engine):
    [alone] = speech_engine.generate([SPOKEN])
    strangers = [Request(text="la " * n, seed=n, max_tokens=3 * n, temperature=0.3 * n) for n in range(1, 6)]
    with torch.random.fork_rng():
        torch.manual_seed(99)
        crowded = speech_engine.generate([*strangers[:4], SPOKEN, strangers[4]])[4]
    assert torch.equal(crowded.tensors["codes"], alone.tensors["codes"])
    assert abs(crowded.audio - alone.audio).max() < 1e-5


def test_the_seed_reaches_the_mtp_head_and_an_unseeded_result_reports_one(speech_engine):
    only_mtp = attrs.evolve(SPOKEN, seed=None, temperature=0, mtp={"temperature": 1.0})
    first, second = speech_engine.generate([only_mtp, only_mtp])
    [again] = speech_engine.generate([attrs.evolve(only_mtp, seed=first.seed)])
    assert not torch.equal(first.tensors["codes"], second.tensors["codes"])
    assert torch.equal(first.tensors["codes"], again.tensors["codes"])


@pytest.mark.parametrize("mode", ["pytorch", "kernels"])
def test_padding_to_a_bucket_changes_nothing(speech_engine, mode):
    padding = "scheduler.max_batch=9", "runner.capture.buckets=[2,4,8]", "runner.input_batch.context_buckets=[24,64]"
    padded = load("ar_mtp", TINY_TTS, *padding, mode=mode)
    requests = [attrs.evolve(SPOKEN, text="ab " * n + "c", seed=n, max_tokens=5) for n in range(9)]
    expected = speech_engine.generate(requests)
    for count in range(1, 10):
        for result, plain in zip(padded.generate(requests[:count]), expected, strict=False):
            assert torch.equal(result.tensors["codes"], plain.tensors["codes"])
            assert abs(result.audio - plain.audio).max() < 1e-5


def test_a_small_cache_makes_requests_wait_and_changes_nothing(text_engine, tiny_llama):
    requests = prompts(30, 3, 20, 11, 28, max_tokens=10)
    small = load("ar", tiny_llama, "cache.block_size=4", "cache.num_blocks=11")
    assert [r.token_ids for r in small.generate(requests)] == [r.token_ids for r in text_engine.generate(requests)]


def test_threads_share_an_engine(text_engine):
    requests = prompts(*range(1, 13), max_tokens=8, temperature=1, seed=5)
    with ThreadPoolExecutor(6) as pool:
        streamed = pool.map(lambda r: [t for chunk in text_engine.stream(r) for t in chunk.token_ids], requests)
    assert list(streamed) == [result.token_ids for result in text_engine.generate(requests)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": " \n"}, "text is empty"),
        ({"text": "a " * 40_000, "split": "none"}, "too long"),
        ({"text": "Hi", "voice": "nobody"}, "unknown voice 'nobody'"),
        ({"text": "Hi", "language": "Englsh"}, "Did you mean 'english'"),
        ({"text": "Hi", "token_ids": [1]}, "exactly one of"),
        ({"text": "\ud800"}, "not valid Unicode"),
        ({"text": 5}, "text: Expected `str"),
        ({"token_ids": [10**7]}, "beyond the text vocabulary"),
        ({"text": "Hi", "temperature": float("nan")}, "temperature"),
        ({"text": "Hi", "top_p": 0}, "top_p"),
        ({"text": "Hi", "mtp": {"topk": 3}}, "Did you mean 'mtp.top_k'"),
        ({"text": "Hi", "export": ["hidden.99"]}, "no hidden.99"),
        ({"text": "Hi", "export": "hidden"}, "export: Expected `array"),
    ],
)
def test_a_bad_request_harms_no_other(speech_engine, fields, cause):
    [alone] = speech_engine.generate([SPOKEN])
    before, bad, after = speech_engine.generate([SPOKEN, Request(**fields), SPOKEN])
    assert bad.finish_reason == "error"
    assert cause in bad.error
    assert before.token_ids == after.token_ids == alone.token_ids


def test_an_unknown_field_suggests_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'max_tokens'"):
        Request(text="Hi", max_token=3)


def test_500_abandoned_requests_leave_nothing_behind():
    assembly = build("ar_mtp", TINY_TTS, "scheduler.max_batch=2", "scheduler.max_step_tokens=8", mode="kernels")
    engine, loop = assembly.engine, assembly.loop
    [before] = engine.generate([SPOKEN])
    for number in range(150):  # queued, prefilling and streaming
        states = [submit(loop, attrs.evolve(SPOKEN, export=["hidden"], export_positions="mean"))[0] for _ in range(3)]
        for _ in range(number % 8):
            loop.step()
        for state in states:
            loop.finish(state.key, ABORT)
    assert_idle(loop)
    for _ in range(50):
        next(engine.stream(SPOKEN))  # dropped after its first chunk

    assert engine.generate([SPOKEN])[0].token_ids == before.token_ids
    assert_idle(loop)


def test_an_engine_works_after_ctrl_c_in_a_step(tiny_llama, monkeypatch):
    assembly = build("ar", tiny_llama, "scheduler.max_batch=2")
    requests = prompts(5, 6, 7, max_tokens=4)
    expected = [result.token_ids for result in assembly.engine.generate(requests)]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(assembly.loop.runner, "sample_tokens", interrupt)
        with pytest.raises(KeyboardInterrupt):
            assembly.engine.generate(requests)
    assert [result.token_ids for result in assembly.engine.generate(requests)] == expected


def test_the_two_phases_of_a_step_alternate(tiny_llama):
    loop = build("ar", tiny_llama).loop
    with pytest.raises(RuntimeError, match="no step pending"):
        loop.runner.sample_tokens()
    submit(loop, Request(token_ids=[3]))
    loop.runner.execute_model(loop.scheduler.schedule())
    with pytest.raises(RuntimeError, match="twice"):
        loop.runner.execute_model(loop.scheduler.schedule())


@pytest.mark.parametrize("positions", ["prompt", "output", "last", "mean"])
def test_export_positions(text_engine, positions):
    [request] = prompts(40, max_tokens=6, export=["hidden", "hidden.1", "token_ids"])
    whole, some = text_engine.generate([request, attrs.evolve(request, export_positions=positions)])
    assert whole.tensors["token_ids"].tolist() == request.token_ids + whole.token_ids[:-1]
    for name in ("hidden", "hidden.1"):
        rows = whole.tensors[name]
        expected = {"prompt": rows[:40], "output": rows[40:], "last": rows[-1:], "mean": rows.mean(0, keepdim=True)}
        torch.testing.assert_close(some.tensors[name], expected[positions])


def test_zero_tokens_only_reads_the_prompt(text_engine):
    [request] = prompts(30, max_tokens=0, export=["hidden"])
    read, longer, plain = text_engine.generate(
        [request, attrs.evolve(request, max_tokens=3), attrs.evolve(request, max_tokens=3, export=None)]
    )
    assert (read.token_ids, read.finish_reason, plain.tensors) == ([], "length", {})
    torch.testing.assert_close(read.tensors["hidden"], longer.tensors["hidden"][:30])


def test_output_ends_at_the_longest_sequence(text_engine):
    fits, too_long = text_engine.generate(prompts(250, 256, max_tokens=50))
    assert (len(fits.token_ids), fits.finish_reason) == (6, "length")
    assert "limit is 256 positions (model.max_len)" in too_long.error


def test_arrays_are_taken_as_token_ids(text_engine):
    kinds = [4, 5, 6], (4, 5, 6), np.array([4, 5, 6]), torch.tensor([4, 5, 6])
    first, *others = text_engine.generate(Request(token_ids=ids, max_tokens=3, ignore_eos=True) for ids in kinds)
    assert len(first.token_ids) == 3
    assert [result.token_ids for result in others] == [first.token_ids] * 3


def test_the_callers_torch_modes_make_no_difference(tiny_llama, text_engine):
    requests = prompts(9, max_tokens=4, export=["hidden"])
    with torch.inference_mode():
        engine = load("ar", tiny_llama)
    [outside] = engine.generate(requests)
    with torch.autocast("cpu"):
        [inside] = engine.generate(requests)
    torch.testing.assert_close(inside.tensors, outside.tensors, atol=0, rtol=0)


def test_load_leaves_globals_alone_inside_another_hydra_app(tiny_llama, tmp_path):
    def snapshot():
        flags = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()
        return dict(os.environ), flags, torch.get_rng_state().tolist(), GlobalHydra.instance().hydra

    (tmp_path / "app.yaml").write_text("mine: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        before = snapshot()
        with load("ar", tiny_llama, mode="kernels") as engine:
            engine.generate(prompts(3, max_tokens=2, temperature=1))
        assert snapshot() == before
        assert hydra.compose("app").mine == 1
    with pytest.raises(RuntimeError, match="closed"):
        engine.generate(prompts(3))


def test_commands_that_keep_coming_do_not_hold_up_the_steps(text_assembly, text_engine):
    reposts = iter(range(1000))

    def command():
        if next(reposts, None) is not None:
            text_assembly.driver.post(command)

    text_assembly.driver.post(command)
    text_engine.generate(prompts(4, max_tokens=3))
    assert len(list(reposts)) > 990
