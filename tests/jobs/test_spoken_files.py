"""Subtitles, single audio files, and long texts that are edited and spoken again."""

import io
import json
import os
import pickle
import pty
import sys
import wave
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import torch

import omnirun
from omnirun.api.engine import Engine
from omnirun.cli.main import main
from omnirun.jobs import engines
from tests.helpers.job_folders import SPEECH, stop_after, write_rows
from tests.helpers.reference_audio import recording
from tests.helpers.support import arguments
from tests.helpers.tiny_talkers import TinyCsm

DEMO = ["+runner=ar_mtp", "compile=eager", "device=cpu"]
UNSEEDED = [*SPEECH, "request.seed=null", "request.split=sentence", "request.max_tokens=2"]
BOOK = "request.text_file=book.txt"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Commands of one test that have the same engine config share the engine."""
    monkeypatch.chdir(tmp_path)
    assemble, assemblies = engines.assemble, {}

    def shared(config, *given, **options):
        if repr(config) not in assemblies or assemblies[repr(config)].driver.closed:
            assemblies[repr(config)] = assemble(config, *given, **options)
        return assemblies[repr(config)]

    monkeypatch.setattr(engines, "assemble", shared)


def listing(folder="."):
    return sorted(os.listdir(folder))


def cues(path):
    with av.open(str(path)) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [
            (bytes(x).decode(), float(x.pts * x.time_base), float((x.pts + x.duration) * x.time_base)) for x in packets
        ]


def test_cues_lie_where_each_sentence_is_heard_after_a_resume(monkeypatch):
    sentences = ["Good day.", "We are open.", "Come in."]
    Path("book.txt").write_text("{} {}\n\n{}".format(*sentences))
    Path("alone.txt").write_text("\n".join(sentences))
    voice = [*DEMO, "request.temperature=0", "request.speed=1.25", "request.sample_rate=16000"]
    command = [*voice, BOOK, "request.subtitles=srt", "output=out"]
    stop_after(monkeypatch, command, 1)
    assert (main(command), main([*voice, "input=alone.txt", "output=alone"])) == (0, 0)

    audio, rate = soundfile.read("out/0.wav")
    found = []
    for number, sentence in enumerate(sentences):
        alone, _ = soundfile.read(f"alone/{number}.wav")
        size = 2 * len(audio)
        match = np.fft.irfft(np.fft.rfft(audio, size) * np.fft.rfft(alone, size).conj())
        assert match.max() > 0.9 * alone @ alone
        start = match.argmax() / rate
        found.append((sentence, pytest.approx(start, abs=0.05), pytest.approx(start + len(alone) / rate, abs=0.05)))
    assert cues("out/0.srt") == found
    assert [tuple(segment.values()) for segment in omnirun.read_results("out")[0].segments] == found
    metrics = json.loads(Path("out/metrics.json").read_text())
    first_s = soundfile.info("alone/0.wav").duration
    assert (rate, metrics["reused_segments"]) == (16_000, 1)
    assert metrics["audio_s"] == pytest.approx(len(audio) / rate - first_s)


def test_each_row_has_its_own_subtitles_warnings_and_rate():
    Path("in.csv").write_text(
        "id,text,subtitles,audio_format,sample_rate,max_tokens\n"
        "a,Go. Stop.,vtt,,,\nb,Go.,,opus,8000,3\nc,Go.,srt,opus,44100,\n"
    )
    greedy = "output=out", "request.temperature=0"
    assert main([*DEMO, "input=in.csv", "input_columns.sample_rate=sample_rate", *greedy]) == 1
    a, b, c = omnirun.read_results("out")
    assert [text for text, _, _ in cues("out/a.vtt")] == ["Go.", "Stop."]
    assert (a.warnings, len(b.warnings), b.sample_rate, c.token_ids) == ([], 1, 8000, [])
    assert "opus cannot have this sample_rate" in c.error
    assert Path("out/results.jsonl").read_text().count('"warnings"') == 1
    assert listing("out") == ["a.vtt", "a.wav", "b.opus", "job.json", "metrics.json", "omnirun.yaml", "results.jsonl"]


def test_an_answer_has_subtitles_too(tiny_omni):
    omni = ["+runner=omni", *arguments("omni", tiny_omni.folder, mode="pytorch"), "text=Hi", "request.temperature=0"]
    limits = "request.max_tokens=4", "request.talker.max_tokens=3"
    assert main([*omni, *limits, "request.subtitles=srt", "output=out"]) == 0
    [(_, start_s, end_s)] = cues("out/0.srt")
    assert (start_s, end_s) == (0, pytest.approx(soundfile.info("out/0.wav").duration, abs=0.001))


def test_subtitles_get_the_care_that_audio_gets(capsys):
    Path("out").mkdir()
    Path("out/0.srt").write_text("Mine.")
    plain = [*SPEECH, "text=Hi.", "output=out"]
    subtitled = [*plain, "request.subtitles=srt"]
    assert main(subtitled) == 2
    assert main([*SPEECH, "request.text_file=out/0.srt", "request.subtitles=srt", "output=out", "overwrite=true"]) == 2
    assert "this job reads" in capsys.readouterr().err
    assert (main(plain), Path("out/0.srt").read_text()) == (0, "Mine.")
    assert main([*subtitled, "overwrite=true"]) == 0
    Path("out/0.srt").unlink()
    assert (main(subtitled), len(cues("out/0.srt"))) == (0, 1)
    assert (main([*plain, "overwrite=true"]), Path("out/0.srt").exists()) == (0, False)


@pytest.mark.parametrize(("name", "codec"), [("a ${b}, c.MP3", "mp3"), ("new/a.opus", "opus")])
def test_output_file_leaves_only_the_audio_and_its_subtitles(name, codec):
    assert main([*SPEECH, "text=One. Two.", f"output_file={name}", "request.subtitles=vtt"]) == 0
    path = Path(name)
    assert listing(path.parent) == sorted([path.name, f"{path.stem}.vtt"])
    assert [text for text, _, _ in cues(path.with_suffix(".vtt"))] == ["One.", "Two."]
    with av.open(name) as file:
        assert file.streams.audio[0].codec.canonical_name == codec


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("output_file=a.ogg", "must end in one of .wav"),
        ("output_file=", "must end in one of .wav"),
        ("output_file=a.wav input=me.srt", "input gives many"),
        ("output_file=a.wav output=out", "Keep one"),
        ("output_file=a.wav -m request.seed=1,2", "a sweep runs many times"),
        ("output_file=a.wav task=bench", "is for task=generate"),
        ("output_file=a.wav request.export=[codes]", "would be lost"),
        ("output_file=a.wav request.audio_format=mp3", "Remove request.audio_format"),
        ("output_file=a.opus request.sample_rate=44100", "opus cannot have"),
        ("request.audio_format=opus request.sample_rate=44100", "opus cannot have"),
        ("output_file=link.wav request.ref_audio=me.wav overwrite=true", "this job reads 'me.wav'"),
        ("output_file=me.mp3 request.subtitles=srt request.text_file=me.srt", "this job reads 'me.srt'"),
        ("output_file=folder.wav", "is a folder"),
        ("output_file=- request.subtitles=srt", "needs a file"),
        ("output_file=new/a.wav request.voice=nobody", "nobody"),
        ("output=me.wav", "write output_file"),
    ],
)
def test_a_refused_output_changes_nothing(capsys, given, cause):
    soundfile.write("me.wav", *recording(0))
    Path("me.srt").write_text("Hello.")
    Path("link.wav").symlink_to("me.wav")
    Path("folder.wav").mkdir()
    before = {path: path.lstat().st_mtime_ns for path in Path().iterdir()}
    assert main([*SPEECH, *given.split()]) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.lstat().st_mtime_ns for path in Path().iterdir()} == before


def test_subtitles_beside_an_output_file_replace_only_omniruns_own(capsys):
    command, srt = [*SPEECH, "request.subtitles=srt", "output_file=b.mp3"], Path("b.srt")
    mine = "1\n00:00:00,000 --> 00:00:00,240\nMine.\n\n"
    srt.write_text(mine)
    assert (main([*command, "text=Hi."]), listing(), srt.read_text()) == (2, ["b.srt"], mine)
    assert "would replace 'b.srt'" in capsys.readouterr().err
    assert main([*command, "text=Hi.", "overwrite=true"]) == 0
    assert (main([*command, "text=Ho."]), cues(srt)[0][0], listing()) == (0, "Ho.", ["b.mp3", "b.srt"])
    srt.write_text(srt.read_text().replace("Ho.", "Corrected."))
    assert (main([*command, "text=Ho."]), cues(srt)[0][0]) == (2, "Corrected.")


@pytest.mark.parametrize("name", ["b.srt", "b.vtt"])
def test_a_books_subtitles_are_known_by_its_takes_in_another_cache(monkeypatch, tmp_path_factory, name):
    Path("book.txt").write_text("Tom & Ann.\n\nTwo.")
    command, path = [*SPEECH, BOOK, f"request.subtitles={name[2:]}", "output_file=b.wav"], Path(name)
    assert main(command) == 0
    ours = path.read_text()
    for content, status in (ours.replace("Two", "Too"), 2), (ours.replace("00:00:0", "00:00:1"), 2), (ours, 0):
        monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path_factory.mktemp("cache")))
        path.write_text(content)
        assert (main(command), path.read_text()) == (status, content)


def test_a_text_model_has_no_output_file(capsys):
    assert main(["+runner=ar", "output_file=a.wav"]) == 2
    assert "makes text" in capsys.readouterr().err


def test_a_write_that_fails_leaves_the_old_files(monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    Path("a.wav").write_text("old")
    monkeypatch.setattr("omnirun.jobs.store.writer.subtitles", full_disk)
    assert main([*SPEECH, "text=Hi.", "output_file=a.wav", "request.subtitles=srt"]) == 3
    assert (listing(), Path("a.wav").read_text()) == (["a.wav"], "old")


def test_standard_output_gets_each_chunk_as_it_is_made_and_nothing_else(monkeypatch):
    command, stream, sizes = [*SPEECH, "text=Hi.", "request.sample_rate=8000"], Engine.stream, []

    def watched(*given):
        for chunk in stream(*given):
            print("a part's own words")
            sizes.append(Path("piped").stat().st_size)
            yield chunk

    assert main([*command, "output_file=a.wav"]) == 0
    monkeypatch.setattr(Engine, "stream", watched)
    with open("piped", "w") as file:
        monkeypatch.setattr(sys, "stdout", file)
        assert main([*command, "output_file=-"]) == 0
    with wave.open(io.BytesIO(Path("piped").read_bytes())) as piped:
        samples = np.frombuffer(piped.readframes(10**6), "<i2")
        assert piped.getframerate() == 8000
    np.testing.assert_allclose(samples / 2**15, soundfile.read("a.wav")[0], atol=2**-13)
    assert (sizes[-1] > 44, listing()) == (True, ["a.wav", "piped"])


def test_a_closed_pipe_ends_quietly_and_a_terminal_is_refused(monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    window, terminal = pty.openpty()
    for descriptor, status in (writing, 0), (terminal, 2):
        with open(descriptor, "w") as file, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", file)
            assert main([*SPEECH, "text=Hi.", "output_file=-"]) == status
        assert ("error" in capsys.readouterr().err) == bool(status)
    os.close(window)


def spoken(sentences, *, pause=0):
    """Each sentence's samples, from the one WAV file there is. Every segment is two frames long."""
    [path] = Path().rglob("*.wav")
    audio, _ = soundfile.read(path, dtype="int16")
    rows = np.pad(audio, (0, pause)).reshape(len(sentences), 2 * 1920 + pause)
    assert not rows[:, 2 * 1920 :].any()
    return dict(zip(sentences, (row[: 2 * 1920].tobytes() for row in rows), strict=True))


