"""Reads a file of requests, an item at a time."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import attrs

from omnirun import files
from omnirun.checking import unknown
from omnirun.errors import ConfigError, RequestError
from omnirun.request.request import PROMPT_FIELDS, Request, lifted, with_files
from omnirun.request.text_file import markup_format
from omnirun.tasks.cells import field_value, metadata_value
from omnirun.tasks.columns import InputColumns, Layout, metadata_hint
from omnirun.tasks.disk_map import DiskMap
from omnirun.tasks.tables import ParquetTable, Row, TextTable, reading_text

logger = logging.getLogger(__name__)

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
_KINDS = ".txt (a request a line), .jsonl (an object a line), .csv, .tsv, .parquet or .lst (Seed-TTS)"
_MAX_NAMES_LOGGED = 100


@attrs.frozen
class Item:
    """One request of a job's input. If its line was refused, `request` holds the error."""

    index: int  # Position among the input's items, from 0.
    place: str | None  # Such as "line 3", or "row 3" of a Parquet file. None for a request on the command line.
    id: str
    request: Request | RequestError
    characters: int = 0  # Length of the line, or of a table's row.
    # `ItemDigests` fills in the next four.
    sha256: str | None = None  # Digest of all that the item asks for.
    revision_sha256: str | None = None  # Digest of what an edit must leave as it is, if it is to replace a result.
    settings_sha256: str | None = None  # Digest of all that decides a segment's audio, apart from its text.
    is_long: bool = False  # Whether it is a long text to speak, whose segments are kept for the run after an edit.
    files: tuple[str, ...] = ()  # Every file that the line names, even if the item is refused or does not read it.
    metadata: dict[str, Any] = attrs.Factory(dict)
    columns: dict[str, str] = attrs.Factory(dict)  # Request field -> the column that gave it.

    def explain(self, error: str) -> str:
        """Add the item's place to its error, and a way out if one of its columns may have been taken the wrong way."""
        for field, column in self.columns.items():
            is_everyday_word = field == column.lower() and field.isalpha() and field != "text"
            if is_everyday_word and re.search(rf"\b{field}\b", error) and "input_columns" not in error:
                error = f"{error.removesuffix('.')}. {metadata_hint(column)}"
        if self.metadata and self.columns.keys().isdisjoint((*PROMPT_FIELDS, "audio")) and "input_columns" not in error:
            error = f"{error} If another key holds the prompt, name it, as in input_columns.text=question."
        return f"{self.place}: {error}" if self.place else error


