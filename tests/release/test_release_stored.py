"""The takes, shards and voice that `pin_stored.py` had a release write keep opening and resuming."""

import logging
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from pinned import DATA, assert_same_output, command, described, read_json, snapshot, working_copy

import omnirun

RELEASES = sorted(file.parent for file in DATA.glob("release_*/half_spoken"))
SEGMENTS = 6
NEW_PARAGRAPH = "\nThat was the last crossing of the year.\n"


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def jobs(request, tmp_path, monkeypatch):
    """Each job's command and outcome. The test runs in a copy of the files, with each folder where its job left it."""
    monkeypatch.chdir(working_copy(request.param, tmp_path))
    monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(Path.cwd())
    jobs = read_json(Path("jobs.json"))
    for name, job in jobs.items():
        Path(job["folder"]).parent.mkdir(exist_ok=True)
        Path(name).rename(job["folder"])
    return jobs


def files(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def add_paragraph():
    with Path("book.txt").open("a") as book:
        book.write(NEW_PARAGRAPH)


@pytest.mark.parametrize("name", ["finished_book", "finished_shards", "finished_own_parts"])
def test_a_finished_folder_opens_whole_and_has_nothing_to_redo(jobs, name, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # importing the user's parts would add a __pycache__
    folder = Path(jobs[name]["folder"])
    # The upgrade rewrites job.json, and adds checksums to the records and the takes.
    kept = [path for path in folder.iterdir() if path.is_file() and path.name not in ("job.json", "results.jsonl")]
    before, neighbours = snapshot(kept), sorted(folder.parent.iterdir())
    assert command(*jobs[name]["arguments"]) == 0
    upgraded = snapshot(files(folder))
    assert command("--rerun", str(folder), f"output={folder}") == 0
    assert (snapshot(kept), snapshot(files(folder))) == (before, upgraded)
    assert sorted(folder.parent.iterdir()) == neighbours
    for result, expected in zip(omnirun.read_results(folder), jobs[name]["results"], strict=True):
        assert {field: described(getattr(result, field)) for field in expected} == expected


def test_shards_stack_and_take_more_rows(jobs):
    before = omnirun.read_matrix("finished_shards", "hidden")
    assert before.ids == ["sky", "sea", "sun"]
    assert before.metadata == [{"topic": topic} for topic in ("air", "water", "fire")]
    with Path("prompts.csv").open("a") as prompts:
        prompts.write("again,Why is it salt?,water\n")

    assert command(*jobs["finished_shards"]["arguments"]) == 0
    assert read_json(Path("finished_shards/metrics.json"))["requests"] == 1
    after = omnirun.read_matrix("finished_shards", "hidden")
    assert torch.equal(after.values[:3], before.values)
    torch.testing.assert_close(after.values[3], before.values[1], rtol=0, atol=1e-4)


def test_a_folder_of_ones_own_parts_takes_more_lines_until_their_weights_change(jobs):
    before = snapshot(Path("finished_own_parts").glob("*.wav"))
    with Path("lines.txt").open("a") as lines:
        lines.write("Good day.\n")

    assert command(*jobs["finished_own_parts"]["arguments"]) == 0
    assert read_json(Path("finished_own_parts/metrics.json"))["requests"] == 1
    Path("bias.safetensors").write_bytes(Path("bias.safetensors").read_bytes()[:-4] + bytes(4))
    assert command(*jobs["finished_own_parts"]["arguments"]) == 2
    assert snapshot(before) == before


def test_audio_that_was_cut_short_is_joined_again_from_its_takes(jobs):
    audio = Path(jobs["finished_book"]["folder"], "0.wav")
    before = audio.read_bytes()
    audio.write_bytes(before[:-2])
    assert command(*jobs["finished_book"]["arguments"]) == 0
    assert audio.read_bytes() == before


def test_a_half_spoken_text_goes_on_from_its_takes_in_the_saved_voice(jobs):
    takes = files("half_spoken/.omnirun-takes")
    assert 0 < len(takes) < SEGMENTS

    assert command(*jobs["half_spoken"]["arguments"]) == 0
    assert all(map(Path.exists, takes))
    assert read_json(Path("half_spoken/metrics.json"))["reused_segments"] == len(takes)
    whole = Path(jobs["finished_book"]["folder"])
    assert_same_output(*omnirun.read_results("half_spoken"), *omnirun.read_results(whole))
    assert Path("half_spoken/0.srt").read_text() == (whole / "0.srt").read_text()


def test_an_edit_finds_the_folder_and_keeps_its_takes(jobs):
    folder = Path(jobs["finished_book"]["folder"])
    [before] = omnirun.read_results(folder)
    add_paragraph()

    assert command(*jobs["finished_book"]["arguments"]) == 0
    assert list(folder.parent.iterdir()) == [folder]
    assert read_json(folder / "metrics.json")["reused_segments"] == SEGMENTS
    [after] = omnirun.read_results(folder)
    assert len(after.segments) == SEGMENTS + 1
    np.testing.assert_array_equal(after.audio[: len(before.audio)], before.audio)


def test_an_edit_keeps_the_takes_of_an_output_file_and_renews_its_subtitles(jobs, caplog):
    before, _ = soundfile.read("book.wav", dtype="int16")
    cues = Path("book.srt").read_text()
    add_paragraph()

    with caplog.at_level(logging.INFO):
        assert command(*jobs["book.wav"]["arguments"]) == 0
    assert f"kept {SEGMENTS} of {SEGMENTS + 1} segments" in caplog.text
    after, _ = soundfile.read("book.wav", dtype="int16")
    np.testing.assert_array_equal(after[: len(before)], before)
    assert Path("book.srt").read_text().startswith(cues)
    assert NEW_PARAGRAPH.strip() in Path("book.srt").read_text()