def kept(before, after):
    return [sentence for sentence, samples in after.items() if samples in before.values()]


@pytest.mark.parametrize(
    "where", [BOOK, f"{BOOK} output=out", f"{BOOK} output_file=a.wav", "input=file.jsonl", "input=inline.jsonl"]
)
def test_an_edit_redoes_only_the_sentences_that_changed(capsys, where):
    a, b, c, d, e = (f"{name}{' goes on' * 25}." for name in ("Ann", "Bob", "Cy", "Di", "Ed"))

    def speak(*sentences):
        Path("book.txt").write_text(" ".join(sentences))
        write_rows(Path("file.jsonl"), {"text_file": "book.txt"})
        write_rows(Path("inline.jsonl"), {"text": " ".join(sentences)})
        assert main([*UNSEEDED, "request.ignore_eos=true", *where.split()]) == 0
        return spoken(sentences)

    first, second = speak(a, b, c, d), speak(e, d, a, c)
    assert [second[x] for x in (d, a, c)] == [first[x] for x in (d, a, c)]
    assert kept(first, second) == [d, a, c]
    printed, log = capsys.readouterr()
    assert (printed, "kept 3 of 4 segments" in log, "spoken anew" in log) == ("", True, False)
    assert len(list(Path().rglob("*.safetensors"))) == 4


