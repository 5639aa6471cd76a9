"""Cuts a long text into segments that a talker reads well.

A stored take is found by its segment's words, so a change that moves a cut has those segments spoken again.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from omnirun.narrator.text.paragraphs import paragraphs
from omnirun.narrator.text.sentences import CLOSERS, LOOKAHEAD, NUMBER, STOP, abbreviates, cut_outside, sentences
from omnirun.request.languages import detect_language, language_code
from omnirun.request.request import Request
from omnirun.request.spoken_text import spoken_length

LONGEST_SEGMENT = 300  # This is a `spoken_length`.
_CLAUSE_END = re.compile(f"[;:,—]{CLOSERS} |[，、；：]")
_WORD_END = re.compile(r"(?<!\.) ")  # skips a space after a full stop, to keep an abbreviation with its word
_NUMBER_OR_WORD = re.compile(f"{NUMBER.pattern} | [A-Za-z]+ | [ァ-ー]+", re.VERBOSE)

Fits = Callable[[str], bool]  # says whether a text is short enough for a segment


class Segment(NamedTuple):
    """The words of one request, and their place in the text. `script` makes a Line of it, with a pause and a voice."""

    text: str
    opens_paragraph: bool
    opens_scene: bool = False  # it follows a paragraph without words, such as `* * *`


def cuts_every_sentence(request: Request) -> bool:
    """Whether each sentence is to be a segment. Subtitles need that, since each cue is a segment."""
    return request.split == "sentence" or (bool(request.subtitles) and request.split != "none")


def split(
    text: str, *, pack: bool, language: str | None = None, longest: int = LONGEST_SEGMENT, fits: Fits | None = None
) -> list[Segment]:
    """Splits a text into sentences or, with `pack`, into runs of sentences.

    A segment without a letter or a digit, such as `* * *`, is left out. `language` is the request's. Without one, each
    paragraph is cut by its own language, or else by that of the paragraph before.

    `longest` is a segment's most letters. A model that counts in another way gives `fits`, and `longest` then only
    cuts a clause that does not fit.
    """
    given = language_code(language)
    code = given or detect_language(text)
    segments = []
    after_break = False
    for paragraph in paragraphs(text):
        if not given and ". " in paragraph:  # only full stops depend on the language
            code = detect_language(paragraph, default=code)
        pieces: list[str] = []
        for sentence in sentences(paragraph, code):
            if fits:
                clauses = list(_split_into_clauses(sentence, code, longest, fits))
                pieces += clauses if pack else _pack(clauses, fits)
            else:
                pieces += _split_sentence(sentence, code, longest)
        if pack:
            pieces = _pack(pieces, fits or (lambda run: spoken_length(run) <= longest))
        spoken = [piece for piece in pieces if any(map(str.isalnum, piece))]
        for index, piece in enumerate(spoken):
            segments.append(Segment(piece.strip(), opens_paragraph=index == 0, opens_scene=after_break and index == 0))
        after_break = not spoken
    return segments


def _split_sentence(sentence: str, language: str, longest: int) -> Iterator[str]:
    """Yields the sentence in pieces that each fit a segment."""
    start = 0
    while True:
        room = _characters_that_fit(sentence[start : start + longest], longest)
        if start + room >= len(sentence):
            break
        cut = _forced_cut(sentence[start : start + room + LOOKAHEAD], room, language)
        yield sentence[start : start + cut]
        start += cut
    yield sentence[start:]


def _split_into_clauses(sentence: str, language: str, longest: int, fits: Fits) -> Iterator[str]:
    """Yields the sentence if it fits, and otherwise each of its clauses."""
    if fits(sentence):
        yield sentence
        return
    ends = [mark.end() for mark in _CLAUSE_END.finditer(sentence)]
    for start, end in itertools.pairwise([0, *ends, len(sentence)]):
        clause = sentence[start:end]
        yield from [clause] if fits(clause) else _split_sentence(clause, language, longest)


def _characters_that_fit(text: str, longest: int) -> int:
    """Returns how many of the text's first characters fit a segment."""
    count = len(text)
    excess = spoken_length(text) - longest
    while excess > 0:
        count -= math.ceil(excess / 3)  # a character counts as three at most, so this never removes too many
        excess = spoken_length(text[:count]) - longest
    return count


def _forced_cut(text: str, room: int, language: str) -> int:
    """Returns the last place within `room` that ends a sentence, else a clause, else a word, and is not in a number."""
    stops = (stop for stop in STOP.finditer(text) if not abbreviates(stop, language))
    for ends in stops, _CLAUSE_END.finditer(text), _WORD_END.finditer(text):
        cuts = [end.end() for end in ends if end.end() <= room]
        for cut in reversed(cuts):
            if cut_outside(NUMBER, text, cut) == cut:
                return cut
    return cut_outside(_NUMBER_OR_WORD, text, room) or room


def _pack(pieces: list[str], fits: Fits) -> list[str]:
    """Joins consecutive pieces into runs that each fit a segment."""
    runs = pieces[:1]
    for piece in pieces[1:]:
        if fits(runs[-1] + piece):
            runs[-1] += piece
        else:
            runs.append(piece)
    return runs
