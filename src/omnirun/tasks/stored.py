"""Reads a result folder."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import soundfile

from omnirun.errors import ConfigError
from omnirun.request.result import Result

FORMAT_VERSION = 1
WAY_OUT = "Choose another folder, or add overwrite=true to start it afresh."

StoredRow = dict[str, Any]


def read_results(folder: str | os.PathLike[str]) -> list[Result]:
    """A job's results, in the order of its requests, with their audio and tensors."""
    folder = Path(folder)
    if (job := stored_job(folder)) is None:
        raise ConfigError(f"{folder} is not a result folder: its job.json is missing or damaged.")
    if (version := job["format_version"]) > FORMAT_VERSION:
        raise ConfigError(f"{folder} has format version {version}, from a newer omnirun. Upgrade to read it.")
    results = []
    for row in sorted(stored_rows(folder), key=lambda row: row["index"]):
        row.pop("request_sha256", None)
        if "audio" in row:
            row["audio"], row["sample_rate"] = soundfile.read(os.fsencode(folder / row["audio"]), dtype="float32")
        if "tensors" in row:
            row["tensors"] = safetensors.torch.load((folder / row["tensors"]).read_bytes())
        results.append(Result(**row))
    return results


def stored_job(folder: Path) -> dict[str, Any] | None:
    try:
        job = json.loads((folder / "job.json").read_bytes())
        return job if isinstance(job["format_version"], int) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def stored_rows(folder: Path, *, strict: bool = True) -> Iterator[StoredRow]:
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
                        raise ConfigError(f"line {number} of {path} is not a result. {WAY_OUT}") from None
                else:
                    yield row


def files_of(folder: Path, row: StoredRow) -> list[Path]:
    return [folder / Path(row[field]).name for field in ("audio", "tensors") if field in row]
