"""What a release stored is upgraded once, and nothing of it is lost on the way."""

import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

import attrs
import pytest
import safetensors.torch
import yaml

import omnirun
from omnirun.cli.main import main
from omnirun.config.compose import compose
from omnirun.jobs import engines
from omnirun.jobs.digests import content_digest, sha256
from omnirun.jobs.identity.job_identity import job_settings
from omnirun.jobs.job import Job
from omnirun.narrator import whole_text
from tests.helpers.job_folders import SPEECH, stop_after, with_large_file, write_rows
from tests.helpers.support import TINY_BASE
from tests.helpers.sweep_points import replace_processes

DATA = Path(__file__).parents[2] / "data"
OUT = Path("out")
LINES = "input=in.txt", "output=out"
BOOK = "request.text_file=book.txt"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("One.\nTwo.\n")
    Path("book.txt").write_text("One.\n\nTwo.\n\nThree.\n")


def contents(folder):
    """Its files, apart from unfinished ones. A record's checksums hold the times at which the files were copied."""
    found = {}
    for path in Path(folder).rglob("*"):
        if path.name == "results.jsonl":
            records = [json.loads(line) for line in path.read_text().splitlines()]
            found[path] = [record | {"checksums": list(record.get("checksums", ()))} for record in records]
        elif path.is_file() and path.suffix != ".partial":
            found[path] = path.read_bytes()
    return found


def read_json(path):
    return json.loads(Path(path).read_text())


def as_released(folder, **changes):
    """Takes out of a result folder, or an output_file's, what the releases did not store."""
    for take in Path(folder).glob(".omnirun-*/*/*.safetensors"):
        tensors = safetensors.torch.load(take.read_bytes())
        del tensors["talker.checksum"]
        take.write_bytes(safetensors.torch.save(tensors))
    if not Path(folder, "job.json").exists():
        for path in Path(folder).glob("*.json*"):
            path.unlink()
        return
    job = {key: read_json(folder / "job.json")[key] for key in ("settings", "input_sha256")}
    (folder / "job.json").write_text(json.dumps(job | {"format_version": 1} | changes))
    records = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    lines = [json.dumps({key: value for key, value in x.items() if key != "checksums"}) for x in records]
    (folder / "results.jsonl").write_text("".join(f"{line}\n" for line in lines))


def ignoring_regex(monkeypatch):
    """Has the engine ignore the field, as the releases' did."""
    assemble = engines.assemble

    def without_default(config, probe, **options):
        request = attrs.evolve(config.request, regex=None)
        return assemble(attrs.evolve(config, request=request), probe and attrs.evolve(probe, regex=None), **options)

    monkeypatch.setattr(engines, "assemble", without_default)


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("release", "name", "folder"),
    [
        ("release_0_1", "half_finished", "half_finished"),
        pytest.param("release_91ee38a", "half_spoken", "half_spoken", marks=pytest.mark.extended),
        pytest.param("release_91ee38a", "book.wav", ".book.wav.omnirun", marks=pytest.mark.extended),
    ],
)
def test_an_upgrade_that_is_killed_at_any_change_ends_like_an_unbroken_one(monkeypatch, release, name, folder):
    Path("qwen3_tts").symlink_to(DATA / "qwen3_tts")
    monkeypatch.chdir(shutil.copytree(DATA / release, release))
    command = read_json("jobs.json")[name]["arguments"]

    def stop(*_, **__):
        raise KeyboardInterrupt

    def upgrade(changes):
        """Once the job has made this many changes, it can make no more. Returns whether it wanted to."""
        allowed = itertools.chain(itertools.repeat(True, changes), itertools.repeat(False))

        def guarded(function):
            def change(*arguments, **options):
                if not next(allowed):
                    raise Killed
                return function(*arguments, **options)

            return change

        with monkeypatch.context() as patch:
            for function in "replace", "unlink":
                patch.setattr(os, function, guarded(getattr(os, function)))
            try:
                assert main(command) == 130
            except Killed:
                return True
        return False

    monkeypatch.setattr(engines, "assemble", stop)  # The upgrade is done before the model loads.
    released = contents(folder)
    assert not upgrade(10**6)
    unbroken = contents(folder)
    assert unbroken != released
    for changes in itertools.count():
        shutil.rmtree(folder)
        shutil.copytree(DATA / release / folder, folder)
        if not upgrade(changes):
            break
        if Path(folder, "job.json").exists():
            assert len(omnirun.read_results(folder, partial=True)) == len(released[Path(folder, "results.jsonl")])
        assert (upgrade(10**6), contents(folder)) == (False, unbroken)
    assert changes > 5


