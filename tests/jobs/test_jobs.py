"""Jobs that are stopped, edited and run again."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
import soundfile

import omnirun
from omnirun.audio.audio_file import ENCODINGS, write_audio
from omnirun.cli.main import main
from omnirun.jobs import engines
from omnirun.jobs.metrics import Meter
from omnirun.jobs.store.locked_folder import LockedFolder
from tests.helpers.job_folders import SPEECH, assert_same_folder, stop_after, write_rows
from tests.helpers.reference_audio import recording

# Forks a fresh job for each line of its input, so that a job starts in a fraction of a second.
LAUNCHER = """
import json, os, resource, signal, sys
import torch, torch._dynamo
from omnirun.cli.main import main
torch.set_num_threads(1)
for line in sys.stdin:
    folder, arguments, file_limit = json.loads(line)
    if (pid := os.fork()) == 0:
        os.chdir(folder)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os._exit(main(arguments))
    print(pid, flush=True)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    sys.stdin.readline()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def launch():
    """Runs a job in another process, calls `meanwhile` with its pid, and gives its exit status."""
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], stdin=-1, stdout=-1, text=True) as launcher:

        def run(arguments, meanwhile=lambda pid: None, file_limit=resource.RLIM_INFINITY):
            print(json.dumps([os.getcwd(), arguments, file_limit]), file=launcher.stdin, flush=True)
            meanwhile(int(launcher.stdout.readline()))
            print(file=launcher.stdin, flush=True)
            return int(launcher.stdout.readline())

        yield run


def made(folder):
    return json.loads((folder / "metrics.json").read_text())["requests"]


@pytest.mark.extended
@pytest.mark.parametrize("shard_mb", ["null", 1])
def test_a_job_stopped_at_random_moments_ends_like_an_unbroken_one(tmp_path, launch, shard_mb):
    (tmp_path / "book.txt").write_text("\n\n".join(f"Part {n}." for n in range(25)))
    write_rows(tmp_path / "in.jsonl", {"text_file": "book.txt"}, *({"text": f"Row {n}."} for n in range(40)))
    command = [*SPEECH, "input=in.jsonl", "request.export=[codes]", "request.temperature=0"]
    assert launch([*command, "output=whole"]) == 0
    rng, out, statuses = random.Random(0), tmp_path / "out", []

    def stop(pid):
        def state():
            return {os.path.join(folder, name) for folder, _, names in os.walk(out) for name in names}

        seen, changes = state(), rng.randint(1, 30)
        while changes and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            changes -= (now := state()) != seen
            seen = now
            time.sleep(0.0002)
        time.sleep(rng.choice([0, 0, 0.001, 0.02]))
        os.kill(pid, rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))

    while 0 not in statuses:
        statuses.append(launch([*command, "output=out", f"shard_mb={shard_mb}"], stop))
    assert {-signal.SIGKILL, 130} <= set(statuses) <= {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, 130, 0}
    assert_same_folder(out, tmp_path / "whole", but=(".safetensors", ".shard") if shard_mb == 1 else ())


@pytest.mark.extended
def test_a_write_that_fails_leaves_no_row_and_the_same_command_goes_on(tmp_path, launch):
    write_rows(tmp_path / "in.jsonl", {"text": "Short."}, {"text": "Long.", "max_tokens": 20, "ignore_eos": True})
    command = [*SPEECH, "input=in.jsonl"]
    for limit, finished in (10, None), (1500, []), (50_000, ["0"]):
        assert launch([*command, "output=out"], file_limit=limit) == 3
        assert finished is None or [result.id for result in omnirun.read_results("out", partial=True)] == finished
    assert (main([*command, "output=out"]), made(tmp_path / "out"), main([*command, "output=whole"])) == (0, 1, 0)
    assert_same_folder(tmp_path / "out", tmp_path / "whole")


