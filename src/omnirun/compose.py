"""Turns command-line overrides into a config of plain values. This is the only module that imports Hydra.

It uses Hydra's config loader directly, because `hydra.initialize` is process-wide and would clash with a caller's app.
"""

import contextlib
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import attrs
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from omnirun.checking import unknown
from omnirun.errors import ConfigError
from omnirun.presets import CONF, options

# Hydra's grammar would reject, sweep or expand free text, so the values of "literal" keys never reach it.
# With -m, the literal keys in this first set are still split at commas.
_SWEPT_LITERAL_KEYS = frozenset(
    {"model.path", "model.adapter", "model.revision", "request.voice", "request.talker.voice"}
)
_LITERAL_KEYS = _SWEPT_LITERAL_KEYS.union(
    ("text", "input", "output", "voices_dir", "connector.path", "ray.address"),
    (f"request.{name}" for name in ("id", "text", "text_file", "ref_audio", "ref_text", "instructions")),
    ("request.regex", "request.json_schema"),
)
_ROOT_KEYS = frozenset(
    {"runner", "model", "compile", "task", "device", "scheduler", "cache", "bench", "server", "voices_dir"}
    | {"text", "input", "request", "output", "overwrite", "connector", "ranks", "ray", "threads"}
    | {"input_columns", "input_quoted", "shard_mb"}
)
_STAGE_PREFIX = re.compile(r"stages\.(?:thinker|talker)\.(?=model\b)")
_lock = threading.Lock()


@attrs.frozen
class Composed:
    """A config as plain values, with the dated folders in which a run or a sweep writes by default."""

    tree: dict[str, Any]
    run_dir: Path
    sweep_dir: Path


def compose(overrides: Sequence[str]) -> Composed:
    """Apply the overrides to the bundled YAML files. Raises ConfigError if they cannot be applied."""
    pairs = [_split(override) for override in overrides]
    staged = ("runner", "omni") in pairs
    if staged:
        for key, _ in pairs:
            if key.startswith(("model.", "runner.")) or key == "model":
                raise ConfigError(f"+runner=omni has two models. Write stages.thinker.{key} or stages.talker.{key}.")
    for_hydra = [_as_group(override) for override in overrides if not _is_literal(*_split(override))]
    try:
        with _hydra_version():
            loader = ConfigLoaderImpl(create_config_search_path(str(CONF)))
            config = loader.load_configuration("config", for_hydra, RunMode.RUN)
        raw_hydra = cast(dict[str, Any], OmegaConf.to_container(config.hydra))
        OmegaConf.set_struct(config, False)
        del config["hydra"]
        tree = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise ConfigError(_explain(error, for_hydra)) from None

    _check_root_keys(tree, staged=staged)
    for key, value in pairs:
        if _is_literal(key, value):
            _set_literal(tree, key, value)
    return Composed(tree, _folder(raw_hydra["run"]["dir"]), _folder(raw_hydra["sweep"]["dir"]))


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each point of a sweep."""
    choices = []
    for override in overrides:
        key, value = _split(override)
        if _is_literal(key, value):
            if _STAGE_PREFIX.sub("", key) in _SWEPT_LITERAL_KEYS:
                choices.append([f"{key}={choice}" for choice in value.split(",")])
            else:
                choices.append([override])
            continue
        try:
            parsed = OverridesParser.create().parse_override(override)
            if parsed.is_sweep_override():
                choices.append([f"{parsed.get_key_element()}={choice}" for choice in parsed.sweep_string_iterator()])
            else:
                choices.append([override])
        except HydraException as error:
            raise ConfigError(f"cannot sweep '{override}': {_first_line(error)}") from None
    return [list(point) for point in itertools.product(*choices)]


def _check_root_keys(tree: dict[str, Any], *, staged: bool) -> None:
    """Raise ConfigError if the overrides chose no runner, or added or removed a top-level key."""
    if "runner" not in tree and not staged:
        runners = ", ".join(f"+runner={name}" for name in options("runner"))
        raise ConfigError(f"no runner was chosen. Add one of: {runners}.")
    expected = _ROOT_KEYS
    if staged:
        expected = (_ROOT_KEYS - {"runner", "model"}) | {"stages"}
    added_or_removed = tree.keys() ^ expected
    if added_or_removed:
        key = min(added_or_removed)
        raise ConfigError(unknown("key", key, expected) if key in tree else f"the key '{key}' cannot be removed.")


def _set_literal(tree: dict[str, Any], key: str, value: str) -> None:
    *groups, leaf = key.split(".")
    node = tree
    for group in groups:
        if group not in node:
            raise ConfigError(unknown("key", key, _keys(tree)))
        node = node[group]
        if not isinstance(node, dict):
            raise ConfigError(f"{group} is a group of keys, not a value. Remove the override that replaces it.")
    node[leaf] = value


def _is_literal(key: str, value: str) -> bool:
    """Whether the value is taken as it is written, bypassing Hydra's grammar."""
    if key.endswith("model.adapter") and value == "null":  # so that a sweep can compare adapters with their base
        return False
    if _STAGE_PREFIX.sub("", key) in _LITERAL_KEYS:
        return True
    # These two keys take either one string or a list, and only a list needs Hydra to parse it.
    return key in ("request.stop", "request.audio") and not value.startswith("[")


def _as_group(override: str) -> str:
    """Rewrite a stage's choice of model preset into Hydra's syntax, model@stages.NAME.model. Others stay unchanged."""
    key, value = _split(override)
    if key != "model" and _STAGE_PREFIX.sub("", key) == "model":
        return f"model@{key}={value}"
    return override


def _split(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise ConfigError(f"'{override}' is not key=value. Quote a value that has spaces, as in text=\"Hello there\".")
    return key.lstrip("+"), value


@contextlib.contextmanager
def _hydra_version() -> Iterator[None]:
    """Set Hydra's global version base for the block only. The loader reads it, and would otherwise set it for good."""
    with _lock:
        base = version.VersionBase.instance()
        before = base.version_base
        version.setbase("1.3")
        try:
            yield
        finally:
            base.version_base = before


def _folder(pattern: str) -> Path:
    """Expands Hydra's `${now:...}` without registering its resolver for the whole process."""
    now = datetime.now()
    return Path(re.sub(r"\$\{now:([^}]*)\}", lambda match: now.strftime(match[1]), str(pattern)))


def _explain(error: Exception, overrides: list[str]) -> str:
    """Reword an error from Hydra or OmegaConf as a message that says what to change."""
    message = str(error) or str(error.__cause__)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        hint = " A hub id or a folder goes in model.path." if group.startswith("model") else ""
        return unknown(group.partition("/")[0], name, error.options) + hint
    if match := re.match(r"Could not override '([^']+)'", message):
        if match[1] == "runner":
            return "the runner is added with a plus sign, as in +runner=ar."
        # Compose again with only the choices of runner and model, to learn which keys exist.
        choices = []
        for override in overrides:
            key, _ = _split(override)
            if key.partition("@")[0] in ("runner", "model"):
                choices.append(override)
        if choices != overrides:
            return unknown("key", match[1], _keys(compose(choices).tree))
    if match := re.match(r"Ambiguous value for argument '(.*)'", message):
        return f"'{match[1]}' has several values. Add -m to sweep them, or write a list as [a,b]."
    return f"the overrides cannot be applied: {_first_line(message)}. See --help for their form."


def _keys(tree: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict) and key != "dims":
            yield from _keys(value, f"{prefix}{key}.")


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
