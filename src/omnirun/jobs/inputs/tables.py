"""Finds the header and the rows of a table as people lay it out, and reads CSV and TSV files a row at a time."""

import abc
import csv
import itertools
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from omnirun.errors import ConfigError, RequestError
from omnirun.jobs.inputs.columns import InputColumns
from omnirun.jobs.inputs.sources import BOM, InputText, Row, Source

logger = logging.getLogger(__name__)

Cells = tuple[int, list[str]]  # A row's number from 1, and its cells.

SEPARATORS = ",;\t|"
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.I)  # Excel takes this as a file's first line.
_INDEX_COLUMN = "Unnamed: 0"  # pandas and R write their index as a first column without a name.
_MAX_TITLES = 10


class Header(NamedTuple):
    line: int
    cells: list[str]
    titles: list[list[str]]  # The rows above it.
    has_prompt: bool


def find_header(rows: Iterable[Cells], columns: InputColumns) -> Header:
    """The first row that names a column for the prompt and has only titles above it, or else the very first row.

    There must be a row, and none may be blank.
    """
    head = list(itertools.islice(rows, _MAX_TITLES + 1))
    found = Header(*head[0], titles=[], has_prompt=False)
    for position, (line, cells) in enumerate(head):
        names = [name.strip('"') for name in _filled(cells)]
        layout = columns.layout(names, is_table=True, any_case=True)
        if not layout.has_prompt or not _are_titles(head[:position], line, len(names)):
            continue
        is_prose = position > 0 and any(cell.startswith(" ") for cell in cells)
        if not is_prose and (not found.has_prompt or len(layout.fields) > 1):
            found = Header(line, cells, [title for _, title in head[:position]], has_prompt=True)
            if len(names) > 1:  # One word alone, such as "Messages", may yet turn out to be a title.
                break
    return found


def _are_titles(rows: list[Cells], header_line: int, header_width: int) -> bool:
    """Whether none of the rows could be another header or a row of data, which must not be skipped."""
    is_set_apart = all(line + 1 < header_line for line, _ in rows)
    for _, cells in rows:
        first, *others = filter(str.strip, cells)
        is_narrower = 1 + len(others) < header_width
        is_one_phrase = all(cell.startswith(" ") for cell in others) and (" " in first or bool(others) or is_set_apart)
        is_labelled = first.endswith(":")  # As in "Exported:,2024-02-01".
        if not (is_narrower or is_one_phrase or is_labelled):
            return False
    return True


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


class Grid(Source):
    """A table whose cells are all text. Its titles and its header may come again, as when files are joined."""

    any_case = True

    def __init__(self, name: str, titles: list[list[str]], header: list[str]) -> None:
        self._name = name
        self._titles = list(map(_filled, titles))
        self._headings = [heading.strip() for heading in header]
        self._heading_by_lowercase = {heading.lower(): heading for heading in self._headings if heading}
        self.header = list(filter(None, _column_names(self._headings)))
        self._last_repeat = 0
        if titles:
            logger.info("Skipping the title above the header of input '%s' (rows: %d).", name, len(titles))

    @abc.abstractmethod
    def _body(self) -> Iterator[Cells]:
        """The rows below the header that are not blank."""

    def __iter__(self) -> Iterator[Row]:
        names = _column_names(self._headings)
        held: list[Row] = []  # Rows that are like the title. They are one only if a header comes next.
        for number, cells in self._body():
            if headings := self._repeated_header(number, cells):
                names = _column_names(headings)
                held.clear()
                self._log_repeat(number)
                continue
            held.append(Row(number, self._values(names, cells), sum(map(len, cells))))
            if _filled(cells) not in self._titles:
                yield from held
                held.clear()
        yield from held

    def _log_repeat(self, number: int) -> None:
        if number > self._last_repeat:  # A table is read several times.
            self._last_repeat = number
            logger.info("Skipping %s %d of input '%s', which repeats its header.", self.unit, number, self._name)

    def _repeated_header(self, number: int, cells: list[str]) -> list[str] | None:
        """The headings in their new order, if this row is the header of a file that was joined to the first."""
        stripped = [cell.strip() for cell in cells]
        if stripped == self._headings:
            return stripped
        known = self._heading_by_lowercase
        repeated = known.keys() & map(str.lower, stripped)
        if len(repeated) < 2 or not all(cell[0].isalpha() for cell in stripped if cell):
            return None
        if len(repeated) == len(known) == len(_filled(cells)):
            return [known.get(cell.lower(), "") for cell in stripped]
        if sum(cell == heading != "" for cell, heading in zip(stripped, self._headings, strict=False)) < 2:
            return None
        raise ConfigError(
            f"input '{self._name}', {self.unit} {number}: this is a second header, with other columns than the first. "
            "Give the joined tables the same columns, or run them one by one."
        )

    def _values(self, names: list[str], cells: list[str]) -> dict[str, Any] | RequestError:
        for number, (name, cell) in enumerate(zip(names, cells, strict=True), start=1):
            if not name and cell.strip():
                return RequestError(
                    f"it has a value in column {number}, which has no name. Name that column in the header."
                )
        return {name: cell for name, cell in zip(names, cells, strict=True) if name}