@pytest.mark.parametrize("audio_format", ENCODINGS)
def test_audio_that_lacks_even_its_last_byte_is_an_error(tmp_path, audio_format):
    (samples, rate), usual = recording(0), resource.getrlimit(resource.RLIMIT_FSIZE)
    arguments = tmp_path / "a", [samples], len(samples), rate, audio_format
    write_audio(*arguments)
    for limit in [(tmp_path / "a").stat().st_size - 1, 1000, 0]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
        try:
            with pytest.raises(OSError, match="File too large"):
                write_audio(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_book_goes_on_from_its_last_segment_with_its_seed(tmp_path, monkeypatch):
    (tmp_path / "book.txt").write_text("\n\n".join(f"Part {n}." for n in range(8)))
    command = [*SPEECH, "request.seed=null", "request.text_file=book.txt"]
    stop_after(monkeypatch, command, 5)
    [folder] = tmp_path.glob("outputs/book-*")
    assert main([*command, "request.top_k=3", f"output={folder}"]) == 2
    assert main(command) == 0
    assert json.loads((folder / "metrics.json").read_text())["output_tokens"] <= 3 * 3
    assert main([*command, f"request.seed={omnirun.read_results(folder)[0].seed}", "output=whole"]) == 0
    assert_same_folder(folder, tmp_path / "whole")


@pytest.mark.parametrize(
    ("lengths", "words"),
    [([1], "Made 1 token"), ([2, 0], "Made 2 tokens"), ([0], "Ran 1 request"), ([0, 0], "Ran 2 requests")],
)
def test_a_jobs_last_line_counts_what_it_did(lengths, words):
    meter = Meter()
    for length in lengths:
        meter.add(omnirun.Result(id="", token_ids=[7] * length, finish_reason="stop"))
    assert meter.summary().startswith(f"{words} in ")


def test_a_second_job_on_a_folder_is_refused_before_it_loads_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(engines, "assemble", None)
    with LockedFolder(tmp_path / "out"):
        assert main([*SPEECH, "text=Hi", "output=out", "overwrite=true"]) == 2
    assert "another job is writing" in capsys.readouterr().err


def test_an_edited_input_runs_only_its_new_and_corrected_rows(tmp_path, capsys):
    command, a, b, c = [*SPEECH, "input=in.jsonl", "output=out"], *({"id": x, "text": f"{x}."} for x in "abc")
    write_rows(tmp_path / "in.jsonl", a, b | {"language": "elvish"})
    assert main(command) == 1
    (tmp_path / "out" / "b.wav").write_text("mine")
    assert main(command) == 2
    (tmp_path / "out" / "b.wav").unlink()
    write_rows(tmp_path / "in.jsonl", c, a, b)
    (tmp_path / "out" / "c.wav").write_text("mine")
    assert main(command) == 2
    (tmp_path / "out" / "c.wav").unlink()
    assert (main(command), made(tmp_path / "out")) == (0, 2)
    assert main([*command, "output=whole"]) == 0
    assert_same_folder(tmp_path / "out", tmp_path / "whole")

    for rows, cause in (([c, a], "1 results that this input"), ([c, a | {"text": "New."}, b], "id 'a' (line 2)")):
        write_rows(tmp_path / "in.jsonl", *rows)
        assert main(command) == 2
        assert cause in capsys.readouterr().err
        assert_same_folder(tmp_path / "out", tmp_path / "whole")
    (tmp_path / "out" / "a.wav").unlink()
    assert (main(command), made(tmp_path / "out")) == (0, 1)


@pytest.mark.extended
@pytest.mark.parametrize("source", ["row", "default", "saved voice"])
def test_a_result_is_not_reused_once_a_file_behind_it_has_changed(tmp_path, capsys, source):
    row = {"row": {"ref_audio": "me.wav"}, "saved voice": {"voice": "Me"}}.get(source, {})
    write_rows(tmp_path / "in.jsonl", {"text_file": "a.txt", **row})
    extra = ["voices_dir=voices", *["request.ref_audio=me.wav"] * (source == "default")]

    def run(version):
        (tmp_path / "a.txt").write_text("Text.")
        soundfile.write("me.wav", *recording(version))
        assert not main(
            [*SPEECH, *extra, "task=save_voice", "request.voice=me", "request.ref_audio=me.wav", "overwrite=true"]
        )
        return main([*SPEECH, *extra, "input=in.jsonl", "output=out"])

    assert ({run(1) for _ in range(6)}, capsys.readouterr().err.count("Nothing to do")) == ({0}, 5)
    assert (run(2), "has since changed" in capsys.readouterr().err) == (2, True)


def test_a_seed_tts_list_equals_its_json_lines(tmp_path):
    (tmp_path / "set" / "wavs").mkdir(parents=True)
    soundfile.write("set/wavs/提示 1.wav", *recording(1, rate=16_000))
    lines = [
        "a|Said.|wavs/提示 1.wav|你好。",
        " b | Said. | wavs/提示 1.wav | Two. | truth.wav ",
        "",
        "c.wav|Three.|wavs/提示 1.wav",
        "d|Four.",
    ]
    (tmp_path / "set" / "meta.lst").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    sound = {"ref_audio": "set/wavs/提示 1.wav"}
    rows = [
        {"id": "a", "text": "你好。", "ref_text": "Said.", **sound},
        {"id": "b", "text": "Two.", "ref_text": "Said.", **sound},
    ]
    write_rows(tmp_path / "in.jsonl", *rows, {"id": "c", "text": "Three.", **sound}, {"id": "d", "text": "Four."})
    assert (main([*SPEECH, "input=set/meta.lst", "output=out"]), main([*SPEECH, "input=in.jsonl", "output=whole"])) == (
        0,
        0,
    )
    assert_same_folder(tmp_path / "out", tmp_path / "whole")

    (tmp_path / "bad.lst").write_text("only text\n\na|b|missing.wav|c\n../x|Hi\n|Hi\n")
    assert main([*SPEECH, "input=bad.lst", "output=bad"]) == 1
    causes = [
        "line 1: it has 1 columns",
        "line 3: ref_audio 'missi",
        "line 4: this id cannot n",
        "line 5: this id cannot n",
    ]
    assert [result.error[:24] for result in omnirun.read_results("bad")] == causes


def test_a_folder_in_format_version_1_reads_back(tmp_path):
    (tmp_path / "job.json").write_text('{"format_version": 1, "settings": {}, "input_sha256": null}')
    soundfile.write(tmp_path / "a.wav", [0.5, -0.25], 24_000)
    capped = [{"text": "Hi.", "start_s": 0.0, "end_s": 0.1}]
    row = {"id": "a", "index": 0, "seed": 1, "token_ids": [7], "audio": "a.wav", "sample_rate": 24_000}
    write_rows(
        tmp_path / "results.jsonl", row | {"finish_reason": "length", "capped_segments": capped, "request_sha256": "0"}
    )
    [result] = omnirun.read_results(tmp_path)
    assert (result.id, result.token_ids, result.audio.tolist(), result.capped_segments) == (
        "a",
        [7],
        [0.5, -0.25],
        capped,
    )
