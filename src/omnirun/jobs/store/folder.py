"""A job's result folder: which results can be resumed, which files must be kept, and which are dropped."""

import contextlib
import functools
import itertools
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from omnirun.audio.audio_file import ENCODINGS
from omnirun.errors import ConfigError, RequestError
from omnirun.jobs.disk_map import DiskMap
from omnirun.jobs.identity.footprint import Footprint
from omnirun.jobs.identity.origin import Dtypes, Sources
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.store import integrity
from omnirun.jobs.store.job_file import JobFile
from omnirun.jobs.store.journal import ResultsChangedError
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import (
    CHANGED,
    JOB,
    METRICS,
    OUTDATED,
    OVERWRITE_HINT,
    RESULTS,
    RETRY_SEED,
    SCORER_DIGESTS,
    SCRATCH,
    SHARD_RANGE,
    SUBTITLE_FORMATS,
    TAKES,
    Record,
    files_of,
    is_shard,
    parse_outdated,
    parse_records,
    record_line,
    spoiled_files,
    takes_folder,
)
from omnirun.request.request import Request
from omnirun.system.files import user_path

logger = logging.getLogger(__name__)

_OWN_FILES = JOB, RESULTS, METRICS
_MEDIA_SUFFIXES = *(f".{name}" for name in ENCODINGS), ".safetensors"
_SUFFIXES = *_MEDIA_SUFFIXES, *(f".{name}" for name in SUBTITLE_FORMATS)


