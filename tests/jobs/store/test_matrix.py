"""A table goes in, and a matrix with its metadata comes out, from single files or from shards."""

import json
import os
from pathlib import Path

import pytest
import torch

import omnirun
from omnirun.cli.main import main
from omnirun.config.compose import compose
from omnirun.engine.startup.config import EngineConfig
from omnirun.jobs import engines
from omnirun.jobs.store.index import Index
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.writer import ShardWriter
from tests.helpers.job_folders import after_chunks, interrupt, wait_for_records
from tests.helpers.support import overrides

OUT = Path("out")
IDS = [f"r{n}" for n in range(6)]
SHARDED = "shard_mb=1"


@pytest.fixture(scope="module")
def model(tiny_llama):
    arguments = ["+runner=ar", *overrides(tiny_llama), "request.max_tokens=0"]
    arguments += ["request.export=[hidden]", "request.export_positions=last"]
    return arguments, engines.assemble(EngineConfig.from_tree(compose(arguments)))


@pytest.fixture
def job(model, tmp_path, monkeypatch):
    """Runs in.csv on an engine that all the tests share."""
    arguments, assembly = model
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engines, "assemble", lambda *_, **__: assembly)
    write_table()
    return lambda *more: main([*arguments, "input=in.csv", "input_columns.token_ids=prompt", "output=out", *more])


def write_table(count=6, label="x", more=""):
    """Later rows have a higher priority, so they finish first."""
    rows = "".join(f'r{n},"[3, {n + 4}]",{-n},{label}{n}\n' for n in range(count))
    Path("in.csv").write_text(f"id,prompt,priority,label\n{rows}{more}")


def shards():
    return sorted(OUT.glob("*.shard"))


def made():
    return json.loads((OUT / "metrics.json").read_text())["requests"]


def assert_whole(model):
    engine = model[1].engine
    results = engine.generate(omnirun.Request(token_ids=[3, n + 4]) for n in range(6))
    expected = torch.cat([result.tensors["hidden"] for result in results])
    values, ids, metadata = omnirun.read_matrix(OUT, "hidden")
    torch.testing.assert_close(values, expected)
    assert (ids, metadata) == (IDS, [{"label": f"x{n}"} for n in range(6)])
    assert torch.equal(torch.cat([result.tensors["hidden"] for result in omnirun.read_results(OUT)]), values)


@pytest.mark.parametrize(("more", "files"), [([], 4 + 6), ([SHARDED], 4 + 1)])
def test_a_matrix_is_in_the_order_of_the_input(job, model, monkeypatch, more, files):
    after_chunks(monkeypatch, 2, lambda: wait_for_records(OUT, 2))  # As in a slow job, it commits more than once.
    assert job(*more) == 0
    assert_whole(model)
    assert len(os.listdir(OUT)) == files


def test_a_matrix_says_why_it_cannot_be_made(job):
    write_table(more="bad,[3,0,kept\n")
    assert job() == 1
    assert omnirun.read_results(OUT)[-1].metadata == {"label": "kept"}
    with pytest.raises(omnirun.ConfigError, match=r"1 of the results .* 'bad' \(line 8.*skip_failed"):
        omnirun.read_matrix(OUT, "hidden")
    assert omnirun.read_matrix(OUT, "hidden", skip_failed=True).ids == IDS
    with pytest.raises(omnirun.ConfigError, match=r"no export 'logits'\. It has: hidden"):
        omnirun.read_matrix(OUT, "logits", skip_failed=True)
    Path("in.csv").write_text('prompt,export_positions\n"[3, 4]",all\n')
    assert job("overwrite=true") == 0
    with pytest.raises(omnirun.ConfigError, match="has 2 rows"):
        omnirun.read_matrix(OUT, "hidden")


@pytest.mark.parametrize("fate", ["stopped", "lost records"])
def test_a_job_that_has_not_ended_is_read_only_on_request(job, model, monkeypatch, fate):
    with monkeypatch.context() as patch:
        if fate == "stopped":
            after_chunks(patch, 4, interrupt)
        assert job() == (130 if fate == "stopped" else 0)
    lines = (OUT / "results.jsonl").read_bytes().splitlines(keepends=True)[:2]
    (OUT / "results.jsonl").write_bytes(b"".join(lines))
    with pytest.raises(omnirun.ConfigError, match=r"has not ended, and has 2 of its 6 results.*partial=True"):
        omnirun.read_matrix(OUT, "hidden")
    with pytest.raises(omnirun.ConfigError, match="has not ended"):
        omnirun.read_results(OUT)
    ids = sorted(json.loads(line)["id"] for line in lines)
    assert omnirun.read_matrix(OUT, "hidden", partial=True).ids == ids
    assert [result.id for result in omnirun.read_results(OUT, partial=True)] == ids
    assert job() == 0
    assert_whole(model)


def test_a_matrix_needs_none_of_a_results_other_files(job):
    assert job() == 0
    records = map(json.loads, (OUT / "results.jsonl").read_text().splitlines())
    (OUT / "results.jsonl").write_text("".join(f"{json.dumps(x | {'audio': 'deleted.wav'})}\n" for x in records))
    assert omnirun.read_matrix(OUT, "hidden").ids == IDS
    with pytest.raises(omnirun.ConfigError, match=r"deleted\.wav is damaged, changed or missing"):
        omnirun.read_results(OUT)


