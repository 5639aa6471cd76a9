"""Writes numbers as English words, for a voice that reads only letters."""

import re

_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = "", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"
_SCALES = {10**9: "billion", 10**6: "million", 1000: "thousand", 100: "hundred"}
_ORDINAL_STEMS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth"}
_ORDINAL_STEMS |= {"nine": "ninth", "twelve": "twelfth"}
_LONGEST_QUANTITY = 12  # in digits; a longer number is read digit by digit

_NUMBER = re.compile(
    r"""
    (?P<dollar>\$)?
    (?P<whole>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9]) | [0-9]+)
    (?: \.(?P<fraction>[0-9]+) | (?P<ordinal>st|nd|rd|th)(?![a-z]) )?
    (?P<percent>%)?
    """,
    re.VERBOSE,
)
_YEAR = re.compile("1[1-9][1-9][0-9]|20[1-9][0-9]")
# Matched against the reversed text. It finds an ending that more text could make part of a number.
_UNDECIDED = re.compile(r"[a-z]{0,2}[0-9.,$%]*[0-9$]")


def spelled_out(text: str, *, last: bool = True) -> str:
    """Unless the text has come to its `last` piece, a number that may yet go on is left out."""
    undecided = None if last else _UNDECIDED.match(text[::-1])
    decided = text[: -undecided.end()] if undecided else text
    return _NUMBER.sub(_words, decided)


def _words(number: re.Match[str]) -> str:
    digits = number["whole"].replace(",", "")
    if _YEAR.fullmatch(number[0]):
        words = f"{_cardinal(int(digits[:2]))} {_cardinal(int(digits[2:]))}"
    elif digits.startswith("0") or len(digits) > _LONGEST_QUANTITY:
        words = _one_by_one(digits)
    else:
        words = _cardinal(int(digits))
    if number["ordinal"]:
        start, space, end = words.rpartition(" ")
        words = start + space + _ORDINAL_STEMS.get(end, re.sub("y$", "ie", end) + "th")
    if number["fraction"]:
        words += f" point {_one_by_one(number['fraction'])}"
    if number["dollar"]:
        words += " dollar" if words == "one" else " dollars"
    if number["percent"]:
        words += " percent"
    # A number that touches a letter or another number, as in MP3 and 10:30, becomes a word of its own.
    before = number.string[max(number.start() - 1, 0) : number.start()]
    after = number.string[number.end() : number.end() + 1]
    return " " * bool(re.match(r"[\w:.,/]", before)) + words + " " * after.isalpha()


def _one_by_one(digits: str) -> str:
    return " ".join(_SMALL[int(digit)] for digit in digits)


def _cardinal(number: int) -> str:
    if number < len(_SMALL):
        return _SMALL[number]
    scale = next((scale for scale in _SCALES if number >= scale), 10)
    count, rest = divmod(number, scale)
    words = _TENS[count] if scale == 10 else f"{_cardinal(count)} {_SCALES[scale]}"
    return f"{words} {_cardinal(rest)}" if rest else words
