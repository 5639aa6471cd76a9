"""Captures all that determines a job's output, to tell whether a stored result is still valid.

Batch sizes and devices are left out, so a job can resume with other ones.
"""

import contextlib
import functools
import json
import os
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from omnirun.audio.recordings import Reference
from omnirun.audio.voices import VoiceFolder
from omnirun.engine.startup.config import EngineConfig, naming_stage
from omnirun.errors import RequestError
from omnirun.jobs.digests import content_digest, sha256
from omnirun.jobs.identity.origin import job_sources
from omnirun.jobs.identity.own_code import code_digests
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.job import Job
from omnirun.jobs.source import Source
from omnirun.models.loading.fingerprints import FileVersion, fingerprint
from omnirun.narrator.text.script import VOICE_TAG
from omnirun.request.request import VOICE_FIELDS, Request, given_fields, with_files
from omnirun.request.spoken_text import LONGEST_UNSPLIT, spoken_length
from omnirun.system import disk_cache
from omnirun.system.files import user_path
from omnirun.system.text_file import read_text_file

_DECISIVE_PARTS = ("sampler", "mtp_head", "hidden_exporter", "logits_processors")
_IDLE_KEYS = ("dims", "strict_generation", "strict_voices")  # of the model's config; they change no output
_TEXT_FIELDS = ("text", "text_file")
# These change only the words or the pauses that they apply to. So they count for each item that they affect, and not
# for the whole job, unless a thinker is yet to write the text.
_LOCAL_FIELDS = ("lexicon", "paragraph_pause_s")


def job_settings(job: Job, version: FileVersion = disk_cache.file_digest) -> dict[str, Any]:
    """The settings that job.json stores. A job resumes only if they are equal. `version` identifies a model's file."""
    request = given_fields(job.request)
    if _has_local_fields(job):
        request = _without(request, _LOCAL_FIELDS)
    if job.files.text is not None:
        request["text"] = job.files.text
    if job.files.output_file is not None:  # Any text may follow another in that file, and reuse its takes.
        request = _without(request, _TEXT_FIELDS)
    # The records of such a job hold no output, so they must not pass for those of an ordinary job.
    if job.engine.connector.role in ("encode", "prefill"):
        request |= {"connector": [job.engine.connector.role, job.engine.connector.path]}
    shared: dict[str, Any] = {"request": request}
    if own_code := code_digests(job.tree):
        shared["own_code"] = own_code
    if job.engine.talker is None:
        return _stage_settings(job.engine, job.tree, version) | shared
    stages = job.tree["stages"]
    with naming_stage("talker"):
        talker = _stage_settings(job.engine.talker, stages["talker"], version)
    return _stage_settings(job.engine, stages["thinker"], version) | {"talker": talker} | shared


def _stage_settings(engine: EngineConfig, tree: dict[str, Any], version: FileVersion) -> dict[str, Any]:
    return {
        "runner": {name: tree["runner"].get(name) for name in _DECISIVE_PARTS},
        # Default values are left out, so that a folder stays resumable when the config gains a key.
        "model": attrs.asdict(
            engine.model, filter=lambda key, value: key.name not in _IDLE_KEYS and value != key.default
        ),
        "checkpoint_files": fingerprint(engine.model, version),
    }


def as_stored(settings: dict[str, Any]) -> Any:
    """The settings as they come back from job.json."""
    return json.loads(json.dumps(settings))


def takes_digest(settings: dict[str, Any]) -> str:
    """A digest of those of a job's settings that decide how a segment sounds."""
    return sha256(settings | {"request": _without(settings["request"], _TEXT_FIELDS)})


class Digests(NamedTuple):
    """What a record says of its item. An item that was refused has neither."""

    request: str | None  # Covers all that the item asks for.
    revision: str | None  # Covers what an edit must leave as it is, if it is to replace the item's result.


