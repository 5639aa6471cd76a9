"""Reads one export of all a job's results as a single tensor."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.jobs.store.stored import Record, check_files, read_job, read_tensors, why_incomplete


class Matrix(NamedTuple):
    """One export of a job, with a row for each result. All three fields are in the order of the job's input."""

    values: Tensor  # [results, width], in the dtype that was exported
    ids: list[str]
    metadata: list[dict[str, Any]]


def read_matrix(
    folder: str | os.PathLike[str], name: str, *, skip_failed: bool = False, partial: bool = False
) -> Matrix:
    """Stack the export `name` of a job's results, each of which must have one row of it. Raises ConfigError.

    A result that failed or was aborted is an error too, unless `skip_failed` leaves it out of all three fields.
    So is a job that has not ended, unless `partial` asks for the rows that it has so far.
    """
    folder = Path(folder)
    job, all_records = read_job(folder)
    if not partial and (problem := why_incomplete(folder, job, all_records)):
        raise ConfigError(problem)
    records = []
    failed = []
    for record in all_records:
        if record["finish_reason"] in ("stop", "length"):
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
    check_files(folder, records, ["tensors"])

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


def _read_row(folder: Path, record: Record, name: str) -> Tensor:
    tensors = read_tensors(folder, record)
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
