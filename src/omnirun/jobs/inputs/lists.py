"""Reads the inputs that are not tables: lines of text, JSON, and Seed-TTS lists."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omnirun.errors import ConfigError, RequestError
from omnirun.jobs.inputs.sources import BOM, InputText, Row, Source
from omnirun.system import files

# The layouts of a Seed-TTS list, by their number of columns. `true_audio` is the ground-truth recording.
_LIST_COLUMNS = {
    2: ("id", "text"),
    3: ("id", "text", "ref_audio"),
    4: ("id", "ref_text", "ref_audio", "text"),
    5: ("id", "ref_text", "ref_audio", "text", "true_audio"),
}
# What those columns are called in a list that has a header.
_LIST_HEADINGS = {
    **dict.fromkeys(("utt", "utt_id", "filename", "file_name"), "id"),
    **dict.fromkeys(("target_text", "infer_text", "sentence", "transcript"), "text"),
    **dict.fromkeys(("target_wav", "infer_wav", "gt_wav"), "true_audio"),
    "prompt_text": "ref_text",
    "prompt_wav": "ref_audio",
}
_AUDIO_SUFFIX = re.compile(r"\.(wav|flac|mp[34]|m4[ab]|aac|og[ag]|opus|webm|mk[av]|mov|aif[fc]?|caf|amr|wma)\Z", re.I)
_TAB_AFTER_ID = re.compile(r"[^|\t]+\t\s*[^|\s]")
_NOT_BLANK = re.compile(rf"[^\s{BOM}]")


class TextLines(Source):
    """One text on each line."""

    has_names = False

    def __init__(self, text: InputText) -> None:
        self._text = text

    def __iter__(self) -> Iterator[Row]:
        for number, line in self._lines():
            try:
                row = self._row(number, line)
            except RequestError as error:
                row = Row(number, error, len(line))
            yield row

    def contents(self) -> Iterator[str]:
        return (line for _, line in self._lines())

    def _lines(self) -> Iterator[tuple[int, str]]:
        return self._text.stream()

    def _row(self, number: int, line: str) -> Row:
        _refuse_joined(line)
        return Row(number, {"text": line}, len(line))


class JsonLines(TextLines):
    """One JSON object on each line."""

    has_names = True

    def _row(self, number: int, line: str) -> Row:
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            _refuse_joined(line)
            reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise RequestError(f"not valid JSON ({reason}). Write one object on each line.") from None
        if not isinstance(fields, dict):
            raise RequestError('a line must be a JSON object, such as {"text": "Hello."}')
        return Row(number, fields, len(line))


class SeedList(TextLines):
    """A Seed-TTS list. A header names the columns of the lines below it, which are otherwise known by their number."""

    def __init__(self, text: InputText, folder: Path) -> None:
        super().__init__(text)
        self._folder = folder
        self._names: list[str] | None = None
        self.has_names = any(map(list_header, text.head(1)))

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._names = None
        for number, line in super()._lines():
            if names := list_header(line):
                self._names = names
            else:
                yield number, line

    def _row(self, number: int, line: str) -> Row:
        _refuse_joined(line)
        cells = _list_cells(line)
        names = self._names or _LIST_COLUMNS.get(len(cells), ())
        if len(cells) != len(names):
            expected = "|".join(self._names or ()) or "id|prompt_text|prompt_wav|target_text, or id|text"
            raise RequestError(f"it has {len(cells)} columns. Write {expected}.")
        fields = dict(zip(names, cells, strict=True))
        for recording in fields.get("ref_audio"), fields.get("true_audio"):
            if recording and not self._is_recording(recording):
                raise RequestError(
                    f"{recording[:100]!r} stands in a recording's column, but names none. "
                    "A bar always starts a new column, so write a text that holds one in a .jsonl file."
                )
        fields["id"] = fields["id"].removesuffix(".wav")
        true_audio = fields.pop("true_audio", None)
        values = {name: value for name, value in fields.items() if value or name in ("id", "text")}
        return Row(number, values, len(line), unread_files=(true_audio,) if true_audio else ())

    def _is_recording(self, name: str) -> bool:
        return bool(_AUDIO_SUFFIX.search(name)) or os.path.isfile(self._folder / files.user_path(name))


def list_header(line: str) -> list[str] | None:
    """The names of the columns, if this line of a Seed-TTS list is a header."""
    headings = [heading.lower().replace(" ", "_") for heading in _list_cells(line)]
    names = [_LIST_HEADINGS.get(heading, heading) for heading in headings]
    is_header = "id" in names and "text" in names and len(set(names)) == len(names)
    return names if is_header and all(map(str.isidentifier, names)) else None


def _list_cells(line: str) -> list[str]:
    """Bars separate a list's columns, or else tabs, if a tab is what follows the id."""
    separator = "\t" if _TAB_AFTER_ID.match(line) else "|"
    return [cell.strip() for cell in line.split(separator)]


class JsonList(Source):
    """A JSON list of objects or texts, or objects that are spread over lines. It is held in memory."""

    unit = "item"

    def __init__(self, text: InputText) -> None:
        document = "".join(text)
        decoder = json.JSONDecoder()
        self._items: list[Any] = []
        position = 0
        while start := _NOT_BLANK.search(document, position):
            try:
                value, position = decoder.raw_decode(document, start.start())
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"input '{text.name}' is not valid JSON ({error}). Correct it.") from None
            self._items += value if isinstance(value, list) else [value]
        if not self._items:
            raise ConfigError(f"input '{text.name}' is empty. Write a JSON list of requests.")

    def __iter__(self) -> Iterator[Row]:
        for number, item in enumerate(self._items, start=1):
            values = {"text": item} if isinstance(item, str) else item
            if not isinstance(values, dict):
                values = RequestError('an item must be a text, or a JSON object such as {"text": "Hello."}')
            yield Row(number, values, len(str(item)))

    def contents(self) -> Iterator[str]:
        return map(json.dumps, self._items)


def _refuse_joined(line: str) -> None:
    if BOM in line:
        raise RequestError(
            "it has a byte order mark (U+FEFF) inside, as when files are joined and the first has no last line end. "
            "Start a new line there, or remove the mark."
        )
