"""Reading a long text in segments, as one request."""

import asyncio

import attrs
import numpy as np
import pytest

from omnirun import Request
from omnirun.engine.handle import derived_seed
from omnirun.narrator.text.script import Line
from tests.helpers.support import DATA, TINY_TTS, assert_idle, build, by_segment, joined, load, prepared, wait_for_steps


@pytest.fixture(scope="module")
def demo():
    return build("ar_mtp", "bundled:demo_voice", "scheduler.max_batch=2", mode="kernels")


def test_a_file_is_its_segments_in_order_with_pauses_at_paragraphs(demo, tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffOne, two. Three\r\nand four. Go.\r\n\r\nFive. Six.\r\n".encode())
    request = Request(text_file=tmp_path / "a.txt", split="sentence", seed=5, export=["codes", "waveform"])
    said = "One, two.", "Three and four.", "Go.", "Five.", "Six."
    alone = demo.engine.generate(Request(text=text, seed=derived_seed(5, n, 0)) for n, text in enumerate(said))
    audio = [result.audio for result in alone]
    expected = np.concatenate([*audio[:3], np.zeros(14_400, np.float32), *audio[3:]])

    async def streamed():
        return [chunk async for chunk in demo.engine.astream(request)]

    [_, whole] = demo.engine.generate([Request(text="Hi."), request])
    chunks = list(demo.engine.stream(request))
    assert len(chunks[0].audio) == 1920
    for result in whole, joined(chunks), joined(asyncio.run(streamed())):
        assert (result.finish_reason, result.seed, result.capped_segments) == ("stop", 5, None)
        np.testing.assert_allclose(result.audio, expected, atol=1e-5)
        assert result.tensors["waveform"].tolist() == result.audio.tolist()
        assert len(result.tensors["codes"]) * 1920 == len(expected) - 14_400
    assert (whole.id, whole.index) == ("1", 1)


def test_only_a_long_text_is_split_unasked(speech_engine):
    def segments(text, **fields):
        return len(speech_engine.generate([Request(text=text, max_tokens=1, **fields)])[0].token_ids)

    long = "Some words go here. " * 31
    assert [segments(long[:600]), segments(long), segments("好的。" * 70)] == [1, 3, 3]
    assert [segments(long, split="none"), segments(long, export=["hidden"]), segments("+", split="sentence")] == [1] * 3


def test_a_segment_that_reaches_its_cap_is_tried_again_and_then_reported(speech_assembly, speech_engine, caplog):
    eos = next(iter(speech_assembly.loop.input_processor.model.eos_token_ids))
    base = Request(max_tokens=3, allowed_token_ids=[eos, 1, 2], temperature=1e5)
    said, expected, capped, attempts = [f"Line {n}." for n in range(30)], [], [], set()
    for number, text in enumerate(said):
        tries = speech_engine.generate(attrs.evolve(base, text=text, seed=derived_seed(1, number, n)) for n in range(3))
        attempt = next((n for n, x in enumerate(tries) if x.finish_reason == "stop"), None)
        start = sum(map(len, expected)) / 24_000
        capped += [{"text": text, "start_s": start, "end_s": pytest.approx(start + 0.24)}] * (attempt is None)
        expected.append(tries[-1 if attempt is None else attempt].audio)
        attempts.add(attempt)
    assert attempts == {0, 1, 2, None}

    [result] = speech_engine.generate([attrs.evolve(base, text=" ".join(said), split="sentence", seed=1)])
    np.testing.assert_allclose(result.audio, np.concatenate(expected), atol=1e-5)
    assert (result.finish_reason, result.capped_segments) == ("length", capped)
    assert caplog.text.count("reached its length limit") == len(capped)


@pytest.mark.parametrize("ending", ["abort", "leave", "close"])
def test_an_unread_stream_stops_ahead_and_ends_cleanly(ending, monkeypatch):
    assembly = build("ar_mtp", TINY_TTS, "scheduler.max_batch=2", mode="kernels")
    started, add = [], assembly.loop.add
    monkeypatch.setattr(assembly.loop, "add", lambda submission: (started.append(submission.key), add(submission)))
    stream = assembly.engine.stream(
        Request(id="book", text="Go on. " * 500, split="sentence", max_tokens=1, temperature=0)
    )
    next(stream)
    assembly.engine.generate([Request(text="After all that was started.", priority=9, max_tokens=2)])
    wait_for_steps()
    assert len(started) < 10
    {"abort": lambda: assembly.engine.abort("book"), "leave": stream.close, "close": assembly.engine.close}[ending]()
    assert [chunk.finish_reason for chunk in stream][-1:] == ([] if ending == "leave" else ["abort"])
    if ending != "close":
        assembly.engine.generate([Request(text="Done.", max_tokens=1)])
    assert_idle(assembly.loop)


def test_a_segment_that_cannot_run_fails_its_text_alone():
    assembly = build("ar_mtp", TINY_TTS, "model.max_len=60", "scheduler.max_batch=1")
    text = "Short. " * 5 + "Long " * 50 + "one. Short."
    bad, good = assembly.engine.generate(Request(text=x, split="sentence", max_tokens=2) for x in (text, "Fine. Too."))
    assert bad.error.startswith("segment 6 of 7: the prompt is too long")
    assert len(good.audio) == 4 * 1920
    assembly.engine.generate([Request(text="Done.", max_tokens=1)])
    assert_idle(assembly.loop)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Café".encode("cp1252"), "request.text_file_encoding=windows-1252"),
        (b"PK\3\4\0\0", "pandoc -t gfm -f docx"),
        ("Hi".encode("utf-16-le"), "not UTF-8"),
        (b" \r\n", "is empty"),
        (None, "not a file"),
    ],
)
def test_a_bad_text_file_is_refused_with_its_cause(speech_engine, tmp_path, content, cause):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    assert cause in speech_engine.generate([Request(text_file=tmp_path / "a.txt")])[0].error


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"1\r\n00:00:01,000 --> 00:00:02,500\r\n", "SRT subtitles"),
        (b"\xef\xbb\xbf\nWEBVTT\n\n00:01.000 --> 00:02.000\n", "WebVTT subtitles"),
        (b"0:00:01.000,0:00:02.000\n", "SBV subtitles"),
        (b"[Script Info]\n", "SubStation Alpha subtitles"),
        (b"[ar:Someone]\n[00:12.00]", "LRC lyrics"),
        (b"{\\rtf1\\ansi ", "RTF"),
        (b"<!DOCTYPE html>\n<p>", "HTML"),
        (b"% A paper\n\\documentclass{article}", "LaTeX"),
        (b"%PDF-1.7\n%\xe2\xe3\n", "PDF"),
        (b"PK\3\4\0\0", "DOCX"),
    ],
)
def test_a_file_with_more_than_words_is_refused_by_its_format(speech_engine, tmp_path, start, kind):
    (tmp_path / "a.txt").write_bytes(start + b"Hello there.")
    assert f"is {kind}" in speech_engine.generate([Request(text_file=tmp_path / "a.txt")])[0].error


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", "\ufeffOne.\n\ufeff\nTwo.\ufeffThree.", ["One.", "Two.", "Three."]),
        ("a.txt", "1\n\n12:30 came. [Laughs]", ["1", "12:30 came.", "[Laughs]"]),
        ("a.md", "<p> One.\n\nA <think> tag.\n\nTwo!\ufeffThree.", ["One.", "A tag.", "Two!", "Three."]),
    ],
)
def test_what_is_said_of_a_file(demo, tmp_path, name, content, said):
    (tmp_path / name).write_text(content, encoding="utf-8")
    script = prepared(demo.loop.input_processor, Request(text_file=tmp_path / name, split="sentence"))
    assert [segment.text for segment in script.lines] == said


