"""`omnirun.testing.Harness`, and the manual's benchmark that uses it."""

import pytest
import torch

from omnirun import ConfigError, Request
from omnirun.testing import Harness
from tests.helpers.manual import import_example
from tests.helpers.support import TINY_TTS, overrides

SIZES = "scheduler.max_batch=4", "scheduler.max_step_tokens=24"


@pytest.fixture(scope="module", params=[False, True], ids=["in_turn", "overlap"])
def text(request, tiny_llama):
    return Harness("ar", *overrides(tiny_llama), *SIZES, f"scheduler.overlap={request.param}")


@pytest.fixture(scope="module")
def talker():
    return Harness(
        "ar_mtp", *overrides(TINY_TTS), *SIZES, "runner.audio_streamer.chunk_frames=[1,2]"
    )  # a second frame waits


def generate(engine, batch, prompt_tokens, **fields):
    """What an engine makes of the requests that `start` submits."""
    return engine.generate(
        Request(token_ids=[n] * prompt_tokens, seed=n, ignore_eos=True, **fields) for n in range(batch)
    )


@pytest.mark.parametrize("prompt_tokens", [1, 5, 40], ids=["one_token", "one_step", "many_steps"])
def test_the_inputs_are_those_of_the_engines_first_token(text, text_engine, prompt_tokens):
    step = text.start(4, prompt_tokens=prompt_tokens, temperature=0.9)
    results = generate(text_engine, 4, prompt_tokens, temperature=0.9, max_tokens=1, export=["hidden", "hidden.1"])
    assert step.positions.tolist() == [prompt_tokens - 1] * 4
    assert [(row, span.slot) for row, span in step.spans.items()] == list(enumerate(step.slots.tolist()))
    drawn = text.synchronized(text.parts.sampler)(step.logits, step.slots, step.positions)
    assert drawn.tolist() == step.tokens.tolist() == [result.token_ids[0] for result in results]
    for name, state in ("hidden", step.hidden), ("hidden.1", step.states[1]):
        expected = torch.stack([result.tensors[name][-1] for result in results])
        torch.testing.assert_close(state, expected, atol=1e-4, rtol=0)


def test_steps_go_on_as_the_engines_do_and_leave_the_inputs_alone(text, text_engine):
    step = text.start(3, temperature=0.9)
    tensors = *step.states, step.logits, step.tokens, step.slots, step.positions
    before = [tensor.clone() for tensor in tensors]
    for _ in range(4):
        text.step()
    assert all(map(torch.equal, tensors, before))
    sampled = text.parts.request_store.rows[step.slots, 32:37, 0]
    assert sampled.tolist() == [x.token_ids for x in generate(text_engine, 3, 32, temperature=0.9, max_tokens=5)]
    assert text.recompiles == 0


def test_a_second_start_forgets_the_first(text):
    first = text.start(4, temperature=0.9)
    text.step()
    text.start(1, prompt_tokens=3)
    again = text.start(4, temperature=0.9)
    assert torch.equal(again.tokens, first.tokens)
    torch.testing.assert_close(again.logits, first.logits, atol=1e-4, rtol=0)


def test_a_step_is_refused_once_a_request_has_ended(text):
    text.start(2, max_tokens=3)
    with pytest.raises(RuntimeError, match="a request has ended"):  # with overlap, the end is seen a step later
        [text.step() for _ in range(3)]
    text.start(2)
    text.step()


def test_every_part_of_a_talker_can_be_called_on_the_inputs(talker, speech_engine):
    fields = {"repetition_penalty": 1, "export": ["codes", "hidden"]}
    step = talker.start(3, prompt_tokens=20, **fields)
    results = generate(speech_engine, 3, 20, max_tokens=1, **fields)
    parts, run = talker.parts, talker.synchronized
    keys = [span.request.key for span in step.spans.values()]

    assert torch.equal(run(parts.sampler)(step.logits, step.slots, step.positions), step.tokens)
    codes = run(parts.mtp_head)(step.hidden, step.tokens, step.slots, step.positions)
    assert torch.equal(codes, torch.cat([result.tensors["codes"] for result in results]))

    run(parts.request_store.append)(step.slots, step.positions, codes)
    assert parts.request_store.rows[step.slots, step.positions + 1, :16].tolist() == codes.tolist()
    assert torch.equal(run(parts.input_batch.prepare)(list(step.spans.values())).placement.positions, step.positions)

    exports = run(parts.hidden_exporter.collect)(step.spans, step.states, parts.request_store.rows)
    assert torch.equal(torch.cat([exports[key]["hidden"] for key in keys]), step.hidden)

    unit = parts.capture.wrap(lambda size, x: (x * size,), [step.hidden[0] * 0], sizes=[2], max_rows=4)
    assert torch.equal(run(unit)(2, step.hidden)[0], step.hidden * 2)

    talker.step()
    audio = run(parts.audio_streamer.flush)(dict.fromkeys(keys, 2), ending=True)
    assert [len(audio[key]) for key in keys] == [talker.context.model.speech.codec.samples_per_frame] * 3


def test_another_part_can_be_built_with_the_context(talker):
    step = talker.start(2)
    kind = type(talker.parts.sampler)
    sampler = kind(kind.Config(), talker.context)
    for span in step.spans.values():
        sampler.admit(span.slot, span.request)
    assert torch.equal(talker.synchronized(sampler)(step.logits, step.slots, step.positions), step.tokens)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch": 0}, "batch must be from 1 to 4"),
        ({"batch": 5}, "raise scheduler.max_batch"),
        ({"prompt_tokens": 0}, "prompt_tokens"),
        ({"prompt_tokens": 256}, "model.max_len"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1}, "max_tokens"),
        ({"text": "Hi."}, "text"),
    ],
)
def test_a_bad_start_is_named_and_does_no_harm(text, arguments, message):
    with pytest.raises(ValueError, match=message):
        text.start(**{"batch": 2, **arguments})
    assert len(text.start(2).slots) == 2


def test_prompts_that_cannot_share_the_cache_are_refused(tiny_llama):
    harness = Harness("ar", *overrides(tiny_llama), "cache.num_blocks=8")
    with pytest.raises(ValueError, match=r"Raise cache\.num_blocks"):
        harness.start(3, max_tokens=4)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["omni"], "a harness holds one model"), (["ar", "model.nothing=1"], "model.nothing")]
)
def test_a_bad_config_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Harness(*arguments)


@pytest.mark.benchmark(max_time=0.05)
def test_the_manuals_benchmark(benchmark, tiny_llama, tmp_path, monkeypatch):
    """It runs as it is written, but on a tiny model that is not compiled."""
    import_example("parts.md", "class SharpSampler", tmp_path / "sharp.py", monkeypatch)
    example = import_example("parts.md", "def test_sharp_sampler", tmp_path / "bench_sharp.py", monkeypatch)
    example.Harness = lambda *arguments: Harness(*arguments, *overrides(tiny_llama))
    example.test_sharp_sampler(benchmark)
