"""Captures all that determines a job's output, to tell whether a stored result is still valid.

Batch sizes and devices are left out, so a job can resume with other ones.
"""

import functools
from pathlib import Path
from typing import Any

import attrs

from omnirun.engine.startup.config import EngineConfig, naming_stage
from omnirun.models.loading.checkpoint import fingerprint
from omnirun.request.reference import Reference
from omnirun.request.request import VOICE_FIELDS, Request, given_fields, with_files
from omnirun.request.voices import VoiceFolder
from omnirun.tasks.digests import content_digest, sha256
from omnirun.tasks.inputs import Item
from omnirun.tasks.job import Job
from omnirun.tasks.own_code import code_digests

_DECISIVE_PARTS = ("sampler", "mtp_head", "hidden_exporter", "logits_processors")


def job_settings(job: Job) -> dict[str, Any]:
    """The settings that job.json stores. A job resumes a folder only if they are equal."""
    request = given_fields(job.request)
    if job.files.text is not None:
        request["text"] = job.files.text
    # The records of such a job hold no output, so they must not pass for those of an ordinary job.
    if job.engine.connector.role in ("encode", "prefill"):
        request |= {"connector": [job.engine.connector.role, job.engine.connector.path]}
    shared: dict[str, Any] = {"request": request}
    if own_code := code_digests(job.tree):
        shared["own_code"] = own_code
    if job.engine.talker is None:
        return _stage_settings(job.engine, job.tree) | shared
    stages = job.tree["stages"]
    with naming_stage("talker"):
        talker = _stage_settings(job.engine.talker, stages["talker"])
    return _stage_settings(job.engine, stages["thinker"]) | {"talker": talker} | shared


def _stage_settings(engine: EngineConfig, tree: dict[str, Any]) -> dict[str, Any]:
    return {
        "runner": {name: tree["runner"].get(name) for name in _DECISIVE_PARTS},
        # Default values are left out, so that older folders stay resumable when the config gains a key.
        "model": attrs.asdict(engine.model, filter=lambda key, value: key.name != "dims" and value != key.default),
        "checkpoint_files": fingerprint(engine.model),
    }


class ItemDigests:
    """Fills in `Item.sha256`: the digest of the item's fields, in which files and saved voices count by content."""

    def __init__(self, job: Job) -> None:
        self._defaults = job.engine.request
        self._find_voice = functools.lru_cache(VoiceFolder(job.engine.voices_dir).find)

    def __call__(self, item: Item) -> Item:
        if not isinstance(item.request, Request):
            return item
        fields = given_fields(item.request)
        if fields.keys().isdisjoint(VOICE_FIELDS):
            fields |= {"voice": self._defaults.voice, "ref_audio": self._defaults.ref_audio}
        fields.setdefault("audio", self._defaults.audio)
        voice = fields.get("voice")
        saved_voice = self._find_voice(voice) if isinstance(voice, str) else None
        if saved_voice:
            fields["saved_voice"] = content_digest(saved_voice, _voice_sha256)
        fields = with_files(fields, content_digest)
        fields.pop("id", None)
        fields.pop("priority", None)
        fields = {name: value for name, value in fields.items() if value is not None}
        return attrs.evolve(item, sha256=sha256(fields))


@functools.lru_cache(1024)
def _voice_sha256(path: Path, *version: int) -> str:
    """Hash the loaded voice and not the file's bytes, because safetensors writes metadata in any order."""
    voice = VoiceFolder(str(path.parent)).load(path.stem)
    source = voice.source.digest.hex() if isinstance(voice.source, Reference) else voice.source.tolist()
    return sha256([voice.text, source])
