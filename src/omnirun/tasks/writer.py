"""Writes a running job's results to its folder."""

import itertools
from pathlib import Path
from typing import Self

import attrs
import safetensors.torch

from omnirun import files
from omnirun.request.result import Result, join
from omnirun.tasks.audio_file import write_audio
from omnirun.tasks.folder import ResultFolder
from omnirun.tasks.footprint import Footprint
from omnirun.tasks.inputs import Item
from omnirun.tasks.journal import Entry, Journal, ResultsChangedError
from omnirun.tasks.segment_store import SegmentStore
from omnirun.tasks.stored import JOB, METRICS, SCRATCH, files_of, record_line


class ResultWriter:
    """Entering begins a run. Leaving, for whatever reason, puts every result that was added on the disk, and then
    raises OSError if the folder is not as the job wrote it.
    """

    def __init__(self, folder: ResultFolder, footprint: Footprint) -> None:
        self._folder, self._locked, self._footprint = folder, folder.locked, footprint

    def __enter__(self) -> Self:
        self._folder.begin()
        self._locked.remove(METRICS)  # they describe an earlier run
        self._job_version = self._locked.version(JOB)
        self._journal = Journal(self._locked)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._journal.close()
        except OSError as failure:
            error = failure
            raise
        finally:
            self._verify()  # if the folder was changed, that is the cause of any other error
            if error:
                error.add_note("Finished results are kept.")

    def segments(self, item: Item) -> SegmentStore:
        return SegmentStore(self._locked, self._journal, item)

    def checked(self, item: Item, result: Result, earlier: SegmentStore) -> Result:
        """The row's last result, or an error in its place if writing it would replace a file that must stay."""
        for name in self._names(item, result, earlier).values():
            if not self._locked.has(name):
                continue
            if source := self._footprint.read_as(self._locked.stat(name)):
                cause = f"the job reads as {source}"
            elif self._locked.version(name) != self._folder.found.get(name):
                cause = "something else wrote while the job ran"
            else:
                continue
            error = f"this result would replace {name}, which {cause}. Move that file, or change the id."
            return Result(id=result.id, index=result.index, seed=result.seed, finish_reason="error", error=error)
        return result

    def add(self, item: Item, result: Result, earlier: SegmentStore) -> list[Path]:
        """Returns the files that go beside the row. A long text that fails keeps its segments for the next run."""
        names = self._names(item, result, earlier)
        partials = {field: f"{SCRATCH}/{files.partial_name()}" for field in names}
        pieces = [] if result.audio is None else [result.audio]
        is_joined = earlier.progress.segments and result.finish_reason in ("stop", "length")
        if is_joined:
            result = join([*earlier.chunks(), attrs.evolve(result, audio=None)])
        try:
            if names:
                self._locked.check()
            if "audio" in names and result.sample_rate:
                audio = itertools.chain(earlier.audio(), pieces)
                samples = earlier.progress.samples + sum(map(len, pieces))
                audio_format = self._footprint.audio_format(item)
                write_audio(partials["audio"], audio, samples, result.sample_rate, audio_format, self._locked.opener)
            if "tensors" in names:
                with self._locked.open(partials["tensors"], "xb") as file:
                    file.write(safetensors.torch.save(result.tensors))
        except BaseException:
            for partial in partials.values():
                self._locked.remove(partial)
            raise

        fields = attrs.asdict(attrs.evolve(result, audio=None), recurse=False) | {"tensors": None}
        fields |= names | {"request_sha256": item.sha256}
        line = record_line({name: x for name, x in fields.items() if x is not None or name == "seed"})
        renames = {partials[field]: name for field, name in names.items()}
        self._journal.add(Entry(renames, line, obsolete=earlier.name if is_joined else None))
        return [self._folder.path / name for name in names.values()]

    def _names(self, item: Item, result: Result, earlier: SegmentStore) -> dict[str, str]:
        """Of the files that a row's last result needs, by the field that refers to each."""
        if earlier.progress.segments and result.finish_reason not in ("stop", "length"):
            return {}
        names = {}
        has_audio = earlier.progress.samples or (result.audio is not None and len(result.audio))
        if has_audio and result.sample_rate:
            names["audio"] = f"{item.id}.{self._footprint.audio_format(item)}"
        if result.tensors or earlier.has_tensors:
            names["tensors"] = f"{item.id}.safetensors"
        return names

    def _verify(self) -> None:
        self._locked.check()
        self._journal.check_records()
        changed = (name for record in self._folder.records() for name in files_of(record) if not self._is_intact(name))
        if first := next(changed, None):
            raise ResultsChangedError(self._locked, first, others=sum(1 for _ in changed)) from None
        if self._locked.version(JOB) != self._job_version:
            raise ResultsChangedError(self._locked, JOB) from None
        if not self._locked.has(SCRATCH):
            raise ResultsChangedError(self._locked, SCRATCH) from None

    def _is_intact(self, name: str) -> bool:
        expected = self._journal.versions.get(name) or self._folder.found.get(name)
        return bool(self._locked.version(name) == expected)
