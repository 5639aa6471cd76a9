"""Saved voices and result folders that a release wrote keep opening and resuming."""

import shutil
from pathlib import Path

import pytest
import torch
from pinned import (
    EAGER,
    SPEECH_MODEL,
    assert_same_output,
    command,
    described,
    each_release,
    read_json,
    read_rows,
    snapshot,
    working_copy,
)

import omnirun

pytestmark = each_release


@pytest.fixture
def jobs(release, tmp_path, monkeypatch):
    """Each job's command and outcome. The test runs in a copy of the release's files."""
    monkeypatch.chdir(working_copy(release, tmp_path))
    return read_json(release / "jobs.json")


def outputs(folder):
    """The audio and tensors of finished rows."""
    rows = read_rows(folder / "results.jsonl")
    return [folder / row[field] for row in rows for field in ("audio", "tensors") if field in row]


def rows_without_checksums(folder):
    """An upgrade adds those to a release's rows."""
    rows = read_rows(folder / "results.jsonl")
    return [{key: value for key, value in row.items() if key != "checksums"} for row in rows]


def test_saved_voices_clone_as_they_did(jobs):
    rows = read_rows(Path("speech.jsonl"))[:2]
    recorded, embedded = omnirun.read_results("finished_speech")[:2]
    assert [row["voice"] for row in rows] == ["recorded", "embedded"]
    assert not torch.equal(recorded.tensors["codes"], embedded.tensors["codes"])  # only the voice differs
    with omnirun.load("ar_mtp", *SPEECH_MODEL, *EAGER) as engine:
        assert engine.voices() == ["embedded", "recorded"]
        results = engine.generate(omnirun.Request(**row) for row in rows)
    assert_same_output(results[0], recorded)
    assert_same_output(results[1], embedded)


def test_read_results_gives_the_values_that_the_release_read_and_changes_nothing(jobs):
    before = snapshot(path for path in Path().rglob("*") if path.is_file())
    for name, job in jobs.items():
        for result, expected in zip(omnirun.read_results(folder=name), job["results"], strict=True):
            assert isinstance(result, omnirun.Result)
            assert {field: described(getattr(result, field)) for field in expected} == expected
    assert snapshot(path for path in Path().rglob("*") if path.is_file()) == before


@pytest.mark.parametrize("name", ["finished_text", "finished_omni", "finished_preset"])
def test_a_finished_folder_has_nothing_to_redo(jobs, name):
    folder = Path(jobs[name]["folder"])
    folder.parent.mkdir(exist_ok=True)
    Path(name).rename(folder)
    before, neighbours = snapshot([*outputs(folder), folder / "metrics.json"]), sorted(folder.parent.iterdir())
    rows = read_rows(folder / "results.jsonl")

    assert command(*jobs[name]["arguments"]) == 0
    assert (snapshot(before), rows_without_checksums(folder)) == (before, rows)
    upgraded = snapshot(folder.iterdir())
    assert command(*jobs[name]["arguments"]) == 0
    assert snapshot(folder.iterdir()) == upgraded
    assert sorted(folder.parent.iterdir()) == neighbours  # a job without `output` has found its folder again


def test_only_the_error_row_of_a_finished_folder_is_tried_again(jobs):
    folder = Path("finished_speech")
    before, rows = snapshot(outputs(folder)), read_rows(folder / "results.jsonl")

    assert command(*jobs["finished_speech"]["arguments"]) == 1
    metrics = read_json(folder / "metrics.json")
    assert (metrics["requests"], metrics["errors"], metrics["output_tokens"]) == (1, 1, 0)
    assert snapshot(before) == before
    *kept, retried = rows_without_checksums(folder)
    assert kept == [row for row in rows if row["id"] != "error"]
    assert (retried["id"], retried["finish_reason"]) == ("error", "error")


def test_a_finished_folder_still_notices_that_its_voice_has_changed(jobs):
    before = snapshot(outputs(Path("finished_speech")))
    shutil.copyfile("voices/embedded.safetensors", "voices/recorded.safetensors")
    assert command(*jobs["finished_speech"]["arguments"]) == 2
    assert snapshot(before) == before


def test_a_half_finished_folder_resumes_to_the_uninterrupted_result(jobs):
    folder, whole = Path("half_finished"), omnirun.read_results("uninterrupted")
    before, rows = snapshot(outputs(folder)), read_rows(folder / "results.jsonl")
    assert [row["id"] for row in rows] == ["first", "error", "second"]
    assert len(list(folder.glob(".omnirun-partial/*/*"))) == 2

    assert command(*jobs["half_finished"]["arguments"]) == 1  # the error row fails again
    assert snapshot(before) == before
    assert rows_without_checksums(folder)[:2] == [rows[0], rows[2]]

    # Every segment reaches max_tokens, so the result lists the text that each one spoke.
    results = omnirun.read_results(folder)
    [long] = [result for result in results if result.id == "long"]
    spoken = " ".join(segment["text"] for segment in long.capped_segments)
    assert spoken.split() == Path("long.txt").read_text(encoding="utf-8").split()
    for result, expected in zip(results, whole, strict=True):
        assert_same_output(result, expected)

    # Two segments of the long text and two short rows were left, of two frames each.
    assert read_json(folder / "metrics.json")["output_tokens"] == 8
