"""Puts a job's files and records on the disk, in an order that a power cut cannot spoil."""

import hashlib
import os
import threading
from collections.abc import Sequence
from pathlib import PurePath

import attrs

from omnirun.jobs.store.index import Index
from omnirun.jobs.store.locked_folder import LockedFolder, ResultsChangedError
from omnirun.jobs.store.stored import COMMITTING, SCRATCH
from omnirun.system import files

_INTERVAL_S = 0.25
_MAX_BATCH = 256  # A job waits when the disk is this many entries behind, which bounds what a power cut can lose.


@attrs.frozen
class Entry:
    """The changes to commit for one result, or for one segment of a long text."""

    renames: dict[str, str]  # Name of each fully written file in the scratch folder -> its final name.
    record: bytes = b""  # The line to append to results.jsonl. A segment has none.
    obsolete: Sequence[str] = ()  # The files and folders to remove once the record is on the disk.
    shard: str | None = None  # The shard to which the record's tensors have been appended.


class Journal:
    """Commits entries in batches, on a thread of its own, so that the engine does not wait for the disk.

    A batch's files are synced, then renamed, and their new names are synced before any of its records is written.
    So a record that survives always has its files. A failure is raised by the next `add`, and by `close`.
    """

    def __init__(self, folder: LockedFolder, results_name: str, index: Index) -> None:
        """The `index` is told the version of each file that a new record names."""
        self._folder = folder
        self._results_name = results_name
        self._index = index
        self._results_version = folder.version(self._results_name)
        self._digest = self._hash_results()  # The running hash of all that results.jsonl should hold.
        self._waiting: list[Entry] = []
        self._closed = False
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="omnirun-journal", daemon=True)
        self._thread.start()

    def add(self, entry: Entry) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._waiting) < _MAX_BATCH or self._failure)
            if self._failure:
                raise self._failure
            self._waiting.append(entry)
            if len(self._waiting) == _MAX_BATCH:
                self._changed.notify_all()

    def close(self) -> None:
        """Returns once every entry is on the disk."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        if self._failure:
            raise self._failure

    def check_records(self) -> None:
        """Raises unless results.jsonl holds exactly what was written to it."""
        if not self._folder.stat(self._results_name) or self._hash_results().digest() != self._digest.digest():
            raise ResultsChangedError(self._folder, self._results_name) from None

    def _hash_results(self) -> "hashlib._Hash":
        with open(self._results_name, "rb", opener=self._folder.opener) as file:
            return hashlib.file_digest(file, "sha256")

    def _run(self) -> None:
        closed = False
        try:
            while not closed:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or len(self._waiting) >= _MAX_BATCH, _INTERVAL_S)
                    closed = self._closed
                    batch = self._waiting
                    self._waiting = []
                    self._changed.notify_all()
                if batch:
                    self._commit(batch)
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _commit(self, batch: list[Entry]) -> None:
        folder = self._folder
        renames = {partial: name for entry in batch for partial, name in entry.renames.items()}
        shards = {entry.shard for entry in batch if entry.shard}
        for name in *renames, *shards:
            folder.sync(name)
        folder.check()
        if folder.version(self._results_name) != self._results_version:
            self.check_records()  # Compare the content: the file may only have been touched, or saved unchanged.
        recorded = [entry.renames for entry in batch if entry.record]
        versions = {name: folder.version(partial) for own in recorded for partial, name in own.items()}
        if versions:
            folder.write_json(COMMITTING, versions, SCRATCH)
        for partial, name in renames.items():
            folder.rename(partial, name)
        for name, version in versions.items():
            self._index.set_version(name, version)
        parents = {parent for name in (*renames.values(), *shards) for parent in PurePath(name).parents}
        for parent in parents:
            folder.sync(str(parent))
        records = b"".join(entry.record for entry in batch)
        if records:
            self._append(records)
            folder.remove(COMMITTING)
        for entry in batch:
            for name in entry.obsolete:
                folder.remove_tree(name)

    def _append(self, records: bytes) -> None:
        descriptor = self._folder.opener(self._results_name, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        try:
            while records:  # A full disk accepts only part of a write, and the digest must cover exactly that part.
                count = os.write(descriptor, records)
                self._digest.update(records[:count])
                records = records[count:]
            self._results_version = self._folder.version(self._results_name)
            files.sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
