"""The store of a job with `output_file`: a hidden folder beside that file, for unfinished files and for takes."""

import logging
from pathlib import Path
from typing import Any

from omnirun.audio.subtitles import subtitles
from omnirun.errors import ConfigError
from omnirun.jobs.identity.job_identity import JobIdentity, takes_digest
from omnirun.jobs.identity.origin import Dtypes
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.store import migration, own_subtitles
from omnirun.jobs.store.store import JobStore
from omnirun.jobs.store.stored import ENDED, SCRATCH, TAKES
from omnirun.jobs.store.takes import all_takes
from omnirun.request.result import Result
from omnirun.system.files import user_path

logger = logging.getLogger(__name__)


class OutputFile(JobStore):
    """A store whose one result is written by every run. Its folder goes again unless it holds a long text's takes.

    A job with other settings is not refused. It has a job file and records of its own, so that the earlier takes stay
    usable until it has finished.
    """

    def __init__(self, identity: JobIdentity) -> None:
        job = identity.job
        audio = user_path(job.files.output_file or "")
        stem = takes_digest(identity.settings)[:16]
        super().__init__(audio.with_name(f".{audio.name}.omnirun"), identity, f"{stem}.json", f"{stem}.jsonl")
        assert identity.source.single, "output_file is refused with an input file"
        self._is_long = identity.is_long(identity.source.single)
        self._overwrites = job.files.overwrite
        self._paths = {"audio": audio}
        if job.request.subtitles:
            self._paths["subtitles"] = audio.with_suffix(f".{job.request.subtitles}")

    def scan(self) -> None:
        self._refuse_foreign_subtitles()
        self.resumes = self.job_file.has_same_settings and not self._overwrites
        self.goes_on = self.resumes and self._has_takes()
        for number, record in enumerate(self.records(strict=False)):
            self._index_record(number, record, is_whole=False)

    def begin(self, dtypes: Dtypes) -> None:
        if changed := self.job_file.changed_source:
            logger.info("%s has changed since the earlier takes, so all of the text is spoken anew.", changed)
        if self._overwrites or (self.locked.has(self.job_file.name) and not self.resumes):
            self.locked.remove_tree(TAKES)
        self.locked.remove_tree(SCRATCH)
        self.locked.make_folder(SCRATCH)
        with self.locked.replacing(self.results_name, SCRATCH):
            pass  # The run starts without records.
        self.job_file.write(dtypes, resumes=self.resumes)

    def file_names(self, item: Item) -> dict[str, str]:
        return {field: f"../{path.name}" for field, path in self._paths.items()}

    def has_older_files(self, item: Item) -> bool:
        return True

    def claim(self, result: Result, names: dict[str, str]) -> str | None:
        if result.finish_reason not in ENDED:
            return None
        if "audio" not in names:
            return f"the request made no audio, so {self._paths['audio']} was not written."
        if "subtitles" in names and (kind := self.identity.job.request.subtitles):
            self._refuse_foreign_subtitles()  # A file may have come since the job began.
            own_subtitles.remember(subtitles(result.segments or [], kind).encode())
        return None

    def superseded(self, item: Item) -> list[str]:
        return []

    def end(self, metrics: dict[str, Any]) -> None:
        """It keeps only what the run after an edit can use. An edit leaves nothing of a text with one segment."""
        if metrics["errors"]:
            return
        self._remove_unrecorded_takes()
        has_segments = self._is_long and len(list(self.locked.files_under(TAKES))) > 1
        self._keep_only([TAKES, self.job_file.name] if has_segments else [])

    def _open(self) -> None:
        hidden = (self.path / name for name in self.locked.files_under("."))
        for path in *self._paths.values(), *hidden:
            self._check_replaceable(path)
        migration.upgrade_output_file(self.locked, self.job_file.name, self.identity)

    def _close(self) -> None:
        self.locked.remove_tree(SCRATCH)
        if not self._is_long and not self._has_takes():
            self._keep_only([])
        self.locked.discard_if_empty()

    def _keep_only(self, kept: list[str]) -> None:
        """Job files go last, since no take may outlive the one that describes it."""
        for name in TAKES, *[name for name in self.locked.names() if name.endswith((".json", ".jsonl"))]:
            if name not in kept:
                self.locked.remove_tree(name)

    def _check_replaceable(self, path: Path) -> None:
        if not path.exists():
            return
        if not path.is_file():
            raise ConfigError(f"'{path}' is a folder or a device. Give output_file another name.")
        if source := self.footprint.read_as(path.stat()):
            raise ConfigError(
                f"this job reads {source}, and would replace it as '{path}'. Give output_file another name."
            )

    def _refuse_foreign_subtitles(self) -> None:
        """The user has named the audio file, and so agreed to replace it. They have not named the subtitles."""
        path = self._paths.get("subtitles")
        if path and path.exists() and not self._overwrites and not own_subtitles.is_own(path, all_takes(self.locked)):
            raise ConfigError(
                f"the subtitles would replace '{path}', which omnirun did not write, or which has been edited since. "
                "Move it, give output_file another name, or add overwrite=true."
            )
