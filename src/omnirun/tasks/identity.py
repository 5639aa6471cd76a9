"""What decides a job's output, and so whether a stored result can stand. Batch sizes and devices do not."""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from omnirun.engine.startup.config import EngineConfig, naming_stage
from omnirun.files import user_path
from omnirun.models.loading.checkpoint import fingerprint
from omnirun.request.reference import Reference
from omnirun.request.request import VOICE_FIELDS, Request, given_fields, with_files
from omnirun.request.voices import VoiceFolder
from omnirun.tasks.inputs import Item
from omnirun.tasks.job import Job

_DECISIVE_PARTS = ("sampler", "mtp_head", "hidden_exporter", "logits_processors")


def job_settings(job: Job) -> dict[str, Any]:
    request = given_fields(job.request) | ({} if job.files.text is None else {"text": job.files.text})
    if job.engine.connector.role in ("encode", "prefill"):  # its rows hold no output
        request |= {"connector": [job.engine.connector.role, job.engine.connector.path]}
    if job.engine.talker is None:
        return _stage_settings(job.engine, job.tree) | {"request": request}
    stages = job.tree["stages"]
    with naming_stage("talker"):
        talker = _stage_settings(job.engine.talker, stages["talker"])
    return _stage_settings(job.engine, stages["thinker"]) | {"talker": talker, "request": request}


def _stage_settings(engine: EngineConfig, tree: dict[str, Any]) -> dict[str, Any]:
    return {
        "runner": {name: tree["runner"].get(name) for name in _DECISIVE_PARTS},
        # Without the defaults, so that a new key leaves older folders resumable.
        "model": attrs.asdict(engine.model, filter=lambda key, value: key.name != "dims" and value != key.default),
        "checkpoint_files": fingerprint(engine.model),
    }


def sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class ItemDigests:
    """Gives a row the digest of its fields, in which a file or a saved voice counts by its content."""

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
        if isinstance(voice := fields.get("voice"), str) and (saved := self._find_voice(voice)):
            fields["saved_voice"] = _content(saved, _voice_sha256)
        fields = with_files(fields, lambda path: _content(user_path(path), _file_sha256)) | {
            "id": None,
            "priority": None,
        }
        return attrs.evolve(item, sha256=sha256({name: value for name, value in fields.items() if value is not None}))


def _content(path: Path, digest: Callable[..., str]) -> str:
    try:
        stat = path.stat()
        return digest(path, stat.st_ino, stat.st_size, stat.st_ctime_ns) if path.is_file() else "missing"
    except (OSError, ValueError):  # the request will say what is wrong with the path
        return "missing"


@functools.lru_cache(1024)
def _file_sha256(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.lru_cache(1024)
def _voice_sha256(path: Path, *version: int) -> str:
    """Not of its bytes: safetensors writes metadata in any order."""
    voice = VoiceFolder(str(path.parent)).load(path.stem)
    return sha256(
        [voice.text, voice.source.digest.hex() if isinstance(voice.source, Reference) else voice.source.tolist()]
    )
