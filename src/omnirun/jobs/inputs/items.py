"""Reads a file of requests, an item at a time."""

import contextlib
import functools
import hashlib
import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from omnirun.errors import ConfigError, RequestError
from omnirun.jobs.disk_map import DiskMap
from omnirun.jobs.inputs.aliases import ALIASES, aliased_fields
from omnirun.jobs.inputs.cells import field_value, json_value, metadata_value
from omnirun.jobs.inputs.columns import InputColumns, Layout, metadata_hint
from omnirun.jobs.inputs.formats import open_source
from omnirun.jobs.inputs.sources import Row
from omnirun.request.request import PROMPT_FIELDS, Request, with_files
from omnirun.request.validation import lifted
from omnirun.system import files
from omnirun.system.checking import unknown

logger = logging.getLogger(__name__)

BAD_ID = f"this id cannot name a file. {files.NAME_RULE}"
_MAX_NAMES_LOGGED = 100


@attrs.frozen
class Item:
    """One request of a job's input. If its line was refused, `request` holds the error."""

    index: int  # Position among the input's items, from 0.
    place: str | None  # Such as "line 3", or "row 3" of a Parquet file. None for a request on the command line.
    id: str
    request: Request | RequestError
    characters: int = 0  # Length of the line, or of a table's row.
    files: tuple[str, ...] = ()  # Every file that the line names, even if the item is refused or does not read it.
    metadata: dict[str, Any] = attrs.Factory(dict)
    columns: dict[str, str] = attrs.Factory(dict)  # Request field -> the column that gave it.

    def explain(self, error: str) -> str:
        """Add the item's place to its error, and a way out if one of its columns may have been taken the wrong way."""
        for field, column in self.columns.items():
            is_everyday_word = field == column.lower() and field.isalpha() and field != "text"
            may_be_data = is_everyday_word or (column in ALIASES and column in self.metadata)
            if may_be_data and _blames(error, field) and "input_columns" not in error:
                error = f"{error.removesuffix('.')}. {metadata_hint(column)}"
        if self.metadata and self.columns.keys().isdisjoint((*PROMPT_FIELDS, "audio")) and "input_columns" not in error:
            error = f"{error} If another key holds the prompt, name it, as in input_columns.text=question."
        if self.place and "is not valid Unicode" in error:
            error = f"{error} If the input has another encoding, name it, as in input_encoding=windows-1252."
        return f"{self.place}: {error}" if self.place else error


