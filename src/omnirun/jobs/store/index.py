"""What a running job knows of the results and the files in its store."""

from typing import Any, NamedTuple

from omnirun.jobs.disk_map import DiskMap


class StoredResult(NamedTuple):
    """One record of results.jsonl, as far as resuming needs it."""

    number: int  # Its place among the records.
    request_sha256: str | None
    revision_sha256: str | None
    files: list[str]
    is_whole: bool  # Whether it ended well, and its files are as the job wrote them.
    is_capped: bool  # Whether it reached its max_tokens.
    retry_seed: int | None
    # These two are those of its item in this run's input, once the result is known to serve that item.
    position: int | None = None
    metadata: dict[str, Any] | None = None


class Index:
    """It lives in one temporary file, so a job's memory does not grow with its input. Any thread may use it."""

    def __init__(self) -> None:
        self._map = DiskMap()

    def result(self, item_id: str) -> StoredResult | None:
        fields = self._map.get(f"result {item_id}")
        return None if fields is None else StoredResult(*fields)

    def set_result(self, item_id: str, result: StoredResult) -> None:
        self._map[f"result {item_id}"] = result

    def version(self, name: str) -> str | None:
        """A file's version as the job found it, or as the job has since left it."""
        version: str | None = self._map.get(f"version {name}")
        return version

    def set_version(self, name: str, version: str | None) -> None:
        self._map[f"version {name}"] = version

    def is_own(self, name: str) -> bool:
        """Whether an earlier run has said that it wrote this file."""
        return bool(self._map.get(f"own {name}"))

    def set_own(self, name: str) -> None:
        self._map[f"own {name}"] = True