class JobIdentity:
    """A job's settings, sources and input, and the digests of its items. Files and saved voices count by content."""

    def __init__(self, job: Job, source: Source) -> None:
        self.job = job
        self.source = source
        self.settings = job_settings(job)
        self.sources = job_sources(job)
        self._defaults = job.engine.request
        self._reads_aloud = _reads_aloud(job)
        self._has_local_fields = _has_local_fields(job)
        self._find_voice = functools.lru_cache(VoiceFolder(job.engine.voices_dir).find)
        self.input_sha256 = self.digests(source.single).request if source.single else source.sha256

    def digests(self, item: Item) -> Digests:
        request = item.request
        if not isinstance(request, Request):
            return Digests(None, None)
        fields = self._fields(request)
        local = self._local_fields(request) if self._has_local_fields else {}
        digest = sha256(fields | local)
        if self._is_long(request):  # Its text may change, as long as it comes from the same place.
            places = _place(self.job.files.input), _place(request.text_file)
            return Digests(digest, sha256([_without(fields, _TEXT_FIELDS), *places]))
        return Digests(digest, sha256(fields) if local else digest)

    def is_long(self, item: Item) -> bool:
        """Whether the item is a long text to speak, whose takes are kept for the run after an edit."""
        return isinstance(item.request, Request) and self._is_long(item.request) and not self.source.is_pipe

    def segment_settings(self, item: Item) -> dict[str, Any] | None:
        """Those of the item's own fields that decide how a segment sounds. None if it cannot have segments."""
        if not self._reads_aloud or not isinstance(item.request, Request):
            return None
        return _without(self._fields(item.request), _TEXT_FIELDS)

    def default_folder(self, settings: dict[str, Any]) -> Path:
        """The folder that the same command finds again under these settings, even after a long text was edited."""
        stem = Path(self.source.path or "").stem[:60]
        by_content = Path("outputs", f"{stem}-{sha256([settings, self.input_sha256])[:10]}")
        if by_content.exists() or not self._reads_aloud:
            return by_content
        digest = sha256(settings)
        has_long_text = False
        for item in self.source.items:
            digest = sha256([digest, item.id, self.digests(item).revision])
            has_long_text = has_long_text or self.is_long(item)
        return Path("outputs", f"{stem}-{digest[:10]}") if has_long_text else by_content

    def text(self, request: Request) -> str:
        """The request's text, or that of its file."""
        if isinstance(request.text_file, str):
            with contextlib.suppress(RequestError):  # The request's own error will say what is wrong with the file.
                encoding = request.text_file_encoding or self._defaults.text_file_encoding
                return read_text_file(request.text_file, encoding if isinstance(encoding, str) else None)
        return request.text if isinstance(request.text, str) else ""

    def _is_long(self, request: Request) -> bool:
        if not self._reads_aloud:
            return False
        has_long_text = isinstance(request.text, str) and spoken_length(request.text) > LONGEST_UNSPLIT
        return has_long_text or isinstance(request.text_file, str)

    def _fields(self, request: Request) -> dict[str, Any]:
        fields = given_fields(request)
        if fields.keys().isdisjoint(VOICE_FIELDS):
            fields |= {"voice": self._defaults.voice, "ref_audio": self._defaults.ref_audio}
        fields.setdefault("audio", self._defaults.audio)
        fields["saved_voice"] = self._voice_digest(fields.get("voice"))
        fields = _without(with_files(fields, content_digest), ("id", "priority"))
        if self._has_local_fields:
            fields = _without(fields, _LOCAL_FIELDS)
        return {name: value for name, value in fields.items() if value is not None}

    def _local_fields(self, request: Request) -> dict[str, Any]:
        """Those lexicon entries, paragraph pauses and voices of tags that may affect this request's text."""
        lexicons = [request.lexicon, self._defaults.lexicon]
        pause = self._defaults.paragraph_pause_s if request.paragraph_pause_s is None else request.paragraph_pause_s
        has_tags = (request.markup or self._defaults.markup) == "tags"
        if not any(lexicons) and pause is None and not has_tags:
            return {}
        text = self.text(request)
        letters = _letters(text)
        fields: dict[str, Any] = {}
        for name, lexicon in zip(("lexicon", "default_lexicon"), lexicons, strict=True):
            if isinstance(lexicon, dict):
                lexicon = {word: spelling for word, spelling in lexicon.items() if _word_letters(word) in letters}
            if lexicon:
                fields[name] = lexicon
        if pause is not None and len(text.splitlines()) > 1:
            fields["paragraph_pause_s"] = pause
        if has_tags:
            fields["tag_voices"] = {name: self._voice_digest(name.strip()) for name in set(VOICE_TAG.findall(text))}
        return fields

    def _voice_digest(self, voice: object) -> str | None:
        path = self._find_voice(voice) if isinstance(voice, str) else None
        return content_digest(path, _voice_sha256) if path else None


def _reads_aloud(job: Job) -> bool:
    """Whether a request's text is what is spoken, and not a prompt."""
    return job.speaks and job.engine.talker is None


def _has_local_fields(job: Job) -> bool:
    """For a talker without an MTP head they count as any other field does."""
    return _reads_aloud(job) and "mtp_head" in job.engine.parts


def _without(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _place(name: object) -> str | None:
    """A file's path from the working folder, however it was spelled."""
    return os.path.relpath(user_path(name)) if isinstance(name, str) and name else None


def _letters(text: str) -> str:
    """A form in which a text holds each of its words, whatever case, markup or line breaks they were written with."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text).casefold())


_word_letters = functools.lru_cache(2**15)(_letters)


@functools.lru_cache(1024)
def _voice_sha256(path: Path, *version: int) -> str:
    """Hash the loaded voice and not the file's bytes, because safetensors writes metadata in any order."""
    voice = VoiceFolder(str(path.parent)).load(path.stem)
    source = voice.source.digest.hex() if isinstance(voice.source, Reference) else voice.source.tolist()
    return sha256([voice.text, source])
