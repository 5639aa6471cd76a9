"""Cuts a text that arrives in pieces into segments, with a pause before each paragraph.

`script.py` does the same for a finished text. This one cannot know at which column an editor wrapped the lines, so
every line break ends a paragraph, unless the sentence plainly runs on.
"""

import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from omnirun.models.api import PromptFeed
from omnirun.narrator.text.paragraphs import runs_on
from omnirun.narrator.text.script import SCENE_PAUSES, check_total_pause
from omnirun.narrator.text.segments import cuts_every_sentence
from omnirun.narrator.text.sentences import LOOKAHEAD, NUMBER, STOP, cut_outside, ends_sentence, is_decided
from omnirun.request.languages import detect_language, language_code
from omnirun.request.request import Request

_CONTEXT_CHARACTERS = 300  # how much of the earlier segments is kept, to help detect the language
_LINE_BREAK = re.compile(r"(?<=\S)[^\S\n\u2029]*+[\n\u2029]\s*+(?=\S)")


class Piece(NamedTuple):
    """Some new text of a segment. It is to a text that is still being written what a Line is to a finished one."""

    text: str
    ends_segment: bool
    pause_s: float = 0.0  # The silence before it. Only a segment's first piece has any.
    settings: Request | None = None  # Those that came with it, if they may differ from the text's first ones.
    # A talker that was trained with its thinker is given these in place of text, through a feed of its own.
    token_ids: tuple[int, ...] = ()
    open_feed: Callable[[], PromptFeed] | None = None


class Cutter:
    """Makes Pieces of a growing text. It finds the paragraphs and their pauses, and a Segmenter cuts each paragraph.

    The segments do not depend on how the text is divided into the strings that are fed.
    """

    def __init__(self, request: Request, target: int | None, max_letters: int | None) -> None:
        """A segment ends soon after `target` bytes, and never has more than the model's `max_letters`."""
        limit = sys.maxsize // 4
        if request.split != "none":
            limit = min(target or limit, max_letters * 2 // 3 if max_letters else limit)  # it may run on by a half
        self._segmenter = Segmenter(limit, every_sentence=cuts_every_sentence(request), language=request.language)
        self._paragraph_s = request.paragraph_pause_s or 0.0
        self._line_end = ""  # the last characters that were passed on
        self._held = ""  # the white space after them
        self._num_breaks = 0  # of paragraphs, since the last words
        self._has_spoken = False
        self._num_fed = 0
        self._paused_s = 0.0

    def feed(self, text: str, *, last: bool) -> Iterator[Piece]:
        """Raises RequestError."""
        self._num_fed += len(text)
        if not self._paragraph_s:
            yield from self._pieces(text, last=last)
            return
        start = len(self._line_end)
        text = self._line_end + self._held + text
        for gap in _LINE_BREAK.finditer(text):
            is_blank_line = gap[0].count("\n") > 1 or "\u2029" in gap[0]
            line_end = text[max(gap.start() - 2, 0) : gap.start()]
            if gap.start() >= start and (is_blank_line or not runs_on(line_end, text[gap.end()])):
                yield from self._pieces(text[start : gap.start()], last=True)
                self._num_breaks += 1
                start = gap.end()
        end = len(text.rstrip())
        yield from self._pieces(text[start:end], last=last)
        self._line_end = text[max(end - 2, 0) : end]
        self._held = text[end:]

    def _pieces(self, text: str, *, last: bool) -> Iterator[Piece]:
        for words, ends_segment in self._segmenter.feed(text, last=last):
            pause_s = 0.0
            if self._has_spoken and self._num_breaks:  # two breaks have a paragraph without words between them
                pause_s = self._paragraph_s * (SCENE_PAUSES if self._num_breaks > 1 else 1)
            self._has_spoken = True
            self._num_breaks = 0
            self._paused_s += pause_s
            check_total_pause(self._paused_s, self._num_fed)
            yield Piece(words, ends_segment, pause_s)


class Segmenter:
    """Finds where the segments of a growing text end.

    Past `limit` bytes a segment ends with its sentence or line, or failing that at a space, or else anywhere. Text
    that may yet belong to the next segment is held back, until enough has come to decide.
    """

    def __init__(self, limit: int, *, every_sentence: bool, language: str | None = None) -> None:
        """`language` is the request's. Without one, it is detected from the text before each full stop."""
        # The sizes in bytes past which a segment is cut at a sentence's end, at a space, and anywhere.
        self._sentence_limit = 0 if every_sentence else limit
        self._word_limit = limit * 4 // 3
        self._hard_limit = limit * 3 // 2
        self._language = language_code(language)
        self._earlier = ""  # the end of the segments before the current one
        self._text = ""  # all the text from the start of the current segment
        self._num_yielded = 0  # how many characters of `_text` have been yielded

    def feed(self, piece: str, *, last: bool) -> Iterator[tuple[str, bool]]:
        """Yields pairs of new text and whether that text ends its segment.

        A segment without a letter or a digit is left out.
        """
        self._text = (self._text + piece).lstrip()
        while self._text:
            end, is_cut = self._extent(last)
            segment = self._text[:end].rstrip()
            is_speakable = self._num_yielded > 0 or any(map(str.isalnum, segment))
            has_new_text = len(segment) > self._num_yielded
            if is_speakable and (is_cut or has_new_text):
                yield segment[self._num_yielded :], is_cut
                self._num_yielded = len(segment)
            if not is_cut:
                return
            self._earlier = f"{self._earlier}{segment} "[-_CONTEXT_CHARACTERS:]
            self._text = self._text[end:].lstrip()
            self._num_yielded = 0

    def _extent(self, last: bool) -> tuple[int, bool]:
        """Returns how many characters are sure to belong to the current segment, and whether it ends there."""
        text = self._text
        encoded = text.encode()
        if len(encoded) <= self._sentence_limit:
            return len(text), last
        # The three limits, in characters.
        sentence_limit = _characters_within(encoded, self._sentence_limit)
        word_limit = _characters_within(encoded, self._word_limit)
        hard_limit = _characters_within(encoded, self._hard_limit)

        # Start from the latest cut, which is a forced one. An earlier end of a line or a sentence then replaces it.
        spaced = re.sub(r"\s", " ", text[: hard_limit + LOOKAHEAD])
        is_cut = last or len(spaced) == hard_limit + LOOKAHEAD
        end = _forced_cut(spaced, word_limit, hard_limit) if is_cut else word_limit
        newline = text.find("\n", sentence_limit, end)
        if newline != -1 and newline + 1 < len(text):
            end = newline + 1
            is_cut = True
        for stop in STOP.finditer(spaced):
            if not sentence_limit < stop.end() <= end:
                continue
            if not (last or is_decided(stop)):
                return stop.end(), False
            language = self._language or detect_language(self._earlier + spaced[: stop.end()])
            if ends_sentence(stop, language):
                return stop.end(), True
        return end, is_cut


def _characters_within(encoded: bytes, size: int) -> int:
    """Returns how many whole characters the first `size` bytes of UTF-8 hold."""
    return len(encoded[:size].decode(errors="ignore"))


def _forced_cut(text: str, earliest: int, latest: int) -> int:
    """Returns a cut after the first space between `earliest` and `latest`, or else as late as possible.

    The cut falls inside a number only if that number covers the whole range.
    """
    for cut in range(earliest + 1, latest + 1):
        if text[cut - 1] == " " and cut_outside(NUMBER, text, cut) == cut:
            return cut
    before_number = cut_outside(NUMBER, text, latest)
    return before_number if before_number >= earliest else latest
