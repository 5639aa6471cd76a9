"""A store's job.json: whether it describes the job that is running, and what it should hold from now on."""

from typing import Any

from omnirun.jobs.identity.job_identity import JobIdentity, as_stored, takes_digest
from omnirun.jobs.identity.origin import Dtypes, changed_source, dtypes_in, without_written_files
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import FORMAT_VERSION, SCRATCH, parse_job

IGNORES_FIELDS = "ignores_unusable_fields"
TAKES_DIGEST = "takes_sha256"  # The key of the digest that goes into the names of the job's takes.


def describe(identity: JobIdentity) -> dict[str, Any]:
    """The job.json of a job that starts afresh, without its dtypes."""
    return {
        "format_version": FORMAT_VERSION,
        "settings": as_stored(identity.settings),
        "input_sha256": identity.input_sha256,
        "items": identity.source.count,
        "sources": identity.sources,
        TAKES_DIGEST: takes_digest(identity.settings),
    }


class JobFile:
    """Compares a job with the one that a locked folder holds. After `write`, that is the job itself."""

    def __init__(self, folder: LockedFolder, name: str, identity: JobIdentity) -> None:
        self.name = name
        self._folder = folder
        self._identity = identity
        self._fresh = describe(identity)
        self._stored: dict[str, Any] = {}
        self._version: str | None = None

    def read(self) -> None:
        if self._folder.stat(self.name):
            self._stored = parse_job(self._folder.read(self.name)) or {}
        self._version = self._folder.version(self.name)

    @property
    def exists(self) -> bool:
        return bool(self._stored)

    @property
    def has_changed(self) -> bool:
        """Whether something else has written the file since this object read or wrote it."""
        return self._folder.version(self.name) != self._version

    @property
    def dtypes(self) -> Dtypes:
        return dtypes_in(self._stored)

    @property
    def takes_sha256(self) -> str:
        return str(self._stored[TAKES_DIGEST])

    @property
    def changed_source(self) -> str | None:
        """The name of a source that has changed since the stored job, if nothing else has."""
        return changed_source(self._stored, self._identity.sources) if self._matches("settings") else None

    @property
    def has_same_settings(self) -> bool:
        """Whether the stored job matches this one in everything but its input."""
        return self._matches("format_version") and self._matches("settings") and not self.changed_source

    @property
    def has_same_input(self) -> bool:
        return self.has_same_settings and self._matches("input_sha256")

    @property
    def ignores_unusable_fields(self) -> bool:
        """Whether the job goes on without the fields that its model cannot use, as it did when it began.

        Refusing them would strand its results, since removing one makes another job. The rows of another input file
        are held to the usual rule. An edit of the command line's one text brings no new field.
        """
        has_same_fields = self.has_same_input or (self.has_same_settings and self._identity.source.single is not None)
        return has_same_fields and bool(self._stored.get(IGNORES_FIELDS))

    def difference(self) -> str:
        """Words for a message that name a module or a source that has changed since the stored job, if one has."""
        match self._stored:
            case {"settings": {"own_code": dict(digests)}}:
                for module, digest in self._identity.settings.get("own_code", {}).items():
                    if digests.get(module, digest) != digest:
                        return f", from before {module} was edited"
        return f", from before {self.changed_source} changed" if self.changed_source else ""

    def write(self, dtypes: Dtypes, *, resumes: bool) -> None:
        content = self._fresh | dtypes
        if resumes:
            content |= {key: self._stored[key] for key in ("sources", TAKES_DIGEST) if key in self._stored}
        if resumes and self.ignores_unusable_fields:
            content[IGNORES_FIELDS] = True
        self._save(content, SCRATCH)

    def forget_written_files(self) -> None:
        """Take those files out of the sources that the job's parts have turned out to write."""
        if not self.has_same_settings or self.has_changed or "sources" not in self._stored:
            return
        sources = without_written_files(self._identity.job, self._stored["sources"])
        if sources != self._stored["sources"]:
            self._save(self._stored | {"sources": sources}, ".")

    def _matches(self, key: str) -> bool:
        return self.exists and self._stored.get(key) == self._fresh[key]

    def _save(self, content: dict[str, Any], scratch: str) -> None:
        self._folder.write_json(self.name, content, scratch)
        self._stored = content
        self._version = self._folder.version(self.name)
