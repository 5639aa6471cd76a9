"""What is to be said of a text that is still being written. Where its pieces begin and end changes nothing."""

import re
from collections.abc import Iterator

from omnirun.request.languages import detect_language, language_code
from omnirun.request.sentences import LOOKAHEAD, NUMBER, STOP, cut_outside, ends_sentence, is_decided

_REMEMBERED = 300  # characters of earlier utterances, which help to tell the language
_MARK = re.compile(
    r"""
    (?P<reasoning>(?<!`)<think(?:ing)?>)
    | (?P<address>(?<!\d)\]\( | \]\((?=h))           # but not f[0](x)
    | ^[ \t]*(?:```|~~~)[\w+\#-]{0,20}[ \t\r]*$    # a fence, with its language
    | ^[ \t|:]*[-*_=][-*_=|: \t\r]{2,}$            # a rule, or the line under a table's head
    | ^[ \t]*(?:(?:\#{1,6}|[-*+])[ \t]+|>[ \t]*)+  # a heading, a bullet or a quote
    | \\(?P<escaped>[*_`\#|>~])
    | (?P<kept>(?<=\s)\*(?=\s) | (?<=[0-9A-Za-z)\]])\*+(?=[0-9A-Za-z(]) | (?<=[^\W_])_(?=[^\W_]))  # 2*x, my_name
    | (?P<gap>\| | <br\ ?/?> | (?<=[0-9A-Za-z\]])\[)
    | </think(?:ing)?> | \\[()\[\]] | \$\$ | !?\[ | ~~ | [*_`\]] | [ \t]\#+\r?$
    """,
    re.MULTILINE | re.VERBOSE,
)
_PASSED_UNTIL = {"reasoning": r"</think(?:ing)?>", "address": r"\)+|(?=\n)"}
# Read backwards from the end: what the next piece could make into a mark, or into a longer one.
_UNDECIDED = re.compile(r"(?:[a-z/ ]{0,9}<|[\w+#-]{0,20}(?:```|~~~)|[-*_`#\[\]()|>~=+:!$\\ \t\r])*")


class Unmarked:
    """Takes out reasoning blocks and Markdown's marks."""

    def __init__(self, *, in_reasoning: bool) -> None:
        self._text = "\n"  # the last character that has been read, and those that wait
        self._until = _PASSED_UNTIL["reasoning"] if in_reasoning else None

    def feed(self, piece: str, *, last: bool) -> str:
        text, at, said = self._text + piece, 1, []
        undecided = _UNDECIDED.match(text[:0:-1])
        end = len(text) - (undecided.end() if undecided and not last else 0)
        while at < end:
            mark = (re.compile(self._until) if self._until else _MARK).search(text, at)
            found = mark is not None and mark.start() < end
            if not self._until:
                said.append(text[at : mark.start() if mark and found else end])
            if not (mark and found):
                at = end
                break
            at, kind = mark.end(), mark.lastgroup or ""
            self._until = _PASSED_UNTIL.get(kind)
            said.append(mark[kind] if kind in ("escaped", "kept") else " " * (kind == "gap"))
        self._text = text[at - 1 :]
        return "".join(said)


class Utterances:
    """Past `limit` bytes an utterance ends with its sentence, or failing that at a space, or else anywhere.

    Text that a cut could yet fall before is held back, until enough has come to decide.
    """

    def __init__(self, limit: int, *, every_sentence: bool, language: str | None = None) -> None:
        """`language` is the request's. Without one, the text before each full stop tells."""
        self._limits = 0 if every_sentence else limit, limit * 4 // 3, limit * 3 // 2
        self._language = language_code(language)
        self._earlier = ""  # the end of the utterances before this one
        self._text, self._given = "", 0

    def feed(self, piece: str, *, last: bool) -> Iterator[tuple[str, bool]]:
        """More of an utterance, and whether that ends it. One without a letter or a digit is left out."""
        self._text = (self._text + piece).lstrip()
        while self._text:
            end, is_cut = self._extent(last)
            said = self._text[:end].rstrip()
            if (self._given or any(map(str.isalnum, said))) and (is_cut or len(said) > self._given):
                yield said[self._given :], is_cut
                self._given = len(said)
            if not is_cut:
                return
            self._earlier = f"{self._earlier}{said} "[-_REMEMBERED:]
            self._text, self._given = self._text[end:].lstrip(), 0

    def _extent(self, last: bool) -> tuple[int, bool]:
        """How much of the text is sure to belong to this utterance, and whether the utterance ends there."""
        text, encoded = self._text, self._text.encode()
        if len(encoded) <= self._limits[0]:
            return len(text), last
        sentence, word, anywhere = (len(encoded[:size].decode(errors="ignore")) for size in self._limits)
        spaced = re.sub(r"\s", " ", text[: anywhere + LOOKAHEAD])
        is_cut = last or len(spaced) == anywhere + LOOKAHEAD
        end = _forced_cut(spaced, word, anywhere) if is_cut else word
        if (line_end := text.find("\n", sentence, end) + 1) and line_end < len(text):
            end, is_cut = line_end, True
        for stop in STOP.finditer(spaced):
            if not sentence < stop.end() <= end:
                continue
            if not (last or is_decided(stop)):
                return stop.end(), False
            if ends_sentence(stop, self._language or detect_language(self._earlier + spaced[: stop.end()])):
                return stop.end(), True
        return end, is_cut


def _forced_cut(text: str, earliest: int, latest: int) -> int:
    """After the first space between the two places, or else as late as may be. Neither is inside a number."""
    for cut in range(earliest + 1, latest + 1):
        if text[cut - 1] == " " and cut_outside(NUMBER, text, cut) == cut:
            return cut
    before_number = cut_outside(NUMBER, text, latest)
    return before_number if before_number >= earliest else latest
