"""Composes a config with Hydra, as a tree of plain values. The command line does so as an app, in app.py."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import attrs
import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from omnirun.checking import unknown
from omnirun.config_tree import GROUPS, Tree, check_variables, dotted_keys, is_whole, to_tree
from omnirun.errors import ConfigError
from omnirun.files import user_path
from omnirun.overrides import escaped, for_hydra, quoted, split
from omnirun.presets import CONF

HYDRA_ERRORS = HydraException, OmegaConfBaseException, YAMLError, ValueError
_GIVEN = "omnirun_given_config"  # the name under which a mapping is Hydra's primary config
_lock = threading.Lock()


@attrs.frozen(kw_only=True)
class ConfigSource:
    """What the overrides apply to. By default that is the bundled config.yaml."""

    directory: Path | None = None  # a user's own config files, which are searched after the bundled ones
    name: str = "config"
    values: Mapping[Any, Any] | None = None  # it is merged over the bundled config, and takes the place of `name`

    def __attrs_post_init__(self) -> None:
        if self.directory is None:
            return
        if not self.directory.is_dir():
            raise ConfigError(f"the config directory '{self.directory}' is not a folder.")
        for name in sorted(path.relative_to(CONF) for path in CONF.rglob("*.yaml")):
            if (self.directory / name).exists() and not self.directory.samefile(CONF):
                raise ConfigError(
                    f"'{self.directory / name}' would never be read, since omnirun has a {name} of its own. "
                    f"Rename it. To build on omnirun's, list `{name.stem}` in its defaults."
                )


def compose(overrides: Sequence[str], source: ConfigSource | None = None) -> Tree:
    """Raises ConfigError. It leaves Hydra as it was, so it can be called inside another Hydra app."""
    source = source or ConfigSource()
    arguments = for_hydra(overrides)
    if source.directory:
        arguments.append(f"hydra.searchpath=[{quoted(f'file://{source.directory.absolute()}')}]")
    try:
        with _lock, own_hydra(source, overrides) as name:
            hydra.initialize_config_dir(str(CONF), "omnirun", version_base="1.3")
            config = hydra.compose(name, arguments, return_hydra_config=True)
            HydraConfig.instance().set_config(config)  # for `${hydra:...}`
            check_variables(config, config.hydra, source.values)
            return to_tree(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    except HYDRA_ERRORS as error:
        raise explained(error, overrides, source) from None


def compose_for_engine(
    runner: str | Mapping[Any, Any], overrides: Sequence[str], config_dir: str | os.PathLike[str] | None = None
) -> Tree:
    """The config for the arguments of `omnirun.load`."""
    if not isinstance(runner, str | Mapping):
        raise ConfigError("load takes a runner's name or a mapping. Read a YAML file with OmegaConf.load first.")
    directory = None if config_dir is None else user_path(os.fspath(config_dir))
    source = ConfigSource(directory=directory, values=None if isinstance(runner, str) else runner)
    if isinstance(runner, str):
        overrides = [runner if "=" in runner else f"+runner={runner}", *overrides]
    for key, _ in map(split, overrides):
        if key.startswith(("hydra.", "hydra/")) and key != "hydra.searchpath":
            raise ConfigError(f"{key} is for the command line, and load makes one engine. Remove it.")
    tree = compose(overrides, source)
    if isinstance(tree["ray"], dict) and any(tree["ray"].values()):
        raise ConfigError("ray.* spreads a command's work, and load makes one engine. Call it in your own Ray actors.")
    return tree


@contextlib.contextmanager
def own_hydra(source: ConfigSource, overrides: Sequence[str]) -> Iterator[str]:
    """Give the block a Hydra of its own, whose state is process-wide. Yields the name of the primary config."""
    global_hydra = GlobalHydra.instance()
    job_config = HydraConfig.instance()
    version = VersionBase.instance()
    before = global_hydra.hydra, job_config.cfg, version.version_base
    job_name = JobRuntime.instance().get("name")
    global_hydra.clear()
    try:
        if source.values is not None:
            ConfigStore.instance().store(_GIVEN, _primary_config(source.values, overrides))
        yield source.name if source.values is None else _GIVEN
    finally:
        global_hydra.hydra, job_config.cfg, version.version_base = before
        JobRuntime.instance().set("name", job_name)


def explained(error: Exception, overrides: Sequence[str], source: ConfigSource) -> ConfigError:
    """Reword an error from Hydra or OmegaConf as one that says what to change."""
    return error if isinstance(error, ConfigError) else ConfigError(_explain(error, overrides, source))


def _explain(error: Exception, overrides: Sequence[str], source: ConfigSource) -> str:
    message = str(error) or str(error.__cause__)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if error.options and group:
            hint = " A hub id or a folder goes in model.path." if group.startswith("model") else ""
            return unknown(group if group.startswith("hydra") else group.partition("/")[0], name, error.options) + hint
        return f"there is no config file {error.missing_cfg_file}.yaml. Give the folder that holds it as --config-dir."
    if match := re.match(r"Could not override '([^']+)'", message):
        return _explain_key(match[1].rpartition("@")[2], overrides, source)
    if match := re.match(r"Ambiguous value for argument '(.*)'", message):
        return f"'{match[1]}' has several values. Add -m to sweep them, or write a list as [a,b]."
    if isinstance(error, YAMLError):
        return f"a config file is not valid YAML: {' '.join(message.split())}"
    where = f" (at {error.full_key})" if isinstance(error, OmegaConfBaseException) and error.full_key else ""
    reason = message.strip().partition("\n")[0].rstrip(".")
    return f"the overrides cannot be applied: {reason}{where}. See --help for their form."


def _explain_key(key: str, overrides: Sequence[str], source: ConfigSource) -> str:
    if key == "runner":
        return "the runner is added with a plus sign, as in +runner=ar."
    if key.startswith("hydra"):
        return f"Hydra has no setting '{key}' here. `--cfg hydra` shows them; a new key needs a plus sign."
    if source.directory and (source.directory / key).is_dir():
        return f"the {key} is added with a plus sign, as in +{key}=NAME."
    # Compose again with only the choices of files, and the first choice of a sweep, to learn which keys exist.
    choices = []
    for override in overrides:
        name, _ = split(override)
        is_own_group = source.directory is not None and (source.directory / name).is_dir()
        if name != key and (name in GROUPS or name.endswith(".model") or is_own_group):
            choices.append(override.partition(",")[0])
    tree = compose(choices, source) if len(choices) < len(overrides) else {}
    if "stages" in tree and key.partition(".")[0] in ("model", "runner"):
        return f"+runner=omni has two models. Write stages.thinker.{key} or stages.talker.{key}."
    if key.startswith(("request.chat_template_kwargs.", "request.additional_information.")):
        return f"'{key}' is not in the config yet. Add it with a plus sign, as in +{key}=VALUE."
    return unknown("key", key, dotted_keys(tree))


def _primary_config(given: Mapping[Any, Any], overrides: Sequence[str]) -> Tree:
    """A mapping as a config that builds on the bundled one. A name in the place of a group chooses that preset."""
    if isinstance(given, DictConfig):
        given = cast(Tree, OmegaConf.to_container(given, resolve=True, throw_on_missing=True))
    values = {key: value for key, value in given.items() if key != "hydra"}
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
    defaults: list[object] = ["config"]
    if "runner" in chosen:
        defaults.append({"runner": chosen.pop("runner")})
    defaults += ["_self_", *({f"override {group}": name} for group, name in chosen.items())]
    return {**escaped(values), "defaults": defaults}
