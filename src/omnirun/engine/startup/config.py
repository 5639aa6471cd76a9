"""The typed form of the config keys that describe an engine."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from omnirun.config.parts import SpeculationConfig, SteeringConfig
from omnirun.config.schema import (
    CacheConfig,
    CompileConfig,
    ConnectorConfig,
    MachineConfig,
    ModelConfig,
    RanksConfig,
    SchedulerConfig,
)
from omnirun.engine.startup.parts import PartConfig, read_runner
from omnirun.errors import ConfigError, RequestError
from omnirun.models.loading.checkpoint import find_adapter
from omnirun.models.registry import has_own_talker
from omnirun.parts import ChunkedAudioStreamer, LogitsProcessor
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields
from omnirun.request.validation import validated
from omnirun.system.checking import Positive, conform, structure, unknown

_SHARED_KEYS = "threads", "voices_dir", "request", "connector", "ranks"
_THINKER_KEYS = {"model", "runner", "device", "compile", "scheduler", "cache"}
_STAGE_KEYS = {"thinker": _THINKER_KEYS, "talker": _THINKER_KEYS | {"max_lead"}}


@attrs.frozen(kw_only=True)
class EngineConfig:
    """All that `assemble` needs. In a pipeline it is the thinker's, and holds the talker's."""

    model: ModelConfig
    device: str
    threads: int | None
    compile: CompileConfig
    scheduler: SchedulerConfig
    cache: CacheConfig
    parts: dict[str, PartConfig]
    logits_processors: list[LogitsProcessor]
    steered_layers: tuple[int, ...]  # ascending
    max_steering_vectors: int
    speculation: SpeculationConfig
    voices_dir: str | None
    request: Request  # defaults for every request; never a prompt or an id
    connector: ConnectorConfig
    ranks: RanksConfig
    talker: "EngineConfig | None" = None  # the stage that speaks this one's answers
    max_lead: int = 0  # a talker's: how far its thinker may get ahead

    @property
    def max_chunk_frames(self) -> int | None:
        """The most frames in one call of the codec. None for an audio streamer whose config is not the default's."""
        config = self.parts["audio_streamer"].config
        return max(config.chunk_frames) if isinstance(config, ChunkedAudioStreamer.Config) else None

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "EngineConfig":
        """From the plain values that Hydra composed."""
        if "stages" in tree:
            return _pipeline(tree)
        parts, logits_processors = read_runner(tree["runner"])
        connector = structure(ConnectorConfig, tree["connector"], "connector")
        ranks = structure(RanksConfig, tree["ranks"], "ranks")
        if connector.role and ranks.count > 1:
            raise ConfigError("a connector cannot reach the KV of other pipeline ranks. Use one of the two.")
        steering = structure(SteeringConfig, tree["runner"].get("steering") or {}, "runner.steering")
        if steering.layers and ranks.count > 1:
            raise ConfigError("steering cannot reach the layers of other pipeline ranks. Use one of the two.")
        cache = structure(CacheConfig, tree["cache"], "cache")
        if connector.role == "encode":  # it sends the features that it feeds, so it must skip none
            cache = attrs.evolve(cache, prefix=False)
        machine = structure(MachineConfig, {key: tree[key] for key in attrs.fields_dict(MachineConfig)}, "")
        not_defaults = dict.fromkeys((*PROMPT_FIELDS, "id"))
        return cls(
            model=structure(ModelConfig, tree["model"], "model"),
            device=str(machine.device),
            threads=machine.threads,
            compile=structure(CompileConfig, tree["compile"], "compile"),
            scheduler=structure(SchedulerConfig, tree["scheduler"], "scheduler"),
            cache=cache,
            parts=parts,
            logits_processors=logits_processors,
            steered_layers=tuple(sorted(set(steering.layers))),
            max_steering_vectors=steering.max_vectors,
            speculation=structure(SpeculationConfig, tree["runner"].get("speculation") or {}, "runner.speculation"),
            voices_dir=machine.voices_dir,
            request=Request(**{**given_fields(configured_request(tree)), **not_defaults}),
            connector=connector,
            ranks=ranks,
        )


