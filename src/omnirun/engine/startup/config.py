"""The typed form of the config keys that describe an engine."""

import contextlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, cast

import attrs
from msgspec import Meta

from omnirun import parts
from omnirun.checking import Count, Fraction, Positive, checked, conform, structure, unknown
from omnirun.errors import ConfigError, RequestError
from omnirun.models.loading.checkpoint import ModelConfig
from omnirun.models.registry import has_own_talker
from omnirun.parts import LogitsProcessor
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields, validated
from omnirun.runner.compile.compiler import CompileConfig
from omnirun.runner.parts.audio_streamer import AudioStreamerConfig
from omnirun.scheduler.scheduler import SchedulerConfig

_PARTS: dict[str, tuple[type, Any]] = {  # each one's Protocol, and its default class
    "request_store": (parts.RequestStore, parts.SlotRequestStore),
    "input_batch": (parts.InputBatch, parts.PagedInputBatch),
    "sampler": (parts.Sampler, parts.GumbelSampler),
    "hidden_exporter": (parts.HiddenExporter, parts.HiddenStateExporter),
    "mtp_head": (parts.MTPHead, parts.CodePredictorHead),
    "capture": (parts.CaptureManager, parts.BucketCapture),
    "drafter": (parts.Drafter, parts.NGramDrafter),
}
_SHARED_KEYS = "threads", "voices_dir", "request", "connector", "ranks"
_THINKER_KEYS = {"model", "runner", "device", "compile", "scheduler", "cache"}
_STAGE_KEYS = {"thinker": _THINKER_KEYS, "talker": _THINKER_KEYS | {"max_lead"}}


@attrs.frozen(kw_only=True, field_transformer=checked)
class CacheConfig:
    block_size: Positive = 16
    num_blocks: Positive | None = None
    memory_fraction: Fraction = 0.5
    prefix: bool = True
    prefix_mb: Positive | None = None  # kept after its requests have ended; None: 256 on a CPU, all on a GPU
    encoder_tokens: Count = 8192


@attrs.frozen(kw_only=True, field_transformer=checked)
class ConnectorConfig:
    role: Literal["encode", "prefill", "decode"] | None = None
    path: Annotated[str, Meta(min_length=1)] | None = None
    max_mb: Positive = 4096

    def __attrs_post_init__(self) -> None:
        if (self.role is None) != (self.path is None):
            raise ValueError("role and connector.path go together. Give both.")


@attrs.frozen(kw_only=True, field_transformer=checked)
class RanksConfig:
    count: Positive = 1
    timeout_s: Annotated[float, Meta(gt=0, le=86_400)] = 300


@attrs.frozen
class PartConfig:
    """A part's class, and an instance of that class's `Config`."""

    name: str
    target: Any
    config: object

    def build(self, context: parts.RunnerContext) -> Any:
        protocol = _PARTS[self.name][0]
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
    threads: int | None
    compile: CompileConfig
    scheduler: SchedulerConfig
    cache: CacheConfig
    parts: dict[str, PartConfig]
    logits_processors: list[LogitsProcessor]
    audio_streamer: AudioStreamerConfig
    voices_dir: str | None
    request: Request  # defaults for every request; never a prompt or an id
    connector: ConnectorConfig
    ranks: RanksConfig
    talker: "EngineConfig | None" = None  # the stage that speaks this one's answers
    max_lead: int = 0  # a talker's: how far its thinker may get ahead

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "EngineConfig":
        """From the plain values that Hydra composed."""
        if "stages" in tree:
            return _pipeline(tree)
        runner = dict(tree["runner"])
        streamer = structure(AudioStreamerConfig, runner.pop("audio_streamer", {}), "runner.audio_streamer")
        processors = runner.pop("logits_processors", None) or {}
        if not isinstance(processors, Mapping):
            raise ConfigError("runner.logits_processors maps names of your choice to processors, each with a _target_.")
        chosen = {name: _part(name, values) for name, values in runner.items() if values is not None}
        if missing := sorted(set(_PARTS) - set(chosen) - {"mtp_head", "drafter"}):
            raise ConfigError(f"runner.{missing[0]} is missing. Give it a _target_.")
        if {"mtp_head", "drafter"} <= chosen.keys():
            raise ConfigError("runner.drafter works only with text models. Remove it, or use +runner=ar.")
        connector = structure(ConnectorConfig, tree["connector"], "connector")
        ranks = structure(RanksConfig, tree["ranks"], "ranks")
        if connector.role and ranks.count > 1:
            raise ConfigError("a connector cannot reach the KV of other pipeline ranks. Use one of the two.")
        cache = structure(CacheConfig, tree["cache"], "cache")
        if connector.role == "encode":  # it sends the features that it feeds, so it must skip none
            cache = attrs.evolve(cache, prefix=False)
        single = dict.fromkeys((*PROMPT_FIELDS, "id"))
        return cls(
            model=structure(ModelConfig, tree["model"], "model"),
            device=str(tree["device"]),
            threads=_threads(tree["threads"]),
            compile=structure(CompileConfig, tree["compile"], "compile"),
            scheduler=structure(SchedulerConfig, tree["scheduler"], "scheduler"),
            cache=cache,
            parts=chosen,
            logits_processors=[_processor(name, x) for name, x in processors.items() if x is not None],
            audio_streamer=streamer,
            voices_dir=tree["voices_dir"],
            request=Request(**{**given_fields(configured_request(tree)), **single}),
            connector=connector,
            ranks=ranks,
        )


