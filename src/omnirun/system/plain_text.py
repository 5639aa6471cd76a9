"""Turns a user's file into text, and recognizes the formats that hold more than plain text."""

import io
import re
import shlex
from collections.abc import Iterator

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
_BINARY_FORMATS = {
    "PDF": rb"%PDF-",
    "EPUB": rb"PK\x03\x04.{26}mimetype.{0,40}application/epub",
    "ODT": rb"PK\x03\x04.{26}mimetype.{0,40}application/vnd\.oasis\.opendocument\.text",
    "DOCX or another ZIP file": rb"PK\x03\x04",
    "DOC or XLS": rb"\xd0\xcf\x11\xe0",
    "gzip": rb"\x1f\x8b",
}
_PANDOC_READERS = ("docx", "epub", "odt", "rtf", "html", "latex")


class NotTextError(Exception):
    """A file cannot be read as text. The message is worded to follow the file's name."""


def text_lines(
    file: io.BufferedReader, name: str, encoding: str | None, key: str, *, strict: bool = True, max_length: int = -1
) -> Iterator[str]:
    """Yields a file's lines, each with "\\n" for its end, and in pieces if over `max_length`. Raises NotTextError.

    A byte order mark overrules `encoding`, which is UTF-8 by default. `key` is how the user sets it. Unless it is
    `strict`, a byte that does not decode becomes a lone surrogate.
    """
    import webencodings

    encoding = encoding or "UTF-8"
    if not encoding.isascii() or not webencodings.lookup(encoding):
        raise NotTextError(f"cannot be read with {key}={encoding[:100]}. Give a name such as windows-1252 or gbk.")
    start = file.peek()
    _, chosen = webencodings.decode(start[:3], encoding, "ignore")
    number = 1
    try:
        # A strict decoder reads ahead, and so could not name a bad byte's line. Such bytes are escaped and looked for.
        with io.TextIOWrapper(file, chosen.codec_info.name, "surrogateescape") as text:
            line = text.readline(max_length).removeprefix("\ufeff")
            while line:
                if "\0" in line:  # UTF-16 without a byte order mark can decode as UTF-8 with NULs.
                    raise UnicodeError
                if strict and not line.isascii():
                    line.encode()  # raises for an escaped byte
                yield line
                number += line.endswith("\n")
                line = text.readline(max_length)
    except (UnicodeError, LookupError):
        if kind := binary_format(start):
            raise NotTextError(not_plain(name, kind)) from None
        raise NotTextError(
            f"is not {encoding} text, or holds a NUL (line {number}). "
            f"Save it as UTF-8, or name its encoding, as in {key}=windows-1252."
        ) from None


def markup_format(text: str) -> str | None:
    """Returns the name of the text's markup format, or None for plain text."""
    start = text.lstrip()[:1000]
    for kind, pattern in _FORMATS.items():
        if re.match(pattern, start):
            return kind
    return None


def binary_format(start: bytes) -> str | None:
    """Returns the name of the format that begins with these bytes, if it is a known one."""
    for kind, pattern in _BINARY_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            return kind
    return None


def not_plain(name: str, kind: str) -> str:
    """Says what to do with a file of this format, in words that follow the file's name."""
    reader = kind.split()[0].lower()
    if reader not in _PANDOC_READERS or name == "-":
        return f"is {kind}, not plain text. Save its words as plain text, in UTF-8."
    # The old suffix stays in the new name, so that the command does not replace a `book.md` beside `book.docx`.
    command = shlex.join(["pandoc", "-t", "gfm", "-f", reader, "-o", f"{name}.md", name])
    return f"is {kind}, not plain text. Convert it to Markdown, and give that as request.text_file: {command}"
