"""The format of a result folder, and how to read one."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import soundfile

from omnirun.errors import ConfigError
from omnirun.request.result import Result

FORMAT_VERSION = 1
JOB, RESULTS, METRICS, SCRATCH = "job.json", "results.jsonl", "metrics.json", ".omnirun-partial"
WAY_OUT = "Choose another folder, or add overwrite=true to start it afresh."

StoredRow = dict[str, Any]


def read_results(folder: str | os.PathLike[str]) -> list[Result]:
    """A job's results, in the order of its requests, with their audio and tensors."""
    folder = Path(folder)
    job = parse_job((folder / JOB).read_bytes()) if (folder / JOB).exists() else None
    if job is None:
        raise ConfigError(f"{folder} is not a result folder: its job.json is missing or damaged.")
    if (version := job["format_version"]) > FORMAT_VERSION:
        raise ConfigError(f"{folder} has format version {version}, from a newer omnirun. Upgrade to read it.")
    if not (folder / RESULTS).exists():
        return []
    with (folder / RESULTS).open("rb") as file:
        rows = list(parse_rows(file, folder))
    results = []
    for row in sorted(rows, key=lambda row: row["index"]):
        row.pop("request_sha256", None)
        if "audio" in row:
            row["audio"], row["sample_rate"] = soundfile.read(os.fsencode(folder / row["audio"]), dtype="float32")
        if "tensors" in row:
            row["tensors"] = safetensors.torch.load((folder / row["tensors"]).read_bytes())
        results.append(Result(**row))
    return results


def parse_job(content: bytes) -> dict[str, Any] | None:
    try:
        job = json.loads(content)
        return job if isinstance(job["format_version"], int) else None
    except (ValueError, KeyError, TypeError):
        return None


def parse_rows(lines: Iterable[bytes], folder: Path, *, strict: bool = True) -> Iterator[StoredRow]:
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
            if not {"id", "index", "finish_reason"} <= row.keys():
                raise ValueError
        except (ValueError, AttributeError):
            if strict and line.endswith(b"\n") and line.strip():  # else blank, or cut off by a kill
                raise ConfigError(f"line {number} of {folder / RESULTS} is not a result. {WAY_OUT}") from None
        else:
            yield row


def row_line(row: StoredRow) -> bytes:
    return json.dumps(row).encode() + b"\n"


def files_of(row: StoredRow) -> list[str]:
    return [os.path.basename(row[field]) for field in ("audio", "tensors") if field in row]