def test_a_run_with_a_mistake_does_not_strand_the_first_releases_segments(monkeypatch):
    Path("qwen3_tts").symlink_to(DATA / "qwen3_tts")
    monkeypatch.chdir(shutil.copytree(DATA / "release_0_1", "release"))
    command = read_json("jobs.json")["half_finished"]["arguments"]
    assert main([*command, "voices_dir=elsewhere"]) == 2
    assert main(command) == 1  # Its error row fails again.
    assert read_json("half_finished/metrics.json")["reused_segments"] == 2


@pytest.mark.parametrize("mistake", ["request.seed=2", "input=book.txt"])
def test_another_jobs_folder_is_not_upgraded(mistake):
    Path("book.txt").write_text("Another text.\n")
    assert main([*SPEECH, *LINES]) == 0
    as_released(OUT)
    before = contents(OUT)
    assert (main([*SPEECH, *LINES, mistake]), contents(OUT)) == (2, before)
    Path("in.txt").write_text("One.\nTwo.\nThree.\n")
    assert (main([*SPEECH, *LINES]), read_json("out/metrics.json")["requests"]) == (0, 1)


def test_a_sweep_goes_on_in_the_default_folder_that_a_release_gave_it(monkeypatch, capsys):
    replace_processes(monkeypatch)
    Path("conf").mkdir()
    Path("conf/mine.yaml").write_text("defaults: [config, _self_]\nrequest: {top_k: 5}")
    command = ["-m", "-cd", "conf", "-cn", "mine", *SPEECH, "input=in.txt", "request.temperature=1,2"]
    assert main(command) == 0
    [folder] = Path("multirun").iterdir()
    config = yaml.safe_load((folder / "multirun.yaml").read_text())
    config["hydra"]["callbacks"]["omnirun"]["_target_"] = "omnirun.app.SweepStart"
    config["server"]["port"] += 1
    del config["input_format"]
    (folder / "multirun.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    overrides = sorted(config.pop("hydra")["overrides"]["task"])
    del config["overwrite"]
    name = sha256([ascii(config), overrides, "{}", {}, [content_digest("in.txt"), None]])[:10]
    released = folder.rename(f"multirun/{name}")

    Path("conf/mine.yaml").write_text("defaults: [config, _self_]\nrequest: {top_k: 6}")
    before = contents(released)
    assert (main(command), contents(released)) == (0, before)

    Path("conf/mine.yaml").write_text("defaults: [config, _self_]\nrequest: {top_k: 5}")
    for _ in range(2):  # The first run replaces the release's multirun.yaml.
        capsys.readouterr()
        assert (main(command), f"Nothing to do: {released}/1" in capsys.readouterr().err) == (0, True)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("7b85e961d8", "+runner=omni text=Hi request.seed=1,2"),
        ("6a21550b35", "-cd conf +runner=ar +experiment=a,b text=Hi"),
    ],
)
def test_a_release_sweep_keeps_its_folder_although_the_defaults_have_changed(name, command, monkeypatch):
    points = replace_processes(monkeypatch, run=lambda arguments: 2)
    Path("conf/experiment").mkdir(parents=True)
    for option, top_k in ("a", 5), ("b", 6):
        Path(f"conf/experiment/{option}.yaml").write_text(f"# @package _global_\nrequest: {{top_k: {top_k}}}")
    folder = Path("multirun", name)
    folder.mkdir(parents=True)
    shutil.copy(DATA / f"release_91ee38a/sweeps/{name}.yaml", folder / "multirun.yaml")
    main(["-m", *command.split()])
    assert [tree["output"] for tree in points] == [f"{folder}/0", f"{folder}/1"]


