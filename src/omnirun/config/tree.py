"""Turns a composed config into a tree of plain values, and checks its top-level keys."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from omnirun.config.defaults import SHARED
from omnirun.config.overrides import split
from omnirun.config.presets import options
from omnirun.errors import ConfigError

Tree = dict[str, Any]

GROUPS = "runner", "model", "compile", "task"
_SCORER_HINT = "Write +quality.NAME._target_=my_module.my_function."


def is_whole(values: Mapping[Any, Any]) -> bool:
    """Whether a mapping is a config that was composed before, such as a result folder's: it has every group of keys."""
    return all(key in values for key, default in SHARED.items() if isinstance(default, dict))


def to_tree(config: DictConfig) -> Tree:
    """Resolve a job's config, and check its top-level keys. Those that omnirun does not know are the user's own."""
    tree = cast(Tree, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    experiment = tree["experiment"] if isinstance(tree.get("experiment"), dict) else {}
    if experiment.keys() & {*SHARED, *GROUPS, "stages"} or _has_target(experiment.get("quality")):
        raise ConfigError("the experiment's keys would have no effect. Begin its file with `# @package _global_`.")
    if missing := SHARED.keys() - tree.keys():
        if len(missing) == 1:
            raise ConfigError(f"the key '{min(missing)}' cannot be removed.")
        raise ConfigError("the config lacks omnirun's keys. Begin its defaults list with `- config`.")
    if "stages" in tree and "runner" in tree:
        raise ConfigError("only +runner=omni has stages, and it has no runner beside them. Remove either.")
    if "stages" in tree and "model" in tree:
        raise ConfigError("+runner=omni has two models. Write stages.thinker.model or stages.talker.model.")
    if not tree.keys() & {"runner", "stages"}:
        runners = ", ".join(f"+runner={name}" for name in options("runner"))
        raise ConfigError(f"no runner was chosen. Add one of: {runners}.")
    if "runner" in tree and "model" not in tree:
        raise ConfigError("no model was chosen. Add one, such as model=smollm2_135m.")
    return tree


def scorer_configs(tree: Tree) -> Tree:
    """The entries of `quality` that are not null. Without a `_target_` under it, that key is a user's variable."""
    quality: Any = tree.get("quality")
    if not _has_target(quality):
        return {}
    if "_target_" in quality:
        raise ConfigError(f"a scorer needs a name. {_SCORER_HINT}")
    for name in quality:
        if not isinstance(name, str) or "." in name:
            raise ConfigError(f"the scorer {name!r} needs a name that is text without dots. {_SCORER_HINT}")
    return {name: values for name, values in quality.items() if values is not None}


def removed_scorers(tree: Tree) -> set[str]:
    """The names under `quality` that are null."""
    quality = tree.get("quality")
    return {name for name, values in quality.items() if values is None} if isinstance(quality, dict) else set()


def _has_target(node: object) -> bool:
    return isinstance(node, dict) and ("_target_" in node or any(map(_has_target, node.values())))


def check_variables(config: DictConfig, hydra_settings: Any, given: Mapping[Any, Any] | None) -> None:
    """Refuse a user's variable that nothing refers to, if it looks like a setting that was meant for omnirun.

    A sweep's swept keys are not in its `config` yet, but only among the overrides in its `hydra_settings`.
    `given` is the mapping that the config was made from, if there is one.
    """
    if given and is_whole(given):  # It was checked when it was composed, and has since lost its references.
        return
    values = cast(Tree, OmegaConf.to_container(config))
    settings = cast(Tree, OmegaConf.to_container(hydra_settings))
    text = str([values, settings, OmegaConf.to_container(given) if isinstance(given, DictConfig) else None])
    added = [split(override)[0] for override in settings["overrides"]["task"] if override.startswith("+")]
    swept = [key for key in added if key.isidentifier() and key not in settings["runtime"]["choices"]]
    known = {*SHARED, "runner", "model", "stages"}
    nested = list(dotted_keys({key: value for key, value in values.items() if key in known}))
    for key in sorted({*map(str, values), *swept} - known - {"hydra"}):
        if f"${{{key}" in text:
            continue
        if key == "quality":
            _check_quality(values.get(key))
        if key == "experiment" and isinstance(values.get(key), str):  # Hydra found no such group, and made it a key.
            raise ConfigError(f"there is no experiment/{values[key]}.yaml. Give the folder above it as --config-dir.")
        if "." in key:
            raise ConfigError(f"the key '{key}' would have no effect. In a file or a mapping, nest its parts.")
        meant = sorted((name for name in nested if name.endswith(f".{key}")), key=len)
        meant += difflib.get_close_matches(key, known, cutoff=0.8)
        if key != "quality" and _has_target(values.get(key)):
            meant += difflib.get_close_matches(key, ["quality"], cutoff=0.8)
        if meant and key != "name":
            raise ConfigError(
                f"unknown key '{key}'. Did you mean '{meant[0]}'? A variable of your own needs another name, "
                "or something that refers to it."
            )


def _check_quality(quality: object) -> None:
    """Refuse what was meant as a scorer, and would be taken for a variable of the user's."""
    is_group = isinstance(quality, dict) and any(values is not None for values in quality.values())
    is_dotted_name = isinstance(quality, str) and "." in quality and quality.replace(".", "").isidentifier()
    if is_dotted_name or (is_group and not _has_target(quality)):
        raise ConfigError(
            f"quality names no scorer. {_SCORER_HINT} A variable of your own needs something that refers to it."
        )


def dotted_keys(tree: Tree, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict) and key != "dims":
            yield from dotted_keys(value, f"{prefix}{key}.")
