"""Chooses the reader for an input, by its suffix and its first lines."""

import contextlib
import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

from omnirun.errors import ConfigError
from omnirun.jobs.inputs.columns import InputColumns
from omnirun.jobs.inputs.lists import JsonLines, JsonList, SeedList, TextLines, list_header
from omnirun.jobs.inputs.parquet import ParquetTable
from omnirun.jobs.inputs.sources import InputText, Source
from omnirun.jobs.inputs.tables import SEPARATOR_LINE, SEPARATORS, TextTable
from omnirun.jobs.inputs.workbooks import Workbook
from omnirun.system.plain_text import binary_format, markup_format, not_plain

_WORKBOOKS = ("xlsx", "xlsm", "xlsb", "xls", "ods")
_FORMATS = ("txt", "jsonl", "ndjson", "json", "csv", "tsv", "lst", "parquet", *_WORKBOOKS)
_KINDS = ".txt (a request a line), .jsonl (an object a line), .json, .csv, .tsv, .xlsx, .parquet or .lst (Seed-TTS)"
_HEAD_LINES = 5
# A heading has up to three words in Latin letters, and none of a sentence's punctuation.
_HEADING = re.compile(r"[A-Za-zÀ-ž_][\dA-Za-zÀ-ž_-]*(?:(?::? |\.)[\dA-Za-zÀ-ž_()-]+){0,2}")
_STARTS_WITH_ID = re.compile(r"[\w./-]+\|\S|[\w./-]*\w\t", re.ASCII)
_STARTS_JSON_LIST = re.compile(r'\{$|\[\s*(?:$|[{"])')
_SURELY_JSON_LIST = re.compile(r'\[\s*(?:\]?$|\{\s*(?:"|$))')


def open_source(
    path: Path | None, columns: InputColumns, given_format: str | None, encoding: str | None, quoted: bool | None
) -> Source:
    """`path` is None for standard input. Raises ConfigError."""
    if given_format is not None and given_format not in _FORMATS:
        raise ConfigError(f"input_format must be one of {', '.join(_FORMATS)}.")
    if path and not path.is_file():
        raise ConfigError(f"input '{path}' is not a file. Give a {_KINDS} file, or - for standard input.")
    kind = given_format or (_by_suffix(path) if path else "txt")
    if kind in ("parquet", *_WORKBOOKS):
        if path is None:
            raise ConfigError(f"{kind} cannot be read from standard input. Give the file as input=FILE.")
        return ParquetTable(path) if kind == "parquet" else Workbook(path, columns)

    text = InputText(path, encoding)
    if path is None and not text.head(1):
        raise ConfigError("standard input is empty. Pipe in one request on each line.")
    if kind == "txt" and given_format is None:
        kind = _by_content(text, columns, is_pipe=path is None)
        if kind == "txt" and path is None:
            return _PipedLines(text, columns)
    if kind in ("csv", "tsv"):
        return TextTable(text, columns, quoted, "," if kind == "csv" else "\t")
    if kind == "lst":
        return SeedList(text, path.parent if path else Path())
    if kind == "txt":
        return TextLines(text)
    return _json_source(text, may_be_lines=kind != "json")


def _by_suffix(path: Path) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix in _FORMATS:
        return suffix
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.peek()
        if kind := binary_format(start) or markup_format(start.decode(errors="replace")):
            raise ConfigError(f"input '{path}' {not_plain(str(path), kind)}")
    raise ConfigError(
        f"input '{path}' must end in {_KINDS}. Rename it, or name its format, as in input_format=csv. "
        "If it is one long text, give it as request.text_file."
    )


def _json_source(text: InputText, *, may_be_lines: bool) -> Source:
    """Programs write JSON lists and JSON Lines under either suffix."""
    first = "".join(text.head(1))
    if not may_be_lines:
        return JsonLines(text) if _json_keys(first) else JsonList(text)
    if _STARTS_JSON_LIST.match(first):
        with contextlib.suppress(ConfigError):  # Then the fault is reported for its own line.
            return JsonList(text)
    return JsonLines(text)


def _by_content(text: InputText, columns: InputColumns, *, is_pipe: bool) -> str:
    """The format of a pipe or a .txt file, since a spreadsheet, for one, saves its tables under that suffix."""
    first = "".join(text.head(1))
    if columns.layout(_json_keys(first), is_table=False, any_case=False).has_prompt:
        return "jsonl"
    if is_pipe and first.startswith("{") and not markup_format(first):
        return "jsonl"
    if is_pipe and _STARTS_JSON_LIST.match(first):
        with contextlib.suppress(ConfigError):
            JsonList(text)
            return "json"
    return _by_head(text.name, text.head(_HEAD_LINES), columns, is_pipe=is_pipe)


