"""A job's result folder: writing it, resuming it and reading it back."""

import fcntl
import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import attrs
import safetensors.torch
import soundfile

from omnirun.errors import ConfigError, RequestError
from omnirun.request.result import Result, Samples

FORMAT_VERSION = 1

_MAX_ID_BYTES = 200
_WAY_OUT = "Choose another folder, or add overwrite=true to start it afresh."
_ENCODINGS = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "opus": ("OGG", "OPUS"),
}


def read_results(folder: str | os.PathLike[str]) -> list[Result]:
    """A job's results, in the order of its requests, with their audio and tensors."""
    folder = Path(folder)
    if (job := _job(folder)) is None:
        raise ConfigError(f"{folder} is not a result folder: its job.json is missing or damaged.")
    if (version := job["format_version"]) > FORMAT_VERSION:
        raise ConfigError(f"{folder} has format version {version}, from a newer omnirun. Upgrade to read it.")
    results = []
    for row in sorted(_rows(folder), key=lambda row: row["index"]):
        if "audio" in row:
            with (folder / row["audio"]).open("rb") as file:
                row["audio"], row["sample_rate"] = soundfile.read(file, dtype="float32")
        if "tensors" in row:
            row["tensors"] = safetensors.torch.load((folder / row["tensors"]).read_bytes())
        results.append(Result(**row))
    return results


def check_id(request_id: str) -> None:
    """An id names files, so it must stay inside the folder."""
    if not request_id.isprintable() or not 0 < len(request_id.encode()) <= _MAX_ID_BYTES or {"/", "\\"} & {*request_id}:
        raise RequestError(
            f"this id cannot name a file. Use 1 to {_MAX_ID_BYTES} bytes, without slashes or control characters."
        )


def write_json(path: Path, value: object) -> None:
    _write(path, json.dumps(value, indent=2).encode() + b"\n")


class ResultFolder:
    """A file is whole before its row is written, so a job can be stopped at any moment and run again."""

    def __init__(self, path: Path, settings: dict[str, Any], ids: Iterable[str] | None, *, overwrite: bool) -> None:
        """`ids` is None where the requests can be read only once, which makes the job impossible to resume."""
        self.path, self._overwrite = path, overwrite
        self._job = {"format_version": FORMAT_VERSION, "settings": json.loads(json.dumps(settings))}
        self.finished: set[int] = set()  # the indexes that an earlier run of this job completed
        if path.exists() and not path.is_dir():
            raise ConfigError(f"output '{path}' is a file. Give a folder.")
        if overwrite:
            return
        if (job := _job(path)) is None:
            if name := _name_in_the_way(path, ids):
                raise ConfigError(f"output '{path}' already has a file {name}. {_WAY_OUT}")
        elif job == self._job and ids is not None:
            done = (row for row in _rows(path) if row["finish_reason"] in ("stop", "length"))
            self.finished = {row["index"] for row in done if all(file.exists() for file in _files(path, row))}
        elif any(row["finish_reason"] != "error" for row in _rows(path)):
            raise ConfigError(f"output '{path}' holds the results of another job. {_WAY_OUT}")

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise ConfigError(f"another job is writing to '{self.path}'. Wait for it, or choose another.") from None
        rows = list(_rows(self.path, strict=not self._overwrite))
        _write(self.path / "results.jsonl", b"".join(_line(row) for row in rows if row["index"] in self.finished))
        for row in rows:
            for file in () if row["index"] in self.finished else _files(self.path, row):
                file.unlink(missing_ok=True)
        write_json(self.path / "job.json", self._job)
        self._results = (self.path / "results.jsonl").open("ab")
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)
        self._results.close()

    def add(self, result: Result, audio_format: str) -> list[Path]:
        """Returns the files written beside the row."""
        row = {name: value for name, value in attrs.asdict(result, recurse=False).items() if value is not None}
        files = {}
        if row.pop("audio", None) is not None and result.audio is not None and len(result.audio):
            files["audio"] = f"{result.id}.{audio_format}", _encode(result.audio, row["sample_rate"], audio_format)
        if row.pop("tensors"):
            files["tensors"] = f"{result.id}.safetensors", safetensors.torch.save(result.tensors)
        for field, (name, content) in files.items():
            _write(self.path / name, content)
            row[field] = name
        self._results.write(_line({**row, "seed": result.seed}))
        self._results.flush()
        return [self.path / name for name, _ in files.values()]


def _job(folder: Path) -> dict[str, Any] | None:
    try:
        job = json.loads((folder / "job.json").read_bytes())
        return job if isinstance(job["format_version"], int) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _name_in_the_way(folder: Path, ids: Iterable[str] | None) -> str | None:
    """A file that this job might replace, in a folder that omnirun has not written to."""
    taken = {file.stem: file.name for file in folder.glob("*") if file.suffix[1:] in (*_ENCODINGS, "safetensors")}
    names = [name for name in ("job.json", "results.jsonl", "metrics.json") if (folder / name).exists()]
    if taken:
        names += taken.values() if ids is None else (taken[request_id] for request_id in ids if request_id in taken)
    return names[0] if names else None


def _files(folder: Path, row: dict[str, Any]) -> list[Path]:
    return [folder / Path(row[field]).name for field in ("audio", "tensors") if field in row]


def _rows(folder: Path, *, strict: bool = True) -> Iterator[dict[str, Any]]:
    path = folder / "results.jsonl"
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    row = json.loads(line)
                    if not {"id", "index", "finish_reason"} <= row.keys():
                        raise ValueError
                except (ValueError, AttributeError):
                    if strict and line.endswith(b"\n") and line.strip():  # else blank, or cut off by a kill
                        raise ConfigError(f"line {number} of {path} is not a result. {_WAY_OUT}") from None
                else:
                    yield row


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _encode(samples: Samples, rate: int, audio_format: str) -> bytes:
    container, subtype = _ENCODINGS[audio_format]
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype=subtype, format=container)
    return buffer.getvalue()


def _write(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)
