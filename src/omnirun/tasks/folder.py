"""A job's result folder: what in it can be resumed, what must be spared, and what is dropped."""

import contextlib
import itertools
import json
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from omnirun.errors import ConfigError, RequestError
from omnirun.tasks.audio_file import ENCODINGS
from omnirun.tasks.disk_map import DiskMap
from omnirun.tasks.footprint import Footprint
from omnirun.tasks.inputs import Item
from omnirun.tasks.journal import ResultsChangedError
from omnirun.tasks.locked_folder import LockedFolder
from omnirun.tasks.stored import (
    FORMAT_VERSION,
    JOB,
    METRICS,
    RESULTS,
    SCRATCH,
    WAY_OUT,
    Record,
    files_of,
    parse_job,
    parse_records,
    record_line,
)

_OWN_FILES = JOB, RESULTS, METRICS
_SUFFIXES = *(f".{name}" for name in ENCODINGS), ".safetensors"


class ResultFolder:
    """Entering locks the folder. `survey` and `spare` only read it, and `begin` is the first to change it."""

    def __init__(self, path: Path, settings: dict[str, Any], input_sha256: str | None) -> None:
        self.path, self.locked = path, LockedFolder(path)
        self.num_finished = 0
        self.is_used = False  # whether it held anything that a job might replace or delete
        self.found = DiskMap()  # by name: the version of each such file, as it was when the lock was taken
        settings = json.loads(json.dumps(settings))
        self._job = {"format_version": FORMAT_VERSION, "settings": settings, "input_sha256": input_sha256}
        self._finished = DiskMap()  # by id: the place in the input of each row that an earlier run completed
        self._resumes = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.locked)
            for name in self._replaceable():
                self.found[name] = self.locked.version(name)
                self.is_used = True
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._closing:
            self.locked.check()
            self.locked.remove_if_empty(SCRATCH)

    def survey(self, items: Iterable[Item] | None) -> None:
        """Find what is done already, and refuse to replace anything else. `rows` is None for a pipe."""
        job, digests, own_files, failed = self._stored_job(), DiskMap(), DiskMap(), DiskMap()
        if job is None:
            self._refuse_any(_OWN_FILES)
        self._resumes = (
            items is not None and job is not None and job | {"input_sha256": self._job["input_sha256"]} == self._job
        )
        if not self._resumes and any(os.path.dirname(name) != SCRATCH for name in self.locked.files_under(SCRATCH)):
            raise ConfigError(f"output '{self.path}' holds part of another job's long text. {WAY_OUT}")
        complete = 0
        for record in self.records():
            if not self._resumes and record["finish_reason"] != "error":
                raise ConfigError(f"output '{self.path}' holds the results of another job. {WAY_OUT}")
            if self._is_complete(record):
                complete += digests.get(record["id"]) is None
                digests[record["id"]] = record.get("request_sha256", "")
            else:
                failed[record["id"]] = True
            for name in files_of(record):
                own_files[name] = True

        if items is None:
            self._refuse_any(x for x in self.locked.names() if x.endswith(_SUFFIXES) and not own_files.get(x))
        for item in items if items and self.is_used else ():
            if isinstance(item.request, RequestError):
                continue
            if (digest := digests.get(item.id)) is not None:
                self._keep(item, digest)
            elif job != self._job or failed.get(item.id):  # else a file is from a run killed before it wrote the row
                self._refuse_any(item.id + suffix for suffix in _SUFFIXES if not own_files.get(item.id + suffix))
        if gone := complete - self.num_finished:
            raise ConfigError(f"output '{self.path}' holds {gone} results that this input does not ask for. {WAY_OUT}")

    def spare(self, footprint: Footprint, items: Iterable[Item]) -> None:
        """Refuse a job that would replace or delete a file that it reads. `rows` are read twice."""
        if not self.is_used:
            return
        footprint.add(items)
        if not any(footprint.read_as(self.locked.stat(name)) for name in self._replaceable()):
            return
        dropped = self._dropped_files(self.records(strict=False))
        outputs = (name for item in items if not self.is_finished(item) for name in footprint.outputs(item))
        for name in itertools.chain(_OWN_FILES, self.locked.files_under(SCRATCH), dropped, outputs):
            if source := footprint.read_as(self.locked.stat(name)):
                raise ConfigError(
                    f"this job reads {source}, and would replace or delete it as {name} in output '{self.path}'. "
                    "Choose another folder, or move that file."
                )

    @property
    def has_this_input(self) -> bool:
        return self._stored_job() == self._job

    @property
    def has_metrics(self) -> bool:
        return self._has_content(METRICS)

    def is_finished(self, item: Item) -> bool:
        return bool(self.num_finished) and self._finished.get(item.id) == item.index

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        if self.locked.stat(RESULTS):
            with self.locked.open(RESULTS, "rb") as file:
                yield from parse_records(file, self.path, strict=strict)

    def begin(self) -> None:
        """Drop all but the finished rows. After a kill at any point, the same command can go on."""
        folder = self.locked
        folder.check()
        for name in _OWN_FILES:  # a model can take minutes to load, and the survey came before that
            if folder.has(name) and folder.version(name) != self.found.get(name):
                raise ResultsChangedError(folder, name)
        scratch = folder.stat(SCRATCH, follow_symlinks=False)
        if scratch and stat.S_ISLNK(scratch.st_mode):  # it would lead the job's writes out of the folder
            folder.remove(SCRATCH)
        if not self._resumes:
            folder.remove_tree(SCRATCH)
        folder.make_folder(SCRATCH)
        for name in folder.files_under(SCRATCH):
            if name.endswith(".partial"):
                folder.remove(name)

        # Old rows go before the new job.json could vouch for them, and before the files that they name.
        with contextlib.ExitStack() as stack:
            old_lines: Iterable[bytes] = ()
            if folder.stat(RESULTS):
                old_lines = stack.enter_context(folder.open(RESULTS, "rb"))
            if folder.has(RESULTS) or self.num_finished:
                self._rewrite_records()
            folder.write_json(JOB, self._job, SCRATCH)
            for name in self._dropped_files(parse_records(old_lines, self.path, strict=False)):
                if folder.version(name) == self.found.get(name):
                    folder.remove(name)
        if not folder.has(RESULTS):  # only now, since results without a job.json would be taken for somebody else's
            self._rewrite_records()

    def end(self) -> None:
        """Every row has finished, so what is left in the scratch folder is from texts that have since changed."""
        with contextlib.suppress(OSError):
            self.locked.remove_tree(SCRATCH)

    def _rewrite_records(self) -> None:
        kept, num_kept = DiskMap(), 0
        with self.locked.replacing(RESULTS, SCRATCH) as file:
            for record in self.records(strict=False):
                index = self._finished.get(record["id"])
                if index is not None and self._is_complete(record) and not kept.get(record["id"]):
                    file.write(record_line(record | {"index": index}))
                    kept[record["id"]] = True
                    num_kept += 1
            if num_kept < self.num_finished:
                raise ResultsChangedError(self.locked, f"{self.num_finished - num_kept} of its results")

    def _replaceable(self) -> Iterator[str]:
        yield from (name for name in self.locked.names() if name in _OWN_FILES or name.endswith(_SUFFIXES))
        yield from self.locked.files_under(SCRATCH)

    def _dropped_files(self, records: Iterable[Record]) -> Iterator[str]:
        for record in records:
            if self._finished.get(record["id"]) is None:
                yield from (name for name in files_of(record) if name.endswith(_SUFFIXES))

    def _stored_job(self) -> dict[str, Any] | None:
        return parse_job(self.locked.read(JOB)) if self.locked.stat(JOB) else None

    def _keep(self, item: Item, digest: str) -> None:
        if digest != item.sha256:
            line = f" (line {item.line})" if item.line else ""
            raise ConfigError(
                f"output '{self.path}' has a result for id {item.id!r}{line}, whose request, text file or reference "
                f"audio has since changed. To redo that one alone, delete its file (or else its row). {WAY_OUT}"
            )
        self._finished[item.id] = item.index
        self.num_finished += 1

    def _is_complete(self, record: Record) -> bool:
        return record["finish_reason"] in ("stop", "length") and all(map(self._has_content, files_of(record)))

    def _has_content(self, name: str) -> bool:
        """A power cut can leave empty a file that was never synced, as version 0.1's were not."""
        status = self.locked.stat(name)
        return status is not None and status.st_size > 0

    def _refuse_any(self, names: Iterable[str]) -> None:
        for name in names:
            if self.locked.has(name):
                raise ConfigError(f"output '{self.path}' already has a file {name}, which you could move. {WAY_OUT}")