@pytest.mark.parametrize(("encoding", "named"), [("utf-16", None), ("cp1252", "windows-1252")])
def test_a_text_file_in_another_encoding(demo, tmp_path, encoding, named):
    (tmp_path / "a.txt").write_bytes("Café.\r\n\r\nIt’s hot.".encode(encoding))
    request = Request(text_file=tmp_path / "a.txt", text_file_encoding=named, split="sentence")
    script = prepared(demo.loop.input_processor, request)
    assert [segment.text for segment in script.lines] == ["Café.", "It’s hot."]


def test_the_language_of_the_request_cuts_its_text(speech_engine):
    request = Request(text="Termin: 14. August.", split="sentence", max_tokens=1)
    results = speech_engine.generate(attrs.evolve(request, language=name) for name in ("German", "English"))
    assert [len(result.token_ids) for result in results] == [1, 2]


def test_a_store_of_takes_may_say_how_its_text_was_cut(demo):
    texts = "Es ist am 14.", "August im Hof."
    request = Request(text=" ".join(texts), split="sentence", seed=5, max_tokens=40, temperature=0)
    chunks, _ = by_segment(demo.engine, request, lines=[Line(text, 0, None, 0) for text in texts])
    alone = demo.engine.generate(attrs.evolve(request, text=text, split=None) for text in texts)
    for chunk, expected in zip(chunks, alone, strict=True):
        np.testing.assert_allclose(chunk.audio, expected.audio, atol=1e-5)


def test_only_a_voice_that_may_change_gets_a_warning(speech_engine, caplog):
    request = Request(text="One. Two.", split="sentence", max_tokens=1)
    speech_engine.generate([request])
    assert "voice may change" not in caplog.text
    load("ar_mtp", DATA / "qwen3_tts/voice_design/checkpoint").generate([request])
    assert caplog.text.count("voice may change") == 1


def test_a_voice_that_would_change_is_not_cut_unless_that_is_asked_for(tiny_omni):
    designer = DATA / "qwen3_tts/voice_design/checkpoint"
    text = "Some words go here. " * 40
    short = Request(text=text, instructions="A calm voice.", max_tokens=1, temperature=0)
    book = attrs.evolve(short, text=text * 6)
    whole, refused, cut = load("ar_mtp", designer).generate([short, book, attrs.evolve(book, split="auto")])
    assert [segment["text"] for segment in whole.segments] == [text]
    assert "split=auto" in refused.error
    assert len(cut.segments) == 16
    assert any("voice may change" in warning for warning in cut.warnings)

    pipeline = load("omni", tiny_omni.folder, f"stages.talker.model.path={designer}", "stages.talker.model.max_len=400")
    asked = Request(text="?", regex="(Go on[.] ){50}", max_tokens=400, temperature=0, talker={"max_tokens": 1})
    answers = pipeline.generate([asked, attrs.evolve(asked, split="auto")])
    assert [len(answer.segments) for answer in answers] == [1, 2]
