"""Requests whose input arrives as they run; the async API; aborts; the first-audio sink."""

import asyncio
import threading

import attrs
import numpy as np
import pytest
import torch
import transformers

from omnirun import Request
from tests.helpers.support import TINY_TTS, assert_idle, build, joined, load, stepped

VOICE = Request(seed=5, max_tokens=30, ignore_eos=True, export=["codes"])
TEXT = "\nThe other one, 你好."
ENDLESS = Request(id="endless", text="Hi.", max_tokens=5000, ignore_eos=True)


def whole(engine, text, request=VOICE):
    return engine.generate([attrs.evolve(request, text=text, text_layout="incremental")])[0]


def assert_same_speech(result, expected):
    assert (result.finish_reason, result.token_ids) == (expected.finish_reason, expected.token_ids)
    assert torch.equal(result.tensors["codes"], expected.tensors["codes"])
    np.testing.assert_allclose(result.audio, expected.audio, atol=1e-5, rtol=0, strict=True)


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "overlap"])
def talker(request):
    loop = build("ar_mtp", TINY_TTS, f"scheduler.overlap={request.param}", mode="kernels").loop
    engine, step = stepped(loop)

    def settle():
        while step():
            pass

    yield engine, settle
    assert_idle(loop)


def test_text_cut_anywhere_gives_the_audio_of_the_whole(talker, speech_engine):
    (engine, settle), expected = talker, whole(speech_engine, TEXT)
    for pieces in (TEXT, *([TEXT[:cut], TEXT[cut:]] for cut in range(len(TEXT) + 1))):
        live = engine.open(VOICE)
        for piece in pieces:
            live.feed(piece)
            settle()
        live.end()
        settle()
        assert_same_speech(joined(list(live)), expected)


def test_a_talker_speaks_what_it_has_and_waits(talker):
    engine, settle = talker
    live, frames = engine.open(VOICE), 0
    for token_ids, total in (([40] * 5, 5), ([41], 6), ([42] * 11, 17)):
        live.feed(Request(token_ids=token_ids))
        settle()
        while frames < total:  # No step runs meanwhile, so all these frames must have been made.
            frames += len(next(live).audio) // 1920
        assert frames == total
    live.abort()
    settle()
    assert [(chunk.finish_reason, len(chunk.audio)) for chunk in live] == [("abort", 0)]


def test_the_frame_cap_grows_with_the_text(speech_engine):
    live = speech_engine.open(Request(ignore_eos=True))
    for _ in range(3):
        live.feed(Request(token_ids=[40] * 6))
    live.end()
    result = joined(list(live))
    assert (len(result.audio), result.finish_reason) == (1920 * 12 * 18, "error")
    assert len(whole(speech_engine, "Hi", Request(ignore_eos=True, temperature=0)).token_ids) == 192


def test_new_settings_apply_from_where_the_earlier_text_ran_out(speech_engine):
    live = speech_engine.open(attrs.evolve(VOICE, token_ids=[40] * 6))
    live.feed(Request(token_ids=[41] * 3, allowed_token_ids=[7], max_tokens=12))
    live.end()
    [before] = speech_engine.generate([attrs.evolve(VOICE, token_ids=[40] * 6, text_layout="incremental")])
    assert joined(list(live)).token_ids == before.token_ids[:6] + [7] * 6


