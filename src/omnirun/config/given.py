"""Turns a mapping, such as one given to `omnirun.load` or a result folder's config, into Hydra's primary config."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from omnirun.config.overrides import escaped, hydra_key, is_nested_group, split, written_key
from omnirun.config.tree import GROUPS, Tree, is_whole
from omnirun.errors import ConfigError


def primary_config(given: Mapping[Any, Any], overrides: Sequence[str]) -> Tree:
    """A mapping as a config that builds on the bundled one. A name in the place of a group chooses that preset."""
    if isinstance(given, DictConfig):
        given = cast(Tree, OmegaConf.to_container(given, resolve=True, throw_on_missing=True))
    values: Tree = escaped({key: value for key, value in given.items() if key != "hydra"})
    if "defaults" in values:
        raise ConfigError("a mapping cannot have a defaults list. Give its file's folder as config_dir instead.")
    runner = values.get("runner")
    chosen = {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str)}
    if "stages" in values:
        chosen.setdefault("runner", "omni")
    elif isinstance(runner, Mapping):
        chosen["runner"] = "ar_mtp" if runner.get("mtp_head") else "ar"
    for key, name in map(split, overrides):
        if key == "runner" and is_whole(values) and name != chosen.get(key):
            raise ConfigError("a whole config, such as a result folder's, has its runner already. Remove +runner.")
        if key in GROUPS and key != "runner":  # that preset takes the place of the mapping's values
            values.pop(key, None)
        elif key == "runner":
            chosen.pop(key, None)
    chosen |= _take_nested_choices(values, overrides, whole=is_whole(given))
    defaults: list[object] = ["config"]
    if "runner" in chosen:
        defaults.append({"runner": chosen.pop("runner")})
    defaults += ["_self_", *({f"override {group}": name} for group, name in chosen.items())]
    return {**values, "defaults": defaults}


def _take_nested_choices(values: Tree, overrides: Sequence[str], *, whole: bool) -> dict[str, str | None]:
    """The options for parts and for stages' models, by Hydra's key. What they replace is removed from `values`."""
    overridden = {written_key(split(override)[0].lstrip("~")) for override in overrides}
    chosen: dict[str, str | None] = {}
    for group, parent, name in list(_nested_groups(values)):
        value = parent[name]
        if group in overridden:
            del parent[name]
        elif isinstance(value, str):
            chosen[hydra_key(group)] = parent.pop(name)
        elif whole and _is_users_part(value):  # It has all its settings, and must not gain those of the stock part.
            chosen[hydra_key(group)] = None
    return chosen


def _nested_groups(node: Tree, prefix: str = "") -> Iterator[tuple[str, Tree, str]]:
    """Each such group in the tree: its key as in an override, and the mapping and the name under which it lies."""
    for name, value in node.items():
        key = f"{prefix}{name}"
        if is_nested_group(key):
            yield key, node, name
        elif isinstance(value, dict):
            yield from _nested_groups(value, f"{key}/" if name == "runner" else f"{key}.")


def _is_users_part(value: object) -> bool:
    return isinstance(value, dict) and "_target_" in value and not str(value["_target_"]).startswith("omnirun.parts.")
