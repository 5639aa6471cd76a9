"""Reads a file of requests, a line at a time."""

import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import attrs

from omnirun import files
from omnirun.errors import ConfigError, RequestError
from omnirun.request.request import Request, lifted, with_files
from omnirun.request.text_file import markup_format
from omnirun.tasks.disk_map import DiskMap

BAD_ID = f"this id cannot name a file. {files.NAME_RULE}"
# The layouts of a Seed-TTS list, by their number of columns. `true_audio` is the ground-truth recording.
_LIST_COLUMNS = {
    2: ("id", "text"),
    3: ("id", "text", "ref_audio"),
    4: ("id", "ref_text", "ref_audio", "text"),
    5: ("id", "ref_text", "ref_audio", "text", "true_audio"),
}
_AUDIO_SUFFIX = re.compile(r"\.(wav|flac|mp[34]|m4[ab]|aac|og[ag]|opus|webm|mk[av]|mov|aif[fc]?|caf|amr|wma)\Z", re.I)
_BOM = "\ufeff"


@attrs.frozen
class Item:
    """One request of a job's input. If its line was refused, `request` holds the error."""

    index: int  # Position among the input's items, from 0.
    line: int | None  # Line number in the file, from 1. None for a request on the command line.
    id: str
    request: Request | RequestError
    characters: int = 0  # Length of the line.
    sha256: str | None = None  # Digest of all that the item asks for. `ItemDigests` fills it in.
    files: tuple[str, ...] = ()  # Every file that the line names, even if the item is refused or does not read it.


