"""What is to be said of a text that is still being written. Where its pieces begin and end changes nothing."""

import itertools
import re
from collections.abc import Iterator

from omnirun.request.segments import sentences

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
    """Past `limit` bytes an utterance ends with its sentence, or failing that at a space, or else anywhere."""

    def __init__(self, limit: int, *, every_sentence: bool) -> None:
        self._limits = 0 if every_sentence else limit, limit * 4 // 3, limit * 3 // 2
        self._text, self._given = "", 0

    def feed(self, piece: str, *, last: bool) -> Iterator[tuple[str, bool]]:
        """More of an utterance, and whether that ends it. One without a letter or a digit is left out."""
        self._text = (self._text + piece).lstrip()
        while self._text:
            cut = self._cut() or (len(self._text) if last else None)
            said = self._text[:cut].rstrip()
            if (self._given or any(map(str.isalnum, said))) and (cut or len(said) > self._given):
                yield said[self._given :], bool(cut)
                self._given = len(said)
            if not cut:
                return
            self._text, self._given = self._text[cut:].lstrip(), 0

    def _cut(self) -> int | None:
        """Only before a character that has come, since it decides whether a sentence has ended."""
        text, encoded = self._text, self._text.encode()
        if len(encoded) <= self._limits[0]:
            return None
        sentence, word, anywhere = (len(encoded[:size].decode(errors="ignore")) for size in self._limits)
        ends = [*itertools.accumulate(map(len, sentences(re.sub(r"\s", " ", text)))), text.find("\n", sentence) + 1]
        cut = min([anywhere, *(end for end in (*ends, text.find(" ", word) + 1) if end > sentence)])
        return cut if cut < len(text) else None