@pytest.mark.parametrize("where", ["", "output=out", "output_file=a.wav"])
def test_a_lexicon_and_a_pause_redo_only_what_they_affect(where):
    sentences = ["Ann is here.", "Nguyen is here.", "Cy is here."]
    Path("book.txt").write_text("\n\n".join(sentences))
    command = [*UNSEEDED, "request.ignore_eos=true", BOOK, *where.split()]
    assert main(command) == 0
    first = spoken(sentences, pause=14_400)
    assert main([*command, "request.paragraph_pause_s=0.1", "+request.lexicon={nguyen:win}"]) == 0
    second = spoken(sentences, pause=2400)
    assert kept(first, second) == ["Ann is here.", "Cy is here."]
    assert main([*command, "overwrite=true"]) == 0
    assert kept(second, spoken(sentences, pause=14_400)) == []


def test_a_lexicon_leaves_the_short_rows_that_lack_its_words():
    Path("in.txt").write_text("Ann is here.\nNguyen is here.")
    command = [*UNSEEDED, "input=in.txt", "output=out"]
    assert main(command) == 0
    before = [result.seed for result in omnirun.read_results("out")]
    assert main([*command, "+request.lexicon={nguyen:win}"]) == 0
    assert [x.seed == seed for x, seed in zip(omnirun.read_results("out"), before, strict=True)] == [True, False]


