"""Reads a result folder back. It needs no write access, and changes nothing."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import soundfile
import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.jobs.store import integrity
from omnirun.jobs.store.stored import (
    FILE_FIELDS,
    FOLDER_KEYS,
    FORMAT_VERSION,
    JOB,
    METRICS,
    RESULTS,
    SHARD_RANGE,
    Record,
    has_ended,
    parse_job,
    parse_records,
)
from omnirun.request.result import Result

logger = logging.getLogger(__name__)


class Matrix(NamedTuple):
    """One export of a job, with a row for each result. All three fields are in the order of the job's input."""

    values: Tensor
    """[results, width], in the dtype that was exported."""
    ids: list[str]
    """The id of each row's result."""
    metadata: list[dict[str, Any]]
    """The `metadata` of each row's result."""


def read_results(folder: str | os.PathLike[str], *, partial: bool = False) -> list[Result]:
    """A job's results, in the order of its requests, with their audio and tensors.

    Raises ConfigError if a file is damaged, or if the job has not ended. `partial` takes what such a job has so far.
    """
    folder = Path(folder)
    job, records = _read_job(folder, FILE_FIELDS)
    if not partial and (problem := _why_incomplete(folder, job, records)):
        if not job.get("opens_unfinished"):
            raise ConfigError(problem)
        logger.warning("The job in %s has not ended, so results may be missing.", folder)
    _check_files(folder, records, FILE_FIELDS)
    return [read_result(folder, record) for record in records]


def read_matrix(
    folder: str | os.PathLike[str], name: str, *, skip_failed: bool = False, partial: bool = False
) -> Matrix:
    """Stack the export `name` of a job's results, each of which must have one row of it. Raises ConfigError.

    A result that failed or was aborted is an error too, unless `skip_failed` leaves it out of all three fields.
    So is a job that has not ended, unless `partial` asks for the rows that it has so far.
    """
    folder = Path(folder)
    job, all_records = _read_job(folder, ["tensors"])
    if not partial and (problem := _why_incomplete(folder, job, all_records)):
        raise ConfigError(problem)
    records = []
    failed = []
    for record in all_records:
        if has_ended(record):
            records.append(record)
        else:
            failed.append(record)
    if failed and not skip_failed:
        cause = failed[0].get("error", "aborted")
        raise ConfigError(
            f"{len(failed)} of the results in {folder} failed, first {failed[0]['id']!r} ({cause}). "
            "Run the job again, or pass skip_failed=True to leave them out."
        )
    if not records:
        raise ConfigError(f"{folder} holds no finished result.")
    _check_files(folder, records, ["tensors"])

    first = _read_row(folder, records[0], name)
    values = torch.empty(len(records), *first.shape, dtype=first.dtype)
    for index, record in enumerate(records):
        row = _read_row(folder, record, name)
        if (row.shape, row.dtype) != (first.shape, first.dtype):
            raise ConfigError(
                f"{name!r} has another shape or dtype in result {record['id']!r} than in {records[0]['id']!r}. "
                "Use read_results."
            )
        values[index] = row
    ids = [record["id"] for record in records]
    metadata = [record.get("metadata", {}) for record in records]
    return Matrix(values, ids, metadata)


def read_result(folder: Path, record: Record) -> Result:
    fields = {key: value for key, value in record.items() if key not in FOLDER_KEYS}
    if "audio" in record:
        audio_path = os.fsencode(folder / record["audio"])
        fields["audio"], fields["sample_rate"] = soundfile.read(audio_path, dtype="float32")
    fields["tensors"] = _read_tensors(folder, record)
    return Result(**fields)


def _read_job(folder: Path, fields: Sequence[str]) -> tuple[dict[str, Any], list[Record]]:
    """A folder's job.json, and its records in the order of its requests. The files of `fields` will be read."""
    job = parse_job((folder / JOB).read_bytes()) if (folder / JOB).exists() else None
    if job is None:
        raise ConfigError(f"{folder} is not a result folder: its job.json is missing or damaged.")
    version = job["format_version"]
    if version > FORMAT_VERSION:
        raise ConfigError(f"{folder} has format version {version}, from a newer omnirun. Upgrade to read it.")
    records = []
    if (folder / RESULTS).exists():
        with (folder / RESULTS).open("rb") as file:
            records = sorted(parse_records(file, folder), key=lambda record: record["index"])
    if version < FORMAT_VERSION:
        from omnirun.jobs.store import migration

        return migration.read_as_current(folder, job, records, fields)
    return job, records


def _why_incomplete(folder: Path, job: dict[str, Any], records: list[Record]) -> str | None:
    """The message for a job that is running, was stopped or has lost records. A pipe's has no count of its items."""
    total = job.get("items")
    if (folder / METRICS).exists() and len(records) >= (total or 0):
        return None
    count = f"{len(records)} of its {total}" if total else len(records)
    return (
        f"the job in {folder} has not ended, and has {count} results. "
        "Run it again to finish it, or pass partial=True to read those."
    )


def _check_files(folder: Path, records: list[Record], fields: Sequence[str]) -> None:
    """Raise ConfigError unless every file that these `fields` of the records name is as the job wrote it."""
    recorded_ns = (folder / RESULTS).stat().st_mtime_ns if records else 0
    for record in records:
        for name in integrity.spoiled_files(folder, record, recorded_ns, fields):
            raise ConfigError(
                f"{folder / name} is damaged, changed or missing, at result {record['id']!r}. "
                "Run the job again to make that result anew."
            )


def _read_tensors(folder: Path, record: Record) -> dict[str, Tensor]:
    if "tensors" not in record:
        return {}
    path = folder / record["tensors"]
    with path.open("rb") as file:
        if SHARD_RANGE in record:
            start, end = record[SHARD_RANGE]
            file.seek(start)
            content = file.read(end - start)
        else:
            content = file.read()
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError:
        raise ConfigError(f"{path} is damaged at result {record['id']!r}. Delete it, and run the job again.") from None


def _read_row(folder: Path, record: Record, name: str) -> Tensor:
    tensors = _read_tensors(folder, record)
    if name not in tensors:
        raise ConfigError(
            f"result {record['id']!r} has no export {name!r}. It has: {', '.join(sorted(tensors)) or '(none)'}. "
            "A job exports what request.export names."
        )
    if len(tensors[name]) != 1:
        raise ConfigError(
            f"result {record['id']!r} has {len(tensors[name])} rows of {name!r}, and a matrix takes one from each. "
            "Run the job with request.export_positions=last or mean, or use read_results."
        )
    return tensors[name][0]
