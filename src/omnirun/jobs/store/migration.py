"""Upgrades the stores that earlier releases wrote. No other module knows their formats.

Release 0.1 wrote format version 1. The next release wrote it too, or version 2 if the folder had shards. Both:

- knew a checkpoint's large files by their size and time;
- ignored the request fields that a model cannot use;
- noted no checksums, sources, dtypes or number of items.

A store is upgraded only by the job that it belongs to. Each step replaces a file atomically and can be repeated, and
the job file is written after all that it vouches for. So the next run finishes an upgrade that was killed.
"""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from safetensors import SafetensorError

from omnirun.jobs.digests import sha256
from omnirun.jobs.disk_map import DiskMap
from omnirun.jobs.identity.job_identity import JobIdentity, as_stored, job_settings, takes_digest
from omnirun.jobs.identity.origin import dtypes_in
from omnirun.jobs.store import integrity, saved_config, segments_v1
from omnirun.jobs.store.job_file import IGNORES_FIELDS, TAKES_DIGEST, describe
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import (
    CHECKSUMS,
    FILE_FIELDS,
    FORMAT_VERSION,
    JOB,
    METRICS,
    RESULTS,
    SCRATCH,
    SHARD_RANGE,
    TAKES,
    Record,
    files_of,
    has_ended,
    parse_job,
    parse_object,
    parse_records,
    record_line,
    takes_folder,
)
from omnirun.jobs.store.takes import CHECKSUM, LINES, SUFFIX, pack_with_checksum, takes_prefix
from omnirun.narrator.text.script import Line
from omnirun.narrator.timeline import without_pause
from omnirun.request.request import Request
from omnirun.request.result import Result, TimedSegment, unpack

logger = logging.getLogger(__name__)

_MAX_HASHED_BYTES = 64 << 20
_PARAGRAPH_PAUSE_S = 0.6  # Release 0.1 had no other.
# Two kinds of takes lay in the scratch folder: the numbered segments of release 0.1, and the next release's takes of a
# talker without an MTP head, whose names covered no settings.
_NO_SETTINGS = f"{sha256(None)[:16]}-"
_SCRATCH_TAKE = re.compile(rf"(\d+|{_NO_SETTINGS}.+){re.escape(SUFFIX)}")


def read_as_current(
    folder: Path, job: dict[str, Any], records: list[Record], fields: Sequence[str]
) -> tuple[dict[str, Any], list[Record]]:
    """An older folder's job.json and records, upgraded in memory for a reader of the files of these `fields`."""
    # The releases read an unfinished folder without complaint, and what they stored must keep opening.
    return job | {"opens_unfinished": True}, [_with_checksums(folder, record, fields) for record in records]


def older_default_folder(identity: JobIdentity) -> Path | None:
    """The folder that a release gave this job, if that has another name than today's and exists."""
    settings = _released_settings(identity)
    if settings == identity.settings:
        return None
    folder = identity.default_folder(settings)
    return folder if folder.exists() else None


def upgrade_folder(folder: LockedFolder, identity: JobIdentity) -> None:
    """Upgrade a result folder, if it is an older one with this job's settings."""
    stored = parse_job(folder.read(JOB)) if folder.stat(JOB) else None
    if stored is None:
        return
    if stored["format_version"] < FORMAT_VERSION:
        stored = _upgrade_results(folder, identity, stored) or stored
    # These are found by their items, and a run with a mistake in its input must not leave them behind for good.
    is_this_job = stored["format_version"] == FORMAT_VERSION and stored.get("settings") == as_stored(identity.settings)
    if is_this_job and any(_SCRATCH_TAKE.fullmatch(os.path.basename(name)) for name in folder.files_under(SCRATCH)):
        _adopt_scratch_takes(folder, identity, stored[TAKES_DIGEST])


