"""A job's result folder: resuming it and writing to it."""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import attrs
import safetensors.torch

from omnirun import files
from omnirun.errors import ConfigError, RequestError
from omnirun.request.result import Result, join
from omnirun.tasks.audio_file import ENCODINGS, write_audio
from omnirun.tasks.disk_map import DiskMap
from omnirun.tasks.inputs import Row
from omnirun.tasks.segment_store import SegmentStore
from omnirun.tasks.stored import FORMAT_VERSION, WAY_OUT, StoredRow, files_of, stored_job, stored_rows

_OWN_FILES = "job.json", "results.jsonl", "metrics.json"
_SUFFIXES = *(f".{name}" for name in ENCODINGS), ".safetensors"


class ResultFolder:
    """A file is whole before its row is written, so a job can be stopped at any moment and run again.

    Entering locks the folder. `survey` only reads it, and `begin` is the first to change it.
    """

    def __init__(self, path: Path, settings: dict[str, Any], input_sha256: str | None) -> None:
        self.path, self.scratch = path, path / ".omnirun-partial"
        self.num_finished = 0
        settings = json.loads(json.dumps(settings))
        self._job = {"format_version": FORMAT_VERSION, "settings": settings, "input_sha256": input_sha256}
        self._finished = DiskMap()  # by id: the place in the input of each row that an earlier run completed
        self._resumes = False
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"output '{self.path}' is a file. Give a folder.")
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise ConfigError(f"another job is writing to '{self.path}'. Wait for it, or choose another.") from None
        self._closing.callback(os.close, lock)
        self._closing.callback(_remove_empty, [self.scratch, *made])  # a job that was refused leaves nothing behind
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def survey(self, rows: Iterable[Row] | None) -> None:
        """Find what is done already, and refuse to replace anything else. `rows` is None for a pipe."""
        job, digests, own_files, failed = stored_job(self.path), DiskMap(), DiskMap(), DiskMap()
        if job is None:
            self._refuse_any(_OWN_FILES)
        self._resumes = (
            rows is not None and job is not None and job | {"input_sha256": self._job["input_sha256"]} == self._job
        )
        if not self._resumes and any(self.scratch.glob("*/*")):
            raise ConfigError(f"output '{self.path}' holds part of another job's long text. {WAY_OUT}")
        complete = 0
        for stored in stored_rows(self.path):
            if not self._resumes and stored["finish_reason"] != "error":
                raise ConfigError(f"output '{self.path}' holds the results of another job. {WAY_OUT}")
            if self._is_complete(stored):
                complete += digests.get(stored["id"]) is None
                digests[stored["id"]] = stored.get("request_sha256", "")
            else:
                failed[stored["id"]] = True
            for file in files_of(self.path, stored):
                own_files[file.name] = True

        if rows is None:
            self._refuse_any(x.name for x in self.path.iterdir() if x.suffix in _SUFFIXES and not own_files.get(x.name))
        for row in rows if rows and any(self.path.iterdir()) else ():
            if isinstance(row.request, RequestError):
                continue
            if (digest := digests.get(row.id)) is not None:
                self._keep(row, digest)
            elif job != self._job or failed.get(row.id):  # else a file is from a run killed before it wrote the row
                self._refuse_any(row.id + suffix for suffix in _SUFFIXES if not own_files.get(row.id + suffix))
        if gone := complete - self.num_finished:
            raise ConfigError(f"output '{self.path}' holds {gone} results that this input does not ask for. {WAY_OUT}")

    @property
    def has_this_input(self) -> bool:
        return stored_job(self.path) == self._job

    def is_finished(self, row: Row) -> bool:
        return bool(self.num_finished) and self._finished.get(row.id) == row.index

    def begin(self) -> None:
        """Drop all but the finished rows. After a kill at any point, the same command can go on."""
        if not self._resumes and self.scratch.exists():
            shutil.rmtree(self.scratch)
        self.scratch.mkdir(exist_ok=True)
        for partial in self.scratch.glob(".*.partial"):
            partial.unlink()
        if (results := self.path / "results.jsonl").exists():
            with files.replacing(results, self.scratch) as partial, partial.open("wb") as kept:
                for stored in stored_rows(self.path, strict=False):
                    if (index := self._finished.get(stored["id"])) is None:
                        for file in files_of(self.path, stored):
                            file.unlink(missing_ok=True)
                    elif self._is_complete(stored):
                        kept.write(_line(stored | {"index": index}))
        files.write_json(self.path / "job.json", self._job, self.scratch)
        self._results = self._closing.enter_context(results.open("ab"))

    def add(self, row: Row, result: Result, earlier: SegmentStore, audio_format: str) -> list[Path]:
        """Returns the files written beside the row. A long text that fails keeps its segments for the next run."""
        pieces = [] if result.audio is None else [result.audio]
        samples = earlier.progress.samples + sum(map(len, pieces))
        ended, written = result.finish_reason in ("stop", "length"), {}
        if earlier.progress.segments and ended:
            result = join([*earlier.chunks(), attrs.evolve(result, audio=None)])
        if samples and result.sample_rate and (ended or not earlier.progress.segments):
            written["audio"] = self.path / f"{row.id}.{audio_format}"
            with files.replacing(written["audio"], self.scratch) as partial:
                write_audio(
                    partial, itertools.chain(earlier.audio(), pieces), samples, result.sample_rate, audio_format
                )
        if result.tensors:
            written["tensors"] = self.path / f"{row.id}.safetensors"
            files.write_bytes(written["tensors"], safetensors.torch.save(result.tensors), self.scratch)

        fields = attrs.asdict(attrs.evolve(result, audio=None), recurse=False) | {"tensors": None}
        fields |= {name: path.name for name, path in written.items()} | {"request_sha256": row.sha256}
        self._results.write(_line({name: x for name, x in fields.items() if x is not None or name == "seed"}))
        self._results.flush()
        if ended:
            earlier.delete()
        return list(written.values())

    def end(self) -> None:
        """Every row has finished, so what is left in the scratch folder is from texts that have since changed."""
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _keep(self, row: Row, digest: str) -> None:
        if digest != row.sha256:
            line = f" (line {row.line})" if row.line else ""
            raise ConfigError(
                f"output '{self.path}' has a result for id {row.id!r}{line}, whose request, text file or reference "
                f"audio has since changed. To redo that one alone, delete its file (or else its row). {WAY_OUT}"
            )
        self._finished[row.id] = row.index
        self.num_finished += 1

    def _is_complete(self, row: StoredRow) -> bool:
        return row["finish_reason"] in ("stop", "length") and all(file.exists() for file in files_of(self.path, row))

    def _refuse_any(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(self.path / name):
                raise ConfigError(f"output '{self.path}' already has a file {name}, which you could move. {WAY_OUT}")


def _line(row: StoredRow) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
