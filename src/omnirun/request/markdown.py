"""Takes the words out of a finished Markdown text. `speakable.py` does the same for one that is still being written."""

import html
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from omnirun.errors import RequestError
from omnirun.request.script import TAG

if TYPE_CHECKING:
    from markdown_it.token import Token

SCENE_BREAK = "⁂"  # it stands for a rule, as a paragraph without words

# These are common, but not part of CommonMark.
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(?:(?:#.*)?\n)*+[\w-]+:.*\n(?:.*\n){0,200}?---[ \t]*$", re.MULTILINE)
_REASONING = re.compile(r"\A\s*<(think(?:ing)?)>.*?</\1>", re.DOTALL)
_FOOTNOTE_MARK = re.compile(r"^\[\^[\w-]{1,50}\]: *|\[\^[\w-]{1,50}\](?!\()", re.MULTILINE)
_CHECKBOX_OR_ID = re.compile(r"\A\[[ xX]\] | \{#[\w-]{1,200}\}\Z")

_HIDDEN_HTML = re.compile(r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)
_HTML_TAG = re.compile(r"</?[A-Za-z][^<>]*>")


def without_markdown(text: str) -> str:
    """Returns the text that a reader would see, with each heading, list item and table row as a paragraph."""
    from markdown_it import MarkdownIt

    text = _FRONT_MATTER.sub("", text.replace("\r\n", "\n"))
    text = _REASONING.sub("", text)
    text = _FOOTNOTE_MARK.sub("", text)
    tokens = MarkdownIt("js-default", {"html": True}).parse(text)  # CommonMark, with tables and strikethrough
    return "".join(_blocks(tokens)).strip()


def _blocks(tokens: list["Token"]) -> Iterator[str]:
    for token in tokens:
        match token.type:
            case "inline":
                yield _CHECKBOX_OR_ID.sub("", "".join(_words(token)))
            case "list_item_open" if token.info:  # the item's number
                yield f"{token.info}. "
            case "th_close" | "td_close":
                yield " "
            case "paragraph_close" | "heading_close" | "tr_close":
                yield "\n\n"
            case "fence" | "code_block":
                yield f"{token.content}\n\n"
            case "html_block":
                visible = _HTML_TAG.sub(" ", _HIDDEN_HTML.sub("", token.content))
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
