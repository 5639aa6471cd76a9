"""Gives Hydra the defaults of the config's classes, as configs that the files in conf/ list by name.

Hydra gets plain values and not the classes. OmegaConf would be slower with those, and would convert and refuse values
by rules of its own, before `structure` could.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from omnirun.config import parts, schema
from omnirun.request.request import MTP_FIELDS, Request

# The request fields that are spelled out under `request.talker` and `input_columns`. Both take other fields too.
_TALKER_KEYS = (
    *("max_tokens", "min_tokens", "ignore_eos", "temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "voice", "steer", "export"),
)
_COLUMN_KEYS = (
    *("id", "text", "text_file", "messages", "token_ids", "audio", "max_tokens", "seed"),
    *("voice", "language", "instructions", "ref_audio", "ref_text"),
)


def defaults_of(cls: type[attrs.AttrsInstance]) -> dict[str, Any]:
    """The default of each field that has one."""
    values = {}
    for field in attrs.fields(cls):
        if type(field.default) is attrs.Factory:
            values[field.name] = field.default.factory()
        elif field.default is not attrs.NOTHING:
            values[field.name] = field.default
    return values


# The keys that every runner has, in the order in which `--cfg` prints them.
SHARED = {
    **defaults_of(schema.MachineConfig),
    "scheduler": defaults_of(schema.SchedulerConfig),
    "cache": defaults_of(schema.CacheConfig),
    "connector": defaults_of(schema.ConnectorConfig),
    "ranks": defaults_of(schema.RanksConfig),
    "ray": defaults_of(schema.RayConfig),
    "bench": defaults_of(schema.BenchConfig),
    "server": defaults_of(schema.ServerConfig),
    **defaults_of(schema.FilesConfig),
    "input_columns": dict.fromkeys((*_COLUMN_KEYS, "metadata")),
    "request": defaults_of(Request) | {"mtp": dict.fromkeys(MTP_FIELDS), "talker": dict.fromkeys(_TALKER_KEYS)},
    "task": defaults_of(schema.TaskConfig),
    "compile": defaults_of(schema.CompileConfig),
}


def _model_defaults() -> dict[str, Any]:
    values = defaults_of(schema.ModelConfig)
    del values["dims"]  # only a preset has them
    return values | {"loader": {"_target_": None}, "layer": {"_target_": None}}


def _stage_defaults() -> dict[str, Any]:
    """A stage of +runner=omni follows each of these top-level keys, unless it is given its own."""
    values: dict[str, Any] = {"device": "${device}"}
    for group in "compile", "scheduler", "cache":
        values[group] = {key: f"${{{group}.{key}}}" for key in SHARED[group]}
    return values


# Each config by the path that it would have as a file under conf/, without its suffix.
CONFIGS = {
    "omnirun_defaults": SHARED,
    "model/shared/settings": _model_defaults(),
    "runner/shared/stage": _stage_defaults(),
    "runner/shared/steering": defaults_of(parts.SteeringConfig),
    "runner/shared/speculation": defaults_of(parts.SpeculationConfig),
    **{
        f"runner/{name}/{stock.option}": {"_target_": stock.target, **defaults_of(stock.config)}
        for name, options in parts.OPTIONS.items()
        for stock in options
    },
}


@contextlib.contextmanager
def registered_defaults() -> Iterator[ConfigStore]:
    """Hydra's store has `CONFIGS` during the block, and afterwards is as it was.

    A Hydra app that calls `omnirun.load` shares the store. If our groups stayed there, it would take its own
    `model=x` for the choice of a file.
    """
    Plugins.instance()  # Its first call imports the user's plugins. What they store must outlast the block.
    store = ConfigStore.instance()
    before = store.repo
    store.repo = _copy_of_groups(before)
    try:
        for path, values in CONFIGS.items():
            group, _, name = path.rpartition("/")
            store.store(name, values, group=group or None, provider="omnirun")
        yield store
    finally:
        store.repo = before


def _copy_of_groups(group: dict[str, Any]) -> dict[str, Any]:
    """The configs in them are not copied, which would be slow."""
    return {name: _copy_of_groups(entry) if isinstance(entry, dict) else entry for name, entry in group.items()}
