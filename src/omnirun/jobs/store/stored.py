"""The format of a job's store: the names of its files, and how its JSON is parsed. This does not import torch."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from omnirun.errors import ConfigError

FORMAT_VERSION = 3  # migration.py upgrades the earlier ones.
JOB = "job.json"
RESULTS = "results.jsonl"
METRICS = "metrics.json"
SCRATCH = ".omnirun-partial"  # The subfolder for uncommitted files, and for what else an unfinished job needs.
TAKES = ".omnirun-takes"  # The subfolder for the segments of long texts, which stay for the run after an edit.
# The files of edited items, by id. They stay until new ones replace them, but no record says that they are the job's.
OUTDATED = f"{SCRATCH}/outdated.json"
# The version of each file that is about to get its name, until its record is written. So a kill leaves none unowned.
COMMITTING = f"{SCRATCH}/committing.json"
CHANGED = ".omnirun-changed"  # The subfolder for files that a result would replace, and that may be a user's work.
SUBTITLE_FORMATS = "srt", "vtt"
OVERWRITE_HINT = "Choose another folder, or add overwrite=true to start it afresh."
# A shard is the safetensors files of many results, end to end. Each one's record has its offsets under this key.
SHARD_RANGE = "tensors_range"
_SHARD_NAME = re.compile(r"tensors-[0-9a-f]{16}\.shard")
SCORER_DIGESTS = "quality_sha256"  # A record's key for the digest of the scorer behind each of its scores.
CHECKSUMS = "checksums"  # A record's key for the checksum of each of its files, by the field that names the file.
RETRY_SEED = "retry_seed"  # A failed record's key for the seed of the next run, if its own seed would only fail again.
# A record has these keys beside the fields of a result.
FOLDER_KEYS = "request_sha256", "revision_sha256", "subtitles", SHARD_RANGE, SCORER_DIGESTS, CHECKSUMS, RETRY_SEED
FILE_FIELDS = "audio", "subtitles", "tensors"
ENDED = "stop", "length"  # The finish reasons of a request that neither failed nor was aborted.

Record = dict[str, Any]  # One line of results.jsonl.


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
    return [os.path.basename(record[field]) for field in FILE_FIELDS if field in record]


def has_ended(record: Record) -> bool:
    return record["finish_reason"] in ENDED