@contextlib.contextmanager
def naming_stage(name: str | None) -> Iterator[None]:
    """Has a ConfigError say which stage of a pipeline it is about."""
    try:
        yield
    except ConfigError as error:
        if name is None:
            raise
        raise ConfigError(f"stages.{name}: {error}") from error.__cause__


def _pipeline(tree: Mapping[str, Any]) -> EngineConfig:
    """The thinker's config, which holds the talker's."""
    stages = tree["stages"]
    shared = {key: tree[key] for key in _SHARED_KEYS}
    configured_request(tree)  # so that a mistake in it is not blamed on a stage
    _check_stages(stages)
    with naming_stage("thinker"):
        thinker = EngineConfig.from_tree(stages["thinker"] | shared)
        if "mtp_head" in thinker.parts:
            raise ConfigError("a thinker writes text. Remove runner.mtp_head.")
        if thinker.connector.role not in (None, "decode"):
            raise ConfigError(f"an engine with connector.role={thinker.connector.role} writes nothing. Use +runner=ar.")
        model = _talker_model(stages, thinker.model)
    with naming_stage("talker"):
        talker = EngineConfig.from_tree(
            stages["talker"] | shared | {"model": model, "request": {}, "connector": {}, "ranks": {}}
        )
        if "mtp_head" not in talker.parts:
            raise ConfigError("runner.mtp_head is missing. Give it a _target_.")
        max_lead = _checked_value("max_lead", stages["talker"]["max_lead"], Positive)
    return attrs.evolve(thinker, talker=attrs.evolve(talker, max_lead=max_lead))


def _check_stages(stages: object) -> None:
    if not isinstance(stages, Mapping) or stages.keys() != _STAGE_KEYS.keys():
        raise ConfigError("stages must hold thinker and talker, and nothing else.")
    for name, stage in stages.items():
        if not isinstance(stage, Mapping) or not isinstance(stage.get("model"), Mapping):
            raise ConfigError(
                f"stages.{name} and its model are groups of keys. Set one, as in stages.{name}.model.path."
            )
        if wrong := stage.keys() ^ _STAGE_KEYS[name]:
            raise ConfigError(unknown("key", min(wrong), _STAGE_KEYS[name], f"stages.{name}."))


def _talker_model(stages: Mapping[str, Any], thinker: ModelConfig) -> Any:
    """Without a path, the talker is the one in the thinker's checkpoint, or else the bundled voice.

    The thinker's own talker has the thinker's adapter too, unless it is given another.
    """
    model = stages["talker"]["model"]
    if model.get("path") is not None:
        return model
    if not has_own_talker(thinker):
        return model | {"path": "bundled:demo_voice"}
    if thinker.adapter and model.get("adapter") not in (None, thinker.adapter):
        changed = find_adapter(thinker.adapter, with_weights=True).read_changes()
        if any(name.endswith("embed_tokens.weight") for name in changed):
            raise ConfigError(
                "its adapter changes embed_tokens, which the talker reads too, so the talker cannot have another. "
                "Merge the thinker's with peft's merge_and_unload, and give the result as its model.path."
            )
    given = stages["thinker"]["model"]
    inherited = {key: given.get(key) for key in ("path", "revision", "adapter", "weights", "dims")}
    chosen = {
        key: model[key] for key in ("revision", "adapter", "weights") if model.get(key) not in (None, "pretrained")
    }
    return model | inherited | chosen


def configured_request(tree: Mapping[str, Any]) -> Request:
    try:
        return validated(structure(Request, tree["request"], "request"))
    except RequestError as error:
        raise ConfigError(f"request.{error}") from None


def _checked_value(key: str, value: object, annotation: Any) -> Any:
    try:
        return conform(key, value, annotation)
    except ValueError as error:
        raise ConfigError(str(error)) from None
