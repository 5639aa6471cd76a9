"""Writes a result's segments as subtitles."""

import html
from collections.abc import Iterable
from typing import Literal

from omnirun.request.result import TimedSegment


def subtitles(segments: Iterable[TimedSegment], kind: Literal["srt", "vtt"]) -> str:
    """Returns the text of a SubRip or WebVTT file, with a cue for each segment that has words and audio."""
    blocks = ["WEBVTT\n"] if kind == "vtt" else []
    audible = (segment for segment in segments if segment["text"].strip() and segment["end_s"] > segment["start_s"])
    for number, segment in enumerate(audible, start=1):
        text = " ".join(segment["text"].split())  # a blank line would end the cue
        # SubRip has no escapes, so there an arrow, which would read as a cue's times, is written another way.
        text = html.escape(text, quote=False) if kind == "vtt" else text.replace("-->", "→")
        mark = "." if kind == "vtt" else ","
        blocks.append(f"{number}\n{_time(segment['start_s'], mark)} --> {_time(segment['end_s'], mark)}\n{text}\n")
    return "".join(f"{block}\n" for block in blocks)


def _time(seconds: float, decimal_mark: str) -> str:
    whole_seconds, milliseconds = divmod(round(1000 * seconds), 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{decimal_mark}{milliseconds:03}"
