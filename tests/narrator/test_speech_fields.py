"""A talker's segments, warnings, markup and audio filters, through the engine."""

import attrs
import numpy as np
import pytest

from omnirun import Request
from omnirun.engine.handle import derived_seed
from omnirun.request.result import join
from tests.helpers.filtering import RATE, filtered
from tests.helpers.support import load, wait_for_steps


@pytest.fixture(scope="module")
def demo():
    return load("ar_mtp", "bundled:demo_voice", "scheduler.max_batch=4", mode="kernels")


def speak(engine, text, **fields):
    return engine.generate([Request(text=text, **{"seed": 1, **fields})])[0]


def fed(engine, pieces, **fields):
    with engine.open(Request(seed=1, **fields)) as live:
        for piece in pieces:
            live.feed(piece)
        live.end()
        return join(list(live))


def test_every_way_of_asking_gives_the_same_filtered_audio_and_one_segment(demo):
    text = "Good morning."
    fields = {"speed": 1.25, "sample_rate": 16_000, "trim_silence": True}
    plain = speak(demo, text)
    assert plain.segments == [{"text": text, "start_s": 0, "end_s": len(plain.audio) / RATE}]
    expected = filtered([plain.audio], **fields)
    assert len(expected) < len(plain.audio) / 1.25 * 2 / 3 - 800
    chunks = list(demo.stream(Request(text=text, seed=1, export=["waveform"], **fields)))
    assert [bool(chunk.segments) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert join(chunks).tensors["waveform"].tolist() == join(chunks).audio.tolist()
    for result in speak(demo, text, **fields), join(chunks), fed(demo, ["Good mor", "ning."], **fields):
        assert (result.sample_rate, result.warnings) == (16_000, [])
        assert result.segments == [{"text": text, "start_s": 0, "end_s": len(expected) / 16_000}]
        np.testing.assert_allclose(result.audio, expected, atol=1e-4)


def test_a_dialogue_is_its_lines_in_their_voices_at_their_times(speech_engine):
    first, second = speech_engine.voices()[:2]
    text = f"[pause:0.1s]One.\n[voice:{second}]Two.[pause:250ms] Three. [voice:{first}]Four.[pause:1s]"
    fields = {"temperature": 0, "max_tokens": 2, "sample_rate": 8000}
    expected = []
    times = []
    for said, voice, pause in (
        ("One.", first, 800),
        ("Two.", second, 4800),
        ("Three.", second, 2000),
        ("Four.", first, 0),
    ):
        start = sum(map(len, expected)) + pause
        expected += [np.zeros(pause), speak(speech_engine, said, voice=voice, **fields).audio]
        times.append({"text": said, "start_s": start / 8000, "end_s": (start + len(expected[-1])) / 8000})
    request = Request(text=text, markup="tags", **fields)
    for result in speech_engine.generate([request])[0], join(list(speech_engine.stream(request))):
        np.testing.assert_allclose(result.audio, np.concatenate([*expected, np.zeros(8000)]), atol=1e-5)
        assert result.segments == times

    wrong = speak(speech_engine, "Fine. " * 500 + "[voice:nobody] Late.", markup="tags")
    assert wrong.error.startswith("unknown voice 'nobody'")
    assert "cannot have tags" in fed(speech_engine, [], markup="tags").error


def test_markdown_a_lexicon_and_digits_change_what_is_said_and_not_what_is_shown(demo):
    expected = speak(demo, "Run engine x twelve times.", language="english").audio
    fields = {"markup": "markdown", "lexicon": {"nginx": "engine x"}}
    text = "**Run** `nginx` 12 times."
    for result in speak(demo, text, language="en-US", **fields), fed(demo, text, language="en", **fields):
        np.testing.assert_allclose(result.audio, expected, atol=1e-5)
        assert ([segment["text"] for segment in result.segments], result.warnings) == (["Run nginx 12 times."], [])


def test_what_is_skipped_or_cut_off_reaches_the_caller_every_time(demo):
    for _ in range(2):
        chunks = list(demo.stream(Request(text="A café (here).", max_tokens=9)))
        [skipped] = chunks[0].warnings
        assert "skip 1 of" in skipped
        [cut_off] = [warning for chunk in chunks[1:] for warning in chunk.warnings]
        assert "length limit" in cut_off


def test_a_silent_sentence_is_skipped_with_a_warning(demo):
    result = speak(demo, "Привет. Hello.\n\nПока.", subtitles="srt")
    hello = speak(demo, "Hello.", seed=derived_seed(1, 1, 0)).audio
    np.testing.assert_allclose(result.audio, np.pad(hello, (0, 14_400)), atol=1e-5)
    assert [warning[:30] for warning in result.warnings] == [
        "in the segment at 0.0 s, the t",
        f"in the segment at {len(result.audio) / RATE:.1f} s, the t",
    ]


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("Привет!", {}),
        ("Привет! Пока!", {"split": "sentence"}),
        ("... ?", {}),
        ("[pause:1s]", {"markup": "tags"}),
        ("<think>Well.</think>\n\n---", {"markup": "markdown"}),
        ("um", {"lexicon": {"um": ""}}),
    ],
)
def test_a_text_that_would_be_all_silence_is_an_error(demo, text, fields):
    assert "all silence" in speak(demo, text, **fields).error
    if fields.get("markup") != "tags":
        assert fed(demo, [text], **fields).error_kind == "request"


