"""Cuts a long text into pieces that a talker reads well.

A text that stopped half way resumes by counting its finished segments, so the rules that cut it have a version. These
are version 2. A change that moves any cut needs a new version, with the old one kept as `segments_v1` is.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from omnirun.request import segments_v1
from omnirun.request.languages import detect_language, language_code
from omnirun.request.paragraphs import paragraphs
from omnirun.request.sentences import CLOSERS, LOOKAHEAD, NUMBER, STOP, WIDE, abbreviates, cut_outside, sentences

# Lengths are in Latin letters. A Chinese character takes about as long to say as three.
LONGEST_UNSPLIT, _LONGEST_SEGMENT = 600, 300
_WIDE_RUN = re.compile(f"[{WIDE}]+")
_CLAUSE_END = re.compile(f"[;:,—]{CLOSERS} |[，、；：]")
_WORD_END = re.compile(r"(?<!\.) ")  # not between an abbreviation and its word
_NUMBER_OR_WORD = re.compile(f"{NUMBER.pattern} | [A-Za-z]+ | [ァ-ー]+", re.VERBOSE)


class Segment(NamedTuple):
    text: str
    opens_paragraph: bool


def spoken_length(text: str) -> int:
    return len(text) + 2 * sum(map(len, _WIDE_RUN.findall(text)))


def split(text: str, *, pack: bool, language: str | None = None, rules: int = 2) -> list[Segment]:
    """Into sentences or, with `pack`, runs of them. What has no letter or digit, such as `* * *`, is left out.

    `language` is the request's. Without one, each paragraph is cut by its own language, or else by the one before it.
    """
    if rules == 1:
        return [Segment(*segment) for segment in segments_v1.split(text, pack=pack)]
    given = language_code(language)
    code = given or detect_language(text)
    segments = []
    for paragraph in paragraphs(text):
        if not given and ". " in paragraph:  # only full stops depend on the language
            code = detect_language(paragraph, default=code)
        pieces = [piece for sentence in sentences(paragraph, code) for piece in _shortened(sentence, code)]
        spoken = [piece for piece in (_packed(pieces) if pack else pieces) if any(map(str.isalnum, piece))]
        segments += [Segment(piece.strip(), index == 0) for index, piece in enumerate(spoken)]
    return segments


def _shortened(sentence: str, language: str) -> Iterator[str]:
    """In pieces that each fit a segment."""
    start = 0
    while start + (room := _fitting(sentence[start : start + _LONGEST_SEGMENT])) < len(sentence):
        cut = _forced_cut(sentence[start : start + room + LOOKAHEAD], room, language)
        yield sentence[start : start + cut]
        start += cut
    yield sentence[start:]


def _fitting(text: str) -> int:
    """How many of its characters fit a segment."""
    count = len(text)
    while (excess := spoken_length(text[:count]) - _LONGEST_SEGMENT) > 0:
        count -= math.ceil(excess / 3)
    return count


def _forced_cut(text: str, room: int, language: str) -> int:
    """The last place within `room` that ends a sentence, else a clause, else a word. It is never inside a number."""
    stops = (stop for stop in STOP.finditer(text) if not abbreviates(stop, language))
    for ends in stops, _CLAUSE_END.finditer(text), _WORD_END.finditer(text):
        for cut in reversed([end.end() for end in ends if end.end() <= room]):
            if cut_outside(NUMBER, text, cut) == cut:
                return cut
    return cut_outside(_NUMBER_OR_WORD, text, room) or room


def _packed(pieces: list[str]) -> list[str]:
    runs, room = [""], _LONGEST_SEGMENT
    for piece in pieces:
        if (length := spoken_length(piece)) > room:
            runs.append("")
            room = _LONGEST_SEGMENT
        runs[-1] += piece
        room -= length
    return runs
