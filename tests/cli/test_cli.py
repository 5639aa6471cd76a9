"""The command line, its input files and its result folder."""

import functools
import json
import os
import shlex
import subprocess
import sys

import pytest
import soundfile
import torch

import omnirun
from omnirun import Request
from omnirun.cli.main import main
from omnirun.config.compose import compose
from omnirun.jobs.job import Job
from tests.helpers.support import TINY_TTS, copy_checkpoint, edit_json, overrides

SPEECH = ["+runner=ar_mtp", *overrides(TINY_TTS), "request.max_tokens=3", "request.seed=1"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(folder):
    return sorted(map(json.loads, (folder / "results.jsonl").read_text().splitlines()), key=lambda row: row["index"])


def test_the_log_quotes_only_the_piece_of_an_input_that_is_at_fault(tmp_path, capsys):
    texts = "Zebra ★ quokka.", "[voice:wombat] Zebra.", "Quokka [pause:long] zebra."
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    demo = overrides("bundled:demo_voice")
    assert main(["+runner=ar_mtp", *demo, "request.markup=tags", "input=in.jsonl", "output=out"]) == 1
    log = capsys.readouterr().err.lower()
    quoted = [piece for piece in ("★", "wombat", "[pause:long]", "zebra", "quokka") if piece in log]
    assert quoted == ["★", "wombat", "[pause:long]"]


def test_the_default_job_speaks_offline_without_a_compiler(tmp_path):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CXX": "no-such-compiler"}
    command = [sys.executable, "-m", "omnirun", "+runner=ar_mtp"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len([line for line in run.stderr.splitlines() if "demo" in line and "model=qwen3_tts_0_6b" in line]) == 1
    assert "running uncompiled, which is slower: the C++ compiler 'no-such-compiler' was not found" in run.stderr

    [wav] = tmp_path.glob("outputs/*/*/0.wav")
    audio, rate = soundfile.read(wav)
    metrics = json.loads(wav.with_name("metrics.json").read_text())
    assert (rate, abs(audio).max() > 0.1, metrics["compile"]) == (24_000, True, "eager")
    assert metrics["audio_s"] == len(audio) / rate > 3
    assert metrics["rtf"] == metrics["wall_s"] / metrics["audio_s"]


@pytest.mark.parametrize(
    "text",
    ["Hello, it's me.", '"a" [b] {c} d=e', "你好，世界", "${oc.env:HOME}", "???", "null", "1.50", "a\\", " x\ny "],
)
def test_free_text_and_paths_are_literal(text):
    keys = "text", "input", "output", "output_file", "model.path", "request.instructions", "request.id", "request.regex"
    keys += ("request.json_schema",) if text.startswith("[") else ("request.json_schema", "request.stop")
    tree = compose(["+runner=ar_mtp", *(f"{key}={text}" for key in keys)])
    assert [functools.reduce(dict.get, key.split("."), tree) for key in keys] == [text] * len(keys)


@pytest.mark.parametrize("voice", ["007", "no", "1.50", "Dr. Who", "爱丽丝"])
def test_a_voice_name_is_literal(voice):
    assert compose(["+runner=ar_mtp", f"request.voice={voice}"])["request"]["voice"] == voice


def test_a_folder_reads_back_as_the_api_gives_it(tmp_path, speech_engine):
    assert main([*SPEECH, "text=Hello, [/x] it's me.", "request.export=[hidden,codes]", "output=[/x] ${a}"]) == 0
    [stored] = omnirun.read_results(tmp_path / "[/x] ${a}")
    request = Request(text="Hello, [/x] it's me.", max_tokens=3, seed=1, export=["hidden", "codes"])
    [direct] = speech_engine.generate([request])
    assert (stored.token_ids, stored.seed, stored.sample_rate) == (direct.token_ids, 1, 24_000)
    assert abs(stored.audio - direct.audio).max() < 2**-14
    torch.testing.assert_close(stored.tensors, direct.tensors, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "magic"), [("wav", b"RIFF"), ("flac", b"fLaC"), ("mp3", b"\xff"), ("opus", b"OggS")])
def test_audio_formats(tmp_path, name, magic):
    assert main([*SPEECH, "text=Hi", f"request.audio_format={name}", "output=out"]) == 0
    assert (tmp_path / "out" / f"0.{name}").read_bytes().startswith(magic)
    assert len(omnirun.read_results("out")[0].audio) == 3 * 1920


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, suffix):
    texts = ["One, two.", "三\u2028四"]
    lines = texts if suffix == "txt" else [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    (tmp_path / f"clean.{suffix}").write_text("\n".join(lines) + "\n")
    (tmp_path / f"messy.{suffix.upper()}").write_bytes(f"\ufeff{lines[0]} \r\n\r\n  \r\n\t{lines[1]}".encode())
    for name in (f"clean.{suffix}", f"messy.{suffix.upper()}"):
        assert main([*SPEECH, f"input={name}", f"output={name[:5]}"]) == 0
    for name in ("0.wav", "1.wav"):
        assert (tmp_path / "clean" / name).read_bytes() == (tmp_path / "messy" / name).read_bytes()


def test_bad_rows_are_reported_by_line_and_the_rest_finish(tmp_path, capsys):
    lines = [
        '{"id": "a", "text": "Fine."}',
        '{"text": "Cut off',
        "",
        '{"id": "a", "text": "Same id."}',
        '{"id": "../b", "text": "Leaves the folder."}',
        '{"cls": "Unknown field."}',
        '{"text": "Hi", "voice": "[/x]"}',
        '{"id": 77, "text": "Fine too."}',
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    assert main([*SPEECH, "input=in.jsonl", "output=out"]) == 1
    causes = (
        "2: not valid JSON",
        "4: line 1 has the same id",
        "5: this id cannot",
        "6: a request needs",
        "7: unknown voice",
    )
    first, *failed, last = rows(tmp_path / "out")
    assert all(row["error"].startswith(f"line {cause}") for row, cause in zip(failed, causes, strict=True))
    assert (first["audio"], last["audio"]) == ("a.wav", "77.wav")
    assert {path.name for path in tmp_path.rglob("*.wav")} == {"a.wav", "77.wav"}
    assert "7/7" in capsys.readouterr().err  # the progress bar


def test_the_same_command_finishes_an_interrupted_job(tmp_path):
    (tmp_path / "in.txt").write_text("One.\nTwo.\nThree.\n")
    assert main([*SPEECH, "input=in.txt"]) == 0
    [folder] = tmp_path.glob("outputs/in-*")
    complete, lines = rows(folder), (folder / "results.jsonl").read_text().splitlines(keepends=True)
    (folder / "results.jsonl").write_text(lines[0] + lines[1][:20])

    assert main([*SPEECH, "input=in.txt"]) == 0
    assert [row["token_ids"] for row in rows(folder)] == [row["token_ids"] for row in complete]
    assert json.loads((folder / "metrics.json").read_text())["requests"] == 2


def test_another_jobs_results_are_never_replaced_unasked(tmp_path, capsys):
    assert main([*SPEECH, "text=One.", "output=out"]) == 0
    first = (tmp_path / "out" / "0.wav").read_bytes()
    assert main([*SPEECH, "text=Two.", "output=out"]) == 2
    assert "overwrite=true" in capsys.readouterr().err
    assert (tmp_path / "out" / "0.wav").read_bytes() == first
    assert main([*SPEECH, "text=Two.", "output=out", "overwrite=true"]) == 0
    assert (tmp_path / "out" / "0.wav").read_bytes() != first


def test_files_that_omnirun_did_not_write_are_safe(tmp_path):
    (tmp_path / "other.wav").write_text("mine")
    for name in ("0.wav", "job.json", "results.jsonl"):
        (tmp_path / name).write_text("mine")
        assert main([*SPEECH, "text=One.", "output=."]) == 2
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()
    assert main([*SPEECH, "text=One.", "output=."]) == 0
    assert main([*SPEECH, "task=bench", "output=."]) == 2

    (tmp_path / "results.jsonl").write_text("junk\n")
    assert main([*SPEECH, "text=One.", "output=."]) == 2
    assert main([*SPEECH, "text=One.", "output=.", "overwrite=true"]) == 0
    assert (tmp_path / "other.wav").read_text() == "mine"


def test_a_result_is_not_reused_once_its_file_or_its_checkpoint_has_changed(tmp_path):
    command = [*SPEECH, f"model.path={copy_checkpoint(TINY_TTS, tmp_path / 'model')}", "text=One.", "output=out"]
    assert main(command) == 0
    (tmp_path / "out" / "0.wav").unlink()
    assert main(command) == 0
    assert len(omnirun.read_results("out")[0].audio) == 3 * 1920
    edit_json(tmp_path / "model" / "generation_config.json", temperature=0.1)
    assert main(command) == 2


def test_standard_input(tmp_path, monkeypatch):
    def pipe(content):
        (tmp_path / "pipe").write_bytes(content)
        with (tmp_path / "pipe").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            return main([*SPEECH, "input=-", "output=out", "overwrite=true"])

    assert pipe(b"One.\nCaf\xe9\nThree.\n") == 1
    assert pipe(b"") == 2
    assert [row.get("error", "")[:33] for row in rows(tmp_path / "out")] == [
        "",
        "line 2: text is not valid Unicode",
        "",
    ]


def test_the_speaker_of_a_row_is_heard(tmp_path):
    lines = [json.dumps({"text": "Hi.", "seed": 1, key: "ryan"}) for key in ("speaker", "voice", "label")]
    (tmp_path / "in.data").write_text("\n".join(lines), encoding="utf-16-le")
    assert main([*SPEECH, "input=in.data", "input_format=jsonl", "input_encoding=utf-16le", "output=out"]) == 0
    by_speaker, by_voice, default = (result.audio.tolist() for result in omnirun.read_results("out"))
    assert by_speaker == by_voice != default


def test_bench_does_the_work_it_was_asked_for(tmp_path):
    work = "bench.requests=3", "bench.concurrency=2", "bench.input_tokens=5", "bench.output_tokens=4", "bench.repeats=2"
    assert main(["+runner=ar_mtp", *overrides(TINY_TTS), "task=bench", *work, "output=out"]) == 0
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert (metrics["output_tokens"], len(metrics["repeats_wall_s"])) == (12, 2)
    assert metrics["audio_s"] == pytest.approx(12 * 0.08)


def test_a_sweep_ends_in_one_table_with_a_row_for_a_failed_point(tmp_path, tiny_llama, capsys):
    sweep = "task=bench", "bench.concurrency=0,1,2", "bench.output_tokens=2", "output=out"
    assert main(["-m", "+runner=ar", *overrides(tiny_llama), *sweep]) == 1
    header, failed, *finished = capsys.readouterr().out.splitlines()
    assert header.split()[:2] == ["folder", "bench.concurrency"]
    assert "tokens/s" in header
    assert "error: bench.concurrency" in failed
    assert [line.split()[:4] for line in finished] == [[n, n, "eager", "float32"] for n in "12"]
    assert json.loads((tmp_path / "out" / "2" / "metrics.json").read_text())["output_tokens"] == 4


def test_every_example_in_the_help_composes(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    examples = [shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines() if line.startswith("  omnirun ")]
    points = [[word.partition(",")[0] for word in words[1:]] if words[0] == "-m" else words for words in examples]
    assert {Job.from_tree(compose(point)).task.name for point in points} == {
        "generate",
        "bench",
        "serve",
        "save_voice",
    }