def test_only_the_spoiled_range_of_a_shard_is_made_again(job, model):
    assert job(SHARDED) == 0
    [shard] = shards()
    shard.write_bytes(shard.read_bytes()[:-16] + bytes(16))
    with pytest.raises(omnirun.ConfigError, match="is damaged"):
        omnirun.read_matrix(OUT, "hidden")
    assert (job(SHARDED), made()) == (0, 1)
    assert_whole(model)


def test_corrected_metadata_reaches_finished_results_without_running_them(job, model, monkeypatch):
    write_table(count=4, label="wrong")
    assert job(SHARDED) == 0
    write_table(label="still wrong")
    assert (job(SHARDED), made()) == (0, 2)
    assert omnirun.read_results(OUT)[0].metadata == {"label": "still wrong0"}
    monkeypatch.setattr(engines, "assemble", None)
    assert job("input_columns.metadata=priority") == 0
    assert omnirun.read_results(OUT)[1].metadata == {"priority": "-1", "label": "still wrong1"}
    write_table()
    assert job() == 0
    assert_whole(model)


def test_a_data_sets_column_that_passes_for_a_field_says_how_to_carry_it(job):
    Path("in.csv").write_text("prompt,split\n[3],train\n")
    assert job() == 1
    assert "input_columns.metadata=split" in omnirun.read_results(OUT)[0].error
    assert job("input_columns.metadata=split") == 0
    assert omnirun.read_results(OUT)[0].metadata == {"split": "train"}


def test_a_line_whose_prompt_has_another_name_says_how_to_map_it(job):
    Path("in.jsonl").write_text('{"prompt": [3]}\n{"question": [3]}\n')
    assert job("input=in.jsonl") == 1
    mapped, other = omnirun.read_results(OUT)
    assert (mapped.error, other.metadata) == (None, {"question": [3]})
    assert "input_columns.text=question" in other.error


def test_shards_can_be_turned_on_and_off_between_runs(job, model):
    for count, more in (2, []), (4, [SHARDED]), (6, []):
        write_table(count)
        assert (job(*more), made()) == (0, 2)
    assert_whole(model)


@pytest.mark.parametrize("lost", ["records", "bytes"])
def test_a_sharded_job_makes_only_what_was_lost(job, model, lost):
    assert job(SHARDED) == 0
    [shard] = shards()
    lines = (OUT / "results.jsonl").read_bytes().splitlines(keepends=True)
    if lost == "records":
        (OUT / "results.jsonl").write_bytes(b"".join(lines[:4]) + lines[4][:20])
    else:
        os.truncate(shard, json.loads(lines[4])["tensors_range"][1] - 1)
        with pytest.raises(omnirun.ConfigError, match="is damaged"):
            omnirun.read_matrix(OUT, "hidden")
    before = shard.read_bytes()
    assert (job(SHARDED), made(), shard.read_bytes()) == (0, 2, before)
    assert_whole(model)


def test_shards_that_no_record_needs_are_removed_unless_the_job_reads_them(job, capsys):
    assert job(SHARDED) == 0
    [first] = shards()
    (OUT / "results.jsonl").write_text("")  # This is how a kill before the first record leaves the folder.
    (OUT / "mine.shard").write_text("mine")
    assert (job(SHARDED), first.exists()) == (0, False)
    _, second = shards()
    assert job("overwrite=true", f"request.ref_audio={second}") == 2
    assert "this job reads" in capsys.readouterr().err
    assert (job("overwrite=true"), shards()) == (0, [OUT / "mine.shard"])


def test_a_record_is_written_only_once_its_shard_is_synced(job, monkeypatch):
    synced_sizes, durable, kept = {}, {}, []
    sync, write = LockedFolder.sync, os.write

    def noting(folder, name="."):
        if name == ".":
            durable.update(synced_sizes)
        else:
            synced_sizes[name] = folder.stat(name).st_size
        sync(folder, name)

    def checking(descriptor, content):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("results.jsonl"):
            for record in map(json.loads, content.splitlines()):
                kept.append(durable.get(record["tensors"], 0) >= record["tensors_range"][1])
        return write(descriptor, content)

    monkeypatch.setattr(LockedFolder, "sync", noting)
    monkeypatch.setattr(os, "write", checking)
    assert (job(SHARDED), kept) == (0, [True] * 6)


@pytest.mark.parametrize("after", [3, 6])
def test_a_shard_that_is_changed_under_a_job_is_noticed(job, model, monkeypatch, capsys, after):
    with monkeypatch.context() as patch:
        after_chunks(patch, after, lambda: shards()[0].write_bytes(b""))
        assert job(SHARDED) == 3
    assert "changed or removed tensors-" in capsys.readouterr().err
    assert job(SHARDED) == 0
    assert_whole(model)


def test_a_full_shard_is_followed_by_a_new_one(tmp_path):
    with LockedFolder(tmp_path) as folder:
        writer = ShardWriter(folder, Index(), max_bytes=4)
        places = [writer.append(content) for content in (b"ab", b"cd", b"too large", b"e")]
    assert [offsets for _, offsets in places] == [[0, 2], [2, 4], [0, 9], [0, 1]]
    assert [(tmp_path / name).read_bytes() for name, _ in places] == [b"abcd", b"abcd", b"too large", b"e"]
