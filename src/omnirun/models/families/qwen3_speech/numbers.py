"""Writes numbers and symbols as English words, for a voice that reads only letters."""

import re
import unicodedata
from typing import NamedTuple


class _Currency(NamedTuple):
    one: str
    many: str
    hundredth: str | None = None
    hundredths: str | None = None


_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = "", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"
_SCALES = {10**9: "billion", 10**6: "million", 1000: "thousand", 100: "hundred"}
_ORDINAL_STEMS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth"}
_ORDINAL_STEMS |= {"nine": "ninth", "twelve": "twelfth"}
_DENOMINATORS = {2: "half", 4: "quarter"}
_LONGEST_QUANTITY = 12  # in digits; a longer number is read digit by digit

_CURRENCIES = {
    "$": _Currency("dollar", "dollars", "cent", "cents"),
    "£": _Currency("pound", "pounds", "penny", "pence"),
    "€": _Currency("euro", "euros", "cent", "cents"),
    "₹": _Currency("rupee", "rupees"),
    "¥": _Currency("yen", "yen"),
    "¢": _Currency("cent", "cents"),
}
_SHORT_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "tn": "trillion"}
_TEMPERATURES = {"C": " Celsius", "F": " Fahrenheit", "": ""}
_SYMBOLS = {"&": "and", "+": "plus", "=": "equals", "@": "at", "%": "percent", "\u00d7": "times", "÷": "divided by"}
_SYMBOLS |= {"±": "plus or minus", "\u2212": "minus", "#": "number", "\u2013": "to"}

_MONEY = "".join(_CURRENCIES)
_WORD_START = r"(?<![^\s(])"
_SPOKEN = re.compile(
    rf"""
    (?<![0-9:]) (?P<hour>[01]?[0-9]|2[0-4]) : (?P<minute>[0-5][0-9]) (?![0-9]|:[0-9])
        (?=(?P<half_day>\ ?(?i:[ap]\.?m\b))?)
    | (?P<decade>(?:1[1-9]|20)[0-9]0|[2-9]0) '?s (?![A-Za-z])
    | (?P<ratio>(?<![0-9/])[1-9]/[2-9](?![0-9/]) | [¼½¾⅓⅔⅛])
    | (?P<minus>{_WORD_START}-)? (?P<currency>[{_MONEY}])? (?P<inner_minus>(?<=[{_MONEY}])-)?
        (?P<whole>[0-9]{{1,3}}(?:,[0-9]{{3}})+(?![0-9]) | [0-9]+ | (?<![^\s({_MONEY}-])(?=\.[0-9]))
        (?: (?P<ordinal>st|nd|rd|th)(?![a-z]) | (?P<fractions>(?:\.[0-9]+)*) )
        (?(currency)
            (?: (?P<scale>(?i:\ (?:thousand|[mb]illion|trillion) | [kmb] | [bt]n)) (?![A-Za-z]) )?
            | (?: \ ?(?: (?P<later_currency>[{_MONEY}])(?![-.]?[0-9]) | °(?P<degrees>[CF](?![A-Za-z])|) ) )?
        )
    | (?P<symbol>[&+=@%\u00d7÷±\u2212] | \#(?=[0-9]) | (?<=[0-9])\u2013(?=[0-9]))
    """,
    re.VERBOSE,
)
_YEAR = re.compile("1[1-9][0-9][0-9]|20[1-9][0-9]")
# A run of words with digits or symbols, and the word after it. More text can change how such a run is read.
_MARKS = f"0-9¼½¾⅓⅔⅛°{_MONEY}{''.join(_SYMBOLS)}"
_RUN = re.compile(rf"(?:[{_MARKS}]|{_WORD_START}-|(?<![^\s(-])\.)\S*+(?: [^\s{_MARKS}]*+[{_MARKS}]\S*+)*+(?: \S*+)?")


def spelled_out(text: str, *, last: bool = True) -> str:
    """Unless the text has come to its `last` piece, a number that may yet go on is left out."""
    end = len(text)
    if not last:
        end = next((run.start() for run in _RUN.finditer(text) if run.end() == end), end)
    return _SPOKEN.sub(_spaced_words, text[:end])


