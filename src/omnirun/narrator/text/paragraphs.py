"""Finds a text's paragraphs, and joins the lines that an editor wrapped."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator

from omnirun.narrator.text.sentences import CLOSERS

_WRAP_COLUMNS = range(25, 201)  # the columns at which an editor might wrap
_RAGGED_COLUMNS = 12  # an editor that balances its lines may wrap this many columns early
_UNBREAKABLE = re.compile(r"[!-~]{40}")  # a long run without spaces, such as a URL, which may run past the margin
# The scripts that put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u2e80-\u9fff\uf900-\ufaff\uff00-\uff60\U00020000-\U0003ffff]")
_BULLET = re.compile(r"\s*[-*•] ")
_FINAL_STOP = re.compile(f"[.!?…।؟。！？]{CLOSERS}\\Z")

_SOFT_HYPHEN = "\u00ad"
_LETTERS = "[A-Za-zÀ-ÖØ-öø-\u024f\u0370-\u052f]+"  # Latin, Greek and Cyrillic: the scripts that are hyphenated
_WORD = re.compile(f"{_LETTERS}(?:-{_LETTERS})*")
_BROKEN_WORD = re.compile(f"({_WORD.pattern})[-\u2010]\\Z")
# Before or after a hyphen, these are far more often half of a compound than a syllable of a broken word.
_FIRST_HALVES = re.compile(
    "well|ill|self|half|non|old|long|short|high|low|twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety|peut|из|кое"
)
_SECOND_HALVES = re.compile(
    "known|based|free|friendly|years?|thirds|moi|toi|lui|nous|vous|ils?|elles?|là|mêmes?|lhes?|нибудь|либо"
)
_SUFFIXES = "ness", "er", "est", "ing", "ish", "ly", "ed", "en", "age"
_CONJUNCTIONS = "and", "und", "oder", "bzw", "sowie"  # as in `Ein- und Ausgang`


def paragraphs(text: str) -> Iterator[str]:
    """Yields each paragraph as one line, with single spaces."""
    words = functools.cache(lambda: _words(text))
    for has_text, group in itertools.groupby(_lines(text), bool):
        if not has_text:
            continue
        block = list(group)
        width = _wrap_width(block)
        parts: list[str] = []
        for line, following in itertools.pairwise(block):
            if _ends_paragraph(line, following, width):
                yield _single_spaced([*parts, line.lstrip()])
                parts = []
            else:
                parts.append(_unwrap_line(line.lstrip(), following.lstrip(), words))
        last = block[-1].lstrip().removesuffix(_SOFT_HYPHEN)
        yield _single_spaced([*parts, last])


def _single_spaced(parts: list[str]) -> str:
    text = "".join(parts)
    return " ".join(text.split())


def _lines(text: str) -> Iterator[str]:
    """Yields the text's lines. A soft hyphen is kept only at a line's end, where it shows that the word goes on."""
    for line in text.replace("\u2029", "\n\n").splitlines():
        visible = line.replace(_SOFT_HYPHEN, "").rstrip()
        goes_on = visible and line.rstrip().endswith(_SOFT_HYPHEN)
        yield visible + _SOFT_HYPHEN if goes_on else visible


def _wrap_width(block: list[str]) -> int | None:
    """Returns the column at which an editor wrapped these lines, or None if each line is a paragraph."""
    width = max((_columns(line) for line in block if not _UNBREAKABLE.search(line)), default=0)
    if width not in _WRAP_COLUMNS:
        return None
    if len(block) > 3:  # an editor's wraps do not nearly all fall at the end of a sentence
        sentence_ends = sum(1 for line in block if _ends_with_stop(line))
        if sentence_ends > 0.8 * len(block):
            return None
    return width


def _ends_with_stop(line: str) -> bool:
    return _FINAL_STOP.search(line[-8:]) is not None


def runs_on(line: str, following: str) -> bool:
    """Whether a sentence plainly goes on across a line break. Neither text has white space at the break."""
    if following[0].islower() or line[-1] in ",;，、；" + _SOFT_HYPHEN:
        return True
    return line[-1] == "-" and line[-2:-1].isalnum() and following[0].isalnum()


def _ends_paragraph(line: str, following: str, width: int | None) -> bool:
    """Whether the line break after `line` is the author's, and not an editor's wrap."""
    word = following.split(maxsplit=1)[0]
    if runs_on(line, word):
        return False
    if width is None or _BULLET.match(following):
        return True
    if not (_ends_with_stop(line) or 2 * _columns(line) < width):  # the line ends no sentence, and is no heading
        return False
    if _indent(following) > _indent(line) or following[0] in "\t\u3000":
        return True
    # An editor would not have wrapped here if the next word had fitted. An unspaced script wraps at any character.
    word_columns = 2 if _UNSPACED.search(word) else _columns(word)
    return _columns(line) + word_columns + _RAGGED_COLUMNS < width


def _unwrap_line(line: str, following: str, words: Callable[[], set[str]]) -> str:
    """Returns `line` ready for `following` to be appended: with a space added, a hyphen removed, or unchanged.

    `words` returns the words of the whole text.
    """
    if line[-1] == _SOFT_HYPHEN:
        return line[:-1]
    before = _BROKEN_WORD.search(line[-40:])
    after = _WORD.match(following)
    if before and after:
        if after[0] in _CONJUNCTIONS and (before[1] + after[0]).lower() not in words():
            return line + " "
        return line if _is_compound(before[1], after[0], words()) else line[:-1]
    ends_in_dash = line[-1] in "-\u2010—" and line[-2:-1].strip()
    if ends_in_dash or _UNSPACED.search(line[-2:] + following[:2]):
        return line
    return line + " "


def _is_compound(before: str, after: str, words: set[str]) -> bool:
    """Whether a hyphen at a line's end is the author's, as in `well-known`, and not an editor's, as in `docu-ment`."""
    if after[0].isupper() and not (before + after).isupper():
        return True
    before = before.lower()
    after = after.lower()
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
    """Returns the line's width on screen, where a wide character takes two columns and a combining one takes none."""
    if line.isascii():
        return len(line)
    columns = 0
    for character in line:
        if not unicodedata.combining(character):
            columns += 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
    return columns


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
