"""Finds a text's paragraphs, and joins the lines that an editor wrapped."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator

from omnirun.request.sentences import CLOSERS

_WRAPS = range(25, 201)  # the columns at which an editor might wrap
_RAGGED = 12  # one that balances its lines may stop this much early
_UNBREAKABLE = re.compile(r"[!-~]{40}")  # such as a URL, which may run past the margin
_UNSPACED = re.compile("[\u0e00-\u0eff\u2e80-\u9fff\uf900-\ufaff\uff00-\uff60\U00020000-\U0003ffff]")
_BULLET = re.compile(r"\s*[-*•] ")
_FINAL_STOP = re.compile(f"[.!?…।؟。！？]{CLOSERS}\\Z")

_SOFT_HYPHEN = "\u00ad"
_LETTERS = "[A-Za-zÀ-ÖØ-öø-\u024f\u0370-\u052f]+"  # Latin, Greek and Cyrillic: the scripts that are hyphenated
_WORD = re.compile(f"{_LETTERS}(?:-{_LETTERS})*")
_BROKEN_WORD = re.compile(f"({_WORD.pattern})[-\u2010]\\Z")
# Words that a hyphen joins to another far more often than they are another's first or last syllable.
_FIRST_HALVES = re.compile(
    "well|ill|self|half|non|old|long|short|high|low|twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety|peut|из|кое"
)
_SECOND_HALVES = re.compile(
    "known|based|free|friendly|years?|thirds|moi|toi|lui|nous|vous|ils?|elles?|là|mêmes?|lhes?|нибудь|либо"
)
_SUFFIXES = "ness", "er", "est", "ing", "ish", "ly", "ed", "en", "age"
_CONJUNCTIONS = "and", "und", "oder", "bzw", "sowie"  # as in `Ein- und Ausgang`


def paragraphs(text: str) -> Iterator[str]:
    """Each on one line, with single spaces."""
    words = functools.cache(lambda: _words(text))
    for filled, group in itertools.groupby(_lines(text), bool):
        if not filled:
            continue
        block = list(group)
        width = _wrapped_at(block)
        parts: list[str] = []
        for line, following in itertools.pairwise(block):
            if _ends_paragraph(line, following, width):
                yield " ".join("".join([*parts, line.lstrip()]).split())
                parts = []
            else:
                parts.append(_continued(line.lstrip(), following.lstrip(), words))
        last = block[-1].lstrip().removesuffix(_SOFT_HYPHEN)
        yield " ".join("".join([*parts, last]).split())


def _lines(text: str) -> Iterator[str]:
    """A soft hyphen is kept only at a line's end, where it shows that the word goes on."""
    for line in text.replace("\u2029", "\n\n").splitlines():
        visible = line.replace(_SOFT_HYPHEN, "").rstrip()
        goes_on = visible and line.rstrip().endswith(_SOFT_HYPHEN)
        yield visible + _SOFT_HYPHEN if goes_on else visible


def _wrapped_at(block: list[str]) -> int | None:
    """None if each line is a paragraph."""
    width = max((_columns(line) for line in block if not _UNBREAKABLE.search(line)), default=0)
    stopped = len(block) > 3 and sum(bool(_FINAL_STOP.search(line[-8:])) for line in block) > 0.8 * len(block)
    return width if width in _WRAPS and not stopped else None


def _ends_paragraph(line: str, following: str, width: int | None) -> bool:
    """Whether the author broke this line, and not an editor."""
    word = following.split(maxsplit=1)[0]
    if word[0].islower() or line[-1] in ",;，、；" + _SOFT_HYPHEN:
        return False
    if line[-1] == "-" and line[-2:-1].isalnum() and word[0].isalnum():
        return False
    if width is None or _BULLET.match(following):
        return True
    if not (_FINAL_STOP.search(line[-8:]) or 2 * _columns(line) < width):  # neither a sentence nor a heading ends
        return False
    indented = _indent(following) > _indent(line) or following[0] in "\t\u3000"
    return indented or _columns(line) + (2 if _UNSPACED.search(word) else _columns(word)) + _RAGGED < width


def _continued(line: str, following: str, words: Callable[[], set[str]]) -> str:
    """The line, ending as it must for the following one to be added. `words` gives those of the whole text."""
    if line[-1] == _SOFT_HYPHEN:
        return line[:-1]
    before, after = _BROKEN_WORD.search(line[-40:]), _WORD.match(following)
    if before and after:
        if after[0] in _CONJUNCTIONS and (before[1] + after[0]).lower() not in words():
            return line + " "
        return line if _is_compound(before[1], after[0], words()) else line[:-1]
    ends_in_dash = line[-1] in "-\u2010—" and line[-2:-1].strip()
    return line if ends_in_dash or _UNSPACED.search(line[-2:] + following[:2]) else line + " "


def _is_compound(before: str, after: str, words: set[str]) -> bool:
    """Whether a hyphen at a line's end is the author's, as in `well-known`, and not an editor's, as in `docu-ment`."""
    if after[0].isupper() and not (before + after).isupper():
        return True
    before, after = before.lower(), after.lower()
    if f"{before}-{after}" in words:
        return True
    if before + after in words or after in _SUFFIXES:
        return False
    if len(before) == 1 or "-" in before + after:
        return True
    return bool(_FIRST_HALVES.fullmatch(before) or _SECOND_HALVES.fullmatch(after))


def _words(text: str) -> set[str]:
    return {word[0].lower() for word in _WORD.finditer(text)}


def _columns(line: str) -> int:
    if line.isascii():
        return len(line)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line if not unicodedata.combining(c))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
