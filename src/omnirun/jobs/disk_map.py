"""A mapping that lives in a temporary file, so that a job's memory does not grow with its input."""

import json
import sqlite3
import threading
import weakref
from typing import Any


class DiskMap:
    """Maps strings to any JSON value except None, which `get` returns for a missing key. Threads may share it."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._lock = threading.Lock()
        weakref.finalize(self, self._database.close)
        self._run("CREATE TABLE map (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID")

    def get(self, key: str) -> Any:
        found = self._run("SELECT value FROM map WHERE key = ?", ascii(key))
        return None if found is None else json.loads(found[0])

    def __setitem__(self, key: str, value: object) -> None:
        self._run("INSERT OR REPLACE INTO map VALUES (?, ?)", ascii(key), json.dumps(value))

    def _run(self, statement: str, *values: str) -> Any:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchone()
        except sqlite3.OperationalError as error:
            raise OSError(f"a temporary file cannot be written ({error}). Free some space, or set TMPDIR") from None