def _spaced_words(found: re.Match[str]) -> str:
    """Words that would touch a letter or another number, as in MP3 and R&D, are set apart from it."""
    before = found.string[max(found.start() - 1, 0) : found.start()]
    after = found.string[found.end() : found.end() + 1]
    touches_before = re.match(r"[\w:.,/]", before) or before in _SYMBOLS
    return " " * bool(touches_before) + _words(found) + " " * after.isalpha()


def _words(found: re.Match[str]) -> str:
    if found["symbol"]:
        return _SYMBOLS[found["symbol"]]
    if found["hour"]:
        return _time(int(found["hour"]), int(found["minute"]), has_half_day=bool(found["half_day"]))
    if decade := found["decade"]:
        words = _year(decade) if _YEAR.fullmatch(decade) else _cardinal(int(decade))
        return re.sub("y$", "ie", words) + "s"
    if found["ratio"]:
        numerator, denominator = map(int, re.findall("[0-9]", unicodedata.normalize("NFKD", found["ratio"])))
        if numerator >= denominator:
            return f"{_SMALL[numerator]} over {_SMALL[denominator]}"
        part = _DENOMINATORS.get(denominator) or _ordinal(_SMALL[denominator])
        return f"{_SMALL[numerator]} {part}{'s' * (numerator > 1)}"
    if _YEAR.fullmatch(found[0]):
        return _year(found[0])
    sign = "minus " if found["minus"] or found["inner_minus"] else ""
    return sign + _quantity(found)


def _quantity(found: re.Match[str]) -> str:
    digits = found["whole"].replace(",", "")
    is_code = not digits or digits.startswith("0") or len(digits) > _LONGEST_QUANTITY
    whole = _one_by_one(digits) if is_code else _cardinal(int(digits))
    if found["ordinal"]:
        whole = _ordinal(whole)
    fractions = (found["fractions"] or "").split(".")[1:]
    words = " point ".join([whole, *map(_one_by_one, fractions)]).lstrip()
    if found["degrees"] is not None:
        return f"{words} {'degree' if words == 'one' else 'degrees'}{_TEMPERATURES[found['degrees']]}"
    currency = _CURRENCIES.get(found["currency"] or found["later_currency"])
    if currency is None:
        return words
    if scale := (found["scale"] or "").strip().lower():
        return f"{words} {_SHORT_SCALES.get(scale, scale)} {currency.many}"
    if currency.hundredth and [len(fraction) for fraction in fractions] == [2]:
        return _price(whole or "zero", int(fractions[0]), currency)
    return _price(words, 0, currency)


def _price(whole: str, hundredths: int, currency: _Currency) -> str:
    large = f"{whole} {currency.one if whole == 'one' else currency.many}"
    if not hundredths:
        return large
    small = f"{_cardinal(hundredths)} {currency.hundredth if hundredths == 1 else currency.hundredths}"
    return small if whole == "zero" else f"{large} and {small}"


def _time(hour: int, minute: int, *, has_half_day: bool) -> str:
    if minute or not 1 <= hour <= 12:
        return _in_pairs(hour, minute)
    return _cardinal(hour) if has_half_day else f"{_cardinal(hour)} o'clock"


def _year(digits: str) -> str:
    return _in_pairs(int(digits[:2]), int(digits[2:]))


def _in_pairs(first: int, second: int) -> str:
    """As years and times are read: nineteen hundred, nine oh five, ten thirty."""
    if not second:
        return f"{_cardinal(first)} hundred"
    return f"{_cardinal(first)} {'oh ' * (second < 10)}{_cardinal(second)}"


def _ordinal(cardinal: str) -> str:
    start, space, end = cardinal.rpartition(" ")
    return start + space + _ORDINAL_STEMS.get(end, re.sub("y$", "ie", end) + "th")


def _one_by_one(digits: str) -> str:
    return " ".join(_SMALL[int(digit)] for digit in digits)


def _cardinal(number: int) -> str:
    if number < len(_SMALL):
        return _SMALL[number]
    scale = next((scale for scale in _SCALES if number >= scale), 10)
    count, rest = divmod(number, scale)
    words = _TENS[count] if scale == 10 else f"{_cardinal(count)} {_SCALES[scale]}"
    return f"{words} {_cardinal(rest)}" if rest else words