class InputFile:
    """Iterates over the items of a file, or of standard input if the name is "-".

    A file can be iterated many times. Standard input can be iterated only once, so its `sha256` and `count` are None.
    Only for a job that `speaks` are keys such as `speaker` request fields.
    """

    def __init__(
        self,
        name: str,
        columns: InputColumns | None = None,
        quoted: bool | None = None,
        *,
        file_format: str | None = None,
        encoding: str | None = None,
        speaks: bool = True,
    ) -> None:
        self.path = None if name == "-" else files.user_path(name)
        self.sha256: str | None = None
        self.count: int | None = None
        self._name = name
        self._folder = self.path.parent if self.path else Path()
        self._columns = columns or InputColumns()
        self._speaks = speaks
        self._logged: set[str] = set()
        self._source = open_source(self.path, self._columns, file_format, encoding, quoted)
        is_table = self._source.header is not None
        layout = functools.partial(self._columns.layout, is_table=is_table, any_case=self._source.any_case)
        self._layout = functools.lru_cache(layout)
        self._typed = field_value if is_table else json_value
        self._check_columns()
        if self.path:
            self.sha256, self.count = self._digest_and_count()

    def __iter__(self) -> Iterator[Item]:
        first_places = DiskMap()  # Id -> the place of the first item that has it.
        for index, row in enumerate(self._source):
            yield self._item(index, row, first_places)

    def _item(self, index: int, row: Row, first_places: DiskMap) -> Item:
        """An item that is refused keeps its id, its metadata and the files that it names, as far as they are known."""
        place = f"{self._source.unit} {row.number}"
        if isinstance(row.values, RequestError):
            return Item(index, place, str(index), row.values)
        layout = self._layout(tuple(row.values))
        fields, columns, problem = self._fields(row.values, layout)
        try:
            metadata = {column: metadata_value(row.values[column]) for column in layout.metadata}
        except RecursionError:
            metadata = {}
            problem = "its metadata is nested too deeply."
        if self._source.has_names:
            self._log_columns(columns, layout)
        else:
            columns = {}
        names = [*_file_names(fields), *row.unread_files]
        if metadata:
            names += _file_names(metadata)
        if type(fields.get("id")) is int:
            fields["id"] = str(fields["id"])
        item_id = fields["id"] if isinstance(fields.get("id"), str) else str(index)
        request: Request | RequestError
        try:
            if not isinstance(fields.get("id"), str | None):
                raise RequestError("id must be a string or a whole number.")
            _claim_id(item_id, place, first_places)
            if problem:
                raise RequestError(problem)
            request = Request(**with_files(lifted(fields), self._path_of))
        except RequestError as error:
            request = error
        paths = tuple(map(self._path_of, names))
        return Item(index, place, item_id, request, row.characters, files=paths, metadata=metadata, columns=columns)

    def _fields(self, row: dict[str, Any], layout: Layout) -> tuple[dict[str, Any], dict[str, str], str | None]:
        """Returns a row's request fields, the column that gave each, and the reason to refuse it, if there is one."""
        fields = {}
        columns = dict(layout.fields)
        problem = layout.near_miss
        for field, column in layout.fields.items():
            try:
                fields[field] = self._typed(field, self._source.as_written(field, column, row[column]))
            except RequestError as error:
                problem = str(error)
        for column in layout.aliases:
            try:
                value = self._source.as_written(column, column, row[column])
                for field, setting in aliased_fields(column, value, fields, speaks=self._speaks).items():
                    if field not in self._columns.fields:
                        columns[field] = column
                        fields[field] = self._typed(field, setting)
            except RequestError as error:
                problem = str(error)
        return fields, columns, problem or self._columns.doubtful_temperature(layout, fields.get("temperature"))

    def _path_of(self, name: str) -> str:
        return str(self._folder / files.user_path(name))

    def _digest_and_count(self) -> tuple[str, int]:
        digest = hashlib.sha256()
        if self._columns.named:  # The same rows are another input if their columns are used in another way.
            digest.update(json.dumps(attrs.asdict(self._columns), sort_keys=True).encode())
        count = 0
        for text in self._source.contents():
            digest.update(f"{text}\n".encode())
            count += 1
        if not count:
            raise ConfigError(f"input '{self._name}' is empty. Write one request on each line.")
        return digest.hexdigest(), count

    def _log_columns(self, columns: dict[str, str], layout: Layout) -> None:
        """One line says which columns set fields, and which are carried along. Only JSON can bring new ones later."""
        if layout.near_miss or len(self._logged) > _MAX_NAMES_LOGGED:
            return
        fields = [field if field == column else f"{field} (from {column})" for field, column in columns.items()]
        if self._logged.issuperset(fields + layout.metadata):
            return
        self._logged.update(fields + layout.metadata)
        message = "Request fields: %s. Columns carried into each result's metadata: %s."
        logger.info(message, ", ".join(fields) or "(none)", ", ".join(layout.metadata) or "(none)")
        if not self._speaks:
            return
        for field, column in layout.unused_fields.items():
            message = "Column %r does not change the audio. To make it a request field, add %s."
            logger.info(message, column, shlex.quote(f"input_columns.{field}={column}"))

    def _check_columns(self) -> None:
        """Refuses the whole input for a mistake that would spoil every row."""
        header = self._source.header
        if self._columns.named and not self._source.has_names:
            raise ConfigError(f"input '{self._name}' has no named columns. Remove input_columns, or give a table.")
        if header is not None:
            self._check_header(header)
            self._check_temperatures(self._layout(tuple(header)))
            if self.path is None and not any(self._source):
                raise ConfigError("standard input has only a header. Pipe in one request in each row below it.")
        elif self.path and self._columns.named:
            self._check_keys()

    def _check_header(self, header: list[str]) -> None:
        layout = self._layout(tuple(header))
        titles = " If that row is not the header, remove any title above it." if self._source.any_case else ""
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

    def _check_temperatures(self, layout: Layout) -> None:
        """One row of weather condemns the whole column, since a cold day would pass for a sampling temperature."""
        column = layout.fields.get("temperature")
        if column is None:
            return
        for row in self._source:
            if isinstance(row.values, RequestError):
                continue
            with contextlib.suppress(RequestError):  # The row's own error will say what is wrong with the cell.
                temperature = field_value("temperature", row.values[column])
                if problem := self._columns.doubtful_temperature(layout, temperature):
                    raise ConfigError(f"input '{self._name}', {self._source.unit} {row.number}: {problem}")

    def _check_keys(self) -> None:
        """An object may lack a key that `input_columns` names, but a key that all of them lack is a mistake."""
        missing = self._columns.named
        keys: list[str] = []
        for row in self._source:
            if not isinstance(row.values, RequestError):
                keys = list(row.values)
            missing.difference_update(keys)
            if not missing:
                return
        raise ConfigError(f"input '{self._name}': {unknown('column', min(missing), keys)}")


def _blames(error: str, field: str) -> bool:
    """Whether an error is about a field. "The voice stopped. Try a lower temperature." is about neither of its two."""
    cause, _, advice = error.partition(". ")
    is_named = re.search(rf"(?<!\bthe )(?<!\ba )(?<!\ban )(?<!')\b{field}\b", cause)
    return bool(is_named or re.search(rf"\bRemove {field}\b", advice))


def _claim_id(item_id: str, place: str, first_places: DiskMap) -> None:
    """Raises RequestError unless the id can name the item's files, and no earlier item has it."""
    if not files.can_name_a_file(item_id):
        raise RequestError(BAD_ID)
    if first := first_places.get(item_id):
        raise RequestError(f"{first} has the same id. Give each its own.")
    first_places[item_id] = place


def _file_names(values: dict[str, Any]) -> Iterator[str]:
    """The files that a row's fields or its metadata name. These are not validated yet, so they may have any type."""
    given = lifted(values)
    for field in "text_file", "ref_audio", "audio", "true_audio":
        value = given.get(field)
        for name in value if isinstance(value, list) else [value]:
            if isinstance(name, str):
                yield name
