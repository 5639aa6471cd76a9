"""A job harms no file: not another job's, not one that it reads, and not its own when the power fails."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import soundfile

import omnirun
from omnirun.audio.recordings import read_reference
from omnirun.audio.voices import Voice, VoiceFolder
from omnirun.cli.main import main
from omnirun.cli.tasks import bench
from omnirun.config.compose import compose
from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import RequestError
from omnirun.jobs import engines
from omnirun.jobs.store.index import Index
from omnirun.jobs.store.journal import Entry, Journal
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.sweeps import report as sweep_report
from omnirun.system import files
from tests.helpers.job_folders import (
    SPEECH,
    after_chunks,
    assert_same_folder,
    interrupt,
    stop_after,
    wait_for_records,
    write_rows,
)
from tests.helpers.reference_audio import recording
from tests.helpers.support import TINY_BASE, copy_checkpoint
from tests.helpers.sweep_points import replace_processes

JOB = [*SPEECH, "input=in.jsonl", "output=out"]
IDS = [f"r{n}" for n in range(6)]
OUT = Path("out")


@pytest.fixture(scope="module")
def assemblies():
    return []


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, assemblies):
    """Every job here has the same engine, so they share one."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "in.jsonl", *({"id": name, "text": f"Row {name}."} for name in IDS))
    if not assemblies:
        assemblies.append(engines.assemble(EngineConfig.from_tree(compose(SPEECH))))
    for task in engines, bench:
        monkeypatch.setattr(task, "assemble", lambda *_, **__: assemblies[0])


@pytest.fixture
def meanwhile(monkeypatch):
    """Calls an action once, when a job has committed this many rows, beside those that it has `kept`."""

    def arrange(action, rows=3, kept=0):
        after_chunks(monkeypatch, rows, lambda: (wait_for_records(OUT, kept + rows), action()))

    return arrange


@pytest.fixture
def pipe(monkeypatch):
    """Runs a job on rows from a real pipe."""

    def run(lines, *overrides):
        reading, writing = os.pipe()
        with open(writing, "w") as file:
            file.writelines(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines)
        with open(reading) as file:
            monkeypatch.setattr(sys, "stdin", file)
            return main([*SPEECH, "input=-", "output=out", *overrides])

    return run


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def ids(folder="out"):
    return [result.id for result in omnirun.read_results(folder, partial=True) if not result.error]


@pytest.mark.parametrize(
    ("fate", "rows"),
    [("removed", 1), ("renamed", 1), ("replaced", 1), ("replaced", 6), ("replaced by an empty one", 1)],
)
def test_a_job_whose_folder_has_gone_says_so_and_writes_nowhere(meanwhile, capsys, fate, rows):
    Path("second/.omnirun-partial").mkdir(parents=True)
    for name in (*(f"{name}.wav" for name in IDS), "results.jsonl"):
        Path("second", name).write_text("another job's")
    left = {}

    def take_away():
        OUT.rename("moved") if fate == "renamed" else shutil.rmtree(OUT)
        if fate == "replaced":
            Path("second").rename(OUT)
        if fate == "replaced by an empty one":
            OUT.mkdir()
        left.update(contents("."))

    meanwhile(take_away, rows)
    assert main(JOB) == 3
    assert contents(".") == left
    message = capsys.readouterr().err
    assert "output 'out' is gone" in message
    assert "kept" not in message


def test_a_write_that_races_with_the_folders_replacement_misses_the_new_one(meanwhile, monkeypatch):
    monkeypatch.setattr(LockedFolder, "check", lambda _: None)
    meanwhile(lambda: (OUT.rename("moved"), (OUT / ".omnirun-partial").mkdir(parents=True)))
    assert main(JOB) == 0
    assert (contents(OUT), ids("moved")) == ({".omnirun-partial": False}, IDS)


