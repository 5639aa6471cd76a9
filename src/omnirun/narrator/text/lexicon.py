"""Respells whole words before a talker reads them."""

import bisect
import functools
import re
import unicodedata
from collections.abc import Mapping

from omnirun.request.spoken_text import WIDE

# Any place but one between two letters or digits. Chinese and Japanese mark no word's end, so there any place may be.
_BOUNDARY = re.compile(rf"(?<![^\W{WIDE}])|(?![^\W{WIDE}])")


class Respeller:
    """Applies a request's `lexicon` to a text, which may arrive in pieces. The longest entry that matches wins.

    An entry in lower case matches in any case. One with a capital matches only as it is written.
    """

    def __init__(self, lexicon: Mapping[str, str]) -> None:
        self._spellings = {_normalized(word).strip(): spelling for word, spelling in lexicon.items() if word.strip()}
        self._lengths = sorted({len(word) for word in self._spellings}, reverse=True)
        self._before = ""  # the last character that was passed on, which says whether a word can begin after it
        self._held = ""

    def feed(self, piece: str, *, last: bool) -> str:
        """Returns the new text to speak. Unless this is the `last` piece, an ending that may be an entry is held."""
        text = self._before + _normalized(self._held + piece)
        done = len(self._before)
        end = len(text)
        spoken = []
        for boundary in _BOUNDARY.finditer(text, done):
            start = boundary.start()
            if start < done:
                continue
            if not last and self._may_begin_entry(text, start):
                end = start
                break
            if entry := self._entry_at(text, start):
                length, spelling = entry
                spoken += [text[done:start], spelling]
                done = start + length
        spoken.append(text[done:end])
        self._before = text[max(end - 1, 0) : end]
        self._held = text[end:]
        return "".join(spoken)

    def _entry_at(self, text: str, start: int) -> tuple[int, str] | None:
        """The length and the new spelling of the entry that begins here, if one does."""
        for length in self._lengths:
            word = text[start : start + length]
            spelling = self._spellings.get(word, self._spellings.get(word.lower()))
            if spelling is not None and _BOUNDARY.match(text, start + len(word)):
                return len(word), spelling
        return None

    def _may_begin_entry(self, text: str, start: int) -> bool:
        if not 0 < len(text) - start <= max(self._lengths, default=0):
            return False
        ending = text[start:].lower()
        place = bisect.bisect_left(self._sorted_words, ending)
        return place < len(self._sorted_words) and self._sorted_words[place].startswith(ending)

    @functools.cached_property
    def _sorted_words(self) -> list[str]:
        return sorted(map(str.lower, self._spellings))


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text)