@pytest.mark.parametrize("change", ["request.seed=2", "request.speed=2", "model.weights=random", ""])
def test_other_settings_reuse_no_take(capsys, change):
    Path("book.txt").write_text("One.\n\nTwo.")
    command = [*SPEECH, BOOK, "request.ref_audio=me.wav", "output_file=a.wav"]
    soundfile.write("me.wav", *recording(0))
    assert main(command) == 0
    if not change:
        soundfile.write("me.wav", *recording(1))
    assert main([*command, *change.split()]) == 0
    log = capsys.readouterr().err
    assert ("kept " in log, log.count("other settings, so all of it was spoken anew")) == (False, 1)
    assert len(list(Path().rglob("*.safetensors"))) == 2


def test_an_interrupted_run_with_other_settings_costs_an_output_file_no_take(monkeypatch, capsys):
    Path("book.txt").write_text("One.\n\nTwo.")
    command = [*SPEECH, BOOK, "output_file=a.wav"]
    assert main(command) == 0
    stop_after(monkeypatch, [*command, "request.seed=2"], 1)
    assert (main(command), "kept 2 of 2" in capsys.readouterr().err) == (0, True)
    assert len([path for path in Path(".a.wav.omnirun").rglob("*") if path.is_file()]) == 2 + 1  # and its job file


def test_an_edit_of_a_segment_that_sets_the_voice_says_why_all_is_spoken_again(tmp_path, capsys):
    csm = TinyCsm(tmp_path / "csm", codebooks=4, codebook_size=64, tied=False)
    # The last id ends a segment, as soon as it is the four seconds long that settle the voice.
    ending = "request.min_tokens=51", "request.stop_token_ids=[63]", "+request.logit_bias={63:100}"
    command = ["+runner=ar_mtp", *arguments("ar_mtp", csm.folder, mode="pytorch"), *ending, BOOK, "output_file=a.wav"]
    said = []
    for text in "One.\n\nTwo.", "One.\n\nToo.", "Won.\n\nToo.":
        Path("book.txt").write_text(text)
        assert main(command) == 0
        log = capsys.readouterr().err
        said.append(("kept 1 of 2" in log, log.count("spoken anew"), "edit, give ref_audio" in log))
    assert said == [(False, 0, False), (True, 0, False), (False, 1, True)]