@contextlib.contextmanager
def naming_stage(name: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"stages.{name}: {error}") if name else error from error.__cause__


def _pipeline(tree: Mapping[str, Any]) -> EngineConfig:
    stages, shared = tree["stages"], {key: tree[key] for key in _SHARED_KEYS}
    configured_request(tree)
    if not isinstance(stages, Mapping) or stages.keys() != _STAGE_KEYS.keys():
        raise ConfigError("stages must hold thinker and talker, and nothing else.")
    for name, stage in stages.items():
        if not isinstance(stage, Mapping) or not isinstance(stage.get("model"), Mapping):
            raise ConfigError(
                f"stages.{name} and its model are groups of keys. Set one, as in stages.{name}.model.path."
            )
        for key in sorted(stage.keys() ^ _STAGE_KEYS[name]):
            raise ConfigError(unknown("key", key, _STAGE_KEYS[name], f"stages.{name}."))
    with naming_stage("thinker"):
        thinker = EngineConfig.from_tree(stages["thinker"] | shared)
        if "mtp_head" in thinker.parts:
            raise ConfigError("a thinker writes text. Remove runner.mtp_head.")
        if thinker.connector.role not in (None, "decode"):
            raise ConfigError(f"an engine with connector.role={thinker.connector.role} writes nothing. Use +runner=ar.")
        model = stages["talker"]["model"]
        if model.get("path") is None:
            own = {key: stages["thinker"]["model"].get(key) for key in ("path", "revision", "weights", "dims")}
            own |= {key: model[key] for key in ("revision", "weights") if model.get(key) not in (None, "pretrained")}
            model = model | (own if has_own_talker(thinker.model) else {"path": "bundled:demo_voice"})
    with naming_stage("talker"):
        talker = EngineConfig.from_tree(
            stages["talker"] | shared | {"model": model, "request": {}, "connector": {}, "ranks": {}}
        )
        if "mtp_head" not in talker.parts:
            raise ConfigError("runner.mtp_head is missing. Give it a _target_.")
        try:
            max_lead = conform("max_lead", stages["talker"]["max_lead"], Positive)
        except ValueError as error:
            raise ConfigError(str(error)) from None
    return attrs.evolve(thinker, talker=attrs.evolve(talker, max_lead=max_lead))


def configured_request(tree: Mapping[str, Any]) -> Request:
    try:
        return validated(structure(Request, tree["request"], "request"))
    except RequestError as error:
        raise ConfigError(f"request.{error}") from None


def _threads(value: object) -> int | None:
    try:
        return cast(int | None, conform("threads", value, Positive | None))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _part(name: str, values: object) -> PartConfig:
    key = f"runner.{name}"
    if name not in _PARTS:
        raise ConfigError(unknown("key", name, _PARTS, "runner."))
    path, target, settings = _resolve(key, values)
    try:
        schema = target.Config
        attrs.fields(schema)
    except (AttributeError, ValueError, TypeError):
        raise ConfigError(
            f"{key}._target_: '{path}' has no attrs class named Config. Add one, or subclass the default part."
        ) from None
    usual = attrs.asdict(_PARTS[name][1].Config())  # the runner's YAML spells these out, for any class
    own = {k: v for k, v in settings.items() if k in attrs.fields_dict(schema) or k not in usual or v != usual[k]}
    return PartConfig(name, target, structure(schema, own, key))


def _processor(name: str, values: object) -> Any:
    key = f"runner.logits_processors.{name}"
    path, target, settings = _resolve(key, values)
    try:
        processor = target(**settings)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{key}: '{path}' cannot be built from the keys beside its _target_ ({error}).") from None
    if not callable(processor):
        raise ConfigError(f"{key}: '{path}' has no __call__. See omnirun.parts.LogitsProcessor.")
    return processor


def _resolve(key: str, values: object) -> tuple[str, Any, dict[str, Any]]:
    """A `_target_` as written and as imported, and the keys beside it."""
    if not isinstance(values, Mapping) or "_target_" not in values:
        raise ConfigError(f"{key} needs a _target_. Write {key}._target_=my_module.MyClass.")
    settings = dict(values)
    path = str(settings.pop("_target_"))
    try:
        return path, pkgutil.resolve_name(path), settings
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}._target_: cannot import '{path}' ({error}). Give a class by its dotted name, "
            "in a module that is installed or on PYTHONPATH."
        ) from None
