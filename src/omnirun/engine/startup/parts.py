"""Reads the `runner` keys of a config, and builds the parts that they name."""

import inspect
import pkgutil
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from omnirun import parts
from omnirun.config.parts import PARTS
from omnirun.errors import ConfigError
from omnirun.parts import LogitsProcessor, Parts, RunnerContext, StreamerContext
from omnirun.system.checking import resolve_target, structure, unknown

_PROTOCOLS: dict[str, type] = {
    "request_store": parts.RequestStore,
    "input_batch": parts.InputBatch,
    "sampler": parts.Sampler,
    "hidden_exporter": parts.HiddenExporter,
    "mtp_head": parts.MTPHead,
    "audio_streamer": parts.AudioStreamer,
    "capture": parts.CaptureManager,
    "drafter": parts.Drafter,
}
_NOT_PARTS = "steering", "speculation"
_OPTIONAL = {"mtp_head", "drafter"}
# Our own exports, and the names under which a result's other tensors are stored or passed between stages.
_TAKEN_EXPORTS = re.compile(r"(hidden|talker)(\..*)?|token_ids|codes|waveform|audio|fields|relayed|__metadata__")


@attrs.frozen
class EmptyConfig:
    """The config of a part whose class has no `Config`."""


@attrs.frozen
class PartConfig:
    """A part's class, and an instance of that class's `Config`."""

    name: str
    target: Any
    config: object

    def build(self, context: RunnerContext) -> Any:
        part = self.target(self.config, context)
        protocol = _protocol_of(self.name, part)
        culprit = f"runner.{self.name}._target_: {type(part).__name__}"
        if isinstance(part, nn.Module):
            if "training" not in vars(part):
                raise ConfigError(f"{culprit} is an nn.Module. Begin its __init__ with super().__init__().")
            if "__call__" in vars(protocol) and _lacks_forward(part):
                raise ConfigError(f"{culprit} is an nn.Module without a forward. Add one.")
            stock_class = pkgutil.resolve_name(PARTS[self.name].target)
            if type(part).__call__ is stock_class.__call__ and _has_forward(part):
                raise ConfigError(f"{culprit} inherits a __call__ that hides its forward. Name that __call__.")
            part.to(context.device)
            part.eval()
            part.requires_grad_(False)
        if not isinstance(part, protocol):
            raise ConfigError(
                f"{culprit} lacks a method of omnirun.parts.{protocol.__name__}. Add it, or subclass the default part."
            )
        return part


def read_runner(values: Mapping[str, Any]) -> tuple[dict[str, PartConfig], list[LogitsProcessor]]:
    """The parts by name, and the logits processors. No part is built yet."""
    runner = {name: keys for name, keys in values.items() if name not in _NOT_PARTS}
    processors = runner.pop("logits_processors", None) or {}
    if not isinstance(processors, Mapping):
        raise ConfigError("runner.logits_processors maps names of your choice to processors, each with a _target_.")

    chosen = {name: _read_part(name, keys) for name, keys in runner.items() if keys is not None}
    if missing := PARTS.keys() - chosen.keys() - _OPTIONAL:
        raise ConfigError(f"runner.{min(missing)} is missing. Give it a _target_.")
    if "mtp_head" in chosen and "drafter" in chosen:
        raise ConfigError("runner.drafter works only with text models. Remove it, or use +runner=ar.")
    return chosen, [_build_processor(name, keys) for name, keys in processors.items() if keys is not None]


def extra_exports(configs: Mapping[str, PartConfig]) -> tuple[str, ...]:
    """The names that the exporter's class declares. They are needed before it is built, to check the first request."""
    names = getattr(configs["hidden_exporter"].target, "extra_exports", ())
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError("runner.hidden_exporter: extra_exports must be a class attribute that lists names.")
    if taken := [name for name in names if _TAKEN_EXPORTS.fullmatch(name)]:
        raise ConfigError(f"runner.hidden_exporter: the name {taken[0]!r} in extra_exports is taken. Choose another.")
    return tuple(names)


