"""Parts as config groups, and sweeps over groups."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import omnirun
from omnirun import ConfigError, Request
from omnirun.cli.main import main
from omnirun.config.compose import ConfigSource, compose, compose_for_engine
from omnirun.jobs.store import saved_config
from tests.helpers import counting
from tests.helpers.support import overrides
from tests.helpers.sweep_points import replace_processes

SOURCE = Path(counting.__file__).read_text()
MINE = {"_target_": "counting.CountingSampler", "start": 30}
GUMBEL = {"_target_": "omnirun.parts.GumbelSampler", "greedy_below": 1e-5}
GLOBAL = "# @package _global_\n"
FILES = {
    "counting.py": SOURCE,
    "conf/runner/sampler/mine.yaml": yaml.dump(MINE),
    "conf/runner/sampler/variable.yaml": "_target_: counting.CountingSampler\nstart: ${seed}",
    "conf/runner/own.yaml": GLOBAL + "defaults: [ar, override /runner/sampler: mine, _self_]",
    "conf/experiment/whole.yaml": GLOBAL + "defaults: [/runner: ar, override /runner/sampler: mine, _self_]",
    "conf/experiment/a.yaml": GLOBAL + "defaults: [override /runner/sampler: mine]\nsigmas: 1",
    "conf/experiment/b.yaml": GLOBAL + "sigmas: 1\nrunner: {sampler: {greedy_below: '${sigmas}'}}",
    "conf/experiment/inline.yaml": GLOBAL + yaml.dump({"runner": {"sampler": MINE}}),
    "conf/experiment/twice.yaml": GLOBAL + "defaults: [/runner: ar, /runner/sampler: mine]",
}


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        write(name, text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("counting", None)  # The next test has its own copy.


@pytest.fixture
def run_sweep(monkeypatch):
    """Returns the points' configs, as the process of each would compose it. Each then fails, and builds no engine."""
    trees = replace_processes(monkeypatch, lambda arguments: 3)

    def run(*arguments, flags=("-m",)):
        trees.clear()
        assert main([*flags, "--config-dir", "conf", *arguments]) == 1
        return trees

    return run


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def select(tree, key):
    for name in key.split("."):
        tree = tree[name]
    return tree


@pytest.mark.parametrize(
    "arguments",
    [
        ["ar", "runner/sampler=mine"],
        ["ar_mtp", "+runner/sampler=mine"],
        ["own"],
        ["+experiment=whole"],
        ["ar", "+experiment=a"],
        [{"runner": {"sampler": "mine"}}],
        [{"runner": "ar_mtp", "runner/sampler": "mine"}],
        [{"runner": {"sampler": GUMBEL}}, "runner/sampler=mine"],
    ],
    ids=str,
)
def test_a_users_file_takes_the_place_of_the_stock_part(arguments):
    assert compose_for_engine(arguments[0], arguments[1:], "conf")["runner"]["sampler"] == MINE


@pytest.mark.parametrize(
    "arguments",
    [["omni", "stages.talker.runner/sampler=mine"], [{"stages": {"talker": {"runner": {"sampler": "mine"}}}}]],
    ids=str,
)
def test_each_stage_has_its_own_choice(arguments):
    stages = compose_for_engine(arguments[0], arguments[1:], "conf")["stages"]
    assert [stage["runner"]["sampler"] for stage in stages.values()] == [GUMBEL, MINE]


def test_load_builds_the_chosen_class(tiny_llama):
    choice = "runner/sampler=mine", "runner.sampler.start=50"
    with omnirun.load("ar", *overrides(tiny_llama), *choice, config_dir="conf") as engine:
        assert engine.generate([Request(token_ids=[5], max_tokens=2)])[0].token_ids == [50, 51]


