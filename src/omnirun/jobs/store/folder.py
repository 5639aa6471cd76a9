"""A job's result folder: which results can be resumed, which files must be kept, and which are dropped."""

import contextlib
import glob
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from omnirun.audio.audio_file import ENCODINGS
from omnirun.errors import ConfigError
from omnirun.jobs.digests import sha256
from omnirun.jobs.identity.job_identity import JobIdentity
from omnirun.jobs.identity.origin import Dtypes, changed_source
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.store import integrity, migration, saved_config
from omnirun.jobs.store.index import StoredResult
from omnirun.jobs.store.locked_folder import ResultsChangedError
from omnirun.jobs.store.store import JobStore
from omnirun.jobs.store.stored import (
    CHANGED,
    COMMITTING,
    JOB,
    METRICS,
    OUTDATED,
    OVERWRITE_HINT,
    RESULTS,
    SCORER_DIGESTS,
    SCRATCH,
    SHARD_RANGE,
    SUBTITLE_FORMATS,
    TAKES,
    Record,
    files_of,
    has_ended,
    is_shard,
    parse_object,
    parse_outdated,
    parse_records,
    record_line,
)
from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.system.files import user_path

logger = logging.getLogger(__name__)

_OWN_FILES = JOB, RESULTS, METRICS
_MEDIA_SUFFIXES = *(f".{name}" for name in ENCODINGS), ".safetensors"
_SUFFIXES = *_MEDIA_SUFFIXES, *(f".{name}" for name in SUBTITLE_FORMATS)


def resumable_folder(identity: JobIdentity) -> Path | None:
    """The result folder that the same command would find again, if the job has one."""
    if identity.job.files.output:
        return user_path(identity.job.files.output)
    if not identity.source.path:
        return None
    folder = identity.default_folder(identity.settings)
    if not folder.exists():
        folder = migration.older_default_folder(identity) or folder
    # A folder's name covers the settings alone. The work of the same settings with other sources lies beside it.
    for path in folder, *sorted(folder.parent.glob(f"{glob.escape(folder.name)}-{'[0-9a-f]' * 6}")):
        stored = parse_object((path / JOB).read_bytes()) if (path / JOB).is_file() else {}
        if path.exists() and changed_source(stored, identity.sources) is None:
            return path
    return folder.with_name(f"{folder.name}-{sha256(identity.sources)[:6]}") if folder.exists() else folder


