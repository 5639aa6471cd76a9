"""Takes the words out of a Markdown text that is still being written. `markdown.py` does that for a finished one.

The result does not depend on how the text is divided into the pieces that are fed.
"""

import re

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


class MarkdownStripper:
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
