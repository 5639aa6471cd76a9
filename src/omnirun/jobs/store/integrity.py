"""Tells whether a result's file still holds what its job wrote."""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NotRequired, TypedDict, cast

import safetensors
import soundfile

from omnirun.audio.containers import first_fault
from omnirun.jobs.store.stored import CHECKSUMS, FILE_FIELDS, SHARD_RANGE, Record


class Checksum(TypedDict):
    """Describes a file, or one result's range of a shard."""

    sha256: str
    size: NotRequired[int]  # A shard grows, so its ranges have neither of these.
    mtime_ns: NotRequired[int]


def range_checksum(content: bytes) -> Checksum:
    return {"sha256": _digest(io.BytesIO(content))}


def file_checksum(file: BinaryIO) -> Checksum:
    status = os.fstat(file.fileno())
    return {"sha256": _digest(file), "size": status.st_size, "mtime_ns": status.st_mtime_ns}


def spoiled_files(folder: Path, record: Record, recorded_ns: int, fields: Sequence[str] = FILE_FIELDS) -> list[str]:
    """Those of a record's files that are not as the job wrote them. `recorded_ns` is the time of results.jsonl."""
    names = {field: os.path.basename(record[field]) for field in fields if field in record}
    return [name for field, name in names.items() if not _is_intact(folder / name, record, field, recorded_ns)]


def _is_intact(path: Path, record: Record, field: str, recorded_ns: int) -> bool:
    checksum = record.get(CHECKSUMS, {}).get(field)
    offsets = record.get(SHARD_RANGE) if field == "tensors" else None
    try:
        return checksum is not None and _matches(path, checksum, recorded_ns, offsets)
    except OSError:
        return False


def _matches(path: Path, checksum: Checksum, recorded_ns: int, offsets: list[int] | None) -> bool:
    """Whether a file, or the part of it between two `offsets`, has this checksum. Raises OSError.

    A file is read only if it may have changed since `recorded_ns`. Its ctime shows that, and cannot be set back.
    """
    status = path.stat()
    if status.st_size != checksum.get("size", status.st_size) or (offsets and status.st_size < offsets[1]):
        return False
    has_same_time = status.st_mtime_ns == checksum.get("mtime_ns", status.st_mtime_ns)
    if has_same_time and status.st_ctime_ns < recorded_ns:
        return True
    with path.open("rb") as file:
        if offsets is None:
            return _digest(file) == checksum["sha256"]
        start, end = offsets
        file.seek(start)
        return range_checksum(file.read(end - start)) == checksum


def is_well_formed(path: Path) -> bool:
    """Whether a file opens in the format that its suffix names, and is as long as it says."""
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt"):
                return True
        if path.suffix in (".srt", ".vtt"):
            return path.stat().st_size > 0
        with soundfile.SoundFile(os.fsencode(path)) as audio, path.open("rb") as file:
            if audio.format in ("WAV", "RF64"):
                return _has_whole_riff(file)
            if audio.format == "OGG":
                return first_fault(file.fileno(), "ogg") is None
            audio.seek(-1, os.SEEK_END)
            return len(audio.read(1)) == 1
    except (OSError, safetensors.SafetensorError, soundfile.SoundFileError):
        return False


def _has_whole_riff(file: BinaryIO) -> bool:
    """libsndfile reads a WAV file that is cut short as a shorter one, so its header is compared here."""
    header = file.read(28)
    size = header[20:28] if header.startswith(b"RF64") else header[4:8]
    return 8 + int.from_bytes(size, "little") <= file.seek(0, os.SEEK_END)


def _digest(file: BinaryIO) -> str:
    return hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()[:16]
