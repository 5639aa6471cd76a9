"""What a job's results depend on beyond its settings: the things that those only name, and the dtypes that ran.

The settings name a default folder, and are known in full before the job starts. Which files are its sources, and not
its parts' output, shows only while it runs. So job.json notes the two apart.
"""

import json
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from omnirun.config.schema import ModelConfig
from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError
from omnirun.jobs.identity import outline
from omnirun.jobs.identity.named_files import is_written, named_files
from omnirun.jobs.identity.own_code import module_digests
from omnirun.jobs.job import Job
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.models.loading.fingerprints import codec_fingerprint
from omnirun.system import machine

logger = logging.getLogger(__name__)

Sources = dict[str, dict[str, Any]]  # Under "files", "parts", "codecs" and "classes": name -> what identifies it.
Dtypes = dict[str, str]  # Under the keys that metrics.json has for them.

_DTYPE_KEYS = "dtype", "talker_dtype"  # One for each stage.
# omnirun's own classes for these parts never change a result, so a job's settings leave them out.
_NEUTRAL_PARTS = "request_store", "input_batch", "audio_streamer", "capture"
_BATCH_SIZES = "max_batch", "buckets", "context_buckets"


def job_sources(job: Job) -> Sources:
    sources: Sources = {"files": named_files(job.users_settings), "parts": {}, "codecs": {}, "classes": {}}
    for prefix, stage, tree in job.stages:
        for name in _NEUTRAL_PARTS:
            part = tree["runner"].get(name) or {}
            if not part.get("_target_", "omnirun.").startswith("omnirun."):
                settings = {key: value for key, value in part.items() if key not in _BATCH_SIZES}
                sources["parts"][f"{prefix}runner.{name}"] = json.loads(json.dumps(settings))
        for path in outline.default_codecs(stage, job.local_device(stage)):
            sources["codecs"][path] = codec_fingerprint(stage.model, path)
        sources["classes"] |= module_digests(cls.__module__ for cls in _registered_classes(stage.model))
    return without_written_files(job, sources)


def _registered_classes(model: ModelConfig) -> list[type]:
    """The config class and the model class that this process has registered with transformers for the checkpoint."""
    configs = sys.modules.get("transformers.models.auto.configuration_auto")
    if configs is None:  # Registering a class would have imported it.
        return []
    model_type = find_checkpoint(model, with_weights=False).read("config", dict, optional=True).get("model_type")
    if not isinstance(model_type, str) or model_type in configs.CONFIG_MAPPING_NAMES:
        return []
    if model_type not in configs.CONFIG_MAPPING:
        return []
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config_class = configs.CONFIG_MAPPING[model_type]
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    return [config_class, model_class] if isinstance(model_class, type) else []


def without_written_files(job: Job, sources: Sources) -> Sources:
    """A file that changes while the job runs is a part's output, such as a trace, and must not bar a resume."""
    files = {name: digest for name, digest in sources["files"].items() if not is_written(name, job.file_versions)}
    return sources | {"files": files}


def changed_source(noted: Mapping[str, Any], sources: Sources) -> str | None:
    """The name of a source that differs from the one in `noted`, which is a job.json."""
    for kind, earlier in noted.get("sources", {}).items():
        current = sources.get(kind, {})
        # A file that did not exist when the job began is one that a part writes.
        names = earlier if kind == "files" else earlier | current
        for name in names:
            if earlier.get(name) != current.get(name):
                return str(name)
    return None


def dtypes_in(noted: Mapping[str, Any]) -> Dtypes:
    """`noted` is a job.json, a metrics.json or an engine's facts."""
    return {key: noted[key] for key in _DTYPE_KEYS if noted.get(key) in ("float32", "bfloat16", "float16")}


def common_dtypes(choices: Sequence[Dtypes]) -> Dtypes:
    """The dtypes for engines that have each chosen their own. Where those differ, it is the one that any device has."""
    return {key: dtype if all(own[key] == dtype for own in choices) else "float32" for key, dtype in choices[0].items()}


def in_dtypes(job: Job, dtypes: Dtypes) -> Job:
    """The job with these dtypes wherever it has "auto". It is only for starting the engine that goes on with a job."""
    changes = []
    for key, (_, stage, _) in zip(_DTYPE_KEYS, job.stages, strict=False):
        dtype = stage.model.dtype
        if dtype == "auto" and key in dtypes:
            dtype = dtypes[key]  # type: ignore[assignment]
            _check_device(stage, dtype, job.local_device(stage))
        changes.append({"dtype": dtype})
    return with_model_keys(job, changes)


def with_model_keys(job: Job, changes: list[dict[str, Any]]) -> Job:
    """The job with other values under `model`. `changes` has a mapping of them for each stage."""
    stages = []
    trees = []
    for keys, (_, stage, tree) in zip(changes, job.stages, strict=True):
        stages.append(attrs.evolve(stage, model=attrs.evolve(stage.model, **keys)))
        trees.append(tree | {"model": tree["model"] | keys})
    if job.engine.talker is None:
        return attrs.evolve(job, engine=stages[0], tree=trees[0])
    tree = job.tree | {"stages": {"thinker": trees[0], "talker": trees[1]}}
    return attrs.evolve(job, engine=attrs.evolve(stages[0], talker=stages[1]), tree=tree)


def _check_device(stage: EngineConfig, dtype: str, device_name: str) -> None:
    if dtype != "bfloat16" or device_name != stage.device:
        return
    device = machine.choose_device(device_name)
    if machine.has_bfloat16(device):
        return
    if device.type == "cuda":
        raise ConfigError(
            f"this job began in bfloat16, and {device} has none. "
            "Finish it with device=cpu or on another GPU, or add overwrite=true to start it afresh."
        )
    logger.info("Going on in bfloat16, as this job began, although that is slow on this processor.")
