"""Composes a config with Hydra, as a tree of plain values. The command line does so as an app, in app.py."""

import contextlib
import difflib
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
from omnirun.errors import ConfigError
from omnirun.files import user_path
from omnirun.overrides import escaped, for_hydra, quoted, split
from omnirun.presets import CONF, options

Tree = dict[str, Any]

HYDRA_ERRORS = HydraException, OmegaConfBaseException, YAMLError, ValueError
_SHARED_KEYS = frozenset(
    {"compile", "task", "device", "scheduler", "cache", "bench", "server", "voices_dir"}
    | {"text", "input", "request", "output", "overwrite", "connector", "ranks", "ray", "threads"}
    | {"input_columns", "input_quoted", "shard_mb"}
)
_GROUPS = "runner", "model", "compile", "task"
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
            return to_tree(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    except HYDRA_ERRORS as error:
        raise explained(error, overrides, source) from None


def compose_for_engine(
    runner: str | Mapping[Any, Any], overrides: Sequence[str], config_dir: str | os.PathLike[str] | None = None
) -> Tree:
    """The config for the arguments of `omnirun.load`."""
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


def to_tree(config: DictConfig) -> Tree:
    """Resolve a job's config, and check its top-level keys. Those that omnirun does not know are the user's own."""
    tree = cast(Tree, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    if isinstance(tree.get("experiment"), dict) and tree["experiment"].keys() & {*_SHARED_KEYS, *_GROUPS, "stages"}:
        raise ConfigError("the experiment's keys would have no effect. Begin its file with `# @package _global_`.")
    if missing := _SHARED_KEYS - tree.keys():
        if len(missing) == 1:
            raise ConfigError(f"the key '{min(missing)}' cannot be removed.")
        raise ConfigError("the config lacks omnirun's keys. Begin its defaults list with `- config`.")
    if "stages" in tree and tree.keys() & {"runner", "model"}:
        raise ConfigError("only +runner=omni has stages, and it has no runner or model beside them. Remove either.")
    if not tree.keys() & {"runner", "stages"}:
        runners = ", ".join(f"+runner={name}" for name in options("runner"))
        raise ConfigError(f"no runner was chosen. Add one of: {runners}.")
    if "runner" in tree and "model" not in tree:
        raise ConfigError("no model was chosen. Add one, such as model=smollm2_135m.")
    known = _SHARED_KEYS | {"runner", "model", "stages"}
    for key in tree.keys() - known:
        if f"${{{key}" in OmegaConf.to_yaml(config):  # something refers to it
            continue
        if key == "experiment" and isinstance(tree[key], str):  # Hydra found no such group, and so made it a key
            raise ConfigError(f"there is no experiment/{tree[key]}.yaml. Give the folder above it as --config-dir.")
        if difflib.get_close_matches(str(key), known, cutoff=0.8):
            raise ConfigError(unknown("key", str(key), known))
    return tree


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
        if name != key and (name in _GROUPS or name.endswith(".model") or is_own_group):
            choices.append(override.partition(",")[0])
    tree = compose(choices, source) if len(choices) < len(overrides) else {}
    if "stages" in tree and key.partition(".")[0] in ("model", "runner"):
        return f"+runner=omni has two models. Write stages.thinker.{key} or stages.talker.{key}."
    if key.startswith(("request.chat_template_kwargs.", "request.additional_information.")):
        return f"'{key}' is not in the config yet. Add it with a plus sign, as in +{key}=VALUE."
    return unknown("key", key, _keys(tree))


def _primary_config(given: Mapping[Any, Any], overrides: Sequence[str]) -> Tree:
    """A mapping as a config that builds on the bundled one. A name in the place of a group chooses that preset."""
    values = cast(Tree, OmegaConf.to_container(given, resolve=True)) if isinstance(given, DictConfig) else dict(given)
    values.pop("hydra", None)
    runner = values.get("runner")
    chosen = {group: values.pop(group) for group in _GROUPS if isinstance(values.get(group), str)}
    if "stages" in values:
        chosen.setdefault("runner", "omni")
    elif isinstance(runner, Mapping):
        chosen["runner"] = "ar_mtp" if runner.get("mtp_head") else "ar"
    for key, _ in map(split, overrides):
        if key in _GROUPS and key != "runner":  # that preset takes the place of the mapping's values
            values.pop(key, None)
        elif key == "runner":
            chosen.pop(key, None)
    defaults: list[object] = ["config"]
    if "runner" in chosen:
        defaults.append({"runner": chosen.pop("runner")})
    defaults += ["_self_", *({f"override {group}": name} for group, name in chosen.items())]
    return {**escaped(values), "defaults": defaults}


def _keys(tree: Tree, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict) and key != "dims":
            yield from _keys(value, f"{prefix}{key}.")