def test_results_are_said_to_be_kept_only_if_they_are(meanwhile, capsys):
    meanwhile(interrupt)
    assert (main(JOB), len(ids())) == (130, 3)
    assert "interrupted. Finished results are kept." in capsys.readouterr().err
    meanwhile(lambda: (shutil.rmtree(OUT), interrupt()), rows=1, kept=3)
    assert main(JOB) == 3
    assert "kept" not in capsys.readouterr().err


def sed(path, old, new):
    Path("edited").write_bytes(path.read_bytes().replace(old, new))
    Path("edited").replace(path)


def edit_in_place(path):
    """It keeps the file's size and its time."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b'"seed": 1', b'"seed": 2'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "sed": ("results.jsonl", lambda path: sed(path, path.read_bytes().splitlines(keepends=True)[0], b"")),
    "truncated rows": ("results.jsonl", lambda path: path.write_bytes(b"")),
    "removed rows": ("results.jsonl", Path.unlink),
    "edited rows": ("results.jsonl", edit_in_place),
    "removed audio": ("r0.wav", Path.unlink),
    "truncated audio": ("r0.wav", lambda path: path.write_bytes(b"")),
    "replaced audio": ("r0.wav", lambda path: sed(path, b"RIFF", b"RIFX")),
    "edited job": ("job.json", lambda path: sed(path, b"\n", b"")),
    "removed scratch": (".omnirun-partial", shutil.rmtree),
}


@pytest.mark.parametrize(("change", "rows"), [*((change, 3) for change in CHANGES), ("sed", len(IDS))])
def test_results_that_are_changed_under_a_job_are_noticed(meanwhile, capsys, change, rows):
    name, action = CHANGES[change]
    meanwhile(lambda: action(OUT / name), rows)
    assert main(JOB) == 3
    message = capsys.readouterr().err
    assert f"changed or removed {name}" in message
    assert "kept" not in message
    assert (main(JOB), ids()) == (0, IDS)


def test_rows_that_are_saved_again_unchanged_stop_nothing(meanwhile):
    meanwhile(lambda: sed(OUT / "results.jsonl", b"absent", b""))
    assert (main(JOB), ids()) == (0, IDS)


@pytest.mark.parametrize("name", ["results.jsonl", "r0.wav"])
def test_results_that_are_removed_while_the_model_loads_are_noticed(meanwhile, monkeypatch, assemblies, name):
    meanwhile(interrupt)
    assert main(JOB) == 130
    with monkeypatch.context() as patch:
        patch.setattr(engines, "assemble", lambda *_, **__: (OUT / name).unlink() or assemblies[0])
        assert main(JOB) == 3
    assert (main(JOB), ids()) == (0, IDS)


def test_a_file_that_appears_during_a_job_is_kept(meanwhile):
    meanwhile(lambda: (OUT / "r5.wav").write_text("mine"), rows=1)
    assert (main(JOB), ids(), main(JOB)) == (1, IDS[:5], 2)
    assert (OUT / "r5.wav").read_text() == "mine"


def test_a_users_file_in_a_stopped_jobs_folder_is_set_aside_and_the_jobs_own_is_replaced(monkeypatch):
    write = os.write

    def failing(descriptor, content):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("results.jsonl"):
            raise OSError("the power is cut")
        return write(descriptor, content)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", failing)
        after_chunks(patch, 2, interrupt)
        assert (main(JOB), ids(), (OUT / "r0.wav").exists()) == (3, [], True)
    (OUT / "r5.wav").write_text("mine")
    assert (main(JOB), ids()) == (0, IDS)
    assert [path.read_bytes() for path in (OUT / ".omnirun-changed").iterdir()] == [b"mine"]


@pytest.mark.parametrize("overwrite", ["false", "true"])
def test_a_list_never_replaces_its_own_recording(capsys, overwrite):
    Path("d").mkdir()
    Path("d/m.lst").write_text("anna|Hello there.|anna.wav\n")
    soundfile.write("d/anna.wav", *recording(0))
    before = contents("d")
    assert main([*SPEECH, "input=d/m.lst", "output=d", f"overwrite={overwrite}"]) == 2
    message = capsys.readouterr().err
    assert "this job reads 'd/anna.wav'" in message
    assert "overwrite" not in message
    assert contents("d") == before
    assert main([*SPEECH, "input=d/m.lst", "output=d", "overwrite=true", "request.audio_format=flac"]) == 0
    assert before.items() < contents("d").items()


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("m.jsonl", '{"id": "anna", "text": "Hi."}\n{"text": "Hi.", "ref_audio": "anna.wav", "temperatur": 1}\n'),
        ("m.lst", "anna|Hi.\nanna|Hi again.|anna.wav\n"),
        ("m.lst", "anna|Hello.|other.wav|Hi.|anna.wav\n"),
    ],
    ids=["a mistyped field", "a repeated id", "the true recording"],
)
def test_a_file_that_a_row_only_names_is_kept_too(capsys, name, lines):
    Path("d").mkdir()
    Path("d", name).write_text(lines)
    soundfile.write("d/anna.wav", *recording(0))
    before = contents("d")
    assert main([*SPEECH, f"input=d/{name}", "output=d", "overwrite=true"]) == 2
    assert "this job reads 'd/anna.wav'" in capsys.readouterr().err
    assert contents("d") == before


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(  # a file that would be replaced, one that would be deleted, and one of the job's own
    ("field", "victim"), [("ref_audio", "r0.wav"), ("audio", "r5.wav"), ("text_file", "metrics.json")]
)
def test_a_later_row_keeps_the_file_that_it_reads(pipe, capsys, field, victim, piped):
    assert main(JOB) == 0
    before = contents(OUT)
    Path("folder").symlink_to("out")
    Path("soft").symlink_to(OUT / victim)
    os.link(OUT / victim, "hard")
    for path in f"out/{victim}", f"{OUT.absolute()}/../folder/{victim}", "soft", "hard":
        rows = [{"id": f"r{n}", "text": "Hi."} for n in range(4)] + [{field: [path] if field == "audio" else path}]
        write_rows(Path("in.jsonl"), *rows)
        assert (pipe(rows, "overwrite=true") if piped else main([*JOB, "overwrite=true"])) == 2
        assert f"delete it as {victim}" in capsys.readouterr().err
        assert contents(OUT) == before


def test_the_input_a_default_a_saved_voice_and_the_weights_are_kept(monkeypatch, capsys):
    copy_checkpoint(TINY_BASE, OUT)
    assert main(JOB) == 0
    VoiceFolder("out").save("me", Voice(read_reference(recording(0)), None), overwrite=False)
    before, export = contents(OUT), "request.export=[codes]"
    with (OUT / "results.jsonl").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        for overrides in (
            ["input=out/results.jsonl"],
            ["input=-"],
            ["request.ref_audio=out/r1.wav"],
            ["request.text_file=out/job.json"],
            ["voices_dir=out", "request.voice=Me", "request.id=me", export],
            ["model.path=out", "request.id=model", export],
        ):
            assert main([*SPEECH, "output=out", "overwrite=true", *overrides]) == 2
            assert "this job reads" in capsys.readouterr().err
    assert contents(OUT) == before


def test_a_resumed_job_does_not_take_its_recording_for_a_file_that_lacks_its_row():
    soundfile.write("me.wav", *recording(0))
    write_rows(Path("in.jsonl"), {"id": "a", "text": "Hi.", "ref_audio": "me.wav"})
    assert main(JOB) == 0
    (OUT / "results.jsonl").write_text("")
    Path("me.wav").replace(OUT / "a.wav")
    Path("me.wav").symlink_to(OUT / "a.wav")
    before = contents(OUT)
    assert (main(JOB), contents(OUT)) == (2, before)


def test_piped_text_is_not_kept_waiting_and_spares_the_default_recording(pipe, capsys):
    OUT.mkdir()
    soundfile.write("out/1.wav", *recording(0))
    before = (OUT / "1.wav").read_bytes()
    assert pipe(["One.", "Two.", "Three."], "overwrite=true", "request.ref_audio=out/1.wav") == 1
    assert (ids(), (OUT / "1.wav").read_bytes()) == (["0", "2"], before)
    assert "Reading all" not in capsys.readouterr().err
    assert (pipe([{"text": "One."}, "{", {"id": "b", "text": "Two."}], "overwrite=true"), ids()) == (1, ["0", "b"])


def test_the_next_run_writes_the_metrics_of_a_job_stopped_after_its_last_row(meanwhile, monkeypatch):
    assert main(JOB) == 0
    right = json.loads((OUT / "metrics.json").read_text())
    meanwhile(interrupt, rows=len(IDS))
    assert main([*JOB, "overwrite=true"]) == 130
    assert not (OUT / "metrics.json").exists()
    monkeypatch.setattr(engines, "assemble", None)
    assert main(JOB) == 0
    metrics = json.loads((OUT / "metrics.json").read_text())
    for name in "requests", "errors", "output_tokens", "audio_s":
        assert metrics[name] == pytest.approx(right[name])
    assert (metrics["wall_s"], ids(), (OUT / ".omnirun-partial").exists()) == (None, IDS, False)
    sweep_report.print_table([({}, metrics)])  # as a sweep does


class Disk:
    """What a power cut is sure to leave: each file's bytes and each folder's names, as they were at its last fsync."""

    def __init__(self, monkeypatch):
        self.synced, self.order, self.lost = {}, [], []
        self.fsync, self.write = os.fsync, os.write
        monkeypatch.setattr(os, "fsync", self.sync)
        monkeypatch.setattr(os, "write", self.append)

    def sync(self, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}")
        state = {entry.name: entry.inode() for entry in os.scandir(path)} if path.is_dir() else path.read_bytes()
        self.synced[path.stat().st_ino] = state
        self.order.append(path.stat().st_ino)
        self.fsync(descriptor)

    def append(self, descriptor, content):
        """A row can reach the disk as soon as it is written, so its files must be there by then."""
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("results.jsonl"):
            for row in map(json.loads, content.splitlines()):
                self.lost += [row[x] for x in ("audio", "tensors") if not self.keeps(OUT / row[x])]
        return self.write(descriptor, content)

    def keeps(self, path):
        inode = os.stat(".").st_ino
        for name in path.parts:
            inode = self.synced.get(inode, {}).get(name)
        return self.synced.get(inode) == path.read_bytes()


def test_a_power_cut_leaves_no_row_without_its_files_and_loses_nothing_that_was_committed(monkeypatch, meanwhile):
    write_rows(Path("in.jsonl"), *({"id": name, "text": "Hi.", "export": ["codes"]} for name in IDS))
    disk, midway = Disk(monkeypatch), []
    meanwhile(lambda: midway.extend(disk.keeps(path) for path in OUT.glob("[!.]*")))
    assert main(JOB) == 0
    assert (disk.lost, midway) == ([], [True] * (3 + 3 * 2))
    assert all(map(disk.keeps, OUT.iterdir()))


def test_rows_that_come_while_the_disk_is_busy_share_a_sync(monkeypatch):
    busy, free, syncs = threading.Event(), threading.Event(), []

    def slow_sync(descriptor):
        syncs.append(descriptor)
        busy.set()
        assert free.wait(60)

    with LockedFolder(OUT) as folder:
        (OUT / "results.jsonl").touch()
        monkeypatch.setattr(os, "fsync", slow_sync)
        journal = Journal(folder, "results.jsonl", Index())
        journal.add(Entry({}, b"first\n"))
        assert busy.wait(60)
        for _ in range(5):
            journal.add(Entry({}, b"later\n"))
        free.set()
        journal.close()
    assert (len(syncs), (OUT / "results.jsonl").read_bytes()) == (2, b"first\n" + 5 * b"later\n")


def test_an_output_file_and_its_subtitles_survive_a_power_cut(monkeypatch):
    disk = Disk(monkeypatch)
    assert main([*SPEECH, "text=Hi.", "request.subtitles=srt", "output_file=new/a.wav"]) == 0
    assert [disk.keeps(path) for path in Path("new").iterdir()] == [True, True]


def test_a_books_segments_survive_a_power_cut_and_a_damaged_one_is_made_again(monkeypatch):
    disk = Disk(monkeypatch)
    Path("book.txt").write_text("\n\n".join(f"Part {n}." for n in range(6)))
    command = [*SPEECH, "request.text_file=book.txt"]
    stop_after(monkeypatch, [*command, "output=out"], 3)
    [store] = (OUT / ".omnirun-takes").iterdir()
    assert [disk.keeps(path) for path in store.iterdir()] == [True] * 3
    monkeypatch.setattr(os, "write", disk.write)
    next(store.iterdir()).write_bytes(b"")
    assert (main([*command, "output=out"]), main([*command, "output=whole"])) == (0, 0)
    assert_same_folder(OUT, Path("whole"))


BENCH = [*SPEECH, "task=bench", "bench.input_tokens=2", "bench.output_tokens=2", "bench.repeats=1", "output=out"]


@pytest.mark.parametrize(("flags", "name"), [([], "metrics.json"), (["-m"], "sweep.json")])
def test_a_benchmark_and_a_sweep_keep_to_their_own_folder_and_file(monkeypatch, capsys, flags, name):
    replace_processes(monkeypatch, lambda _: 3)
    command, done = [*flags, *BENCH], len(flags)
    disk = Disk(monkeypatch)
    assert (main(command), main(command), disk.keeps(OUT / name)) == (done, done, True)
    with LockedFolder(OUT):
        assert main(command) == 2
    (OUT / name).write_text('{"accuracy": 0.9}')
    before = contents(OUT)
    assert (main(command), contents(OUT)) == (2, before)
    (OUT / name).unlink()

    def replace_folder():
        shutil.rmtree(OUT)
        OUT.mkdir()

    replace_processes(monkeypatch, lambda _: replace_folder() or 3)
    monkeypatch.setattr(bench, "print_table", lambda _: replace_folder())
    assert (main(command), contents(OUT)) == (3, {})
    assert "is gone" in capsys.readouterr().err


def test_a_saved_voice_is_synced_and_replaces_nothing_else(monkeypatch):
    disk, folder, voice = Disk(monkeypatch), VoiceFolder("a/voices"), Voice(read_reference(recording(0)), None)
    folder.save("me", voice, overwrite=False)
    assert disk.keeps(Path("a/voices/me.safetensors"))
    safetensors.numpy.save_file({"weight": np.ones(2)}, "a/voices/model.safetensors")
    soundfile.write("a/voices/take.safetensors", *recording(0), format="WAV")
    before = contents("a")
    with pytest.raises(RequestError, match="not a voice"):
        folder.save("model", voice, overwrite=True)
    with pytest.raises(RequestError, match="not a voice"):
        folder.delete("model")
    take = "request.voice=take", "request.ref_audio=a/voices/take.safetensors"
    assert main([*SPEECH, "task=save_voice", "voices_dir=a/voices", *take, "overwrite=true"]) == 2
    monkeypatch.setattr(folder, "find", lambda _: None)  # as if another process saved it just after the look
    with pytest.raises(RequestError, match="already a voice"):
        folder.save("me", Voice(read_reference(recording(1)), None), overwrite=False)
    assert contents("a") == before


def test_a_cache_file_costs_no_sync(monkeypatch):
    disk = Disk(monkeypatch)
    files.write_bytes(Path("entry"), b"cached")
    assert (Path("entry").read_bytes(), disk.synced) == (b"cached", {})