def build_parts(
    configs: Mapping[str, PartConfig], logits_processors: Sequence[LogitsProcessor], context: RunnerContext
) -> Parts:
    """All but the drafter. The model decides whether an audio streamer is built, and which MTP head, if any."""
    speech = context.model.speech
    skipped = {"audio_streamer", "drafter"}  # they are built last, from the others
    if speech is None or speech.layout.codes_per_step == 1:
        skipped.add("mtp_head")
    elif speech.is_continuous and configs["mtp_head"].target is parts.CodePredictorHead:
        configs = {**configs, "mtp_head": attrs.evolve(configs["mtp_head"], target=parts.FlowHead)}
    built = {name: config.build(context) for name, config in configs.items() if name not in skipped}
    if speech:
        shared = attrs.asdict(context, recurse=False)
        streamer_context = StreamerContext(**shared, rows=built["request_store"].rows, capture=built["capture"])
        built["audio_streamer"] = configs["audio_streamer"].build(streamer_context)
    return Parts(**built, logits_processors=logits_processors)


def _protocol_of(name: str, part: object) -> type:
    """The Protocol that a part must follow. A drafter has a choice of three, and its attributes show which it took."""
    if name == "drafter" and hasattr(part, "hidden_states"):
        return parts.SpanDrafter if hasattr(part, "draft") else parts.BatchDrafter
    return _PROTOCOLS[name]


def _read_part(name: str, values: object) -> PartConfig:
    key = f"runner.{name}"
    if name not in PARTS:
        raise ConfigError(unknown("key", name, [*PARTS, *_NOT_PARTS], "runner."))
    if isinstance(values, str):
        raise ConfigError(
            f"{key} is a group of keys. Choose a file with runner/{name}=, or a class with {key}._target_=."
        )
    path, target, settings = resolve_target(key, values)
    if not _takes_config_and_context(target):
        raise ConfigError(
            f"{key}._target_: '{path}' cannot be built as Part(config, context). "
            "Name a class that has __init__(self, config, context)."
        )
    config_class = getattr(target, "Config", EmptyConfig)
    if not isinstance(config_class, type) or not attrs.has(config_class):
        raise ConfigError(f"{key}._target_: the Config of '{path}' is not an attrs class. Mark it with @attrs.frozen.")
    fields = attrs.fields_dict(config_class)
    # Setting `_target_` alone keeps the default part's keys. Another class need not take those left unchanged,
    # and has its own default for those left unset.
    for setting, default in attrs.asdict(PARTS[name].config()).items():
        if (setting not in fields or default is None) and setting in settings and settings[setting] == default:
            del settings[setting]
    if config_class is EmptyConfig and settings:
        raise ConfigError(
            f"unknown key '{key}.{next(iter(settings))}'. '{path}' takes no settings, since it has no attrs class "
            "named Config. Add one, or remove the key."
        )
    return PartConfig(name, target, structure(config_class, settings, key, check_types=True))


def _takes_config_and_context(target: Any) -> bool:
    if isinstance(target, type):
        initializer = inspect.getattr_static(target, "__init__")
        # An nn.Module's and a Protocol's have signatures that take anything, and yet they raise.
        if initializer is nn.Module.__init__ or initializer is inspect.getattr_static(parts.Sampler, "__init__"):
            return False
    try:
        inspect.signature(target).bind("config", "context")
    except (TypeError, ValueError):
        return False
    return True


def _lacks_forward(module: nn.Module) -> bool:
    """Every module has a `__call__`, so the Protocol's check passes even if calling it would raise."""
    is_called_as_module = type(module).__call__ is nn.Module.__call__
    return is_called_as_module and not _has_forward(module)


def _has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward


def _build_processor(name: str, values: object) -> Any:
    key = f"runner.logits_processors.{name}"
    path, target, settings = resolve_target(key, values)
    try:
        processor = target(**settings)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{key}: '{path}' cannot be built from the keys beside its _target_ ({error}).") from None
    if not callable(processor):
        raise ConfigError(f"{key}: '{path}' has no __call__. See omnirun.parts.LogitsProcessor.")
    return processor
