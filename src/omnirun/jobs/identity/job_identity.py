"""Captures all that determines a job's output, to tell whether a stored result is still valid.

Batch sizes and devices are left out, so a job can resume with other ones.
"""

import contextlib
import functools
import glob
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from omnirun.audio.recordings import Reference
from omnirun.audio.voices import VoiceFolder
from omnirun.engine.startup.config import EngineConfig, naming_stage
from omnirun.errors import RequestError
from omnirun.jobs.digests import content_digest, sha256
from omnirun.jobs.identity.origin import Sources, changed_source
from omnirun.jobs.identity.own_code import code_digests
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.job import Job
from omnirun.jobs.store.stored import JOB, parse_object
from omnirun.models.loading.checkpoint import fingerprint
from omnirun.narrator.text.script import VOICE_TAG
from omnirun.request.request import VOICE_FIELDS, Request, given_fields, with_files
from omnirun.request.spoken_text import LONGEST_UNSPLIT, spoken_length
from omnirun.system.files import user_path
from omnirun.system.text_file import read_text_file

_DECISIVE_PARTS = ("sampler", "mtp_head", "hidden_exporter", "logits_processors")
_IDLE_KEYS = ("dims", "strict_generation")  # of the model's config; they change no output
_TEXT_FIELDS = ("text", "text_file")
# These change only the words or the pauses that they apply to. So they count for each item that they affect, and not
# for the whole job, unless a thinker is yet to write the text.
_LOCAL_FIELDS = ("lexicon", "paragraph_pause_s")


def job_settings(job: Job) -> dict[str, Any]:
    """The settings that job.json stores. A job resumes a folder only if they are equal."""
    request = given_fields(job.request)
    if _has_local_fields(job):
        request = _without(request, _LOCAL_FIELDS)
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
        "model": attrs.asdict(
            engine.model, filter=lambda key, value: key.name not in _IDLE_KEYS and value != key.default
        ),
        "checkpoint_files": fingerprint(engine.model),
    }


class ItemDigests:
    """Fills in an item's digests, in which files and saved voices count by content. `settings` are the job's."""

    def __init__(self, job: Job, settings: dict[str, Any]) -> None:
        self._defaults = job.engine.request
        self._reads_aloud = _reads_aloud(job)
        self._has_local_fields = _has_local_fields(job)
        self._input = job.files.input
        self._settings = sha256(settings | {"request": _without(settings["request"], _TEXT_FIELDS)})
        self._find_voice = functools.lru_cache(VoiceFolder(job.engine.voices_dir).find)

    def __call__(self, item: Item) -> Item:
        request = item.request
        if not isinstance(request, Request):
            return item
        fields = self._fields(request)
        if not self._reads_aloud:
            digest = sha256(fields)
            return attrs.evolve(item, sha256=digest, revision_sha256=digest)

        local = {}
        if self._has_local_fields:
            fields = _without(fields, _LOCAL_FIELDS)
            local = self._local_fields(request)
        settings = _without(fields, _TEXT_FIELDS)
        is_long = isinstance(request.text_file, str)
        if isinstance(request.text, str) and spoken_length(request.text) > LONGEST_UNSPLIT:
            is_long = True
        revision: object = fields
        if is_long:  # Its text may change, as long as it comes from the same place.
            revision = [settings, _place(self._input), _place(request.text_file)]
        return attrs.evolve(
            item,
            sha256=sha256(fields | local),
            revision_sha256=sha256(revision),
            settings_sha256=sha256([self._settings, settings]),
            is_long=is_long and self._input != "-",  # A pipe cannot be run again.
        )

    def _fields(self, request: Request) -> dict[str, Any]:
        fields = given_fields(request)
        if fields.keys().isdisjoint(VOICE_FIELDS):
            fields |= {"voice": self._defaults.voice, "ref_audio": self._defaults.ref_audio}
        fields.setdefault("audio", self._defaults.audio)
        fields["saved_voice"] = self._voice_digest(fields.get("voice"))
        fields = _without(with_files(fields, content_digest), ("id", "priority"))
        return {name: value for name, value in fields.items() if value is not None}

    def _local_fields(self, request: Request) -> dict[str, Any]:
        """Those lexicon entries, paragraph pauses and voices of tags that may affect this request's text."""
        lexicons = [request.lexicon, self._defaults.lexicon]
        pause = self._defaults.paragraph_pause_s if request.paragraph_pause_s is None else request.paragraph_pause_s
        has_tags = (request.markup or self._defaults.markup) == "tags"
        if not any(lexicons) and pause is None and not has_tags:
            return {}
        text = _text(request, self._defaults)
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


def with_same_sources(folder: Path, sources: Sources) -> Path:
    """A default folder, or one beside it if that holds the work of the same settings with other sources."""
    for path in folder, *sorted(folder.parent.glob(f"{glob.escape(folder.name)}-{'[0-9a-f]' * 6}")):
        if not path.exists():
            continue
        noted = parse_object((path / JOB).read_bytes()) if (path / JOB).is_file() else {}
        if changed_source(noted, sources) is None:
            return path
    return folder.with_name(f"{folder.name}-{sha256(sources)[:6]}") if folder.exists() else folder


def default_folder(
    name: str | os.PathLike[str], settings: dict[str, Any], input_sha256: str | None, items: Iterable[Item]
) -> Path:
    """The folder that the same command finds again, even after a long text was edited. `name` is the file it reads."""
    stem = Path(name).stem[:60]
    by_content = Path("outputs", f"{stem}-{sha256([settings, input_sha256])[:10]}")
    if by_content.exists():  # Version 0.1 named a long text's folder in this way too.
        return by_content
    digest = sha256(settings)
    has_long_text = False
    for item in items:
        digest = sha256([digest, item.id, item.revision_sha256])
        has_long_text = has_long_text or item.is_long
    return Path("outputs", f"{stem}-{digest[:10]}") if has_long_text else by_content


def _reads_aloud(job: Job) -> bool:
    """Whether a request's text is what is spoken, and not a prompt."""
    return job.speaks and job.engine.talker is None


def _has_local_fields(job: Job) -> bool:
    """For a talker without an MTP head they count as any other field does, since released folders have them so."""
    return _reads_aloud(job) and "mtp_head" in job.engine.parts


def _without(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _place(name: object) -> str | None:
    """A file's path from the working folder, however it was spelled."""
    return os.path.relpath(user_path(name)) if isinstance(name, str) and name else None


def _text(request: Request, defaults: Request) -> str:
    if isinstance(request.text_file, str):
        with contextlib.suppress(RequestError):  # The request's own error will say what is wrong with the file.
            encoding = request.text_file_encoding or defaults.text_file_encoding
            return read_text_file(request.text_file, encoding if isinstance(encoding, str) else None)
    return request.text if isinstance(request.text, str) else ""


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