class ResultFolder(JobStore):
    """A store that holds its results' files, each named by its item's id. It never replaces an intact result."""

    def __init__(self, path: Path, identity: JobIdentity) -> None:
        super().__init__(path, identity, JOB, RESULTS)
        self.num_capped = 0  # How many of the finished results reached their max_tokens.
        self.had_scores = False  # Whether `scan` found a record that scorers have seen.
        self._source = identity.source
        self._overwrites = identity.job.files.overwrite
        self._is_used = False  # Whether the folder held any file that a job might replace or delete.
        self._users_files: list[str] = []  # Those that a result will replace, and that a user may have made or edited.
        self._unrecorded: list[str] = []  # The job's own files, from a run that was killed before it recorded them.
        self._outdated: dict[str, list[str]] = {}  # Id of each edited item -> its files from before the edit.

    def scan(self) -> None:
        if not self._overwrites:
            try:
                self._find_finished_items()
            except ConfigError:
                self._protect_inputs()  # The error advises overwrite=true. If that would be refused too, say why.
                raise
        if self._source.is_pipe and self._is_used:
            self._source.read_ahead()
        self._protect_inputs()
        self.goes_on = self.resumes and bool(self.num_finished or self._outdated or self._has_takes())

    def begin(self, dtypes: Dtypes) -> None:
        self.rewrite(dtypes)
        self.locked.remove(METRICS)  # Any metrics in the folder describe an earlier run.
        saved_config.save(self.locked, self.identity.job.tree, SCRATCH)

    def rewrite(self, dtypes: Dtypes) -> None:
        """Write job.json, and drop all records and their files except those of finished items.

        An edited item loses only its record. Its files stay until the new ones are renamed over them.
        """
        folder = self.locked
        folder.check()
        # The folder was scanned before the model loaded, which can take minutes. Its files may have changed since.
        for name in _OWN_FILES:
            if folder.has(name) and not self._is_unchanged(name):
                raise ResultsChangedError(folder, name)
        for name in SCRATCH, TAKES:
            if folder.is_link(name) or not self.resumes:  # A link would lead the job's writes out of the folder.
                folder.remove_tree(name)
        folder.make_folder(SCRATCH)
        for name in folder.files_under(SCRATCH):
            if name.endswith(".partial"):
                folder.remove(name)

        self._set_aside_users_files()
        if self.resumes and (self._outdated or folder.has(OUTDATED)):
            folder.write_json(OUTDATED, self._outdated, SCRATCH)

        # Drop the old records first. Beside the new job.json they would pass for this job's results,
        # and no record may outlive the files that it names.
        had_job_file = self.job_file.exists
        with contextlib.ExitStack() as stack:
            old_lines: Iterable[bytes] = ()
            if folder.stat(RESULTS):
                old_lines = stack.enter_context(folder.open(RESULTS, "rb"))
            if folder.has(RESULTS) or self.num_finished:
                self._rewrite_records()
            self.job_file.write(dtypes, resumes=self.resumes)
            old_records = parse_records(old_lines, self.path, strict=False)
            for name in filter(self._is_unchanged, self._dropped_files(old_records, with_shards=had_job_file)):
                folder.remove(name)
        folder.remove(COMMITTING)
        if not self.resumes:
            self._outdated = {}
        # Create results.jsonl only now: without a job.json beside it, the next run would refuse it as a foreign file.
        if not folder.has(RESULTS):
            self._rewrite_records()

    def file_names(self, item: Item) -> dict[str, str]:
        names = {"audio": f"{item.id}.{self.footprint.audio_format(item)}", "tensors": f"{item.id}.safetensors"}
        if subtitles_format := self.footprint.subtitles_format(item):
            names["subtitles"] = f"{item.id}.{subtitles_format}"
        return names

    def has_older_files(self, item: Item) -> bool:
        return item.id in self._outdated

    def claim(self, result: Result, names: dict[str, str]) -> str | None:
        for name in filter(self.locked.has, names.values()):
            if source := self.footprint.read_as(self.locked.stat(name)):
                cause = f"the job reads as {source}"
            elif not self._may_replace(name):
                cause = "something else wrote"
            else:
                continue
            return f"this result would replace {name}, which {cause}. Move that file, or change the id."
        return None

    def superseded(self, item: Item) -> list[str]:
        return list(filter(self._may_replace, self._outdated.get(item.id, ())))

    def check_unchanged(self) -> None:
        changed = (name for record in self.records() for name in files_of(record) if not self._is_unchanged(name))
        if first := next(changed, None):
            others = set(changed) - {first}  # Many records name the same shard.
            raise ResultsChangedError(self.locked, first, others=len(others)) from None
        super().check_unchanged()

    def metrics(self) -> dict[str, Any]:
        """Those of the latest run. They are empty if that did not end, or if their file is damaged."""
        return parse_object(self.locked.read(METRICS)) if self.locked.stat(METRICS) else {}

    def end(self, metrics: dict[str, Any] | None) -> None:
        """Without `metrics`, those of an earlier run stay."""
        if metrics:
            self.locked.write_json(METRICS, metrics, SCRATCH)
            if metrics["errors"]:
                return
        with contextlib.suppress(OSError):
            self.locked.remove_tree(SCRATCH)
            self._remove_unrecorded_takes()
            self.locked.remove_if_empty(TAKES)

    def _open(self) -> None:
        if not self._overwrites and not self._source.is_pipe:
            migration.upgrade_folder(self.locked, self.identity)
        for name in self._replaceable():
            self.index.set_version(name, self.locked.version(name))
            self._is_used = True
        if self.locked.stat(OUTDATED):
            self._outdated = parse_outdated(self.locked.read(OUTDATED))

    def _close(self) -> None:
        self.locked.remove_if_empty(SCRATCH)

    def _find_finished_items(self) -> None:
        """Raises ConfigError if the job would replace anything but its own unfinished work."""
        if not self.job_file.exists:
            self._refuse_foreign(_OWN_FILES)
        self.resumes = not self._source.is_pipe and self.job_file.has_same_settings
        num_unwanted = self._index_records()
        for name in itertools.chain.from_iterable(self._outdated.values()):
            self.index.set_own(name)
        self._find_unrecorded_files()
        if not self.resumes and self._outdated:
            raise ConfigError(f"output '{self.path}' holds the results of another job. {OVERWRITE_HINT}")
        if not self.resumes and self._has_takes():
            raise ConfigError(f"output '{self.path}' holds part of another job's long text. {OVERWRITE_HINT}")
        if self._source.is_pipe:  # Its ids are not known yet, so the job might replace any audio or tensor file.
            self._refuse_foreign(name for name in self.locked.names() if name.endswith(_MEDIA_SUFFIXES))
            return
        if not self._is_used:
            return

        has_same_input = self.job_file.has_same_input
        for item in self._source.items:
            if not isinstance(item.request, Request):
                continue
            stored = self.index.result(item.id)
            if stored and stored.is_whole:
                self._compare(item, stored)
                num_unwanted -= 1
            elif stored or not has_same_input:
                self._refuse_foreign([*(item.id + suffix for suffix in _MEDIA_SUFFIXES), *self.footprint.outputs(item)])
            else:  # The job is unchanged, and its record may have been deleted in order to have it made again.
                present = filter(self.locked.has, self.footprint.outputs(item))
                self._users_files += [name for name in present if not self.index.is_own(name)]
        if num_unwanted:
            raise ConfigError(
                f"output '{self.path}' holds {num_unwanted} results that this input does not ask for. {OVERWRITE_HINT}"
            )

    def _index_records(self) -> int:
        """Returns how many ids have a whole result."""
        results = self.locked.stat(RESULTS)
        recorded_ns = results.st_mtime_ns if results else 0
        num_whole = 0
        for number, record in enumerate(self.records()):
            if not self.resumes and record["finish_reason"] != "error":
                edit = self.job_file.difference()
                raise ConfigError(f"output '{self.path}' holds the results of another job{edit}. {OVERWRITE_HINT}")
            if "quality" in record:
                self.had_scores = True
            is_whole = has_ended(record) and self._is_intact(record, recorded_ns)
            earlier = self._index_record(number, record, is_whole=is_whole)
            if is_whole and not (earlier and earlier.is_whole):
                num_whole += 1
            for name in files_of(record):
                self.index.set_own(name)
        return num_whole

    def _find_unrecorded_files(self) -> None:
        versions = parse_object(self.locked.read(COMMITTING)) if self.locked.stat(COMMITTING) else {}
        for name, version in versions.items():
            if version and version == self.index.version(name) and not self.index.is_own(name):
                self._unrecorded.append(name)
                self.index.set_own(name)

    def _is_intact(self, record: Record, recorded_ns: int) -> bool:
        """Whether a record's files are as the job wrote them. Notes those that someone may have changed on purpose."""
        spoiled = integrity.spoiled_files(self.path, record, recorded_ns)
        for name in filter(self.locked.stat, spoiled):
            if not is_shard(name) and integrity.is_well_formed(self.path / name):
                self._users_files.append(name)
        return not spoiled

    def _compare(self, item: Item, stored: StoredResult) -> None:
        """Mark an item as finished or as edited, by its record's digests. Raises ConfigError for any other change."""
        digests = self.identity.digests(item)
        if stored.request_sha256 == digests.request:
            self._outdated.pop(item.id, None)
            self.index.set_result(item.id, stored._replace(position=item.index, metadata=item.metadata or None))
            self.num_finished += 1
            self.num_capped += stored.is_capped
            return
        text_file = item.request.text_file if isinstance(item.request, Request) else None
        has_lost_text = isinstance(text_file, str) and not user_path(text_file).is_file()
        own_files = [name for name in stored.files if name.endswith(_SUFFIXES)]
        if stored.revision_sha256 == digests.revision and not has_lost_text:
            self._outdated[item.id] = own_files
            return
        place = f" ({item.place})" if item.place else ""
        remedy = "its file" if own_files else f"its line in {RESULTS}"
        raise ConfigError(
            f"output '{self.path}' has a result for id {item.id!r}{place}, whose request, text file or reference "
            f"audio has since changed. To redo that one alone, delete {remedy}. {OVERWRITE_HINT}"
        )

    def _refuse_foreign(self, names: Iterable[str]) -> None:
        for name in filter(self.locked.has, names):
            if not self.index.is_own(name):
                raise ConfigError(
                    f"output '{self.path}' already has a file {name}, which you could move. {OVERWRITE_HINT}"
                )

    def _protect_inputs(self) -> None:
        """Raise ConfigError if the job would replace or delete a file that it reads."""
        if not self._is_used:
            return
        items = self._source.items if self._source.can_reread else ()
        footprint = self.footprint
        footprint.add(items)
        if not any(footprint.read_as(self.locked.stat(name)) for name in self._replaceable()):
            return
        dropped = self._dropped_files(self.records(strict=False), with_shards=self.job_file.exists)
        outputs = (name for item in items if not self.is_finished(item) for name in footprint.outputs(item))
        for name in itertools.chain(_OWN_FILES, self._hidden_files(), dropped, outputs, *self._outdated.values()):
            if source := footprint.read_as(self.locked.stat(name)):
                raise ConfigError(
                    f"this job reads {source}, and would replace or delete it as {name} in output '{self.path}'. "
                    "Choose another folder, or move that file."
                )

    def _rewrite_records(self) -> None:
        """Rewrite results.jsonl with one record for each finished item, with its index and metadata in this input."""
        num_kept = 0
        num_corrected = 0
        with self.locked.replacing(RESULTS, SCRATCH) as file:
            for number, record in enumerate(self.records(strict=False)):
                stored = self._finished(record["id"])
                if stored is None or stored.number != number or not all(map(self.locked.stat, stored.files)):
                    continue
                if record.get("metadata") != stored.metadata:
                    num_corrected += 1
                    record.pop(SCORER_DIGESTS, None)  # A scorer may have read the metadata, so it must run again.
                if stored.metadata:
                    record["metadata"] = stored.metadata
                else:
                    record.pop("metadata", None)
                file.write(record_line(record | {"index": stored.position}))
                num_kept += 1
            if num_kept < self.num_finished:
                raise ResultsChangedError(self.locked, f"{self.num_finished - num_kept} of its results")
        if num_corrected:
            logger.info("Updated the metadata of %d finished results from the input.", num_corrected)

    def _dropped_files(self, records: Iterable[Record], *, with_shards: bool) -> Iterator[str]:
        """The names of the job's files that no record will name after `rewrite`, apart from an edited item's."""
        yield from self._unrecorded
        needed_shards = set()
        for record in records:
            if self.resumes and record["id"] in self._outdated:
                continue
            if self._finished(record["id"]) is None:
                yield from (name for name in files_of(record) if name.endswith(_SUFFIXES))
            elif SHARD_RANGE in record:
                needed_shards.add(record["tensors"])
        if not self.resumes:
            yield from itertools.chain.from_iterable(self._outdated.values())
        if with_shards:
            yield from [name for name in self.locked.names() if is_shard(name) and name not in needed_shards]

    def _set_aside_users_files(self) -> None:
        for name in filter(self.locked.has, self._users_files):
            self.locked.make_folder(CHANGED)
            kept = f"{CHANGED}/{os.urandom(4).hex()}-{name}"
            self.locked.rename(name, kept)
            logger.warning("%s is not as the job wrote it, and is kept as %s", name, self.path / kept)

    def _finished(self, item_id: str) -> StoredResult | None:
        stored = self.index.result(item_id)
        return stored if stored and stored.position is not None else None

    def _replaceable(self) -> Iterator[str]:
        """The names of the existing files that a job might replace or delete."""
        for name in self.locked.names():
            if name in _OWN_FILES or name.endswith(_SUFFIXES) or is_shard(name):
                yield name
        yield from self._hidden_files()

    def _is_unchanged(self, name: str) -> bool:
        return self.locked.version(name) == self.index.version(name)

    def _may_replace(self, name: str) -> bool:
        """Whether an existing file is one that the job was allowed to replace when it began."""
        was_checked = self._overwrites or not self._source.is_pipe  # Which subtitles a pipe writes was not known then.
        return was_checked and self._is_unchanged(name)