class InputFile:
    """Iterates over the items of a .txt, .jsonl or .lst file, or of standard input if the name is "-".

    A file can be iterated many times. Standard input can be iterated only once, so its `sha256` and `count` are None.
    """

    def __init__(self, name: str) -> None:
        self.path = None if name == "-" else files.user_path(name)
        self.sha256: str | None = None
        self.count: int | None = None
        if self.path is None:
            lines = self._lines()
            first = next(lines, None)
            if first is None:
                raise ConfigError("standard input is empty. Pipe in one request on each line.")
            self._piped = itertools.chain([first], lines)
            _, first_text = first
            self._parse = _PARSERS[".jsonl" if first_text.startswith("{") else ".txt"]
            return
        if not self.path.is_file():
            raise ConfigError(
                f"input '{name}' is not a file. Give a .txt, .jsonl or .lst file, or - for standard input."
            )
        suffix = self.path.suffix.lower()
        if suffix not in _PARSERS:
            raise ConfigError(
                f"input '{name}' must end in .txt (a request a line), .jsonl (an object a line) or .lst (Seed-TTS)."
            )
        self._parse = _PARSERS[suffix]
        self._refuse_markup()
        digest = hashlib.sha256()
        self.count = 0
        for _, text in self._lines():
            digest.update(f"{text}\n".encode())
            self.count += 1
        self.sha256 = digest.hexdigest()
        if not self.count:
            raise ConfigError(f"input '{name}' is empty. Write one request on each line.")

    def __iter__(self) -> Iterator[Item]:
        first_lines = DiskMap()  # Id -> the number of the first line that has it.
        folder = self.path.parent if self.path else Path()
        lines = self._lines() if self.path else self._piped
        for index, (line, text) in enumerate(lines):
            item_id = str(index)
            named: list[str] = []
            try:
                fields = self._parse(text, folder)
                named = _named_files(fields, folder)
                if self._parse is _list_fields:
                    fields.pop("true_audio", None)
                if type(fields.get("id")) in (int, str):
                    item_id = str(fields["id"])
                    fields["id"] = item_id
                elif fields.get("id") is not None:
                    raise RequestError("id must be a string or a whole number.")
                if not files.can_name_a_file(item_id):
                    raise RequestError(BAD_ID)
                if first := first_lines.get(item_id):
                    raise RequestError(f"line {first} has the same id. Give each line its own.")
                first_lines[item_id] = line
                fields = with_files(lifted(fields), lambda path: str(folder / files.user_path(path)))
                request = Request(**fields)
            except RequestError as error:
                yield Item(index, line, item_id, error, files=tuple(named))
            else:
                yield Item(index, line, item_id, request, len(text), files=tuple(named))

    def _refuse_markup(self) -> None:
        """Refuse RTF and subtitles. Other markup is allowed, since a prompt may well begin like HTML or LaTeX."""
        head = "\n".join(text for _, text in itertools.islice(self._lines(), 2))
        kind = markup_format(head) or ""
        if kind == "RTF" or kind.endswith("subtitles"):
            raise ConfigError(f"input '{self.path}' is {kind}. Save it as plain text, with one request on each line.")

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the stripped text of each line that is not blank."""
        try:
            with self._open() as file:
                for number, line in enumerate(file, start=1):
                    if "\0" in line:  # UTF-16 without a byte order mark decodes as UTF-8 that is full of NULs.
                        raise UnicodeError
                    text = line.strip().strip(_BOM).strip()  # Concatenated files keep their byte order marks.
                    if text:
                        yield number, text
        except UnicodeError:
            raise ConfigError(
                f"input '{self.path or '-'}' is not UTF-8 text, or holds a NUL. Save it as UTF-8."
            ) from None
        except OSError as error:
            raise ConfigError(f"the input cannot be read: {error}") from None

    def _open(self) -> TextIO:
        if self.path:
            return self.path.open(encoding="utf-8-sig")
        # A pipe cannot be checked ahead, so a line that is not UTF-8 is let through to fail as a request.
        return open(sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False)


def _named_files(fields: dict[str, Any], folder: Path) -> list[str]:
    """The paths of all the files that a line names. The fields are not validated yet, so they may have any type."""
    given = lifted(fields)
    paths = []
    for field in "text_file", "ref_audio", "audio", "true_audio":
        value = given.get(field)
        names = value if isinstance(value, list) else [value]
        paths += [str(folder / files.user_path(name)) for name in names if isinstance(name, str)]
    return paths


def _text_fields(text: str, folder: Path) -> dict[str, Any]:
    _refuse_joined(text)
    return {"text": text}


def _json_fields(text: str, folder: Path) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        _refuse_joined(text)
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise RequestError(f"not valid JSON ({reason}). Write one object on each line.") from None
    if not isinstance(fields, dict):
        raise RequestError('a line must be a JSON object, such as {"text": "Hello."}')
    return fields


def _list_fields(text: str, folder: Path) -> dict[str, Any]:
    _refuse_joined(text)
    columns = [column.strip() for column in text.split("|")]
    if len(columns) not in _LIST_COLUMNS:
        raise RequestError(f"it has {len(columns)} columns. Write id|prompt_text|prompt_wav|target_text, or id|text.")
    fields = dict(zip(_LIST_COLUMNS[len(columns)], columns, strict=True))
    for recording in fields.get("ref_audio"), fields.get("true_audio"):
        if recording and not (_AUDIO_SUFFIX.search(recording) or os.path.isfile(folder / files.user_path(recording))):
            raise RequestError(
                f"{recording[:100]!r} stands in a recording's column, but names none. "
                "A bar always starts a new column, so write a text that holds one in a .jsonl file."
            )
    fields["id"] = fields["id"].removesuffix(".wav")
    return {name: value for name, value in fields.items() if value or name in ("id", "text")}


def _refuse_joined(text: str) -> None:
    if _BOM in text:
        raise RequestError(
            "it has a byte order mark (U+FEFF) inside, as when files are joined and the first has no last line end. "
            "Start a new line there, or remove the mark."
        )


# A parser takes a line and the folder that the line's paths are relative to, and returns the request's fields.
_PARSERS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    ".txt": _text_fields,
    ".jsonl": _json_fields,
    ".lst": _list_fields,
}
