"""What a result folder and an `output_file` have in common."""

import abc
import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from omnirun.jobs.identity.footprint import Footprint
from omnirun.jobs.identity.job_identity import JobIdentity
from omnirun.jobs.identity.origin import Dtypes
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.store.index import Index, StoredResult
from omnirun.jobs.store.job_file import JobFile
from omnirun.jobs.store.locked_folder import LockedFolder, ResultsChangedError
from omnirun.jobs.store.stored import RETRY_SEED, SCRATCH, TAKES, Record, files_of, parse_records, takes_folder
from omnirun.request.result import Result


class JobStore(abc.ABC):
    """A locked folder that holds a job's description, its records and its takes, with an index of them.

    Entering locks the folder and upgrades an older one. `scan` then only reads it, and `begin` prepares it for a
    `ResultWriter`. A subclass says where a result's files go, and what they may replace.
    """

    def __init__(self, path: Path, identity: JobIdentity, job_name: str, results_name: str) -> None:
        self.path = path
        self.identity = identity
        self.results_name = results_name
        self.locked = LockedFolder(path)
        self.index = Index()
        self.footprint = Footprint(identity.job)
        self.job_file = JobFile(self.locked, job_name, identity)
        self.resumes = False  # Whether `scan` has found that the stored work is this job's.
        self.goes_on = False  # Whether it also has results or takes for this run to build on.
        self.num_finished = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.locked)
            self._open()
            self.job_file.read()
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._closing:
            self.locked.check()
            self.job_file.forget_written_files()
            self._close()

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        if self.locked.stat(self.results_name):
            with self.locked.open(self.results_name, "rb") as file:
                yield from parse_records(file, self.path, strict=strict)

    def is_finished(self, item: Item) -> bool:
        stored = self.index.result(item.id) if self.num_finished else None
        return stored is not None and stored.position == item.index

    def check_unchanged(self) -> None:
        """Raise OSError if anything but this job has changed the job's files since `begin`."""
        if self.job_file.has_changed:
            raise ResultsChangedError(self.locked, self.job_file.name) from None
        if not self.locked.has(SCRATCH):
            raise ResultsChangedError(self.locked, SCRATCH) from None

    @abc.abstractmethod
    def scan(self) -> None:
        """Find what earlier runs have done, and raise ConfigError if the job would replace what must stay."""

    @abc.abstractmethod
    def begin(self, dtypes: Dtypes) -> None:
        """Prepare for a run in these dtypes. If the process is killed in here, the same command can still resume."""

    @abc.abstractmethod
    def file_names(self, item: Item) -> dict[str, str]:
        """The names that an item's files would have, by the record's field that holds each."""

    @abc.abstractmethod
    def has_older_files(self, item: Item) -> bool:
        """Whether files from before an edit may have those names. They are worth more than part of a new result."""

    @abc.abstractmethod
    def claim(self, result: Result, names: dict[str, str]) -> str | None:
        """Called before a result is written under these names. Returns the reason if it must not be."""

    @abc.abstractmethod
    def superseded(self, item: Item) -> list[str]:
        """The files from before an edit that go once the item has its new result, unless that replaces them."""

    @abc.abstractmethod
    def end(self, metrics: dict[str, Any]) -> None:
        """Called after a run that was not interrupted. If no item has failed, it removes what no later run needs."""

    @abc.abstractmethod
    def _open(self) -> None:
        """Called once the folder is locked."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Called while the folder is still locked, however the run has ended."""

    def _index_record(self, number: int, record: Record, *, is_whole: bool) -> StoredResult | None:
        """Enter a record, unless its id has a whole one. Returns the entry that the id had before."""
        earlier = self.index.result(record["id"])
        if earlier is None or not earlier.is_whole:
            digest = record.get("request_sha256")
            stored = StoredResult(
                number=number,
                request_sha256=digest,
                revision_sha256=record.get("revision_sha256", digest),
                files=files_of(record),
                is_whole=is_whole,
                is_capped=record["finish_reason"] == "length" and bool(record.get("token_ids")),
                retry_seed=record.get(RETRY_SEED) if self.resumes else None,
            )
            self.index.set_result(record["id"], stored)
        return earlier

    def _remove_unrecorded_takes(self) -> None:
        """Remove the takes of items that the input has lost."""
        unwanted = {os.path.dirname(name) for name in self.locked.files_under(TAKES)} - {TAKES}
        if unwanted:
            unwanted.difference_update(f"{TAKES}/{takes_folder(record['id'])}" for record in self.records())
        for name in unwanted:
            self.locked.remove_tree(name)

    def _hidden_files(self) -> Iterator[str]:
        return itertools.chain(self.locked.files_under(SCRATCH), self.locked.files_under(TAKES))

    def _has_takes(self) -> bool:
        """Only takes are kept in subfolders of the hidden folders."""
        return any(os.path.dirname(name) not in (SCRATCH, TAKES) for name in self._hidden_files())