def test_a_folder_runs_again_with_its_own_part_or_with_another(tiny_llama):
    job = "+runner=ar", *overrides(tiny_llama), "request.token_ids=[5]", "request.max_tokens=2"
    assert main(["-cd", "conf", *job, "runner/sampler=mine", "output=mine"]) == 0
    assert main(["--rerun", "mine", "output=mine"]) == 0  # A config that had gained a key would be another job's.
    assert main(["--rerun", "mine", "runner/sampler=gumbel", "output=stock"]) == 0
    assert saved_config.read(Path("stock")).runner.sampler == GUMBEL
    assert main(["--rerun", "stock", "-cd", "conf", "runner/sampler=mine", "output=again"]) == 0
    assert omnirun.read_results("again")[0].token_ids == [30, 31]


@pytest.mark.extended
def test_a_saved_pipeline_takes_another_part_and_another_model():
    saved = compose(["+runner=omni", "stages.talker.runner/sampler=mine"], ConfigSource(directory=Path("conf")))
    changes = ["stages.talker.runner/sampler=gumbel", "stages.talker.model=csm_1b", "~stages.thinker.runner/drafter"]
    assert compose([], ConfigSource(values=saved)) == saved
    assert compose(changes, ConfigSource(values=saved)) == compose(["+runner=omni", *changes])


@pytest.mark.parametrize(
    ("arguments", "key", "values"),
    [
        ("+runner=ar,ar_mtp model.dtype=float32", "model.dtype", ["float32"] * 2),
        ("+runner=ar runner/sampler=gumbel,mine", "runner.sampler", [GUMBEL, MINE]),
        ("+runner=ar runner/sampler=gumbel,variable +seed=7", "runner.sampler", [GUMBEL, MINE | {"start": 7}]),
        ("+runner=ar +experiment=a,b sigmas=2", "runner.sampler", [MINE, GUMBEL | {"greedy_below": 2}]),
        ("+hydra.sweeper.params={runner/sampler:mine} +runner=ar runner.sampler.start=3", "runner.sampler.start", [3]),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [
                ("+runner=ar,ar_mtp runner/sampler=mine runner.sampler.start=1,2", "runner.sampler.start", [1, 2] * 2),
                ("+runner=ar,ar_mtp runner.sampler.greedy_below=0.5", "runner.sampler.greedy_below", [0.5] * 2),
                ("model=csm_1b,demo_voice +runner=ar_mtp model.quantize=int8", "model.quantize", ["int8"] * 2),
                ("+runner=ar,omni threads=1", "threads", [1, 1]),
                ("+runner=ar runner/sampler=glob(*,exclude=variable)", "runner.sampler", [GUMBEL, MINE]),
                (
                    "+runner=omni stages.talker.runner/sampler=gumbel,mine",
                    "stages.talker.runner.sampler",
                    [GUMBEL, MINE],
                ),
            ]
        ),
    ],
)
def test_a_sweep_sets_the_keys_that_its_groups_bring(run_sweep, arguments, key, values):
    assert [select(tree, key) for tree in run_sweep(*arguments.split())] == values


def test_a_sweep_that_a_config_asks_for_takes_such_keys_too(run_sweep):
    settings = {"mode": "MULTIRUN", "sweeper": {"params": {"+runner": "ar,ar_mtp"}}}
    write("conf/main.yaml", yaml.dump({"defaults": ["config", "_self_"], "hydra": settings}))
    trees = run_sweep("model.dtype=float32", "runner/sampler=mine", flags=("-cn", "main"))
    assert [(tree["model"]["dtype"], tree["runner"]["sampler"]) for tree in trees] == [("float32", MINE)] * 2
    assert [bool(tree["runner"]["mtp_head"]) for tree in trees] == [False, True]


@pytest.mark.extended
def test_a_sweepers_params_name_a_stages_part_as_the_command_line_does(run_sweep):
    settings = {"sweeper": {"params": {"stages.talker.runner/sampler": "gumbel,mine"}}}
    write("conf/experiment/both.yaml", GLOBAL + yaml.dump({"hydra": settings}))
    trees = run_sweep("+runner=omni", "+experiment=both")
    assert [select(tree, "stages.talker.runner.sampler") for tree in trees] == [GUMBEL, MINE]