def upgrade_output_file(folder: LockedFolder, job_name: str, identity: JobIdentity) -> None:
    """Upgrade the hidden folder of an `output_file`. A release kept only takes there, and no job file."""
    if folder.has(job_name) or not folder.has(TAKES):
        return
    _make_scratch(folder)
    _add_checksums_to_takes(folder)
    takes_sha256 = takes_digest(_released_settings(identity))
    [item] = identity.source.items
    prefix = takes_prefix(identity, takes_sha256, item)
    if prefix and any(name.startswith(prefix) for name in folder.files_under(TAKES)):
        folder.write_json(job_name, describe(identity) | {TAKES_DIGEST: takes_sha256, IGNORES_FIELDS: True}, SCRATCH)


def _upgrade_results(folder: LockedFolder, identity: JobIdentity, stored: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the new job.json, or None if the folder is another job's."""
    settings = _released_settings(identity)
    stored_settings = stored.get("settings")
    # A folder without a saved config is from release 0.1, which did not note the user's code either.
    if isinstance(stored_settings, dict) and "own_code" in settings and not folder.has(saved_config.NAME):
        stored_settings = {"own_code": settings["own_code"]} | stored_settings
    if stored_settings != as_stored(settings):
        return None
    has_same_input = stored.get("input_sha256") == identity.input_sha256
    if not has_same_input and _has_only_other_results(folder, identity):
        return None

    logger.info("Upgrading %s, which an earlier release wrote.", folder.path)
    _make_scratch(folder)
    _add_checksums_to_takes(folder)
    if folder.stat(RESULTS):
        with folder.open(RESULTS, "rb") as old, folder.replacing(RESULTS, SCRATCH) as new:
            for record in parse_records(old, folder.path):
                new.write(record_line(_with_checksums(folder.path, record, FILE_FIELDS)))
    metrics = parse_object(folder.read(METRICS)) if folder.stat(METRICS) else {}
    job = describe(identity) | dtypes_in(metrics) | {TAKES_DIGEST: takes_digest(settings), IGNORES_FIELDS: True}
    if not has_same_input:
        job |= {"input_sha256": stored.get("input_sha256"), "items": None}
    job |= {key: stored[key] for key in ("sources", *dtypes_in(stored)) if key in stored}
    folder.write_json(JOB, job, SCRATCH)
    return job


def _has_only_other_results(folder: LockedFolder, identity: JobIdentity) -> bool:
    """Whether the folder has results, and none is for an item of this input, even an edited one."""
    if not folder.stat(RESULTS):
        return False
    recorded = DiskMap()
    has_results = False
    with folder.open(RESULTS, "rb") as file:
        for record in parse_records(file, folder.path):
            if has_ended(record) and all(map(folder.has, files_of(record))):
                recorded[record["id"]] = [record.get("request_sha256"), record.get("revision_sha256")]
                has_results = True
    for item in identity.source.items:
        digests = recorded.get(item.id)
        if digests and any(digest and digest in digests for digest in identity.digests(item)):
            return False
    return has_results


def _released_settings(identity: JobIdentity) -> dict[str, Any]:
    """The job's settings as the releases computed them."""

    def version(file: Path) -> object:
        status = file.stat()
        if status.st_size > _MAX_HASHED_BYTES:
            return status.st_size, status.st_mtime_ns
        return hashlib.sha256(file.read_bytes()).hexdigest()

    return job_settings(identity.job, version)


def _make_scratch(folder: LockedFolder) -> None:
    if folder.is_link(SCRATCH):  # It would lead the writes out of the folder.
        folder.remove(SCRATCH)
    folder.make_folder(SCRATCH)


def _with_checksums(folder: Path, record: Record, fields: Sequence[str]) -> Record:
    """A file is taken to be as the job wrote it if it is well formed. Any other gets no checksum, and so is spoiled."""
    checksums = dict(record.get(CHECKSUMS, {}))
    for field in fields:
        if field in record and field not in checksums:
            offsets = record.get(SHARD_RANGE) if field == "tensors" else None
            if checksum := _checksum(folder / os.path.basename(record[field]), offsets):
                checksums[field] = checksum
    return record | {CHECKSUMS: checksums} if checksums else record


def _checksum(path: Path, offsets: list[int] | None) -> integrity.Checksum | None:
    try:
        with path.open("rb") as file:
            if offsets is None:
                return integrity.file_checksum(file) if integrity.is_well_formed(path) else None
            start, end = offsets
            file.seek(start)
            content = file.read(end - start)
    except FileNotFoundError:
        return None
    return integrity.range_checksum(content) if len(content) == end - start else None


def _add_checksums_to_takes(folder: LockedFolder) -> None:
    for name in [*folder.files_under(SCRATCH), *folder.files_under(TAKES)]:
        speech = _read_take(folder, name) if name.endswith(SUFFIX) else None
        if speech and CHECKSUM not in speech.tensors:
            _write_take(folder, name, speech)


def _adopt_scratch_takes(folder: LockedFolder, identity: JobIdentity, takes_sha256: str) -> None:
    """Give each item's takes in the scratch folder the names that they have today."""
    for item in identity.source.items:
        digest = identity.digests(item).request
        numbered = f"{SCRATCH}/{hashlib.sha256(ascii(('0.1.0', item.id, digest)).encode()).hexdigest()[:32]}"
        unsettled = f"{SCRATCH}/{takes_folder(item.id)}"
        if not folder.has(numbered) and not folder.has(unsettled):
            continue
        prefix = takes_prefix(identity, takes_sha256, item)
        if prefix is None or not isinstance(item.request, Request):
            continue
        for parent in reversed(Path(prefix).parents):
            folder.make_folder(str(parent))
        for name in list(folder.files_under(unsettled)):
            if name.startswith(f"{unsettled}/{_NO_SETTINGS}"):
                folder.rename(name, prefix + name.removeprefix(f"{unsettled}/{_NO_SETTINGS}"))
        if folder.has(numbered):
            lines = _first_release_lines(identity, item.request)
            folder.write_json(prefix + LINES, {"request_sha256": digest, "lines": lines}, SCRATCH)
            for number, line in enumerate(lines):
                if segment := _read_take(folder, f"{numbered}/{number}{SUFFIX}"):
                    _write_take(folder, f"{prefix}{number}{SUFFIX}", _as_take(segment, line))
            folder.remove_tree(numbered)


def _first_release_lines(identity: JobIdentity, request: Request) -> list[Line]:
    """A text as release 0.1 cut it. Cut anywhere else, it would skip or repeat words after its stored segments."""
    split = request.split or identity.job.request.split
    lines: list[Line] = []
    repeats: Counter[str] = Counter()
    for text, opens_paragraph in segments_v1.split(identity.text(request), pack=split != "sentence"):
        pause_s = _PARAGRAPH_PAUSE_S if opens_paragraph and lines else 0
        lines.append(Line(text, pause_s, None, repeats[text]))
        repeats[text] += 1
    return lines


def _as_take(segment: Result, line: Line) -> Result:
    """Release 0.1 stored a segment with its pause, and without its text."""
    assert segment.sample_rate
    speech = without_pause(segment, round(line.pause_s * segment.sample_rate))
    assert speech.audio is not None
    tensors = {name: tensor for name, tensor in speech.tensors.items() if name != CHECKSUM}
    timed = TimedSegment(text=line.text, start_s=0, end_s=len(speech.audio) / segment.sample_rate)
    return attrs.evolve(speech, tensors=tensors, segments=[timed])


def _read_take(folder: LockedFolder, name: str) -> Result | None:
    """A take that is missing or damaged is spoken again."""
    try:
        return unpack(folder.read(name))
    except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError):
        return None


def _write_take(folder: LockedFolder, name: str, speech: Result) -> None:
    with folder.replacing(name, SCRATCH) as file:
        file.write(pack_with_checksum(speech))
