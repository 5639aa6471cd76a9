"""The text of an input, and the interface of the reader that each format has."""

import abc
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from omnirun.errors import ConfigError, RequestError
from omnirun.system.plain_text import NotTextError, text_lines

BOM = "\ufeff"


class Row(NamedTuple):
    number: int  # From 1, in the source's `unit`.
    values: dict[str, Any] | RequestError  # By their columns' names, or the reason why they cannot be told apart.
    characters: int
    unread_files: tuple[str, ...] = ()  # Those that the row names beside its values, which a job must not write over.


class Source(abc.ABC):
    """Reads the rows of an input in one format."""

    unit = "line"
    has_names = True  # Whether it is the file that names its values, and not the format.
    any_case = False  # Whether a heading such as "Max Tokens" names a field.
    header: list[str] | None = None  # Only a table has one.

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    def contents(self) -> Iterator[str]:
        """The text of each row, for the input's digest. A stored folder's name depends on its exact form."""
        return (json.dumps(row.values, default=str) for row in self)

    def as_written(self, field: str, column: str, value: Any) -> Any:
        """The value that a column gives to a field, without whatever the format has added to it."""
        return value


class InputText:
    """The lines of a file, or of standard input if `path` is None. They can be iterated many times."""

    def __init__(self, path: Path | None, encoding: str | None) -> None:
        self.name = str(path or "-")
        self._path = path
        self._encoding = encoding
        self._piped = None if path else self._read()
        self._lines_at_hand: int | None = None  # How many a pipe held when it was first read.

    def __iter__(self) -> Iterator[str]:
        """The lines with their ends. Those of a pipe are kept in memory for the next pass."""
        if self._piped is None:
            return self._read()
        self._piped, lines = itertools.tee(self._piped)
        return lines

    def head(self, count: int) -> list[str]:
        """The first lines that are not blank, stripped. Of a pipe's lines, it waits only for the first."""
        first = next(_filled(self), None)
        if first is None:
            return []
        at_hand = itertools.islice(self, self._lines_at_hand)
        return [text for _, text in itertools.islice(_filled(at_hand), count)] or [first[1]]

    def stream(self) -> Iterator[tuple[int, str]]:
        """The number and the stripped text of each line that is not blank. This uses up a pipe, and keeps nothing."""
        return _filled(self._piped or self)

    def _read(self) -> Iterator[str]:
        is_pipe = self._path is None
        try:
            with open(self._path or sys.stdin.fileno(), "rb", closefd=not is_pipe) as file:
                if is_pipe:
                    self._lines_at_hand = len(file.peek().splitlines())
                # A pipe cannot be checked ahead, so a line that does not decode is let through to fail as a request.
                yield from text_lines(file, self.name, self._encoding, "input_encoding", strict=not is_pipe)
        except NotTextError as error:
            raise ConfigError(f"input '{self.name}' {error}") from None
        except OSError as error:
            raise ConfigError(f"the input cannot be read: {error}") from None


def _filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, start=1):
        text = line.strip().strip(BOM).strip()  # Concatenated files keep their byte order marks.
        if text:
            yield number, text
