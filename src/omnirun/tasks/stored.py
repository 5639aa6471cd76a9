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
JOB = "job.json"
RESULTS = "results.jsonl"
METRICS = "metrics.json"
SCRATCH = ".omnirun-partial"  # The subfolder for uncommitted files, and for the segments of unfinished long texts.
OVERWRITE_HINT = "Choose another folder, or add overwrite=true to start it afresh."

Record = dict[str, Any]  # One line of results.jsonl.


def read_results(folder: str | os.PathLike[str]) -> list[Result]:
    """A job's results, in the order of its requests, with their audio and tensors."""
    folder = Path(folder)
    job = parse_job((folder / JOB).read_bytes()) if (folder / JOB).exists() else None
    if job is None:
        raise ConfigError(f"{folder} is not a result folder: its job.json is missing or damaged.")
    version = job["format_version"]
    if version > FORMAT_VERSION:
        raise ConfigError(f"{folder} has format version {version}, from a newer omnirun. Upgrade to read it.")
    if not (folder / RESULTS).exists():
        return []
    with (folder / RESULTS).open("rb") as file:
        records = list(parse_records(file, folder))
    results = []
    for record in sorted(records, key=lambda record: record["index"]):
        record.pop("request_sha256", None)
        if "audio" in record:
            audio_path = os.fsencode(folder / record["audio"])
            record["audio"], record["sample_rate"] = soundfile.read(audio_path, dtype="float32")
        if "tensors" in record:
            record["tensors"] = safetensors.torch.load((folder / record["tensors"]).read_bytes())
        results.append(Result(**record))
    return results


def parse_job(content: bytes) -> dict[str, Any] | None:
    """Parse a job.json. Returns None if it is damaged, or is not omnirun's."""
    try:
        job = json.loads(content)
        return job if isinstance(job["format_version"], int) else None
    except (ValueError, KeyError, TypeError):
        return None


def parse_records(lines: Iterable[bytes], folder: Path, *, strict: bool = True) -> Iterator[Record]:
    """Parse the lines of a results.jsonl.

    Blank lines are skipped, and so is a last line that a kill cut off. Any other line that is not a record raises
    ConfigError if `strict`, and is skipped otherwise.
    """
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
            if not {"id", "index", "finish_reason"} <= record.keys():
                raise ValueError
        except (ValueError, AttributeError):
            if strict and line.endswith(b"\n") and line.strip():
                raise ConfigError(f"line {number} of {folder / RESULTS} is not a result. {OVERWRITE_HINT}") from None
        else:
            yield record


def record_line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def files_of(record: Record) -> list[str]:
    return [os.path.basename(record[field]) for field in ("audio", "tensors") if field in record]