def test_only_an_edit_of_the_same_file_replaces_a_result():
    for name in "book.txt", "other.txt":
        Path(name).write_text(f"One.\n\n{name}")
    command = [*SPEECH, "input=in.jsonl", "output=out"]
    write_rows(Path("in.jsonl"), {"text_file": "book.txt"})
    assert main(command) == 0
    before = Path("out/0.wav").read_bytes()
    Path("book.txt").unlink()
    assert main(command) == 2
    write_rows(Path("in.jsonl"), {"text_file": "other.txt"})
    assert (main(command), Path("out/0.wav").read_bytes()) == (2, before)

    Path("out/0.wav").unlink()
    write_rows(Path("in.jsonl"), {"id": "short", "text": "Hi."})
    assert (main(command), Path("out/.omnirun-takes").exists()) == (0, False)


def test_an_edit_that_is_interrupted_loses_no_take_and_keeps_its_exports(monkeypatch):
    Path("book.txt").write_text("One.\n\nTwo.\n\nThree.")
    command = [*UNSEEDED, BOOK, "output=out", "request.export=[codes,waveform]", "request.markup=tags"]
    assert main(command) == 0
    [first] = omnirun.read_results("out")
    Path("book.txt").write_text("Zero.\n\nOne.\n\nTwo.\n\nThree. [pause:1s]")
    replace = os.replace

    def interrupted(partial, name, **folders):
        replace(partial, name, **folders)
        if name == "results.jsonl":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", interrupted)
        assert main(command) == 130
    stop_after(monkeypatch, command, 2)
    assert main(command) == 0
    [second] = omnirun.read_results("out")
    assert json.loads(Path("out/metrics.json").read_text())["output_tokens"] == 0
    np.testing.assert_array_equal(second.audio[-24_000 - len(first.audio) : -24_000], first.audio)
    np.testing.assert_allclose(second.tensors["waveform"].clip(-1, 1), second.audio, atol=2**-14)
    assert torch.equal(second.tensors["codes"][-len(first.tensors["codes"]) :], first.tensors["codes"])


def test_a_typo_in_an_edit_leaves_the_finished_files(monkeypatch):
    command = [*SPEECH, "input=in.jsonl", "output=out", "request.markup=tags", "request.subtitles=srt"]

    def edit(pause):
        Path("ch1.txt").write_text(f"One. [pause:{pause}] Two.")
        write_rows(Path("in.jsonl"), {"id": "ch1", "text_file": "ch1.txt", "note": pause})

    def contents():
        return Path("out/ch1.wav").read_bytes(), Path("out/ch1.srt").read_bytes()

    edit("1s")
    assert main(command) == 0
    before, before_s = contents(), soundfile.info("out/ch1.wav").duration
    edit("1 sec")
    assert (main(command), contents()) == (1, before)
    edit("3s")
    stop_after(monkeypatch, command, 1)
    assert (main([*command, "request.seed=2"]), contents()) == (2, before)
    edit("2s")
    assert main(command) == 0
    [result] = omnirun.read_results("out")
    assert len(result.audio) / result.sample_rate == pytest.approx(before_s + 1)
    assert cues("out/ch1.srt")[1][1] == pytest.approx(result.segments[1]["start_s"], abs=0.001)

    edit("1 sec")
    assert (main(command), main([*SPEECH, "text=Hi.", "output=out", "overwrite=true"])) == (1, 0)
    assert list(Path("out").glob("ch1.*")) == []


def test_takes_reach_a_worker_that_cannot_see_the_folder(monkeypatch, capsys):
    Path("book.txt").write_text("One.\n\nTwo.")
    command, generate_stored = [*UNSEEDED, BOOK, "output_file=a.wav"], engines.generate_stored
    assert main(command) == 0

    def elsewhere(engine, requests):
        [(request, takes)] = requests
        pickled = pickle.dumps(takes.for_worker())
        Path(".a.wav.omnirun/.omnirun-takes").rename("away")
        sent = pickle.loads(pickled)
        chunks = list(generate_stored(engine, [(request, sent)]))
        Path("away").rename(".a.wav.omnirun/.omnirun-takes")
        for chunk in chunks:
            takes.put(sent.next_segment().unpacked())
            yield chunk

    monkeypatch.setattr(engines, "generate_stored", elsewhere)
    assert main(command) == 0
    assert "kept 2 of 2 segments" in capsys.readouterr().err
