"""Reads a file of requests, a line at a time."""

import hashlib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import attrs

from omnirun.errors import ConfigError, RequestError
from omnirun.request.request import Request


@attrs.frozen
class Row:
    index: int  # among the requests, from 0
    line: int | None  # in the file, from 1
    id: str
    request: Request | RequestError
    characters: int = 0


class InputFile:
    def __init__(self, name: str) -> None:
        self._path = None if name == "-" else Path(name).expanduser()
        self.stem = self._path.stem if self._path else "stdin"
        self.sha256: str | None = None  # None for standard input, which can be read only once
        self.count: int | None = None
        if self._path is None:
            lines = self._lines()
            if (first := next(lines, None)) is None:
                raise ConfigError("standard input is empty. Pipe in one request on each line.")
            self._piped, self._is_json = itertools.chain([first], lines), first[1].startswith("{")
            return
        self._is_json = self._path.suffix.lower() == ".jsonl"
        if not self._path.is_file():
            raise ConfigError(f"input '{name}' is not a file. Give a .txt or .jsonl file, or - for standard input.")
        if self._path.suffix.lower() not in (".txt", ".jsonl"):
            raise ConfigError(f"input '{name}' must end in .txt (a request a line) or .jsonl (an object a line).")
        digest, self.count = hashlib.sha256(), 0
        for _, text in self._lines():
            digest.update(f"{text}\n".encode())
            self.count += 1
        self.sha256 = digest.hexdigest()
        if not self.count:
            raise ConfigError(f"input '{name}' is empty. Write one request on each line.")

    def __iter__(self) -> Iterator[Row]:
        for index, (line, text) in enumerate(self._lines() if self._path else self._piped):
            row = _json_row(index, line, text) if self._is_json else Row(index, line, str(index), Request(text=text))
            yield attrs.evolve(row, characters=len(text))

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self._open() as file:
                for number, line in enumerate(file, start=1):
                    if "\0" in line:  # UTF-16 without a byte order mark is valid UTF-8, full of these
                        raise UnicodeError
                    if text := line.strip():
                        yield number, text
        except UnicodeError:
            raise ConfigError(f"input '{self._path or '-'}' is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            raise ConfigError(f"the input cannot be read: {error}") from None

    def _open(self) -> TextIO:
        if self._path:
            return self._path.open(encoding="utf-8-sig")
        # A pipe cannot be checked ahead, so a line that is not UTF-8 is let through to fail as a request.
        return open(sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False)


def _json_row(index: int, line: int, text: str) -> Row:
    row_id = str(index)
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict):
            raise RequestError('a row must be a JSON object, such as {"text": "Hello."}')
        if type(fields.get("id")) in (int, str):
            row_id = fields["id"] = str(fields["id"])
        return Row(index, line, row_id, Request(**fields))
    except RequestError as error:
        return Row(index, line, row_id, error)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return Row(index, line, row_id, RequestError(f"not valid JSON ({reason}). Write one object on each line."))
