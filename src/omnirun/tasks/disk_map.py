"""A mapping that lives in a temporary file, so that a job's memory does not grow with its rows."""

import json
import sqlite3
import weakref
from typing import Any


class DiskMap:
    """Values are anything that JSON can hold, but None."""

    def __init__(self) -> None:
        self._base = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._base.close)
        self._run("CREATE TABLE map (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID")

    def get(self, key: str) -> Any:
        found = self._run("SELECT value FROM map WHERE key = ?", ascii(key))
        return found and json.loads(found[0])

    def __setitem__(self, key: str, value: object) -> None:
        self._run("INSERT OR REPLACE INTO map VALUES (?, ?)", ascii(key), json.dumps(value))

    def _run(self, statement: str, *values: str) -> Any:
        try:
            return self._base.execute(statement, values).fetchone()
        except sqlite3.OperationalError as error:
            raise OSError(f"a temporary file cannot be written ({error}). Free some space, or set TMPDIR") from None
