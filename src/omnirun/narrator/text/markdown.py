"""Takes the words out of a finished Markdown text. `markdown_stream.py` does that for one that is still growing."""

import html
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from omnirun.errors import RequestError
from omnirun.narrator.text.script import TAG
from omnirun.request.spoken_text import WIDE

if TYPE_CHECKING:
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

SCENE_BREAK = "⁂"  # it stands for a rule, as a paragraph without words

# These are common, but not part of CommonMark.
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(?:(?:#.*)?\n)*+[\w-]+:.*\n(?:.*\n){0,200}?---[ \t]*$", re.MULTILINE)
_REASONING = re.compile(r"\A\s*<(think(?:ing)?)>.*?</\1>", re.DOTALL)
_FOOTNOTE_MARK = re.compile(r"^\[\^[\w-]{1,50}\]: *|\[\^[\w-]{1,50}\](?!\()", re.MULTILINE)
_ITEM_NUMBER = re.compile(r"\A[\s>*+-]*[0-9]+[.)]\s")
_CHECKBOX_OR_ID = re.compile(r"\A\[[ xX]\] | \{#[\w-]{1,200}\}\Z")

_MAX_NESTING = 100  # markdown-it drops all that follows a deeper block. A quote takes one level, and a list two
_WIDE = re.compile(f"[{WIDE}]")

_HIDDEN_HTML = re.compile(r"(?:<!--.*?|<(script|style)\b.*?)(?:(?(1)</\1>|-->)|(?P<open>\Z))", re.DOTALL | re.I)
_HTML_TAG = re.compile(r"</?[A-Za-z][^<>]*>")


def without_markdown(text: str) -> str:
    """Returns the text that a reader would see, with each heading, list item and table row as a paragraph."""
    from markdown_it import MarkdownIt

    text = _FRONT_MATTER.sub("", text.replace("\r\n", "\n"))
    text = _REASONING.sub("", text)
    text = _FOOTNOTE_MARK.sub("", text)
    # This is CommonMark, with tables and strikethrough.
    parser = MarkdownIt("js-default", {"html": True, "maxNesting": _MAX_NESTING})
    parser.inline.ruler.before("strikethrough", "unspaced_emphasis", _unspaced_emphasis)
    tokens = parser.parse(text)
    _refuse_lost_cells(tokens, text)
    return "".join(_blocks(iter(tokens))).strip()


def _unspaced_emphasis(state: "StateInline", silent: bool) -> bool:
    """An inline rule for Chinese, Japanese and Korean, in which a mark of emphasis needs no space beside it.

    CommonMark takes a mark between punctuation and a letter for text, such as one that closes a bold label.
    """
    from markdown_it.rules_inline import emphasis, strikethrough

    start = state.pos
    num_earlier = len(state.delimiters)
    if not (strikethrough.tokenize(state, silent) or emphasis.tokenize(state, silent)):
        return False
    neighbours = (state.src[start - 1 : start] + state.src[state.pos : state.pos + 1]).strip()
    is_in_a_name = state.src[start] == "_" and neighbours.isalnum()
    if len(neighbours) == 2 and _WIDE.search(neighbours) and not is_in_a_name:
        for delimiter in state.delimiters[num_earlier:]:
            delimiter.open = True
            delimiter.close = True
    return True


def _refuse_lost_cells(tokens: list["Token"], text: str) -> None:
    """The parser drops the cells of a row that go beyond its table's head."""
    lines = text.replace("\r", "\n").split("\n")
    row = ""
    cells = ""
    for token in tokens:
        if token.type == "tr_open" and token.map:
            row = lines[token.map[0]]
            cells = ""
        elif token.type == "inline" and row:
            cells += token.content
        elif token.type == "tr_close":
            if sum(map(str.isalnum, _ITEM_NUMBER.sub("", row))) > sum(map(str.isalnum, cells)):
                raise RequestError(
                    "a row of a Markdown table has more cells than its head. Add a column for them, or write \\| for a "
                    "bar that is part of a cell, even within backticks."
                )
            row = ""


def _without_hidden(source: str, later: Iterator["Token"]) -> str:
    """A block of HTML without its comments, scripts and styles.

    A blank line can end the block within one of those. The `later` tokens are then used up as far as its end.
    """
    shown = [_HIDDEN_HTML.sub("", source)]
    while unclosed := next((x for x in _HIDDEN_HTML.finditer(source) if x["open"] is not None), None):
        tag = unclosed[1]
        opening, closing = (f"<{tag}>", f"</{tag.lower()}>") if tag else ("<!--", "-->")
        ending = next((token.content for token in later if closing in token.content.lower()), None)
        if ending is None:
            raise RequestError(f"the Markdown has a {opening} that is never closed, and hides all after it. Close it.")
        source = opening + ending
        shown.append(_HIDDEN_HTML.sub("", source))
    return "".join(shown)


def _blocks(tokens: Iterator["Token"]) -> Iterator[str]:
    for token in tokens:
        match token.type:
            case "inline":
                yield _CHECKBOX_OR_ID.sub("", "".join(_words(token)))
            case "list_item_open" | "blockquote_open" if token.level + 1 >= _MAX_NESTING:
                raise RequestError(
                    f"the Markdown is nested too deeply. The limit is {_MAX_NESTING // 2 - 1} levels of lists, or "
                    f"{_MAX_NESTING - 1} of quotes. Flatten it, or set markup=plain."
                )
            case "list_item_open" if token.info:  # the item's number
                yield f"{token.info}. "
            case "th_close" | "td_close":
                yield " "
            case "paragraph_close" | "heading_close" | "tr_close":
                yield "\n\n"
            case "fence" | "code_block":
                yield f"{token.content}\n\n"
            case "html_block":
                visible = _HTML_TAG.sub(" ", _without_hidden(token.content, tokens))
                yield f"{html.unescape(visible)}\n\n"
            case "hr":
                yield f"{SCENE_BREAK}\n\n"


def _words(parent: "Token") -> Iterator[str]:
    for token in parent.children or ():
        match token.type:
            case "text" if (tag := TAG.search(token.content)) and tag[3]:
                raise RequestError(
                    f"the text is read as Markdown, in which {tag[0][:40]!r} would be spoken. "
                    "Set markup=tags to obey it, or put it in backticks to have it read out."
                )
            case "text" | "text_special" | "code_inline":
                yield token.content
            case "softbreak" | "hardbreak":
                yield "\n"
            case "html_inline" if token.content.lower().startswith("<br"):
                yield " "
            case "image":
                yield from _words(token)