@pytest.mark.extended
def test_optuna_keeps_the_runner_ahead_of_a_swept_experiment(run_sweep):
    optuna = "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_trials=6"
    trees = run_sweep(*optuna, "+runner=ar", "+experiment=a,b", "sigmas=2", "threads=int(interval(1,2))")
    samplers = {tree["runner"]["sampler"]["_target_"]: tree["runner"]["sampler"] for tree in trees}
    assert sorted(samplers.values(), key=str) == [MINE, GUMBEL | {"greedy_below": 2}]


@pytest.mark.extended
def test_joblib_runs_each_class_and_the_table_names_it(tiny_llama, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(omnirun.__file__).parents[1]))
    joblib = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    job = "+runner=ar,own", *overrides(tiny_llama), "request.token_ids=[5]", "request.max_tokens=2", "threads=1"
    assert main(["-m", "-cd", "conf", *joblib, *job, "output=out"]) == 0
    assert [row["point"]["runner"] for row in json.loads(Path("out/sweep.json").read_text())] == ["ar", "own"]
    assert [omnirun.read_results(f"out/{n}")[0].token_ids == [30, 31] for n in (0, 1)] == [False, True]


@pytest.mark.extended
def test_a_sweep_starts_afresh_once_a_swept_file_or_its_class_is_edited(run_sweep):
    def folder():
        return Path(run_sweep("+runner=ar", "runner/sampler=gumbel,mine")[0]["output"]).parent

    first = folder()
    assert folder() == first
    write("conf/runner/sampler/mine.yaml", yaml.dump(MINE | {"start": 31}))
    second = folder()
    write("counting.py", SOURCE.replace("+ positions", "- positions"))
    assert len({first, second, folder()}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+runner=ar runner/sampler=mien", "unknown runner/sampler 'mien'. Did you mean 'mine'?"),
        ("+runner=ar runner/sampler=counting.CountingSampler", "A class goes in runner.sampler._target_"),
        ("+runner=ar runner/samplr=mine", "Did you mean 'runner/sampler'?"),
        ("+runner=ar +runner/samplr=mine", "Did you mean 'runner/sampler'?"),
        ("runner/sampler=mine", "Choose +runner=NAME"),
        ("+runner=ar runner/mtp_head=code_predictor", "Choose +runner=ar_mtp"),
        ("+runner=ar_mtp runner.drafter.max_tokens=2", "the chosen runner has no runner.drafter"),
        ("+runner=ar stages.talker.runner/sampler=mine", "Write runner/sampler."),
        ("+runner=omni runner/sampler=mine", "stages.talker.runner/sampler or stages.thinker.runner/sampler"),
        ("+runner=omni stages.talker.runner/drafter=ngram", "Write stages.thinker.runner/drafter."),
        ("+experiment=a +runner=ar", "Put the runner first"),
        ("+experiment=twice", "write `override /runner/sampler: NAME`"),
        ("+runner=ar +experiment=inline runner/sampler=gumbel", "runner/sampler=gumbel would have no effect"),
        ("+runner=ar runner.sampler.stat=1 runner/sampler=mine", "Did you mean 'runner.sampler.start'?"),
        ("-m +runner=ar,ar_mtp model.dtpe=float32", "with +runner=ar: unknown key 'model.dtpe'. Did you mean"),
        ("-m +runner=ar,omni model.dtype=float32", "with +runner=omni: +runner=omni has two models"),
        ("-m +runner=ar runner/sampler=mine,gumbel runner.sampler.start=1,2", "write `start: ${start}` in"),
        ("-m hydra/sweeper=optuna +runner=ar,ar_mtp runner/drafter=ngram", "with +runner=ar_mtp: runner/drafter"),
        ("+runner=omni ~stages.talker.max_lead", "'stages.talker.max_lead' is missing"),
    ],
)
def test_a_wrong_choice_says_what_to_change(capsys, arguments, message):
    assert main(["-cd", "conf", *arguments.split()]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
    assert not Path("multirun").exists()


def test_a_users_file_cannot_have_a_stock_parts_name():
    write("conf/runner/sampler/gumbel.yaml", yaml.dump(MINE))
    with pytest.raises(ConfigError, match="has a config of that name"):
        compose_for_engine("ar", [], "conf")
