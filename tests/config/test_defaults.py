"""A default stands once, in its class."""

import re

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore

from omnirun import ConfigError
from omnirun.config.compose import ConfigSource, compose, compose_for_engine
from omnirun.config.defaults import SHARED, defaults_of
from omnirun.config.parts import PARTS, SteeringConfig
from omnirun.config.presets import CONF
from omnirun.config.schema import ModelConfig


def settings(values, key):
    """Each value that is no mapping, with its dotted key. A stage's keys are named as the top-level ones are."""
    if not isinstance(values, dict):
        return [(re.sub(r"^stages\.\w+\.", "", key), values)]
    return [setting for name, value in values.items() for setting in settings(value, f"{key}.{name}".lstrip("."))]


def repeated_defaults(name, text):
    """The keys to which this file under conf/ gives the value that they have anyway."""
    runner = {part: defaults_of(stock.config) for part, stock in PARTS.items()}
    runner["steering"] = defaults_of(SteeringConfig)
    defaults = settings(SHARED | {"model": defaults_of(ModelConfig), "runner": runner}, "")
    folders = [] if text.startswith("# @package _global_") else name.split("/")[:-1]
    package = ".".join(folder for folder in folders if folder != "shared")
    return [key for key, value in settings(yaml.safe_load(text) or {}, package) if (key, value) in defaults]


def test_no_file_repeats_a_default():
    files = {path.relative_to(CONF).as_posix(): path.read_text() for path in CONF.rglob("*.yaml")}
    assert {"config.yaml", "compile/eager.yaml"} < files.keys()
    assert [(name, key) for name, text in files.items() for key in repeated_defaults(name, text)] == []


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("config.yaml", "request: {seed: null, top_k: 5}", "request.seed"),
        ("compile/fast.yaml", "cuda_graphs: true", "compile.cuda_graphs"),
        ("model/shared/mine.yaml", "dtype: auto", "model.dtype"),
        ("runner/drafter/mine.yaml", "min_match: 2", "runner.drafter.min_match"),
        ("runner/mine.yaml", "# @package _global_\nstages: {talker: {cache: {prefix: true}}}", "cache.prefix"),
    ],
)
def test_a_repeated_default_is_found_in_each_kind_of_file(name, text, key):
    assert repeated_defaults(name, text) == [key]


def test_a_stage_follows_the_top_level_keys_unless_it_has_its_own():
    tree = compose(["+runner=omni", "compile=eager", "scheduler.max_batch=3", "stages.talker.scheduler.max_batch=5"])
    thinker, talker = tree["stages"].values()
    for key in "device", "compile", "scheduler", "cache":
        assert thinker[key] == tree[key]
    assert talker["scheduler"] == tree["scheduler"] | {"max_batch": 5}


def test_a_users_file_builds_on_a_stock_part(tmp_path):
    (tmp_path / "runner/drafter").mkdir(parents=True)
    (tmp_path / "runner/drafter/long.yaml").write_text("defaults: [ngram, _self_]\nmax_tokens: 5")
    drafter = compose_for_engine("ar", ["runner/drafter=long"], tmp_path)["runner"]["drafter"]
    assert drafter == {"_target_": "omnirun.parts.NGramDrafter", "max_tokens": 5, "min_match": 2, "max_match": 4}


def test_a_saved_config_gains_the_keys_that_it_lacks_and_keeps_its_variables():
    saved = compose(["+runner=ar", "+seed=1", "request.seed=${seed}"])
    lacking = {key: value for key, value in saved.items() if key != "input_format"}
    assert compose([], ConfigSource(values=lacking)) == saved


def test_the_callers_hydra_app_does_not_get_our_groups(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("app", {"model": "small", "runner": "slow"})
    compose(["+runner=ar"])
    with pytest.raises(ConfigError):
        compose(["+runner=none"])
    with hydra.initialize(None, version_base="1.3"):
        assert hydra.compose("app", ["model=large", "runner=fast"]) == {"model": "large", "runner": "fast"}
