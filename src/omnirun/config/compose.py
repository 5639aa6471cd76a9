"""Composes a config with Hydra, as a tree of plain values. The command line does so as an app, in app.py."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import attrs
import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from omnirun.config import part_groups
from omnirun.config.defaults import CONFIGS, registered_defaults
from omnirun.config.given import primary_config
from omnirun.config.overrides import for_hydra, is_nested_group, split, written_key
from omnirun.config.presets import CONF
from omnirun.config.tree import GROUPS, Tree, check_variables, dotted_keys, to_tree
from omnirun.errors import ConfigError
from omnirun.system.checking import unknown
from omnirun.system.files import user_path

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
        files = [path.relative_to(CONF) for path in CONF.rglob("*.yaml")]
        registered = [Path(f"{path}.yaml") for path in CONFIGS]
        for name in sorted(files + registered):
            if (self.directory / name).exists() and not self.directory.samefile(CONF):
                raise ConfigError(
                    f"'{self.directory / name}' cannot be used, since omnirun has a config of that name. "
                    f"Rename it. To build on omnirun's, list `{name.stem}` in its defaults."
                )


class _UsersFolder(SearchPathPlugin):
    """Does for Hydra's Compose API what --config-dir does for an app, and leaves `hydra.searchpath` to the user."""

    directory: ClassVar[Path | None] = None  # set only while `initialized_hydra` starts Hydra

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.directory:
            search_path.append("command-line", f"file://{self.directory.absolute()}")


def compose(overrides: Sequence[str], source: ConfigSource | None = None) -> Tree:
    """Raises ConfigError. It leaves Hydra as it was, so it can be called inside another Hydra app."""
    source = source or ConfigSource()
    arguments = for_hydra(overrides)
    try:
        with initialized_hydra(source, overrides) as name:
            config = hydra.compose(name, arguments, return_hydra_config=True)
            HydraConfig.instance().set_config(config)  # for `${hydra:...}`
            return checked_tree(job_config(config), config.hydra, source)
    except HYDRA_ERRORS as error:
        raise explained(error, overrides, source) from None


def checked_tree(config: DictConfig, hydra_settings: Any, source: ConfigSource) -> Tree:
    """A job's config as plain values, unless something in it would have no effect."""
    part_groups.check_part_choices(config, hydra_settings)
    check_variables(config, hydra_settings, source.values)
    return to_tree(config)


def compose_config(arguments: Sequence[str], source: ConfigSource) -> DictConfig:
    """Hydra's own result, neither checked nor resolved, for arguments in its grammar. Raises ConfigError."""
    try:
        with initialized_hydra(source, arguments) as name:
            return hydra.compose(name, list(arguments), return_hydra_config=True)
    except HYDRA_ERRORS as error:
        raise explained(error, arguments, source) from None


def job_config(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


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
    hydra_config = HydraConfig.instance()
    version = VersionBase.instance()
    before = global_hydra.hydra, hydra_config.cfg, version.version_base
    job_name = JobRuntime.instance().get("name")
    global_hydra.clear()
    try:
        with registered_defaults() as store:
            if source.values is not None:
                store.store(_GIVEN, primary_config(source.values, overrides))
            yield source.name if source.values is None else _GIVEN
    finally:
        global_hydra.hydra, hydra_config.cfg, version.version_base = before
        JobRuntime.instance().set("name", job_name)


@contextlib.contextmanager
def initialized_hydra(source: ConfigSource, overrides: Sequence[str]) -> Iterator[str]:
    """As `own_hydra`, and ready for the Compose API."""
    with _lock, own_hydra(source, overrides) as name:
        if source.directory:
            Plugins.instance().register(_UsersFolder)
        _UsersFolder.directory = source.directory
        try:
            hydra.initialize_config_dir(str(CONF), "omnirun", version_base="1.3")
        finally:
            _UsersFolder.directory = None
        yield name


def explained(error: Exception, overrides: Sequence[str], source: ConfigSource) -> ConfigError:
    """Reword an error from Hydra or OmegaConf as one that says what to change."""
    return error if isinstance(error, ConfigError) else ConfigError(_explain(error, overrides, source))


def _explain(error: Exception, overrides: Sequence[str], source: ConfigSource) -> str:
    message = str(error) or str(error.__cause__)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if error.options and is_nested_group(group):
            return part_groups.unknown_option(group, name, list(error.options))
        if error.options and group:
            hint = " A hub id or a folder goes in model.path." if group.startswith("model") else ""
            return unknown(group if group.startswith("hydra") else group.partition("/")[0], name, error.options) + hint
        return f"there is no config file {error.missing_cfg_file}.yaml. Give the folder that holds it as --config-dir."
    if match := re.search(r"Could not override '([^']*runner/[^']+)'", message):
        return part_groups.unused_choice(match[1], message)
    if match := re.match(r"(?:Multiple values for )?(runner/\S+?)(?:\. To override| appears more than once)", message):
        return f"the runner has chosen its {match[1]} already. In a defaults list, write `override /{match[1]}: NAME`."
    if match := re.match(r"Could not override '([^']+)'", message):
        return _explain_key(match[1].rpartition("@")[2], overrides, source)
    if match := re.match(r"Could not append to config. An item is already at '([^']+)'", message):
        return (
            f"'{match[1]}' is in the config already. Remove its plus sign, or write ++{match[1]} to add or replace it."
        )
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
    config = _compose_without(key, overrides, source)
    tree = cast(Tree, OmegaConf.to_container(config))
    if not tree.keys() & {"runner", "stages"}:
        to_tree(config)  # It raises, and says how to choose a runner.
    if "stages" in tree and key.partition(".")[0] in ("model", "runner"):
        return f"+runner=omni has two models. Write stages.thinker.{key} or stages.talker.{key}."
    if key.startswith(("request.chat_template_kwargs.", "request.additional_information.", "quality.")):
        return f"'{key}' is not in the config yet. Add it with a plus sign, as in +{key}=VALUE."
    parent_key = key.rpartition(".")[0]
    parent = OmegaConf.select(config, parent_key, throw_on_resolution_failure=False)
    if "runner." in key and isinstance(parent, DictConfig) and "_target_" in parent:
        return part_groups.unknown_setting(key, cast(Tree, OmegaConf.to_container(parent)))
    if parent_key.endswith(("runner.drafter", "runner.mtp_head")) and parent is None:
        return f"the chosen runner has no {parent_key}. Remove {key}, or choose another runner."
    return unknown("key", key, dotted_keys(tree))


def _compose_without(key: str, overrides: Sequence[str], source: ConfigSource) -> DictConfig:
    """The config that Hydra had when it came to `key`: that of every choice of a file, and of the earlier values."""
    kept = []
    is_earlier = True
    for argument in for_hydra(overrides):
        name = written_key(split(argument)[0].lstrip("~"))
        is_earlier = is_earlier and name != key
        is_own_group = source.directory is not None and (source.directory / name).is_dir()
        is_group = name in GROUPS or is_nested_group(name) or is_own_group
        is_swept = OverridesParser.create().parse_override(argument).is_sweep_override()
        if name != key and not is_swept and (is_earlier or is_group or name == "hydra.searchpath"):
            kept.append(argument)
    if len(kept) == len(overrides):
        raise ConfigError(f"'{key}' cannot be overridden, since the config does not have it. Check its spelling.")
    return job_config(compose_config(kept, source))
