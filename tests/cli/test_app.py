"""The command line as a Hydra app, and `load` with a user's own configs."""

import csv
import json
import os
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import omnirun
from omnirun import ConfigError, Request
from omnirun.cli.main import main
from omnirun.config.compose import ConfigSource, compose, compose_for_engine
from omnirun.jobs.identity.own_code import code_digests
from omnirun.jobs.store import saved_config
from tests.helpers.support import ROOT, TINY_TTS, download, overrides
from tests.helpers.sweep_points import replace_processes

SPEECH = ["+runner=ar_mtp", *overrides(TINY_TTS), "request.max_tokens=2", "request.seed=1"]
BENCH = [*SPEECH, "task=bench", "bench.input_tokens=2", "bench.output_tokens=2", "bench.warmup=0"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def points(monkeypatch):
    """Runs a sweep's points in this process, which is quicker, and lists the configs of those that ran."""
    return replace_processes(monkeypatch)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def printed(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out


def table(folder):
    with (Path(folder) / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.extended
def test_the_manuals_experiment(tmp_path):
    """Its commands drive the real joblib launcher, Optuna sweeper, Whisper and regression gate."""
    download("openai/whisper-tiny")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("PYTEST_XDIST_WORKER", None)  # pytest-benchmark would time nothing
    for role in "AUTHOR", "COMMITTER":
        environment |= {f"GIT_{role}_NAME": "A test", f"GIT_{role}_EMAIL": "test@example.com"}
    options = {"env": environment, "capture_output": True, "text": True}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/experiments.md").read_text(), re.DOTALL):
        if language == "sh":
            run = subprocess.run(["sh", "-e", "-c", block], **options)
            assert run.returncode == int("# fails" in block), run.stdout + run.stderr
        else:
            name = re.search(r"^# (\S+)\n", block, re.MULTILINE)
            write(name[1], block.replace(name[0], "", 1))

    assert all(result.quality["pace"] > 0 for result in omnirun.read_results("baseline"))
    assert [result.metadata for result in omnirun.read_results("baseline")] == [
        {"topic": "greeting"},
        {"topic": "travel"},
    ]
    assert re.search(r"test_sampler .* SLOWER", run.stdout)

    ways = {"backbone": "kernel", "sampler": "compiled", "mtp_head": "compiled", "codec": "kernel"}
    assert json.loads(Path("profile/profile.json").read_text()).keys() > ways.keys()
    stock, own = table("tradeoff")
    assert (stock["runner/sampler"], own["runner/sampler"]) == ("gumbel", "sigma")
    assert {name: own[f"parts.{name}"] for name in ways} == ways
    assert 0 <= float(own["quality.wer"]) <= float(stock["quality.wer"]) <= 1
    assert Path("tradeoff/quality.png").read_bytes().startswith(b"\x89PNG")

    for row, sigmas in zip(table("speed"), ["1", "4"], strict=True):
        times = json.loads(Path("speed", row["folder"], "metrics.json").read_text())["repeats_wall_s"]
        assert row["sigmas"] == sigmas
        assert [float(row[name]) for name in ("wall_s_min", "wall_s", "wall_s_max")] == sorted(times)
    assert Path("speed/sweep.png").read_bytes().startswith(b"\x89PNG")

    assert "joblib" in Path("takes/multirun.yaml").read_text()
    narrow, wide = ([result.token_ids for result in omnirun.read_results(f"takes/{n}")] for n in (0, 1))
    assert narrow != wide
    best = yaml.safe_load(Path("tuned/optimization_results.yaml").read_text())
    assert best["best_value"] == max(float(row["tokens_per_s"]) for row in table("tuned"))

    write("my_parts.py", Path("my_parts.py").read_text().replace("logits < floor", "logits > floor"))
    assert "1 failed" in subprocess.run(["pytest", "test_regression.py"], **options).stdout


@pytest.mark.extended
@given(st.lists(st.sampled_from(["\\", "${", "}", "'", '"', "?", ",", " ", "\n", "a", "=", "[", "\t"]), max_size=6))
@example(["???"])
@example(["\\???"])
@example(["1e3"])
@example(["NaN"])
@example(["\x85"])
def test_text_stays_text_through_hydra_and_a_saved_config(pieces):
    text = "".join(pieces)
    tree = compose(["+runner=ar", f"text={text}", "+copy='<${text}>'"])
    assert (tree["text"], tree["copy"]) == (text, f"<{text}>")
    assert compose([], ConfigSource(values=OmegaConf.create(saved_config.to_yaml(tree).decode()))) == tree


def test_a_users_own_files_variables_and_resolvers(capsys):
    write("conf/runner/mine.yaml", "# @package _global_\ndefaults: [ar, _self_]\nrunner: {drafter: {max_tokens: 5}}")
    write("conf/model/small.yaml", "defaults: [shared/settings@_here_, _self_]\npath: me/small")
    write("conf/main.yaml", "defaults: [config, runner: mine, _self_]\nsize: 3\ncache:\n  num_blocks: ${twice:${size}}")
    write(
        "hydra_plugins/mine.py",
        "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('twice', lambda n: 2 * n)",
    )
    arguments = "--config-dir", "conf", "--config-name", "main", "model=small", "size=4"
    run = subprocess.run(
        [sys.executable, "-m", "omnirun", *arguments, "--cfg", "job", "--resolve"], capture_output=True
    )
    tree = yaml.safe_load(run.stdout)
    assert (tree["model"]["path"], tree["runner"]["drafter"]["max_tokens"], tree["cache"]["num_blocks"]) == (
        "me/small",
        5,
        8,
    )

    assert "num_blocks: ${twice:${size}}" in printed(capsys, *arguments, "--cfg", "job")
    assert "launcher" in yaml.safe_load(printed(capsys, *arguments, "--cfg", "hydra"))["hydra"]
    tree = compose_for_engine("mine", ["model=small"], "conf")
    assert (tree["model"]["path"], tree["runner"]["drafter"]["max_tokens"]) == ("me/small", 5)


def test_info_names_the_files_that_were_read():
    run = subprocess.run([sys.executable, "-m", "omnirun", "--info", "defaults", "+runner=ar"], capture_output=True)
    assert b"model/smollm2_135m" in run.stdout


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, ["hydra/launcher=joblib"], "hydra/launcher is for a sweep. Add -m."),
        ({}, ["+hydra.sweeper.params={threads:'1,2'}"], "is for a sweep"),
        ({}, ["hydra.sweep.dir=x"], "is for a sweep"),
        ({}, ["-m", "hydra.run.dir=x"], "is for a single run"),
        ({}, ["-m", "hydra.sweep.dir=x", "output=y"], "Keep one"),
        ({}, ["hydra.job.chdir=true"], "hydra.job.chdir"),
        ({}, ["hydra.help.header=x"], "by Hydra itself"),
        ({}, ["hydra.job.num=3"], "by Hydra itself"),
        ({}, ["-m", "~hydra.callbacks.omnirun"], "set by omnirun"),
        ({}, ["-m", "hydra.mode=RUN"], "Keep one"),
        ({}, ["-m", "hydra.sweep.subdir=x"], "must differ"),
        ({}, ["-m", "hydra/sweeper=optuna", "bench.objective=tokens_per_s"], "direction=maximize"),
        ({}, ["-m", "+temperature=0,2"], "Did you mean 'request.temperature'"),
        ({}, ["+dtype=float32"], "Did you mean 'model.dtype'"),
        ({}, ["--cfg", "job", "-p", "nope"], "'nope' not found"),
        ({"out/multirun.yaml": "mine: 1"}, ["-m", "output=out"], "multirun.yaml of yours"),
        ({}, ["hydra.run.folder=x"], "Hydra has no setting 'hydra.run.folder'"),
        ({}, ["-m", "hydra/launcher=jobib"], "joblib"),
        ({}, ["-m", "threads=1,2", "cache.num_block=3"], "cache.num_blocks"),
        ({}, ["+outptu=x"], "output"),
        ({}, ["task=bench", "bench.objective=speed"], "tokens_per_s"),
        ({}, ["--resolve"], "Add --cfg"),
        ({}, ["--config-dir", "conf"], "is not a folder"),
        ({}, ["--rerun", "."], "omnirun.yaml' is missing"),
        ({}, ["+experiment=x"], "--config-dir"),
        ({"conf/config.yaml": ""}, ["-cd", "conf"], "has a config of that name"),
        ({"conf/experiment/x.yaml": ""}, ["-cd", "conf", "experiment=x"], "+experiment=NAME"),
        ({"conf/experiment/x.yaml": "a: [1"}, ["-cd", "conf", "+experiment=x"], "not valid YAML"),
        ({"conf/experiment/x.yaml": "runner: {}"}, ["-cd", "conf", "+experiment=x"], "# @package _global_"),
        ({"conf/x.yaml": "defaults: [config, _self_]\nthreads: ${n}"}, ["-cd", "conf", "-cn", "x"], "at threads"),
    ],
)
def test_what_cannot_work_is_refused(capsys, files, arguments, message):
    for name, text in files.items():
        write(name, text)
    assert main(["+runner=ar_mtp", "compile=eager", *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) == 1
    assert not Path("outputs").exists()


def test_hydras_folder_logging_and_environment(monkeypatch):
    write(
        "seen.py",
        "import os\nclass Note:\n def __call__(self, x, *_):\n  open('seen', 'w').write(os.environ['A'])\n  return x",
    )
    settings = "hydra.run.dir=run_${model.dtype}", "hydra.output_subdir=.hydra", "+hydra.job.env_set.A=set"
    part = "+runner.logits_processors.note._target_=seen.Note"
    run = subprocess.run([sys.executable, "-m", "omnirun", *SPEECH, *settings, "hydra/job_logging=default", part])
    assert run.returncode == 0
    assert len(omnirun.read_results("run_float32")) == 1
    assert "Wrote" in Path("run_float32/omnirun.log").read_text()
    assert Path("run_float32/.hydra/overrides.yaml").exists()
    assert Path("seen").read_text() == "set"


def test_a_folders_config_runs_its_job_again():
    fields = (
        "text=It's ${x}, ???",
        "request.temperature=1",
        "request.logit_bias={5:1.5}",
        "+seed=1",
        "request.seed=${seed}",
    )
    assert main([*SPEECH, *fields, "output=first", "overwrite=true"]) == 0
    assert main(["--rerun", "first", "output=second"]) == 0
    for name in "0.wav", "job.json", "omnirun.yaml":
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()
    assert main(["--rerun", "first", "output=first", "request.seed=2"]) == 2
    assert main(["--rerun", "first", "+runner=ar"]) == 2
    saved = OmegaConf.load("first/omnirun.yaml")
    assert compose(["compile=inductor"], ConfigSource(values=saved))["compile"]["mode"] == "inductor"
    [result] = omnirun.load(saved).generate([Request(text="It's ${x}, ???")])
    assert result.token_ids == omnirun.read_results("first")[0].token_ids


def test_a_file_of_the_users_is_not_replaced_by_the_config(capsys):
    write("out/omnirun.yaml", "mine: 1")
    assert main([*SPEECH, "output=out"]) == 0
    assert Path("out/omnirun.yaml").read_text() == "mine: 1"
    assert "not writing out/omnirun.yaml" in capsys.readouterr().err


def test_load_takes_a_mapping(tiny_llama):
    config = {
        "runner": "ar",
        "compile": "eager",
        "model": {"path": tiny_llama, "max_len": 40},
        "request": {"stop": "${"},
    }
    assert compose_for_engine(config, [])["request"]["stop"] == "${"
    del config["request"]
    assert omnirun.load(config, "model.max_len=50").info()["max_len"] == 50
    app = OmegaConf.create(
        {"length": 30, "engine": config | {"model": {"path": str(tiny_llama), "max_len": "${length}"}}}
    )
    assert omnirun.load(app.engine).info()["max_len"] == 30
    assert compose_for_engine({"runner": "ar_mtp", "model": "csm_1b"}, [])["model"]["path"] == "sesame/csm-1b"
    with pytest.raises(ConfigError, match=r"model\.max_len"):
        omnirun.load(config | {"model": {"maxlen": 4}})
    for wrong, message in [
        (config | {"model.path": "x"}, "nest its parts"),
        (config | {"max_batch": 1}, "scheduler.max_batch"),
        (config | {"defaults": []}, "config_dir"),
        (OmegaConf.create({"runner": "ar", "device": "???"}), "at device"),
        (Path("config.yaml"), "OmegaConf.load"),
    ]:
        with pytest.raises(ConfigError, match=message):
            omnirun.load(wrong)
    with pytest.raises(ConfigError, match="for the command line"):
        omnirun.load("ar", "hydra.run.dir=x")


PART = """\
from omnirun import parts
from lab.scale import SCALE

class Exporter(parts.HiddenStateExporter):
    def finish(self, key):
        return {name: SCALE * tensor for name, tensor in super().finish(key).items()}
"""


def test_editing_a_part_makes_another_job(capsys):
    write("lab/part.py", PART)
    write("lab/scale.py", "SCALE = 1")
    write("in.txt", "Hello.")
    job = [*SPEECH, "runner.hidden_exporter._target_=lab.part.Exporter", "input=in.txt"]
    assert (main(job), main([*job, "output=out"])) == (0, 0)
    write("lab/scale.py", "SCALE = 1  # a comment changes nothing")
    assert (main(job), main([*job, "output=out"])) == (0, 0)
    assert capsys.readouterr().err.count("Nothing to do") == 2

    write("lab/scale.py", "SCALE = 2")
    assert (main(job), main([*job, "output=out"])) == (0, 2)
    assert len(list(Path("outputs").iterdir())) == 2
    assert "lab.scale" in capsys.readouterr().err

    # Version 0.1 wrote neither of these, and its folders still resume.
    stored = json.loads(Path("out/job.json").read_text())
    assert stored["settings"].pop("own_code").keys() == {"lab.part", "lab.scale"}
    write("out/job.json", json.dumps(stored | {"format_version": 1}))
    Path("out/omnirun.yaml").unlink()
    assert main([*job, "output=out"]) == 0


def test_own_code_is_followed_through_relative_and_late_imports():
    write("pack/__init__.py", "from .a import Part")
    write("pack/a.py", "import torch, json\ndef late():\n    from . import b\n    import beside")
    for name in "pack/b.py", "pack/unused.py", "beside.py":
        write(name, "raise SystemExit('it must not be run')")
    assert list(code_digests({"model": {"loader": {"_target_": "pack:Part"}}})) == [
        "beside",
        "pack",
        "pack.a",
        "pack.b",
    ]
    assert code_digests(compose(["+runner=omni"])) == {}


@pytest.mark.extended
def test_a_sweep_from_a_config_resumes_without_an_output(points, capsys):
    params = {"request.temperature": "0.5,1"}
    write(
        "conf/main.yaml",
        yaml.dump({"defaults": ["config", "_self_"], "hydra": {"mode": "MULTIRUN", "sweeper": {"params": params}}}),
    )
    command = ["-cd", "conf", "-cn", "main", *SPEECH, "text=One, two."]
    assert main(command) == 0
    [folder] = Path("multirun").iterdir()
    assert [row["request.temperature"] for row in table(folder)] == ["0.5", "1"]
    (folder / "1/0.wav").unlink()
    assert main(command) == 0
    assert set(re.findall(r"Nothing to do: (\S+)", capsys.readouterr().err)) == {f"{folder}/0"}
    assert (folder / "1/0.wav").exists()
    assert main([*command, "request.seed=2"]) == 0
    assert len(list(Path("multirun").iterdir())) == 2


@pytest.mark.extended
def test_a_sweep_starts_afresh_once_its_input_or_a_swept_part_is_edited(points):
    targets = "runner.hidden_exporter._target_=omnirun.parts.HiddenStateExporter,swept.Exporter"
    for number, (text, scale) in enumerate([("One.", 1), ("Two.", 1), ("Two.", 2)], start=1):
        write("in.txt", text)
        write("swept.py", PART.replace("from lab.scale import SCALE", f"SCALE = {scale}"))
        assert main(["-m", *SPEECH, "input=in.txt", targets]) == 0
        assert len(list(Path("multirun").iterdir())) == number


@pytest.mark.extended
def test_a_sweep_that_gets_nowhere_leaves_the_folders_report(points, capsys, tiny_llama):
    assert main(["-m", *SPEECH, "request.top_k=1,2", "output=out"]) == 0
    assert main(["-m", *SPEECH, "request.top_k=3,4", "output=out"]) == 1
    assert [row["request.top_k"] for row in table("out")] == ["1", "2"]

    write("conf/main.yaml", "defaults: [config, _self_]\noutput: k_${request.top_k}")
    assert main(["-m", "-cd", "conf", "-cn", "main", *SPEECH, "request.top_k=1,2"]) == 1
    assert "cannot be swept" in capsys.readouterr().out
    assert main(["-m", "+runner=ar", *BENCH[1:], *overrides(tiny_llama), "bench.objective=rtf"]) == 1
    assert "has no rtf" in capsys.readouterr().out


def test_a_sweepers_params_on_the_command_line(points):
    assert (
        main(["-m", *SPEECH, "+hydra.sweeper.params={request.top_k:'1,2'}", "hydra.sweep.dir=s_${request.seed}"]) == 0
    )
    assert [row["request.top_k"] for row in table("s_1")] == ["1", "2"]


@pytest.mark.extended
def test_an_interrupted_sweep_of_benchmarks_resumes_and_a_finished_one_measures_again(monkeypatch):
    command = ["-m", *BENCH, "bench.concurrency=1,2"]
    is_interrupted = True

    def interrupt_the_second(arguments):
        if is_interrupted and points:
            raise KeyboardInterrupt
        return main(arguments)

    points = replace_processes(monkeypatch, interrupt_the_second)
    assert (main(command), main(command)) == (130, 130)
    is_interrupted = False
    assert main(command) == 0
    assert [tree["bench"]["concurrency"] for tree in points] == [1, 2]
    [folder] = Path("multirun").iterdir()
    assert [row["bench.concurrency"] for row in table(folder)] == ["1", "2"]
    assert main(command) == 0
    assert (len(points), len(list(Path("multirun").iterdir()))) == (4, 2)


def test_labels_are_the_users_text_and_the_users_files_stay(points):
    write("out/sweep.csv", "mine")
    assert (
        main(["-m", *SPEECH, "request.voice=$\\a$,it's", "hydra.sweep.subdir=point${hydra.job.num}", "output=out"]) == 1
    )
    labels = [entry["point"] for entry in json.loads(Path("out/sweep.json").read_text())]
    assert labels == [{"folder": "point0", "request.voice": "$\\a$"}, {"folder": "point1", "request.voice": "it's"}]
    assert Path("out/sweep.csv").read_text() == "mine"


@pytest.mark.extended
def test_optuna_gets_several_objectives_and_survives_failed_trials(points):
    optuna = ["-m", *BENCH, "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_trials=4"]
    objectives = "bench.objective=[rtf,first_output_ms.max]", "hydra.sweeper.direction=[minimize,minimize]"
    assert main([*optuna, *objectives, "bench.concurrency=0,1", "output=out"]) == 1
    best, *_ = yaml.safe_load(Path("out/optimization_results.yaml").read_text())["solutions"]
    measured = [[float(row["rtf"]), float(row["first_output_ms.max"])] for row in table("out") if not row["failure"]]
    assert best["values"] in measured
    assert main([*optuna, "bench.concurrency=-1,0", "output=failed"]) == 1
    assert [row["failure"] for row in table("failed")] == ["status 2"] * 4


def test_a_notebook_shows_what_the_fields_mean_and_what_an_engine_runs(tiny_llama):
    described = re.findall(r"^ \|  (\w+): \S", pydoc.render_doc(Request, renderer=pydoc.plaintext), re.MULTILINE)
    assert sorted(described) == sorted(attrs.fields_dict(Request))
    with omnirun.load("ar", *overrides(tiny_llama), "scheduler.max_batch=3") as engine:
        assert repr(engine) == f"<omnirun.Engine: {tiny_llama}, native, float32, cpu, max_len=256, max_batch=3>"
    assert repr(engine) == "<omnirun.Engine: closed>"
