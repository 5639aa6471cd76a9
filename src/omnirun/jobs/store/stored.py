"""The format of a result folder, and how to read one."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import soundfile
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.jobs.store import integrity
from omnirun.request.result import Result

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHARDED_FORMAT_VERSION = 2  # Only a folder with shards has it, since a release that knows no shards would misread it.
JOB = "job.json"
RESULTS = "results.jsonl"
METRICS = "metrics.json"
SCRATCH = ".omnirun-partial"  # The subfolder for uncommitted files, and for what else an unfinished job needs.
TAKES = ".omnirun-takes"  # The subfolder for the segments of long texts, which stay for the run after an edit.
# The files of edited items, by id. They stay until new ones replace them, but no record says that they are the job's.
OUTDATED = f"{SCRATCH}/outdated.json"
CHANGED = ".omnirun-changed"  # The subfolder for result files that someone may have edited, once they are made again.
SUBTITLE_FORMATS = "srt", "vtt"
OVERWRITE_HINT = "Choose another folder, or add overwrite=true to start it afresh."
# A shard is the safetensors files of many results, end to end. Each one's record has its offsets under this key.
SHARD_RANGE = "tensors_range"
_SHARD_NAME = re.compile(r"tensors-[0-9a-f]{16}\.shard")
SCORER_DIGESTS = "quality_sha256"  # A record's key for the digest of the scorer behind each of its scores.
CHECKSUMS = "checksums"  # A record's key for the checksum of each of its files, by the field that names the file.
RETRY_SEED = "retry_seed"  # A failed record's key for the seed of the next run, if its own seed would only fail again.
# A record has these keys beside the fields of a result.
_FOLDER_KEYS = "request_sha256", "revision_sha256", "subtitles", SHARD_RANGE, SCORER_DIGESTS, CHECKSUMS, RETRY_SEED
_FILE_FIELDS = "audio", "subtitles", "tensors"

Record = dict[str, Any]  # One line of results.jsonl.


def read_results(folder: str | os.PathLike[str], *, partial: bool = False) -> list[Result]:
    """A job's results, in the order of its requests, with their audio and tensors.

    Raises ConfigError if a file is damaged, or if the job has not ended. `partial` takes what such a job has so far.
    """
    folder = Path(folder)
    job, records = read_job(folder)
    if not partial and (problem := why_incomplete(folder, job, records)):
        if "items" in job:
            raise ConfigError(problem)
        # The release that wrote this folder read it without complaint, and what it stored must keep opening.
        logger.warning("The job in %s has not ended, so results may be missing.", folder)
    check_files(folder, records)
    return [read_result(folder, record) for record in records]


def read_result(folder: Path, record: Record) -> Result:
    fields = {key: value for key, value in record.items() if key not in _FOLDER_KEYS}
    if "audio" in record:
        audio_path = os.fsencode(folder / record["audio"])
        fields["audio"], fields["sample_rate"] = soundfile.read(audio_path, dtype="float32")
    fields["tensors"] = read_tensors(folder, record)
    return Result(**fields)


def read_job(folder: Path) -> tuple[dict[str, Any], list[Record]]:
    """A folder's job.json, and its records in the order of the job's requests."""
    job = parse_job((folder / JOB).read_bytes()) if (folder / JOB).exists() else None
    if job is None:
        raise ConfigError(f"{folder} is not a result folder: its job.json is missing or damaged.")
    version = job["format_version"]
    if version > SHARDED_FORMAT_VERSION:
        raise ConfigError(f"{folder} has format version {version}, from a newer omnirun. Upgrade to read it.")
    if not (folder / RESULTS).exists():
        return job, []
    with (folder / RESULTS).open("rb") as file:
        return job, sorted(parse_records(file, folder), key=lambda record: record["index"])


def why_incomplete(folder: Path, job: dict[str, Any], records: list[Record]) -> str | None:
    """The message for a job that is running, was stopped or has lost records. A pipe's has no count of its items."""
    total = job.get("items")
    if (folder / METRICS).exists() and len(records) >= (total or 0):
        return None
    count = f"{len(records)} of its {total}" if total else len(records)
    return (
        f"the job in {folder} has not ended, and has {count} results. "
        "Run it again to finish it, or pass partial=True to read those."
    )


def check_files(folder: Path, records: list[Record], fields: Sequence[str] = _FILE_FIELDS) -> None:
    """Raise ConfigError unless every file that these `fields` of the records name is as the job wrote it."""
    recorded_ns = (folder / RESULTS).stat().st_mtime_ns if records else 0
    for record in records:
        for name in spoiled_files(folder, record, recorded_ns, fields):
            raise ConfigError(
                f"{folder / name} is damaged, changed or missing, at result {record['id']!r}. "
                "Run the job again to make that result anew."
            )


def spoiled_files(folder: Path, record: Record, recorded_ns: int, fields: Sequence[str] = _FILE_FIELDS) -> list[str]:
    """Those of a record's files that are not as the job wrote them. `recorded_ns` is the time of results.jsonl."""
    names = {field: os.path.basename(record[field]) for field in fields if field in record}
    return [name for field, name in names.items() if not _is_intact(folder / name, record, field, recorded_ns)]


def _is_intact(path: Path, record: Record, field: str, recorded_ns: int) -> bool:
    """Earlier releases noted no checksums, so their files can be checked only for their form."""
    offsets = record.get(SHARD_RANGE) if field == "tensors" else None
    try:
        if offsets and path.stat().st_size < offsets[1]:
            return False
        if checksum := record.get(CHECKSUMS, {}).get(field):
            return integrity.matches(path, checksum, recorded_ns, offsets)
    except OSError:
        return False
    return bool(offsets) or integrity.is_well_formed(path)


def read_tensors(folder: Path, record: Record) -> dict[str, Tensor]:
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


def takes_folder(item_id: str) -> str:
    """The name of the folder that holds one item's segments."""
    return hashlib.sha256(ascii(item_id).encode()).hexdigest()[:32]


def new_shard_name() -> str:
    return f"tensors-{os.urandom(8).hex()}.shard"


def is_shard(name: str) -> bool:
    return _SHARD_NAME.fullmatch(name) is not None


def parse_job(content: bytes) -> dict[str, Any] | None:
    """Parse a job.json. Returns None if it is damaged, or is not omnirun's."""
    try:
        job = json.loads(content)
        return job if isinstance(job["format_version"], int) else None
    except (ValueError, KeyError, TypeError):
        return None


def parse_object(content: bytes) -> dict[str, Any]:
    """Parse a JSON object. A damaged one is empty."""
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):
        return {}


def parse_outdated(content: bytes) -> dict[str, list[str]]:
    """Parse the list of outdated files. A damaged one names none, so its files count as someone else's."""
    try:
        return {item_id: list(map(os.path.basename, names)) for item_id, names in json.loads(content).items()}
    except (ValueError, AttributeError, TypeError):
        return {}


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
    return [os.path.basename(record[field]) for field in _FILE_FIELDS if field in record]