class ResultFolder:
    """Decides what a job may reuse or replace in its output folder, and prepares the folder for the run.

    Entering locks the folder. `scan` and `protect_inputs` only read it, and `begin` is the first method to change it.
    """

    def __init__(
        self,
        path: Path,
        settings: dict[str, Any],
        input_sha256: str | None,
        sources: Sources | None = None,
        num_items: int | None = None,
    ) -> None:
        self.path = path
        self.locked = LockedFolder(path)
        self.num_finished = 0
        self.num_capped = 0  # How many of the finished results reached their max_tokens.
        self.had_scores = False  # Whether `scan` found a record that scorers have seen.
        self.is_used = False  # Whether the folder held any file that a job might replace or delete.
        self.initial_versions = DiskMap()  # Name of each such file -> its version when the lock was taken.
        self._read_job_file = functools.partial(JobFile, self.locked, settings, input_sha256, sources or {}, num_items)
        self._retry_seeds = DiskMap()  # Id of each item that needs another seed -> its request's digest, and that seed.
        self._edited_files: list[str] = []  # Result files that have changed and still open, as after a user's edit.
        self._finished = DiskMap()  # Id of each item that an earlier run completed -> its index in this input.
        self._metadata = DiskMap()  # Id of each of those items -> its metadata in this input, if it has any.
        self.outdated: dict[str, list[str]] = {}  # Id of each edited item -> its files from before the edit.
        self._resumes = False
        self._is_scanned_pipe = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.locked)
            for name in self._replaceable():
                self.initial_versions[name] = self.locked.version(name)
                self.is_used = True
            self.job_file = self._read_job_file()
            if self.locked.stat(OUTDATED):
                self.outdated = parse_outdated(self.locked.read(OUTDATED))
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._closing:
            self.locked.check()
            self.locked.remove_if_empty(SCRATCH)

    def scan(self, items: Iterable[Item] | None, footprint: Footprint) -> None:
        """Find the items that an earlier run finished, and raise ConfigError if the job would replace anything else.

        `items` is None for a pipe, which cannot be resumed.
        """
        if not self.job_file.exists:
            self._refuse_any(_OWN_FILES)
        self._resumes = items is not None and self.job_file.has_same_settings
        has_same_input = self.job_file.has_same_input
        results = self.locked.stat(RESULTS)
        digests = DiskMap()  # Id of each complete record -> the arguments of `_compare`.
        failed_ids = DiskMap()
        recorded_files = DiskMap()
        num_complete = 0
        for record in self.records():
            if not self._resumes and record["finish_reason"] != "error":
                edit = self.job_file.difference()
                raise ConfigError(f"output '{self.path}' holds the results of another job{edit}. {OVERWRITE_HINT}")
            if "quality" in record:
                self.had_scores = True
            if RETRY_SEED in record and self._resumes:
                self._retry_seeds[record["id"]] = [record.get("request_sha256"), record[RETRY_SEED]]
            if _has_ended(record) and results and self._is_intact(record, results.st_mtime_ns):
                if digests.get(record["id"]) is None:
                    num_complete += 1
                is_capped = record["finish_reason"] == "length" and bool(record.get("token_ids"))
                digest = record.get("request_sha256", "")
                digests[record["id"]] = [digest, record.get("revision_sha256", digest), files_of(record), is_capped]
            else:
                failed_ids[record["id"]] = True
            for name in files_of(record):
                recorded_files[name] = True
        for name in itertools.chain.from_iterable(self.outdated.values()):
            recorded_files[name] = True
        if not self._resumes and self.outdated:
            raise ConfigError(f"output '{self.path}' holds the results of another job. {OVERWRITE_HINT}")
        if not self._resumes and self._has_segments():
            raise ConfigError(f"output '{self.path}' holds part of another job's long text. {OVERWRITE_HINT}")

        num_asked_for = 0
        if items is None:
            # A pipe's ids are not known yet, so the job might replace any audio or tensor file.
            self._is_scanned_pipe = True
            names = (name for name in self.locked.names() if name.endswith(_MEDIA_SUFFIXES))
            self._refuse_any(name for name in names if not recorded_files.get(name))
        elif self.is_used:
            for item in items:
                if isinstance(item.request, RequestError):
                    continue
                if recorded := digests.get(item.id):
                    self._compare(item, *recorded)
                    num_asked_for += 1
                    continue
                if has_same_input and not failed_ids.get(item.id):
                    # Any file with this id is the job's own, from a run that was killed before it wrote the record.
                    continue
                possible = [*(item.id + suffix for suffix in _MEDIA_SUFFIXES), *footprint.outputs(item)]
                self._refuse_any(name for name in possible if not recorded_files.get(name))
        gone = num_complete - num_asked_for
        if gone:
            raise ConfigError(
                f"output '{self.path}' holds {gone} results that this input does not ask for. {OVERWRITE_HINT}"
            )

    def protect_inputs(self, footprint: Footprint, items: Iterable[Item]) -> None:
        """Raise ConfigError if the job would replace or delete a file that it reads. `items` is iterated twice."""
        if not self.is_used:
            return
        footprint.add(items)
        if not any(footprint.read_as(self.locked.stat(name)) for name in self._replaceable()):
            return
        dropped = self._dropped_files(self.records(strict=False))
        outputs = (name for item in items if not self.is_finished(item) for name in footprint.outputs(item))
        for name in itertools.chain(_OWN_FILES, self._hidden_files(), dropped, outputs, *self.outdated.values()):
            if source := footprint.read_as(self.locked.stat(name)):
                raise ConfigError(
                    f"this job reads {source}, and would replace or delete it as {name} in output '{self.path}'. "
                    "Choose another folder, or move that file."
                )

    @property
    def has_metrics(self) -> bool:
        status = self.locked.stat(METRICS)
        return status is not None and status.st_size > 0  # Version 0.1 did not sync files, so it may be empty.

    @property
    def goes_on(self) -> bool:
        """Whether this job builds on results or segments that an earlier run has stored."""
        return self._resumes and bool(self.num_finished or self.outdated or self._has_segments())

    @property
    def kept_dtypes(self) -> Dtypes:
        """The dtypes of the work that this job goes on from, if there is any."""
        return self.job_file.dtypes if self.goes_on else {}

    def retry_seed(self, item: Item) -> int | None:
        """The seed that an earlier run, in which this very request failed, has left for this one."""
        digest, seed = self._retry_seeds.get(item.id) or (None, None)
        return seed if digest == item.sha256 else None

    def is_finished(self, item: Item) -> bool:
        return bool(self.num_finished) and self._finished.get(item.id) == item.index

    def may_replace(self, name: str) -> bool:
        """Whether an existing file is one that the job was allowed to replace when it began."""
        # Which subtitles a pipe's items would write was not known then.
        return not self._is_scanned_pipe and self.locked.version(name) == self.initial_versions.get(name)

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        if self.locked.stat(RESULTS):
            with self.locked.open(RESULTS, "rb") as file:
                yield from parse_records(file, self.path, strict=strict)

    def begin(self, *, sharded: bool = False) -> None:
        """Prepare for a run: write job.json, and drop all records and their files except those of finished items.

        An edited item loses only its record. Its files stay until the new ones are renamed over them.
        If the process is killed at any point in here, the same command can still resume.
        """
        folder = self.locked
        folder.check()
        # The folder was scanned before the model loaded, which can take minutes. Its files may have changed since.
        for name in _OWN_FILES:
            if folder.has(name) and folder.version(name) != self.initial_versions.get(name):
                raise ResultsChangedError(folder, name)
        for name in SCRATCH, TAKES:
            status = folder.stat(name, follow_symlinks=False)
            is_link = status and stat.S_ISLNK(status.st_mode)  # It would lead the job's writes out of the folder.
            if is_link or not self._resumes:
                folder.remove_tree(name)
        folder.make_folder(SCRATCH)
        for name in folder.files_under(SCRATCH):
            if name.endswith(".partial"):
                folder.remove(name)

        self._set_aside_edited_files()
        if self._resumes and (self.outdated or folder.has(OUTDATED)):
            folder.write_json(OUTDATED, self.outdated, SCRATCH)
            folder.sync(SCRATCH)

        # Drop the old records first. Beside the new job.json they would pass for this job's results,
        # and no record may outlive the files that it names.
        with contextlib.ExitStack() as stack:
            old_lines: Iterable[bytes] = ()
            if folder.stat(RESULTS):
                old_lines = stack.enter_context(folder.open(RESULTS, "rb"))
            if folder.has(RESULTS) or self.num_finished:
                self._rewrite_records()
            may_hold_shards = sharded or (self.job_file.was_sharded and self.num_finished > 0)
            self.job_file.write(resumes=self._resumes, sharded=may_hold_shards)
            for name in self._dropped_files(parse_records(old_lines, self.path, strict=False)):
                if folder.version(name) == self.initial_versions.get(name):
                    folder.remove(name)
        if not self._resumes:
            self.outdated = {}
        # Create results.jsonl only now: without a job.json beside it, the next run would refuse it as a foreign file.
        if not folder.has(RESULTS):
            self._rewrite_records()

    def end(self) -> None:
        """Once every item has finished, remove the scratch folder, and the takes of items that the input has lost."""
        with contextlib.suppress(OSError):
            self.locked.remove_tree(SCRATCH)
            unwanted = {os.path.dirname(name) for name in self.locked.files_under(TAKES)} - {TAKES}
            if unwanted:
                unwanted.difference_update(f"{TAKES}/{takes_folder(record['id'])}" for record in self.records())
            for name in unwanted:
                self.locked.remove_tree(name)
            self.locked.remove_if_empty(TAKES)

    def _rewrite_records(self) -> None:
        """Rewrite results.jsonl with one record for each finished item, with its index and metadata in this input."""
        kept = DiskMap()
        num_kept = 0
        num_corrected = 0
        with self.locked.replacing(RESULTS, SCRATCH) as file:
            for record in self.records(strict=False):
                index = self._finished.get(record["id"])
                has_files = all(map(self.locked.stat, files_of(record)))
                if index is not None and has_files and _has_ended(record) and not kept.get(record["id"]):
                    metadata = self._metadata.get(record["id"])
                    if record.get("metadata") != metadata:
                        num_corrected += 1
                        record.pop(SCORER_DIGESTS, None)  # A scorer may have read the metadata, so it must run again.
                    if metadata:
                        record["metadata"] = metadata
                    else:
                        record.pop("metadata", None)
                    file.write(record_line(record | {"index": index}))
                    kept[record["id"]] = True
                    num_kept += 1
            if num_kept < self.num_finished:
                raise ResultsChangedError(self.locked, f"{self.num_finished - num_kept} of its results")
        if num_corrected:
            logger.info("Updated the metadata of %d finished results from the input.", num_corrected)

    def _replaceable(self) -> Iterator[str]:
        """The names of the existing files that a job might replace or delete."""
        for name in self.locked.names():
            if name in _OWN_FILES or name.endswith(_SUFFIXES) or is_shard(name):
                yield name
        yield from self._hidden_files()

    def _hidden_files(self) -> Iterator[str]:
        return itertools.chain(self.locked.files_under(SCRATCH), self.locked.files_under(TAKES))

    def _has_segments(self) -> bool:
        """Only the segments of long texts are kept in subfolders of the hidden folders."""
        return any(os.path.dirname(name) not in (SCRATCH, TAKES) for name in self._hidden_files())

    def _dropped_files(self, records: Iterable[Record]) -> Iterator[str]:
        """The names of the files that belong to records which `begin` drops, and of shards that no other needs."""
        needed_shards = set()
        for record in records:
            if self._resumes and record["id"] in self.outdated:
                continue
            if self._finished.get(record["id"]) is None:
                yield from (name for name in files_of(record) if name.endswith(_SUFFIXES))
            elif SHARD_RANGE in record:
                needed_shards.add(record["tensors"])
        if not self._resumes:
            yield from itertools.chain.from_iterable(self.outdated.values())
        if self.job_file.was_sharded:
            yield from [name for name in self.locked.names() if is_shard(name) and name not in needed_shards]

    def _compare(self, item: Item, digest: str, revision: str, names: list[str], is_capped: bool) -> None:
        """Mark an item as finished or as edited, by its record's digests. Raises ConfigError for any other change."""
        if digest != item.sha256:
            text_file = item.request.text_file if isinstance(item.request, Request) else None
            has_lost_text = isinstance(text_file, str) and not user_path(text_file).is_file()
            if revision == item.revision_sha256 and not has_lost_text:
                self.outdated[item.id] = [name for name in names if name.endswith(_SUFFIXES)]
                return
            place = f" ({item.place})" if item.place else ""
            remedy = f"its line in {RESULTS}" if self.job_file.was_sharded else "its file (or else its line)"
            raise ConfigError(
                f"output '{self.path}' has a result for id {item.id!r}{place}, whose request, text file or reference "
                f"audio has since changed. To redo that one alone, delete {remedy}. {OVERWRITE_HINT}"
            )
        self.outdated.pop(item.id, None)
        self._finished[item.id] = item.index
        if item.metadata:
            self._metadata[item.id] = item.metadata
        self.num_finished += 1
        self.num_capped += is_capped

    def _is_intact(self, record: Record, recorded_ns: int) -> bool:
        """Whether a record's files are as the job wrote them. Notes those that someone may have changed on purpose."""
        spoiled = spoiled_files(self.path, record, recorded_ns)
        for name in filter(self.locked.stat, spoiled):
            if not is_shard(name) and integrity.is_well_formed(self.path / name):
                self._edited_files.append(name)
        return not spoiled

    def _set_aside_edited_files(self) -> None:
        for name in filter(self.locked.has, self._edited_files):
            self.locked.make_folder(CHANGED)
            kept = f"{CHANGED}/{os.urandom(4).hex()}-{name}"
            self.locked.rename(name, kept)
            logger.warning("%s has changed since the job wrote it, and is kept as %s", name, self.path / kept)

    def _refuse_any(self, names: Iterable[str]) -> None:
        for name in names:
            if self.locked.has(name):
                raise ConfigError(
                    f"output '{self.path}' already has a file {name}, which you could move. {OVERWRITE_HINT}"
                )


def _has_ended(record: Record) -> bool:
    return record["finish_reason"] in ("stop", "length")
