"""Reads CSV, TSV and Parquet files, a row at a time."""

import contextlib
import csv
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omnirun.errors import ConfigError, RequestError
from omnirun.tasks.columns import InputColumns

# A row's number from 1, and its cells by their columns' names, or the reason why they cannot be told apart.
Row = tuple[int, dict[str, Any] | RequestError]

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.I)  # Excel takes this as a file's first line.
_INDEX_COLUMN = "Unnamed: 0"  # pandas and R write their index as a first column without a name.
_PARQUET_BATCH = 256
_PARQUET_BUFFER = 2**16


class TextTable:
    """A CSV or TSV file whose first row names its columns. A row's number is that of the line on which it starts."""

    def __init__(self, path: Path, columns: InputColumns, quoted: bool | None) -> None:
        csv.field_size_limit(sys.maxsize)
        self._path = path
        self._skipped_lines = 0
        self._separator = self._find_separator(columns)
        _, header = self._first_row(self._separator)
        # Spaces after a separator belong to the cell, unless the header has them throughout.
        self._is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        self._quoted = quoted
        _, header = next(self._cells(quoted is not False), (1, [""]))
        self._header = [name.strip() for name in header]
        self._names = [self._header[0] or _INDEX_COLUMN, *self._header[1:]]
        self.columns = [name for name in self._names if name]

    def __iter__(self) -> Iterator[Row]:
        if self._quoted is None:  # This waits for the rows, so that a fault of the header is reported first.
            self._quoted = self._separator != "\t" or self._uses_quoting()
        for line, cells in itertools.islice(self._cells(self._quoted), 1, None):
            problem = self._problem(cells)
            if problem:
                yield line, RequestError(problem)
            else:
                yield line, {name: cell for name, cell in zip(self._names, cells, strict=True) if name}

    def _problem(self, cells: list[str]) -> str | None:
        if len(cells) != len(self._names):
            return (
                f"it has {len(cells)} cells, and the header has {len(self._names)}. Give every row the same number, "
                f"and put double quotes around a cell that holds {self._separator!r} or a line break."
            )
        if [cell.strip() for cell in cells] == self._header:
            return "it repeats the header, as when files are joined. Remove it."
        for number, (name, cell) in enumerate(zip(self._names, cells, strict=True), start=1):
            if not name and cell.strip():
                return f"it has a value in column {number}, which has no name. Name that column in the header."
        return None

    def _find_separator(self, columns: InputColumns) -> str:
        """The separator that the file declares, or else the one that makes the most sense of its header."""
        if declared := _SEPARATOR_LINE.fullmatch(next(self._lines(), "")):
            self._skipped_lines = 1
            return declared[1]

        def fit(separator: str) -> tuple[bool, int]:
            _, header = self._first_row(separator)
            names = [name.strip().strip('"') for name in header]
            return columns.layout(names, is_table=True, any_case=True).has_prompt, len(names)

        return max("\t,;" if self._path.suffix.lower() == ".tsv" else ",;\t", key=fit)

    def _first_row(self, separator: str) -> tuple[int, list[str]]:
        reader = csv.reader(self._lines(), delimiter=separator)
        for cells in reader:
            if any(map(str.strip, cells)):
                return reader.line_num + self._skipped_lines, cells
        raise ConfigError(f"input '{self._path}' is empty. Write a header, and one request in each row.")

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
        header_line, _ = self._first_row(self._separator)
        if line == header_line or (fits_quoted and '""' in cell[1:]):
            return True
        raise ConfigError(
            f"input '{self._path}', line {line}: the cell {cell[:60]!r} starts with a quote. Add input_quoted=true "
            "if quotes enclose cells, as Excel and pandas write them, or input_quoted=false if they are text."
        )

    def _is_regular(self, quoted: bool) -> bool:
        try:
            return len({len(cells) for _, cells in self._cells(quoted)}) == 1
        except _QuoteError:
            return False

    def _cells(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line's number and the cells of each row that is not blank."""
        reader = csv.reader(
            self._lines(),
            delimiter=self._separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=self._is_spaced,
            strict=True,
        )
        line = self._skipped_lines + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) or cells == [""]:  # pandas writes a gap in an only column as "".
                    yield line, cells
                line = self._skipped_lines + reader.line_num + 1
        except csv.Error as error:
            # The whole file is refused, since there is no telling where the next row starts.
            raise _QuoteError(
                f"input '{self._path}', line {line}: a cell starts with a quote, but does not end with one ({error}). "
                'Enclose the whole cell in quotes and write each quote inside it as "", '
                "or add input_quoted=false if all the file's quotes are text."
            ) from None

    def _lines(self) -> Iterator[str]:
        with reading_text(self._path), self._path.open(encoding="utf-8-sig") as file:
            for line in itertools.islice(file, self._skipped_lines, None):
                if "\0" in line:
                    raise UnicodeError
                yield line.lstrip("\ufeff")  # Concatenated files keep their byte order marks.


class _QuoteError(ConfigError):
    """A file's quotes do not enclose its cells."""


class ParquetTable:
    """A Parquet file. It is read in small pieces, so that memory does not grow even with the size of a row group."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            self.columns: list[str] = file.schema_arrow.names

    def __iter__(self) -> Iterator[Row]:
        with self._open() as file:
            batches = file.iter_batches(_PARQUET_BATCH, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            yield from enumerate(rows, start=1)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise ConfigError("reading Parquet needs pyarrow. Run: pip install 'omnirun[parquet]'") from None
        try:
            with self._path.open("rb") as file:
                yield pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise ConfigError(f"input '{self._path}' cannot be read as Parquet: {error}") from None


@contextlib.contextmanager
def reading_text(path: Path | None) -> Iterator[None]:
    """Reword the errors of reading an input's text. UTF-16 without a byte order mark decodes, but is full of NULs."""
    try:
        yield
    except UnicodeError:
        raise ConfigError(f"input '{path or '-'}' is not UTF-8 text, or holds a NUL. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"the input cannot be read: {error}") from None
