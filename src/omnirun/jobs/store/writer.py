"""Writes a running job's results to its store."""

import os
from pathlib import Path
from typing import Self

import attrs
import safetensors.torch

from omnirun.audio.audio_file import write_audio
from omnirun.audio.subtitles import subtitles
from omnirun.engine.step.speech_output import FLAWS
from omnirun.jobs.digests import sha256
from omnirun.jobs.identity.job_identity import Digests
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.store import integrity
from omnirun.jobs.store.index import Index
from omnirun.jobs.store.journal import Entry, Journal
from omnirun.jobs.store.locked_folder import LockedFolder, ResultsChangedError
from omnirun.jobs.store.store import JobStore
from omnirun.jobs.store.stored import (
    CHECKSUMS,
    ENDED,
    RETRY_SEED,
    SCRATCH,
    SHARD_RANGE,
    Record,
    new_shard_name,
    record_line,
)
from omnirun.jobs.store.takes import Takes, takes_prefix
from omnirun.request.result import Result
from omnirun.system import files


@attrs.frozen
class Task:
    """An item, from its start until its result is written."""

    item: Item
    digests: Digests  # As they were at its start.
    takes: Takes
    seed: int | None  # The seed that an earlier run has left for it, in place of its own.


class ResultWriter:
    """Writes each item's audio, subtitles, tensors and record, to a store that has begun a run.

    Leaving, for whatever reason, puts every result that was added on the disk, and then raises OSError if the store is
    not as the job wrote it.
    """

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._locked = store.locked
        shard_mb = store.identity.job.files.shard_mb
        self._shards = ShardWriter(store.locked, store.index, shard_mb * 2**20) if shard_mb else None

    def __enter__(self) -> Self:
        self._journal = Journal(self._locked, self._store.results_name, self._store.index)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._journal.close()
        except OSError as failure:
            error = failure
            raise
        finally:
            # If the store was changed, report that, since it is the cause of any other error.
            self._locked.check()
            self._journal.check_records()
            self._store.check_unchanged()
            if error:
                error.add_note("Finished results are kept.")

    def start(self, item: Item) -> Task:
        store = self._store
        digests = store.identity.digests(item)
        prefix = takes_prefix(store.identity, store.job_file.takes_sha256, item)
        takes = Takes(self._locked, self._journal.add, prefix, digests.request)
        failed = store.index.result(item.id) if store.resumes else None
        if failed and failed.retry_seed is not None and failed.request_sha256 == digests.request:
            return Task(item, digests, takes, failed.retry_seed)
        return Task(item, digests, takes, takes.earlier_seed())

    def add(self, task: Task, result: Result) -> tuple[Result, list[Path]]:
        """Write an item's final result. Returns it and its files' paths, or an error result if the store refused it.

        A long text that fails keeps its takes for the next run.
        """
        names = self._file_names(task, result)
        if error := self._store.claim(result, names):
            result = Result(id=result.id, index=result.index, seed=result.seed, finish_reason="error", error=error)
            names = {}
        partials = {field: f"{SCRATCH}/{files.partial_name()}" for field in names}
        record = _record(task, result) | names
        checksums = {}
        shard = None
        try:
            for field, partial in partials.items():
                checksums[field] = self._write_file(task, result, names[field], partial)
            if self._shards and result.tensors and not _is_cut_short(task, result):
                content = safetensors.torch.save(result.tensors)
                shard, shard_range = self._shards.append(content)
                record |= {"tensors": shard, SHARD_RANGE: shard_range}
                checksums["tensors"] = integrity.range_checksum(content)
        except BaseException:
            for partial in partials.values():
                self._locked.remove(partial)
            raise
        record[CHECKSUMS] = checksums or None
        line = record_line({name: value for name, value in record.items() if value is not None or name == "seed"})

        obsolete = []
        if result.finish_reason in ENDED:
            unreplaced = set(self._store.superseded(task.item)).difference(names.values())
            obsolete = [*task.takes.obsolete(), *unreplaced]
        renames = {partials[field]: name for field, name in names.items()}
        self._journal.add(Entry(renames, line, obsolete=obsolete, shard=shard))
        written = [name for name in (*names.values(), shard) if name]
        return result, [Path(os.path.normpath(self._store.path / name)) for name in written]

    def _file_names(self, task: Task, result: Result) -> dict[str, str]:
        """The names of the files that are one final result's alone, keyed by the record field that holds each."""
        if result.finish_reason not in ENDED and (task.takes.num_segments or self._store.has_older_files(task.item)):
            return {}
        has_audio = bool(task.takes.num_samples(result) and result.sample_rate)
        has_content = {
            "audio": has_audio,
            "subtitles": has_audio and bool(result.segments),
            "tensors": bool(result.tensors) and not self._shards,
        }
        names = self._store.file_names(task.item)
        return {field: names[field] for field, is_there in has_content.items() if is_there and field in names}

    def _write_file(self, task: Task, result: Result, name: str, partial: str) -> integrity.Checksum:
        """Write to `partial` the part of a result that the suffix of `name` stands for."""
        self._locked.check()
        kind = name.rpartition(".")[2].lower()
        match kind:
            case "safetensors":
                with self._locked.open(partial, "xb") as file:
                    file.write(safetensors.torch.save(result.tensors))
            case "srt" | "vtt":
                with self._locked.open(partial, "xb") as file:
                    file.write(subtitles(result.segments or [], kind).encode())
            case _:
                assert result.sample_rate
                samples = task.takes.num_samples(result)
                write_audio(partial, task.takes.audio(result), samples, result.sample_rate, kind, self._locked.opener)
        with self._locked.open(partial, "rb") as file:
            return integrity.file_checksum(file)


