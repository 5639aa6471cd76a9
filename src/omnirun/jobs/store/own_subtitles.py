"""Tells the subtitles that omnirun wrote beside an `output_file` from a user's own file of that name.

SubRip has no place for a mark, and a short text leaves nothing else beside its audio. So the cache remembers them.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from omnirun.audio.subtitles import subtitles
from omnirun.request.result import Result, TimedSegment
from omnirun.system import disk_cache

_CUE = re.compile(r"^(\d+):(\d\d):(\d\d[.,]\d+) --> (\d+):(\d\d):(\d\d[.,]\d+)\n(.*)$", re.MULTILINE)
_ROUNDING_S = 0.0011


def remember(content: bytes) -> None:
    with contextlib.suppress(OSError):
        note = _note(content)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def is_own(path: Path, takes: Iterable[Result]) -> bool:
    """Whether the file is exactly as omnirun wrote it. The `takes` are read only if the cache does not know it."""
    content = path.read_bytes()
    with contextlib.suppress(OSError):
        if _note(content).exists():
            return True
    if not _is_made_of(content.decode(errors="replace"), path.suffix, takes):
        return False
    remember(content)  # The takes may be gone by the time that the file is replaced.
    return True


def _is_made_of(content: str, suffix: str, takes: Iterable[Result]) -> bool:
    """Whether the file has our layout, starts with the audio, and has a take's words and length in each cue."""
    kind: Literal["srt", "vtt"] = "srt" if suffix == ".srt" else "vtt"
    spoken: dict[str, list[TimedSegment]] = {}
    for take in takes:
        for segment in take.segments or ():
            for cue in _cues(subtitles([segment], kind)):
                spoken.setdefault(cue["text"], []).append(segment)
    segments = []
    for cue in _cues(content):
        fitting = [x for x in spoken.get(cue["text"], ()) if abs(_length_s(x) - _length_s(cue)) <= _ROUNDING_S]
        if not fitting:
            return False
        segments.append(TimedSegment(text=fitting[0]["text"], start_s=cue["start_s"], end_s=cue["end_s"]))
    return bool(segments) and segments[0]["start_s"] == 0 and subtitles(segments, kind) == content


def _cues(content: str) -> list[TimedSegment]:
    return [
        TimedSegment(text=fields[6], start_s=_seconds(*fields[:3]), end_s=_seconds(*fields[3:6]))
        for fields in _CUE.findall(content)
    ]


def _seconds(hours: str, minutes: str, seconds: str) -> float:
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))


def _length_s(segment: TimedSegment) -> float:
    return segment["end_s"] - segment["start_s"]


def _note(content: bytes) -> Path:
    return disk_cache.entry("notes", hashlib.sha256(content).hexdigest(), suffix=".subtitles")
