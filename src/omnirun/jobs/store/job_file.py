"""A result folder's job.json: whether it describes the job that is running, and what it should hold from now on."""

import json
from collections.abc import Callable
from typing import Any

from omnirun.jobs.identity.origin import Dtypes, Sources, changed_source, dtypes_in
from omnirun.jobs.store import saved_config
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import (
    FORMAT_VERSION,
    JOB,
    METRICS,
    SCRATCH,
    SHARDED_FORMAT_VERSION,
    parse_job,
    parse_object,
)

_IGNORES_FIELDS = "ignores_unusable_fields"


class JobFile:
    """Compares a job with the one that a locked folder held when this was constructed."""

    def __init__(
        self,
        folder: LockedFolder,
        settings: dict[str, Any],
        input_sha256: str | None,
        sources: Sources,
        num_items: int | None,
    ) -> None:
        self._folder = folder
        self._settings = json.loads(json.dumps(settings))  # The round trip makes them comparable with stored ones.
        self._input_sha256 = input_sha256
        self._sources = sources
        self._num_items = num_items
        self._written: dict[str, Any] = {}
        self._stored = (parse_job(folder.read(JOB)) if folder.stat(JOB) else None) or {}
        # A job.json of an earlier release has no dtypes, but its metrics do.
        metrics = parse_object(folder.read(METRICS)) if folder.stat(METRICS) else {}
        self.dtypes: Dtypes = dtypes_in(self._stored) or dtypes_in(metrics)

    @property
    def exists(self) -> bool:
        return bool(self._stored)

    @property
    def was_sharded(self) -> bool:
        return self._stored.get("format_version") == SHARDED_FORMAT_VERSION

    @property
    def has_same_settings(self) -> bool:
        """Whether the stored job matches this one in everything but its input. Shards do not change any result."""
        if self._stored.get("format_version") not in (FORMAT_VERSION, SHARDED_FORMAT_VERSION):
            return False
        settings = self._stored.get("settings")
        # A folder without a saved config is from version 0.1, which did not note the user's code either.
        if isinstance(settings, dict) and "own_code" in self._settings and not self._folder.has(saved_config.NAME):
            settings = {"own_code": self._settings["own_code"]} | settings
        return settings == self._settings and changed_source(self._stored, self._sources) is None

    @property
    def has_same_input(self) -> bool:
        return self.has_same_settings and self._stored.get("input_sha256") == self._input_sha256

    @property
    def ignores_unusable_fields(self) -> bool:
        """Whether this very job was begun by a release that ignored such fields. Those wrote no `items`.

        Refusing the fields would strand its results, since removing one makes another job.
        """
        return self.has_same_input and bool(self._stored.get(_IGNORES_FIELDS, "items" not in self._stored))

    @property
    def is_current(self) -> bool:
        """Whether writing the file again would tell a later run nothing new."""
        lacks_sources = "sources" not in self._stored and any(self._sources.values())
        return self.has_same_input and self._stored["settings"] == self._settings and not lacks_sources

    def difference(self) -> str:
        """Words for a message that name a module or a source that has changed since the stored job, if one has."""
        match self._stored:
            case {"settings": {"own_code": dict(digests)}}:
                for module, digest in self._settings.get("own_code", {}).items():
                    if digests.get(module, digest) != digest:
                        return f", from before {module} was edited"
        if self._stored.get("settings") == self._settings and (name := changed_source(self._stored, self._sources)):
            return f", from before {name} changed"
        return ""

    def write(self, *, resumes: bool, sharded: bool) -> None:
        content = {
            "format_version": SHARDED_FORMAT_VERSION if sharded else FORMAT_VERSION,
            "settings": self._settings,
            "input_sha256": self._input_sha256,
            "items": self._num_items,
            "sources": self._stored.get("sources", self._sources) if resumes else self._sources,
        }
        if resumes and self.ignores_unusable_fields:
            content[_IGNORES_FIELDS] = True
        self._written = content | self.dtypes
        self._folder.write_json(JOB, self._written, SCRATCH)

    def revise_sources(self, revise: Callable[[Sources], Sources]) -> None:
        """Change the sources in the file, if this job has written it."""
        if self._written and (sources := revise(self._written["sources"])) != self._written["sources"]:
            self._folder.write_json(JOB, self._written | {"sources": sources})