def test_a_checkpoint_that_a_release_knew_by_its_time_keeps_its_default_folder(capsys):
    large, command = with_large_file(Path("model")), [*SPEECH, "model.path=model", "input=in.txt"]
    assert main([*command, "output=out"]) == 0

    def by_time(file):
        status = file.stat()
        return (status.st_size, status.st_mtime_ns) if file == large else hashlib.sha256(file.read_bytes()).hexdigest()

    settings = job_settings(Job.from_tree(compose(command)), by_time)
    assert settings["checkpoint_files"] != read_json("out/job.json")["settings"]["checkpoint_files"]
    as_released(OUT, settings=settings)
    Path("outputs").mkdir()
    folder = OUT.rename(f"outputs/in-{sha256([settings, read_json('out/job.json')['input_sha256']])[:10]}")
    assert main(command) == 0
    os.utime(large, (1, 1))
    assert main([*command, f"output={folder}"]) == 0
    assert capsys.readouterr().err.count(f"Nothing to do: {folder}") == 2


def test_a_job_that_a_release_began_goes_on_without_a_field_that_is_now_refused(monkeypatch, capsys):
    command = [*SPEECH, *LINES, "request.regex=a"]
    assert main(command) == 2
    with monkeypatch.context() as release:
        ignoring_regex(release)
        assert main(command) == 0
    as_released(OUT)
    expected = omnirun.read_results(OUT)[1].token_ids
    capsys.readouterr()
    for _ in range(2):  # The second run finds a folder that the first has upgraded.
        (OUT / "1.wav").unlink()
        assert (main(command), read_json("out/metrics.json")["requests"]) == (0, 1)
        assert omnirun.read_results(OUT)[1].token_ids == expected
        assert capsys.readouterr().err.count("regex has no effect here. An earlier release began this job") == 1
    Path("in.txt").write_text("One.\nTwo.\nThree.\n")
    for extra in [], ["overwrite=true"]:
        assert main([*command, *extra]) != 0
        assert "cannot honour regex. Remove it" in capsys.readouterr().err


def test_an_output_file_keeps_its_takes_in_spite_of_such_a_field_even_after_an_edit(monkeypatch, capsys):
    command = [*SPEECH, BOOK, "output_file=a.wav", "request.regex=a"]
    with monkeypatch.context() as release:
        ignoring_regex(release)
        stop_after(release, command, 2)
    as_released(Path(".a.wav.omnirun"))
    assert (main(command), "kept 2 of 3" in capsys.readouterr().err) == (0, True)
    Path("book.txt").write_text("One.\n\nTwo.\n\nThree.\n\nFour.\n")
    assert (main(command), "kept 3 of 4" in capsys.readouterr().err) == (0, True)
    assert main([*command, "overwrite=true"]) == 2


def test_takes_that_a_release_kept_in_the_scratch_folder_are_used(monkeypatch):
    command = [*SPEECH, BOOK, "output=out"]
    stop_after(monkeypatch, command, 2)
    as_released(OUT)
    for take in list(OUT.glob(".omnirun-takes/*/*")):
        folder = OUT / ".omnirun-partial" / take.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        take.rename(folder / f"{sha256(None)[:16]}{take.name[16:]}")
    assert (main(command), read_json("out/metrics.json")["reused_segments"]) == (0, 2)


def test_a_text_that_a_release_cut_in_an_invented_voice_keeps_its_takes_when_the_input_changes(monkeypatch):
    command = [*SPEECH, "request.split=null", "input=in.jsonl", "output=out"]
    write_rows(Path("in.jsonl"), {"text_file": "book.txt"})
    with monkeypatch.context() as release:
        release.setattr(whole_text, "must_stay_whole", lambda *_: False)
        stop_after(release, command, 2)
    as_released(OUT)
    write_rows(Path("in.jsonl"), {"text_file": "book.txt"}, {"text": "Four."})
    assert (main(command), read_json("out/metrics.json")["reused_segments"]) == (0, 2)


def test_a_spoken_answer_that_a_release_began_goes_on_without_its_markup(capsys):
    models = f"stages.thinker.model.path={DATA}/release_0_1/text_model", f"stages.talker.model.path={TINY_BASE}"
    limits = "request.max_tokens=4", "request.talker.max_tokens=2", "request.seed=1"
    command = ["+runner=omni", *models, *limits, "compile=eager", "device=cpu", *LINES]
    assert main(command) == 0
    settings = read_json("out/job.json")["settings"]
    settings["request"]["markup"] = "tags"
    as_released(OUT, settings=settings)
    (OUT / "1.wav").unlink()
    assert (main([*command, "request.markup=tags"]), (OUT / "1.wav").exists()) == (0, True)
    assert "markup has no effect here" in capsys.readouterr().err