def test_a_paragraph_pause_is_obeyed_in_a_short_text_and_in_one_that_arrives_in_pieces(demo):
    text = "One,\ntwo.\n\nGo.\n\n* * *\n\nДа.\n\nEnd."
    fields = {"paragraph_pause_s": 0.5, "export": ["waveform"]}
    said = {0: "One, two.", 1: "Go.", 3: "End."}
    one, go, end = (speak(demo, x, seed=derived_seed(1, n, 0)).audio for n, x in said.items())
    expected = np.concatenate([one, np.zeros(RATE // 2), go, np.zeros(2 * RATE), end])
    whole = speak(demo, text, **fields)
    np.testing.assert_allclose(whole.audio, expected, atol=1e-5)
    text = text.replace(",\n", ", ")
    for result in fed(demo, [text], **fields), fed(demo, text, **fields):
        np.testing.assert_allclose(result.audio, expected, atol=1e-5)
        assert result.tensors["waveform"].tolist() == result.audio.tolist()
        assert (result.seed, result.finish_reason) == (1, "stop")
        assert [x["text"] for x in result.segments] == list(said.values())
        assert result.segments[-1] == pytest.approx(whole.segments[-1])
        assert any("was not spoken" in warning for warning in result.warnings)
    assert "all silence" in fed(demo, ["Да.\n\nНет."], **fields).error


@pytest.mark.parametrize("ending", ["abort", "abort by id", "bad piece"])
def test_an_open_request_can_be_ended_between_its_utterances(speech_engine, ending):
    live = speech_engine.open(Request(id="talk", text="One. Two. Three. Four", split="sentence", max_tokens=1))
    wait_for_steps()
    if ending == "bad piece":
        live.feed(Request(voice="another"))
    else:
        live.abort() if ending == "abort" else speech_engine.abort("talk")
    result = join(list(live))
    assert (result.finish_reason, len(result.token_ids)) == ("error" if ending == "bad piece" else "abort", 1)


def test_an_utterance_that_ends_early_does_not_end_those_after_it(speech_engine):
    early = Request(paragraph_pause_s=1, min_tokens=0, stop_token_ids=[5], allowed_token_ids=[5])
    with speech_engine.open(attrs.evolve(early, text="Some words of it")) as live:
        assert next(live).finish_reason is None
        live.feed(Request(text=" are lost.\n\nNext.", allowed_token_ids=[6], max_tokens=2))
        live.end()
        rest = join(list(live))
    assert (rest.token_ids, len(rest.audio), rest.segments[-1]["text"]) == ([6, 6], RATE + 2 * 1920, "Next.")
    assert any("before the voice had read" in warning for warning in rest.warnings)


def test_a_lexicon_cannot_blow_up_an_open_request(demo):
    assert "times as long" in fed(demo, ["a " * 10], lexicon={"a": "b" * 200}).error


def test_an_open_request_says_how_much_it_has_read(demo):
    text = "The demo voice reads one letter in each of its frames."
    with demo.open(Request(text=text)) as live:
        assert live.characters_read == 0
        live.end()
        frames = 0
        for chunk in live:
            frames += len(chunk.token_ids)
            assert live.characters_read == pytest.approx(min(frames, len(text)), abs=1)
    assert live.characters_read == len(text)


def test_a_sink_gets_filtered_audio_and_the_segment_still_counts_it(speech_engine):
    request = Request(text="Hi.", temperature=0, max_tokens=4, sample_rate=8000)
    [whole] = speech_engine.generate([request])
    sunk = []
    speech_engine.set_first_audio_sink(lambda _, samples, rate: sunk.append((samples, rate)) or True)
    try:
        [rest] = speech_engine.generate([request])
    finally:
        speech_engine.set_first_audio_sink(None)
    [(first, rate)] = sunk
    assert (rate, rest.segments) == (8000, whole.segments)
    np.testing.assert_array_equal(np.concatenate([first, rest.audio]), whole.audio)