class _PipedLines(TextLines):
    """A pipe that was taken for lines of text from those that it held, so that its first line need not wait for more.

    The rest of its head is checked as it arrives.
    """

    def __init__(self, text: InputText, columns: InputColumns) -> None:
        super().__init__(text)
        self._columns = columns
        self._head = text.head(_HEAD_LINES)

    def _lines(self) -> Iterator[tuple[int, str]]:
        for position, (number, line) in enumerate(super()._lines()):
            if len(self._head) <= position < _HEAD_LINES:
                self._head.append(line)
                kind = _by_head(self._text.name, self._head, self._columns, is_pipe=True)
                if kind != "txt":
                    raise ConfigError(
                        f"standard input began as lines of text, but line {number} looks like {kind}. "
                        f"Add input_format={kind}, or input_format=txt if every line is a text."
                    )
            yield number, line


def _by_head(name: str, head: list[str], columns: InputColumns, *, is_pipe: bool) -> str:
    """The format that an input's first lines show. Raises ConfigError if they leave it in doubt."""
    first = "".join(head[:1])
    if is_pipe and any(map(_SURELY_JSON_LIST.match, head)):
        return "json"  # It is not valid, and its reader says where.
    # Other markup is allowed, since a prompt may well begin like HTML or LaTeX.
    markup = markup_format("\n".join(head[:2])) or ""
    if markup == "RTF" or markup.endswith("subtitles"):
        raise ConfigError(f"input '{name}' is {markup}. Save it as plain text, with one request on each line.")
    if "|" in first and list_header(first) and not columns.named:
        return "lst"
    if SEPARATOR_LINE.fullmatch(first) or first.strip('"') in columns.named:
        return "csv"
    for separator in SEPARATORS:
        if _has_header(name, head, separator, columns):
            return "tsv" if separator == "\t" else "csv"
    if head and not columns.named:
        _refuse_doubtful(name, head)
    return "txt"


def _has_header(name: str, head: list[str], separator: str, columns: InputColumns) -> bool:
    """Whether one of the lines consists of headings, one of which names the prompt."""
    for position, line in enumerate(head):
        headings = _headings(line, separator)
        layout = columns.layout(headings, is_table=True, any_case=True)
        is_spaced = f"{separator} " in line  # So is a line of prose, such as "Text, audio, video".
        is_certain = "id" in layout.fields or bool(columns.named)
        if layout.has_prompt and (not is_spaced or (position == 0 and is_certain)):
            if position and not is_certain and separator != "\t":  # the lines above it would be dropped as titles
                raise ConfigError(
                    f"input '{name}' has the line {line[:100]!r}, which looks like a table's header. If it is one, add "
                    "input_format=csv. If every line is a text, add input_format=txt."
                )
            return True
    return False


def _refuse_doubtful(name: str, head: list[str]) -> None:
    """Refuse lines that look like a table, although none of its columns is known to be the prompt."""
    if len(head) > 1 and _may_be_header(head[0], head[1]):
        raise ConfigError(
            f"input '{name}' begins with {head[0][:100]!r}, which looks like a table's header. If it is one, name the "
            "prompt's column, as in input_columns.text=COLUMN. If every line is a text, add input_format=txt, "
            "and if each has an id and a text, add input_format=lst."
        )
    if all(map(_STARTS_WITH_ID.match, head)):
        raise ConfigError(
            f"each line of input '{name}' seems to begin with an id, as in {head[0][:100]!r}. If an id and a text is "
            "what they hold, add input_format=lst. If every line is a text, add input_format=txt."
        )


def _may_be_header(line: str, next_line: str) -> bool:
    for separator in SEPARATORS:
        headings = _headings(line, separator)
        is_prose = f"{separator} " in line and "text" not in headings
        if not is_prose and 0 < len(headings) <= next_line.count(separator) + 1:
            return True
    return line.strip('"').lower() == "text"


def _headings(line: str, separator: str) -> list[str]:
    """The line's cells, if it has several and each could be the name of a column."""
    cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
    names = [cell.strip() for cell in cells if cell.strip()]
    has_index = line.startswith(separator)  # pandas leaves the column of its index without a name.
    return names if len(names) + has_index > 1 and all(map(_HEADING.fullmatch, names)) else []


def _json_keys(line: str) -> list[str]:
    """The keys of the line, if it is a whole JSON object."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return []
    return list(value) if isinstance(value, dict) else []
