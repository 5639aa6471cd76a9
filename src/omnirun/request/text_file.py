"""A prompt that is a file."""

import re

from omnirun.errors import RequestError
from omnirun.files import user_path

MAX_CHARACTERS = 5_000_000
_TIME = r"\d+:\d\d(?::\d\d)?[.,]\d+"
# How a file begins that is text, but not only words. Its name may say nothing: editors save RTF as `notes.txt`.
_FORMATS = {
    "RTF": r"\{\\rtf",
    "WebVTT subtitles": r"WEBVTT\b",
    "SRT subtitles": rf"(?:\d+\s+)?{_TIME} *-->",
    "SBV subtitles": rf"{_TIME},{_TIME}\s",
    "SubStation Alpha subtitles": r"\[Script Info\]",
    "LRC lyrics": rf"(?:\[[a-z]+:[^\]]*\]\s*)*\[{_TIME}\]",
    "HTML": r"(?i:<!doctype html|<(?:html|head|body|meta|div|p|h1)[\s>])",
    "XML": r"<\?xml|<(?:tt|speak)[\s>]",
    "LaTeX": r"(?:%.*\n\s*+)*\\documentclass",
    "PDF": "%PDF-",
}
_BINARY_FORMATS = {b"%PDF-": "PDF", b"PK\3\4": "DOCX, ODT, EPUB or another ZIP file", b"\xd0\xcf\x11\xe0": "DOC"}


def read_text_file(name: str) -> str:
    if not (path := user_path(name)).is_file():
        raise RequestError(f"text_file {name[:300]!r} is not a file. Give the path of a text file.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in (text := file.read(MAX_CHARACTERS + 1)):  # UTF-16 without a byte order mark
                raise UnicodeError
    except UnicodeError:
        with path.open("rb") as binary:
            start = binary.read(8)
        for signature, kind in _BINARY_FORMATS.items():
            if start.startswith(signature):
                raise _not_plain(name, kind) from None
        raise RequestError(f"text_file {name!r} is not UTF-8 text, or holds a NUL. Save it as UTF-8.") from None
    except OSError as error:
        raise RequestError(f"text_file cannot be read: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"text_file has more than {MAX_CHARACTERS:,} characters. Split it into several.")
    if not text.strip():
        raise RequestError(f"text_file {name!r} is empty. Write the text in it.")
    return text


def spoken_text(name: str, text: str) -> str:
    """What a talker is to say of a file's text. A language model gets the text as it is, markup included."""
    # Files that were joined keep their byte order marks, and the earlier one may have had no last line end.
    text = re.sub(r"(?<=[.!?])\ufeff", " ", text).replace("\ufeff", "")
    kind = markup_format(text)
    is_markdown = name.lower().endswith((".md", ".markdown"))  # which may well begin with an HTML tag
    if kind and not (is_markdown and kind == "HTML"):
        raise _not_plain(name, kind)
    return text


def markup_format(text: str) -> str | None:
    """The name of the text's format, or None for plain text."""
    start = text.lstrip()[:1000]
    return next((kind for kind, pattern in _FORMATS.items() if re.match(pattern, start)), None)


def _not_plain(name: str, kind: str) -> RequestError:
    return RequestError(f"text_file {name!r} is {kind}, not plain text. Save its words as plain text, in UTF-8.")
