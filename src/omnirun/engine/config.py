"""The typed form of the config keys that describe an engine."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import attrs

from omnirun.checking import Fraction, Positive, checked, structure, unknown
from omnirun.errors import ConfigError, RequestError
from omnirun.models.checkpoint import ModelConfig
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields, validated
from omnirun.runner import protocols
from omnirun.runner.audio_streamer import AudioStreamerConfig
from omnirun.runner.compiler import CompileConfig
from omnirun.scheduler.scheduler import SchedulerConfig

_PROTOCOLS: dict[str, type] = {
    "request_store": protocols.RequestStore,
    "input_batch": protocols.InputBatch,
    "sampler": protocols.Sampler,
    "hidden_exporter": protocols.HiddenExporter,
    "mtp_head": protocols.MTPHead,
    "capture": protocols.CaptureManager,
}


@attrs.frozen(kw_only=True, field_transformer=checked)
class CacheConfig:
    block_size: Positive = 16
    num_blocks: Positive | None = None
    memory_fraction: Fraction = 0.5


@attrs.frozen
class PartConfig:
    """A part's class, and an instance of that class's `Config`."""

    name: str
    target: Any
    config: object

    def build(self, context: protocols.RunnerContext) -> Any:
        protocol = _PROTOCOLS[self.name]
        if not isinstance(part := self.target(self.config, context), protocol):
            raise ConfigError(
                f"runner.{self.name}._target_: {self.target.__name__} lacks a method of "
                f"omnirun.parts.{protocol.__name__}. Add it, or subclass the default part."
            )
        return part


@attrs.frozen(kw_only=True)
class EngineConfig:
    model: ModelConfig
    device: str
    compile: CompileConfig
    scheduler: SchedulerConfig
    cache: CacheConfig
    parts: dict[str, PartConfig]
    audio_streamer: AudioStreamerConfig
    request: Request  # defaults for every request; never a prompt or an id

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "EngineConfig":
        """From the plain values that Hydra composed."""
        runner = dict(tree["runner"])
        streamer = structure(AudioStreamerConfig, runner.pop("audio_streamer", {}), "runner.audio_streamer")
        parts = {name: _part(name, values) for name, values in runner.items() if values is not None}
        if missing := sorted(set(_PROTOCOLS) - set(parts) - {"mtp_head"}):
            raise ConfigError(f"runner.{missing[0]} is missing. Give it a _target_.")
        single = dict.fromkeys((*PROMPT_FIELDS, "id"))
        return cls(
            model=structure(ModelConfig, tree["model"], "model"),
            device=str(tree["device"]),
            compile=structure(CompileConfig, tree["compile"], "compile"),
            scheduler=structure(SchedulerConfig, tree["scheduler"], "scheduler"),
            cache=structure(CacheConfig, tree["cache"], "cache"),
            parts=parts,
            audio_streamer=streamer,
            request=Request(**{**given_fields(configured_request(tree)), **single}),
        )


def configured_request(tree: Mapping[str, Any]) -> Request:
    try:
        return validated(structure(Request, tree["request"], "request"))
    except RequestError as error:
        raise ConfigError(f"request.{error}") from None


def _part(name: str, values: object) -> PartConfig:
    key = f"runner.{name}"
    if name not in _PROTOCOLS:
        raise ConfigError(unknown("key", name, _PROTOCOLS, "runner."))
    if not isinstance(values, Mapping) or "_target_" not in values:
        raise ConfigError(f"{key} needs a _target_. Write {key}._target_=my_module.MyClass.")
    settings = dict(values)
    path = str(settings.pop("_target_"))
    try:
        target = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}._target_: cannot import '{path}' ({error}). Give a class by its dotted name, "
            "in a module that is installed or on PYTHONPATH."
        ) from None
    try:
        schema = target.Config
        attrs.fields(schema)
    except (AttributeError, ValueError, TypeError):
        raise ConfigError(
            f"{key}._target_: '{path}' has no attrs class named Config. Add one, or subclass the default part."
        ) from None
    return PartConfig(name, target, structure(schema, settings, key))
