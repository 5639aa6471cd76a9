"""Reads the prompt of a request that gives a `text_file`."""

import re

from omnirun.errors import RequestError
from omnirun.files import user_path

MAX_CHARACTERS = 5_000_000
_TIME = r"\d+:\d\d(?::\d\d)?[.,]\d+"
# How each markup format begins. A file's name is no guide to its format: editors save RTF as `notes.txt`.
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
    """Returns the text of a UTF-8 file. Raises RequestError if it is unreadable, binary, empty or too long."""
    path = user_path(name)
    if not path.is_file():
        raise RequestError(f"text_file {name[:300]!r} is not a file. Give the path of a text file.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if "\0" in text:  # UTF-16 without a byte order mark can decode as UTF-8 with NULs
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
    """Returns a file's text as a talker is to speak it. Raises RequestError if the text is markup.

    This is only for talkers. A language model gets the text as it is, markup included.
    """
    # Concatenated files keep their byte order marks. One after a sentence becomes a space, because the earlier file may
    # have ended without a newline.
    text = re.sub(r"(?<=[.!?])\ufeff", " ", text).replace("\ufeff", "")
    kind = markup_format(text)
    if kind and not (is_markdown(name) and kind == "HTML"):  # Markdown may well begin with an HTML tag
        raise _not_plain(name, kind)
    return text


def is_markdown(name: str) -> bool:
    return name.lower().endswith((".md", ".markdown"))


def markup_format(text: str) -> str | None:
    """Returns the name of the text's markup format, or None for plain text."""
    start = text.lstrip()[:1000]
    for kind, pattern in _FORMATS.items():
        if re.match(pattern, start):
            return kind
    return None


def _not_plain(name: str, kind: str) -> RequestError:
    return RequestError(f"text_file {name!r} is {kind}, not plain text. Save its words as plain text, in UTF-8.")