def _column_names(headings: list[str]) -> list[str]:
    return [headings[0] or _INDEX_COLUMN, *headings[1:]]


class TextTable(Grid):
    """A CSV or TSV file. A row's number is that of the line on which it starts."""

    def __init__(self, text: InputText, columns: InputColumns, quoted: bool | None, usual_separator: str) -> None:
        csv.field_size_limit(sys.maxsize)
        self._text = text
        self._skipped_lines = 0
        separators = usual_separator + SEPARATORS.replace(usual_separator, "")
        if declared := SEPARATOR_LINE.fullmatch(next(self._lines(), "")):
            self._skipped_lines = 1
            separators = declared[1]
        headers = {separator: find_header(self._loose_cells(separator), columns) for separator in separators}
        self._separator = max(headers, key=lambda name: (headers[name].has_prompt, len(headers[name].cells)))
        header = headers[self._separator]
        self._skipped_lines = header.line - 1
        # Spaces after a separator belong to the cell, unless the header has them throughout.
        self._is_spaced = len(header.cells) > 1 and all(name.startswith(" ") for name in header.cells[1:])
        self._has_one_column = len(header.cells) == 1
        self._quoted = quoted
        _, headings = next(self._cells(quoted is not False), (1, [""]))
        super().__init__(text.name, header.titles, headings)

    def _body(self) -> Iterator[Cells]:
        if self._quoted is None:  # This waits for the rows, so that a fault of the header is reported first.
            self._quoted = self._separator != "\t" or self._uses_quoting()
        declaration = [f"sep={self._separator}"]
        for line, cells in itertools.islice(self._cells(self._quoted), 1, None):
            if cells not in (declaration, ["sep=", ""]):
                yield line, cells

    def _values(self, names: list[str], cells: list[str]) -> dict[str, Any] | RequestError:
        if len(cells) != len(names):
            return RequestError(
                f"it has {len(cells)} cells, and the header has {len(names)}. Give every row the same number, "
                f"and put double quotes around a cell that holds {self._separator!r} or a line break."
            )
        return super()._values(names, cells)

    def _loose_cells(self, separator: str) -> Iterator[Cells]:
        """The rows that are not blank, for finding the header. No quote is an error here."""
        reader = csv.reader(self._lines(), delimiter=separator)
        line = self._skipped_lines + 1
        is_empty = True
        for cells in reader:
            if any(map(str.strip, cells)):
                is_empty = False
                yield line, cells
            line = self._skipped_lines + reader.line_num + 1
        if is_empty:
            raise ConfigError(f"input '{self._text.name}' is empty. Write a header, and one request in each row.")

    def _uses_quoting(self) -> bool:
        """Whether a quote that starts a cell encloses it. Some programs write TSV so, and others never quote."""
        starts = ((line, cell) for line, cells in self._cells(False) for cell in cells if cell.startswith('"'))
        first = next(starts, None)
        if first is None:
            return False
        line, cell = first
        fits_quoted = self._is_regular(quoted=True)
        if fits_quoted != self._is_regular(quoted=False):
            return fits_quoted
        is_in_header = line == self._skipped_lines + 1
        if is_in_header or (fits_quoted and '""' in cell[1:]):
            return True
        raise ConfigError(
            f"input '{self._name}', line {line}: the cell {cell[:60]!r} starts with a quote. Add input_quoted=true "
            "if quotes enclose cells, as Excel and pandas write them, or input_quoted=false if they are text."
        )

    def _is_regular(self, quoted: bool) -> bool:
        try:
            return len({len(cells) for _, cells in self._cells(quoted)}) == 1
        except _QuoteError:
            return False

    def _cells(self, quoted: bool) -> Iterator[Cells]:
        """The header, and each row below it that is not blank."""
        lines, originals = itertools.tee(self._lines())
        reader = csv.reader(
            lines,
            delimiter=self._separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=self._is_spaced,
            strict=True,
        )
        line = self._skipped_lines + 1
        try:
            for cells in reader:
                next_line = self._skipped_lines + reader.line_num + 1
                original, *continued = itertools.islice(originals, next_line - line)
                if any(map(str.strip, cells)) or cells == [""]:  # pandas writes a gap in an only column as "".
                    # A comma has nothing to separate in a table of one column.
                    is_whole_line = self._has_one_column and self._separator == "," and len(cells) > 1 and not continued
                    yield line, [original.removesuffix("\n")] if is_whole_line else cells
                line = next_line
        except csv.Error as error:
            # The whole file is refused, since there is no telling where the next row starts.
            raise _QuoteError(
                f"input '{self._text.name}', line {line}: a cell starts with a quote, but does not end with one "
                f'({error}). Enclose the whole cell in quotes and write each quote inside it as "", '
                "or add input_quoted=false if all the file's quotes are text."
            ) from None

    def _lines(self) -> Iterator[str]:
        for line in itertools.islice(self._text, self._skipped_lines, None):
            yield line.lstrip(BOM)  # Concatenated files keep their byte order marks.


class _QuoteError(ConfigError):
    """A file's quotes do not enclose its cells."""