class InputFile:
    """Iterates over the items of a file, or of standard input if the name is "-".

    A file can be iterated many times. Standard input can be iterated only once, so its `sha256` and `count` are None.
    """

    def __init__(self, name: str, columns: InputColumns | None = None, quoted: bool | None = None) -> None:
        self.path = None if name == "-" else files.user_path(name)
        self.sha256: str | None = None
        self.count: int | None = None
        self._name = name
        self._columns = columns or InputColumns()
        self._table: TextTable | ParquetTable | None = None
        self._logged: set[str] = set()
        self._suffix = self._start_pipe() if self.path is None else self.path.suffix.lower()
        any_case = self._suffix in (".csv", ".tsv")
        is_table = any_case or self._suffix == ".parquet"
        layout = functools.partial(self._columns.layout, is_table=is_table, any_case=any_case)
        self._layout = functools.lru_cache(layout)
        if self._columns.named and self._suffix in (".txt", ".lst"):
            raise ConfigError(f"input '{name}' has no named columns. Remove input_columns, or give a table.")
        if self.path is None:
            return
        if not self.path.is_file():
            raise ConfigError(f"input '{name}' is not a file. Give a {_KINDS} file, or - for standard input.")
        if self._suffix in _PARSERS:
            self._refuse_markup()
            self._check_keys()
        elif is_table:
            self._table = TextTable(self.path, self._columns, quoted) if any_case else ParquetTable(self.path)
            self._check_header(self._table.columns)
        else:
            raise ConfigError(f"input '{name}' must end in {_KINDS}.")
        digest = hashlib.sha256()
        if self._columns.named:  # The same rows are another input if their columns are used in another way.
            digest.update(json.dumps(attrs.asdict(self._columns), sort_keys=True).encode())
        self.count = 0
        for text in self._contents():
            digest.update(f"{text}\n".encode())
            self.count += 1
        self.sha256 = digest.hexdigest()
        if not self.count:
            raise ConfigError(f"input '{name}' is empty. Write one request on each line.")

    def __iter__(self) -> Iterator[Item]:
        first_places = DiskMap()  # Id -> the place of the first item that has it.
        unit = "row" if self._suffix == ".parquet" else "line"
        for index, ((number, row), characters) in enumerate(self._rows()):
            place = f"{unit} {number}"
            if isinstance(row, RequestError):
                yield Item(index, place, str(index), row)
            else:
                yield self._item(index, place, row, characters, first_places)

    @property
    def _folder(self) -> Path:
        return self.path.parent if self.path else Path()

    def _item(self, index: int, place: str, row: dict[str, Any], characters: int, first_places: DiskMap) -> Item:
        """An item that is refused keeps its id, its metadata and the files that it names, as far as they are known."""
        folder = self._folder
        true_audio = row.pop("true_audio", None) if self._suffix == ".lst" else None
        layout = self._layout(tuple(row))
        self._log_metadata(layout)
        fields, metadata, problem = self._split(row, layout)
        named = _named_files(fields | {"true_audio": true_audio}, folder)
        if metadata:
            named += _named_files(metadata, folder)
        item_id = str(index)
        request: Request | RequestError
        try:
            if type(fields.get("id")) in (int, str):
                item_id = str(fields["id"])
                fields["id"] = item_id
            elif fields.get("id") is not None:
                raise RequestError("id must be a string or a whole number.")
            if not files.can_name_a_file(item_id):
                raise RequestError(BAD_ID)
            if first := first_places.get(item_id):
                raise RequestError(f"{first} has the same id. Give each its own.")
            first_places[item_id] = place
            if problem:
                raise RequestError(problem)
            fields = with_files(lifted(fields), lambda path: str(folder / files.user_path(path)))
            request = Request(**fields)
        except RequestError as error:
            request = error
        columns = {} if self._suffix == ".lst" else layout.fields
        return Item(index, place, item_id, request, characters, files=tuple(named), metadata=metadata, columns=columns)

    def _split(self, row: dict[str, Any], layout: Layout) -> tuple[dict[str, Any], dict[str, Any], str | None]:
        """Returns a row's request fields, its metadata, and the reason to refuse it, if there is one."""
        problem = layout.near_miss
        fields = {}
        for field, column in layout.fields.items():
            try:
                fields[field] = field_value(field, row[column]) if self._table else row[column]
            except RequestError as error:
                problem = str(error)
        try:
            metadata = {column: metadata_value(row[column]) for column in layout.metadata}
        except RecursionError:
            return fields, {}, "its metadata is nested too deeply."
        return fields, metadata, problem

    def _log_metadata(self, layout: Layout) -> None:
        """One line says which columns are carried along. Only JSON Lines can bring new ones later."""
        if self._logged.issuperset(layout.metadata) or layout.near_miss or len(self._logged) > _MAX_NAMES_LOGGED:
            return
        self._logged.update(layout.metadata)
        fields = [field if field == column else f"{field} (from {column})" for field, column in layout.fields.items()]
        message = "Columns carried into each result's metadata: %s. Request fields: %s."
        logger.info(message, ", ".join(layout.metadata), ", ".join(fields) or "(none)")
        for field, column in layout.unused_fields.items():
            message = "Column %r does not change the audio. To make it a request field, add %s."
            logger.info(message, column, shlex.quote(f"input_columns.{field}={column}"))

    def _check_header(self, header: list[str]) -> None:
        layout = self._layout(tuple(header))
        titles = "" if self._suffix == ".parquet" else " The header must be the first row: remove any title above it."
        if missing := self._columns.named.difference(header):
            raise ConfigError(f"input '{self._name}': {unknown('column', min(missing), header)}{titles}")
        if not layout.has_prompt:
            raise ConfigError(
                f"input '{self._name}' has no column for the prompt among {str(header)[:300]}. "
                f"Name one, as in input_columns.text=question.{titles}"
            )
        for name, count in Counter(header).items():
            if count > 1:
                raise ConfigError(f"input '{self._name}' has {count} columns named {name!r}. Rename or remove one.")
        if layout.near_miss:
            raise ConfigError(f"input '{self._name}': {layout.near_miss}")

    def _check_keys(self) -> None:
        """A line of JSON may lack a key that `input_columns` names, but a key that all lines lack is a mistake."""
        missing = self._columns.named
        if not missing:
            return
        keys: list[str] = []
        for _, text in self._lines():
            with contextlib.suppress(RequestError):
                keys = list(_json_fields(text, self._folder))
            missing.difference_update(keys)
            if not missing:
                return
        raise ConfigError(f"input '{self._name}': {unknown('column', min(missing), keys)}")

    def _start_pipe(self) -> str:
        """Read the first line of standard input, and return the suffix that a file of its kind would have."""
        lines = self._lines()
        first = next(lines, None)
        if first is None:
            raise ConfigError("standard input is empty. Pipe in one request on each line.")
        self._piped = itertools.chain([first], lines)
        _, first_text = first
        return ".jsonl" if first_text.startswith("{") else ".txt"

    def _contents(self) -> Iterator[str]:
        """The text of each item, for the input's digest."""
        if self._table:
            return (json.dumps(row, default=str) for _, row in self._table)
        return (text for _, text in self._lines())

    def _rows(self) -> Iterator[tuple[Row, int]]:
        """Yield each row with its size in characters."""
        if self._table:
            yield from ((row, len(str(row))) for row in self._table)
            return
        parse = _PARSERS[self._suffix]
        folder = self._folder
        for line, text in self._lines() if self.path else self._piped:
            row: dict[str, Any] | RequestError
            try:
                row = parse(text, folder)
            except RequestError as error:
                row = error
            yield (line, row), len(text)

    def _refuse_markup(self) -> None:
        """Refuse RTF and subtitles. Other markup is allowed, since a prompt may well begin like HTML or LaTeX."""
        head = "\n".join(text for _, text in itertools.islice(self._lines(), 2))
        kind = markup_format(head) or ""
        if kind == "RTF" or kind.endswith("subtitles"):
            raise ConfigError(f"input '{self.path}' is {kind}. Save it as plain text, with one request on each line.")

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the stripped text of each line that is not blank."""
        with reading_text(self.path), self._open() as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line:
                    raise UnicodeError
                text = line.strip().strip(_BOM).strip()  # Concatenated files keep their byte order marks.
                if text:
                    yield number, text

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


# A parser takes a line and the folder that the line's paths are relative to, and returns the line's values by name.
_PARSERS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    ".txt": _text_fields,
    ".jsonl": _json_fields,
    ".lst": _list_fields,
}