def test_a_text_update_keeps_the_kv_and_drops_the_last_sample(tiny_llama):
    model, assembly = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), build("ar", tiny_llama)
    fed, execute = [], assembly.loop.runner.execute_model
    assembly.loop.runner.execute_model = lambda plan: fed.extend(plan.num_scheduled_tokens.values()) or execute(plan)
    live = assembly.engine.open(Request(token_ids=[7, 8, 9], max_tokens=4, ignore_eos=True, export=["hidden"]))
    live.feed(Request(prompt_embeds=model.get_input_embeddings()(torch.tensor([8, 7])), max_tokens=0))
    live.feed(Request(token_ids=[22], max_tokens=6, repetition_penalty=2))
    live.end()
    chunks = list(live)

    def theirs(prompt, count, **options):
        return model.generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None, **options)[0].tolist()

    first = theirs([7, 8, 9], 4)
    second = theirs([*first[:-1], 8, 7, 22], 6, repetition_penalty=2.0)
    result = joined(chunks)
    assert result.token_ids == first[3:] + second[9:]
    assert [chunk.segment_end for chunk in chunks if chunk.segment_end] == ["length"] * 3
    assert len(result.tensors["hidden"]) == sum(fed) == len(second) - 1
    with torch.no_grad():
        expected = model(torch.tensor([second[:-1]]), output_hidden_states=True).hidden_states[-1][0]
    torch.testing.assert_close(result.tensors["hidden"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("piece", "cause"),
    [
        (Request(text="a", temperature=-1), "temperature"),
        (Request(text="a", voice="other"), "voice cannot change"),
        (Request(token_ids=[10**7]), "beyond the text vocabulary"),
        (Request(max_tokens=0), "1 or more"),
        ("a " * 40_000, "too long"),
    ],
    ids=["setting", "fixed", "id", "zero", "length"],
)
def test_a_bad_update_fails_its_request_alone(speech_engine, piece, cause):
    good, bad = (speech_engine.open(attrs.evolve(VOICE, text="Good ")) for _ in range(2))
    bad.feed(piece)
    good.feed("day.")
    good.end()
    assert cause in joined(list(bad)).error
    assert_same_speech(joined(list(good)), whole(speech_engine, "Good day."))


def test_misuse_of_an_open_request(speech_engine):
    assert "unknown voice" in joined(list(speech_engine.open(Request(voice="nobody")))).error
    live = speech_engine.open()
    live.feed(" ")
    live.end()
    live.end()
    assert "text is empty" in joined(list(live)).error
    with pytest.raises(RuntimeError, match="after end"):
        live.feed("More.")


def test_an_update_that_leaves_no_room_fails(text_engine):
    live = text_engine.open(Request(token_ids=[5] * 200, max_tokens=2, ignore_eos=True))
    live.feed(Request(token_ids=[5] * 55))
    result = joined(list(live))
    assert (len(result.token_ids), result.finish_reason) == (2, "error")
    assert "too long" in result.error


def test_starved_requests_do_not_hold_the_batch(speech_engine):
    starved = [speech_engine.open(attrs.evolve(VOICE, text="Good d")) for _ in range(6)]
    firsts = [next(live) for live in starved]
    expected = whole(speech_engine, "Good day.")
    for first, live in zip(firsts, starved, strict=True):
        threading.Thread(target=lambda live=live: (live.feed("ay."), live.end())).start()
        assert_same_speech(joined([first, *live]), expected)


def test_the_async_api(speech_engine):
    request, expected = (
        attrs.evolve(VOICE, text="Good day.", text_layout="incremental"),
        whole(speech_engine, "Good day."),
    )

    async def collect(chunks):
        return joined([chunk async for chunk in chunks])

    async def main():
        live = speech_engine.open(VOICE)
        tasks = asyncio.gather(
            speech_engine.agenerate([request, Request()]), collect(speech_engine.astream(request)), collect(live)
        )
        for piece in ("Good", " day."):
            await asyncio.sleep(0.01)
            live.feed(piece)
        live.end()
        return await tasks

    (generated, refused), *streamed = asyncio.run(main())
    assert refused.finish_reason == "error"
    for result in (generated, *streamed):
        assert_same_speech(result, expected)


def test_every_way_of_leaving_aborts():
    assembly = build("ar_mtp", TINY_TTS, mode="kernels")
    engine = assembly.engine

    async def main():
        task = asyncio.create_task(engine.agenerate([ENDLESS]))
        async for _ in engine.astream(ENDLESS):
            break
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    with engine.open(ENDLESS) as kept:
        next(kept)
    engine.open(ENDLESS)
    stream = engine.stream(attrs.evolve(ENDLESS, id="mine"))
    next(stream)
    engine.abort("mine")
    assert [list(chunks)[-1].finish_reason for chunks in (stream, kept)] == ["abort", "abort"]
    engine.generate([attrs.evolve(ENDLESS, id="last", max_tokens=1)])
    # The step's thread forgets a request just after it has delivered its result.
    assert {state.request.id for state in list(assembly.loop.requests.values())} <= {"last"}


def test_closing_ends_every_stream():
    engine = load("ar_mtp", TINY_TTS, mode="kernels")
    stream, live = engine.stream(ENDLESS), engine.open()
    next(stream)
    engine.close()
    assert [list(chunks)[-1].finish_reason for chunks in (stream, live)] == ["abort", "abort"]


def test_a_sink_cannot_wait_for_its_own_engine():
    engine = load("ar_mtp", TINY_TTS)
    for call in (engine.close, lambda: engine.generate([ENDLESS])):
        engine.set_first_audio_sink(lambda *_, call=call: call())
        assert "Use another thread" in engine.generate([ENDLESS])[0].error


@pytest.mark.parametrize(
    ("override", "frames"),
    [("scheduler.overlap=false", 1), ("scheduler.overlap=true", 1), ("runner.audio_streamer.chunk_frames=[8]", 6)],
)
def test_the_first_audio_sink(override, frames):
    engine, taken = load("ar_mtp", TINY_TTS, override, mode="kernels"), {}
    request = attrs.evolve(VOICE, text="Hi.", max_tokens=6)
    [expected] = engine.generate([request])

    def sink(request_id, samples, sample_rate):
        taken[request_id] = samples, sample_rate
        return {"routed": True, "declined": False}[request_id]

    engine.set_first_audio_sink(sink)
    routed, declined, failed = engine.generate(attrs.evolve(request, id=x) for x in ("routed", "declined", "unknown"))
    first, rate = taken["routed"]
    assert (len(first), rate) == (1920 * frames, 24000)
    for audio in (np.concatenate([first, routed.audio]), declined.audio):
        np.testing.assert_allclose(audio, expected.audio, atol=1e-5, rtol=0, strict=True)
    assert "sink raised KeyError" in failed.error


def test_an_engines_default_that_an_utterance_has_no_use_for_is_not_refused():
    engine = load("ar_mtp", TINY_TTS, "request.text_file_encoding=gbk")
    live = engine.open(Request(text="One. Two.", split="sentence", max_tokens=2, ignore_eos=True))
    live.end()
    assert joined(list(live)).error is None
