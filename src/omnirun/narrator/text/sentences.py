"""Finds where a sentence ends, and where one that is too long may be cut.

A pattern finds the marks that could end a sentence, and sentencex judges each full stop by its language's rules. It is
shown only the words around the stop. Given a whole text, it would keep a quotation of any length in one piece, cut
inside `file.Name`, and hold the GIL for a time that grows with the square of a Chinese paragraph's length. Nor could a
text that is still being written then be cut where the finished one is.
"""

import re
from collections.abc import Iterator

from omnirun.request.spoken_text import WIDE

CLOSERS = "(?: »|[\"'\u201c\u201d\u2019«»)\\]）」』】》*_])*+"
LOOKAHEAD = 32  # no decision about a cut looks at more than this many characters after it

_WIDE_MARK = f"(?<![。｡！？])[。｡！？]++|(?<=[{WIDE}])(?<![\\dＡ-ｚ])(?:．|[.!?]++(?=[{WIDE}]))"
_WIDE_STOP = f"(?:{_WIDE_MARK})[\u201d\u2019）」』】》]*+(?![とっ]) ?"
STOP = re.compile(f"(?P<wide>{_WIDE_STOP})|[.!?…।؟]{CLOSERS} ")
_STOP_START = re.compile("[.!?…।؟。｡！？．]")  # the characters with which a STOP can begin
# This skips a leading dash, which introduces the narrator's words after a line of dialogue.
_NEXT_WORD = re.compile(r"(?:[—\u2013] )?(\S{0,20})")

# Abbreviations that sentencex 1.0 does not know, or knows in only some of the languages that use them.
_ABBREVIATION = re.compile(
    r"""
    (?: \b[A-HJ-ZÀ-ÖА-Ю]                     # an initial, or the French M.
      | \b[^\W\d]\.\ ?[^\W\d]                # i.e., z. B.
      | \d{4}\.\ \d\d?\.\ \d\d?              # a Korean date
      | \b(?:Mrs?|Ms|Messrs|Dr|Prof|St|Mt|Jr|Sr|Rev|Gen|Capt|Col|Lt|Sgt|vs|cf|approx
            |Mmes?|Mlles?|Mgr|Pr|Ste|bd|[Ss]ig|[Dd]ott|[Aa]vv|Dña|Sra|Srta|Dra|Profa|Av|Exa|Exma|Sta
            |inkl|exkl|zzgl|bspw|Dipl|geb|Hrsg|allg|engl|dt|insb|св|оз|пос|обл|напр|доц)
    )\.\ \Z
    """,
    re.VERBOSE,
)
_BEFORE_A_NUMBER = re.compile(
    r"\b(?:No|(?i:fig|vol|ch|eq|pp?|n|p[aá]g[gs]?|cap|núm|tel|max|aprox|рис|ок|гл|табл|ст))\. \Z"
    r"|\b\d\d?\. \d\d?\. \Z"  # a date's day and month
)
# An ordinal number after an article. sentencex knows only the ordinals that come before a month.
_GERMAN_ORDINAL = re.compile(
    r"\b(?:der|die|das|de[mns]|am|im|vom|zu[mr]|beim|(?:[dms]?ein|ihr|unser)(?:e[mnrs]?)?|jede[mnrs]?) \d{1,3}\. \Z",
    re.IGNORECASE,
)
_SMALL_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,2}\. \Z")
_DATE = re.compile(r"\d\. \d\d?\.")

_DIGITS = "[\\d〇一二三四五六七八九十百千万萬億亿兆]+"
_CURRENCY = "[$€£¥₽₩＄￥]"
NUMBER = re.compile(
    rf"""
    (?:{_CURRENCY}|[-\u2212])? {_DIGITS}
    (?: [.,:/'\u2019．，：／]{_DIGITS} | \ \d{{3}}(?!\d) )*  # fractions, times and groups of thousands
    (?: \ ?(?:{_CURRENCY}|[%％]) | [円元원年月日時时分秒] )?
    """,
    re.VERBOSE,
)


def sentences(paragraph: str, language: str) -> Iterator[str]:
    """Yields the paragraph's sentences, which join to give it back exactly.

    The paragraph must have no white space except spaces. `language` is a code such as `de`.
    """
    start = 0
    # Searching for STOP directly is far slower, and holds the GIL all that time.
    for mark in _STOP_START.finditer(paragraph):
        if mark.start() < start:
            continue
        stop = STOP.match(paragraph, mark.start())
        if stop and ends_sentence(stop, language):
            yield paragraph[start : stop.end()]
            start = stop.end()
    yield paragraph[start:]


def ends_sentence(stop: re.Match[str], language: str) -> bool:
    """Whether `stop`, a match of STOP, ends a sentence."""
    if stop["wide"]:
        return True
    next_word = _next_word(stop)[1]
    return not next_word[:1].islower() and not abbreviates(stop, language)


def abbreviates(stop: re.Match[str], language: str) -> bool:
    """Whether this is the full stop of an abbreviation, an initial or an ordinal number."""
    import sentencex

    if stop[0] != ". ":
        return False
    before = stop.string[max(stop.end() - 24, 0) : stop.end()]
    after = _next_word(stop)[1]
    if _ABBREVIATION.search(before) or _DATE.match(before[-3:] + after):
        return True
    if after[:1].isdigit() and _BEFORE_A_NUMBER.search(before):
        return True
    if language == "de" and _GERMAN_ORDINAL.search(before):
        return True
    number = _SMALL_NUMBER.search(before)
    if number and _starts_sentence(stop.string, stop.end() - len(number[0]), language):  # the number of a list item
        return True
    letters = re.search(r"\w+", after)
    word = letters[0] if letters else "A"
    last_sentence: str = sentencex.segment(language, before + word)[-1]
    return last_sentence.strip() != word


def is_decided(stop: re.Match[str]) -> bool:
    """Whether a text that is still being written already holds all that `ends_sentence` needs to judge `stop`."""
    last_needed = stop if stop["wide"] else _next_word(stop)
    return last_needed.end() < len(stop.string)


def cut_outside(pattern: re.Pattern[str], text: str, cut: int) -> int:
    """Returns `cut`, moved back to the start of a match of `pattern` if it falls inside one."""
    for match in pattern.finditer(text):
        if match.start() < cut < match.end():
            return match.start()
    return cut


def _starts_sentence(text: str, place: int, language: str) -> bool:
    earlier = STOP.finditer(text, max(place - 8, 0), place)
    return place == 0 or any(stop.end() == place and ends_sentence(stop, language) for stop in earlier)


def _next_word(stop: re.Match[str]) -> re.Match[str]:
    word = _NEXT_WORD.match(stop.string, stop.end())
    assert word  # the pattern also matches the empty string
    return word
