"""Turns text that is still being written into utterances to speak.

The result does not depend on how the text is divided into the pieces that are fed.
"""

import re
from collections.abc import Iterator

from omnirun.narrator.text.sentences import LOOKAHEAD, NUMBER, STOP, cut_outside, ends_sentence, is_decided
from omnirun.request.languages import detect_language, language_code

_CONTEXT_CHARACTERS = 300  # how much of the earlier utterances is kept, to help detect the language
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
# After a mark of one of these kinds, the text is skipped until the pattern matches.
_SKIP_UNTIL = {"reasoning": r"</think(?:ing)?>", "address": r"\)+|(?=\n)"}
# Matched against the reversed text. It finds an ending that the next piece could turn into a mark, or a longer mark.
_UNDECIDED = re.compile(r"(?:[a-z/ ]{0,9}<|[\w+#-]{0,20}(?:```|~~~)|[-*_`#\[\]()|>~=+:!$\\ \t\r])*")


class Unmarked:
    """Removes reasoning blocks and Markdown's marks from a text that arrives in pieces."""

    def __init__(self, *, in_reasoning: bool) -> None:
        # The last character that was processed, which the patterns look behind at, and then the text that is held back.
        self._text = "\n"
        self._skip_until = _SKIP_UNTIL["reasoning"] if in_reasoning else None

    def feed(self, piece: str, *, last: bool) -> str:
        """Returns the new text to speak. Unless this is the `last` piece, an ending that may be a mark is held back."""
        text = self._text + piece
        end = len(text)
        undecided = _UNDECIDED.match(text[:0:-1])
        if undecided and not last:
            end -= undecided.end()
        at = 1
        spoken = []
        while at < end:
            pattern = re.compile(self._skip_until) if self._skip_until else _MARK
            mark = pattern.search(text, at)
            if mark is None or mark.start() >= end:
                if not self._skip_until:
                    spoken.append(text[at:end])
                at = end
                break
            if not self._skip_until:
                spoken.append(text[at : mark.start()])
            at = mark.end()
            kind = mark.lastgroup or ""
            self._skip_until = _SKIP_UNTIL.get(kind)
            if kind in ("escaped", "kept"):
                spoken.append(mark[kind])
            elif kind == "gap":
                spoken.append(" ")
        self._text = text[at - 1 :]
        return "".join(spoken)


class Utterances:
    """Cuts a text that arrives in pieces into utterances.

    Past `limit` bytes an utterance ends with its sentence or line, or failing that at a space, or else anywhere. Text
    that may yet belong to the next utterance is held back, until enough has come to decide.
    """

    def __init__(self, limit: int, *, every_sentence: bool, language: str | None = None) -> None:
        """`language` is the request's. Without one, it is detected from the text before each full stop."""
        # The sizes in bytes past which an utterance is cut at a sentence's end, at a space, and anywhere.
        self._sentence_limit = 0 if every_sentence else limit
        self._word_limit = limit * 4 // 3
        self._hard_limit = limit * 3 // 2
        self._language = language_code(language)
        self._earlier = ""  # the end of the utterances before the current one
        self._text = ""  # all the text from the start of the current utterance
        self._num_yielded = 0  # how many characters of `_text` have been yielded

    def feed(self, piece: str, *, last: bool) -> Iterator[tuple[str, bool]]:
        """Yields pairs of new text and whether that text ends its utterance.

        An utterance without a letter or a digit is left out.
        """
        self._text = (self._text + piece).lstrip()
        while self._text:
            end, is_cut = self._extent(last)
            utterance = self._text[:end].rstrip()
            is_speakable = self._num_yielded > 0 or any(map(str.isalnum, utterance))
            has_new_text = len(utterance) > self._num_yielded
            if is_speakable and (is_cut or has_new_text):
                yield utterance[self._num_yielded :], is_cut
                self._num_yielded = len(utterance)
            if not is_cut:
                return
            self._earlier = f"{self._earlier}{utterance} "[-_CONTEXT_CHARACTERS:]
            self._text = self._text[end:].lstrip()
            self._num_yielded = 0

    def _extent(self, last: bool) -> tuple[int, bool]:
        """Returns how many characters are sure to belong to the current utterance, and whether it ends there."""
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
