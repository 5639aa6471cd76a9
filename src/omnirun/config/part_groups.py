"""Refuses a choice of a part, as in runner/sampler=mine, that cannot take effect, and says what to change."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from omnirun.config.overrides import is_nested_group, split, written_key
from omnirun.config.parts import OPTIONS, PARTS
from omnirun.errors import ConfigError
from omnirun.system.checking import unknown

_ONLY_IN = {"mtp_head": "ar_mtp", "drafter": "ar"}


def check_part_choices(config: DictConfig, hydra_settings: Any) -> None:
    """Hydra takes a misspelled +group for a variable, and lets a file's `_target_` replace the chosen class."""
    for name in map(str, config):
        if "runner/" in name:
            raise ConfigError(unknown_group(name))
    task = OmegaConf.to_container(hydra_settings.overrides.task) or ()
    overrides = dict(split(str(override)) for override in task)
    for key, option in overrides.items():
        group = key.partition("@")[0]
        written = written_key(key)
        target_key = f"{written.replace('/', '.')}._target_"
        if not group.startswith("runner/") or not is_nested_group(written) or target_key in overrides:
            continue
        stock = {part.option: part.target for part in OPTIONS[group.removeprefix("runner/")]}
        chosen = stock.get(option) or _target_in_file(f"{group}/{option}.yaml", hydra_settings)
        composed = OmegaConf.select(config, target_key, throw_on_resolution_failure=False)
        if chosen and composed and chosen != composed:
            raise ConfigError(
                f"{written}={option} would have no effect, since a config file sets {target_key} to {composed}. "
                f"Move that part's keys to {group}/NAME.yaml, and list `override /{key}: NAME` in the file's defaults."
            )


def unknown_group(key: str) -> str:
    prefix, _, name = key.rpartition("runner/")
    if name in PARTS:
        return (
            f"unknown group '{key}'. Write runner/{name}, stages.thinker.runner/{name} or stages.talker.runner/{name}."
        )
    return unknown("group", name, PARTS, f"{prefix}runner/")


def unknown_option(group: str, name: str, options: list[str]) -> str:
    if "." in name:
        return f"{unknown(group, name, options)} A class goes in {group.replace('/', '.')}._target_."
    return f"{unknown(group, name, options)} For your own, give the folder above {group}/{name}.yaml as --config-dir."


def unused_choice(key: str, hydra_message: str) -> str:
    """Explain why Hydra found no place for a choice. `key` is in Hydra's spelling."""
    part = key.partition("@")[0].removeprefix("runner/")
    if part not in PARTS:
        return unknown_group(key)
    in_file = re.match(r"In '([^']+)'", hydra_message)
    where = f"in {in_file[1]}: " if in_file else ""
    # Hydra lists the places where the chosen runner does have this group.
    suggestion = hydra_message.partition("Did you mean")[2].partition("\n")[0]
    places = re.findall(r"runner/[\w@.]+", suggestion)
    if key in places:
        return (
            f"{where}the {part} is chosen before the runner is. Put the runner first, as in +runner=ar +experiment=X."
        )
    if places:
        spellings = [f"`override /{place}`" if in_file else written_key(place) for place in places]
        return (
            f"{where}the chosen runner has no {key if in_file else written_key(key)}. Write {' or '.join(spellings)}."
        )
    runner = "omni" if "@stages." in key else _ONLY_IN.get(part, "NAME")
    return f"{where}{written_key(key)} needs a runner that has this part. Choose +runner={runner}, or remove it."


def unknown_setting(key: str, part: Mapping[str, Any]) -> str:
    """`part` holds the keys that the config has beside `key`. Its class may take others that its file leaves out."""
    prefix, _, name = key.rpartition(".")
    if difflib.get_close_matches(name, list(part), cutoff=0.75):
        return unknown("key", name, part, f"{prefix}.")
    return f"unknown key '{key}'. If {part['_target_']} takes it, add it with a plus sign, as in +{key}=VALUE."


def _target_in_file(name: str, hydra_settings: Any) -> str | None:
    """None unless the file that Hydra has read names a class outright."""
    for source in hydra_settings.runtime.config_sources:
        path = Path(source.path, name)
        if source.schema == "file" and path.is_file():
            values = OmegaConf.to_container(OmegaConf.load(path))
            target = values.get("_target_") if isinstance(values, dict) else None
            return target if isinstance(target, str) and "${" not in target else None
    return None