class ShardWriter:
    """Appends the tensors of many results to a few large files. It never opens a file that was there before.

    Bytes that no record points to are ignored by every reader, so a shard is valid wherever a kill cuts it off.
    """

    def __init__(self, folder: LockedFolder, index: Index, max_bytes: int) -> None:
        self._folder = folder
        self._index = index
        self._max_bytes = max_bytes
        self._name = new_shard_name()
        self._size = 0

    def append(self, content: bytes) -> tuple[str, list[int]]:
        """Returns the shard's name, and the offsets in it at which the content starts and ends. Nothing is synced."""
        self._folder.check()
        if self._size and self._size + len(content) > self._max_bytes:
            self._name = new_shard_name()
            self._size = 0
        if self._folder.version(self._name) != self._index.version(self._name):
            raise ResultsChangedError(self._folder, self._name)
        flags = os.O_APPEND | os.O_NOFOLLOW if self._size else os.O_CREAT | os.O_EXCL
        try:
            with open(self._folder.opener(self._name, os.O_WRONLY | flags), "wb") as file:
                file.write(content)
        finally:
            self._index.set_version(self._name, self._folder.version(self._name))
        start = self._size
        self._size += len(content)
        return self._name, [start, self._size]


def retry_seed(result: Result) -> int | None:
    """The seed for the next run of a request whose speech was flawed. With its own, it would fail in the same way."""
    if not any(flaw.message.removesuffix(".") in (result.error or "") for flaw in FLAWS):
        return None
    return int(sha256(["retry", result.seed])[:8], 16)


def _record(task: Task, result: Result) -> Record:
    """A result's record, before it has the names of its files in place of their data."""
    record = attrs.asdict(result, recurse=False) | {"audio": None, "tensors": None}
    del record["quality"]  # Scoring adds it later.
    del record["error_kind"]  # The folder's format has no such key.
    record["metadata"] = task.item.metadata or None
    record["warnings"] = result.warnings or None
    record[RETRY_SEED] = retry_seed(result)
    record["request_sha256"] = task.digests.request
    if task.digests.revision != task.digests.request:
        record["revision_sha256"] = task.digests.revision
    return record


def _is_cut_short(task: Task, result: Result) -> bool:
    """Whether this is a long text that failed after some of its segments."""
    return bool(task.takes.num_segments) and result.finish_reason not in ENDED
