"""Writes a running job's results to its folder."""

from pathlib import Path
from typing import Self

import attrs
import safetensors.torch

from omnirun.audio.audio_file import write_audio
from omnirun.audio.subtitles import subtitles
from omnirun.jobs.identity.footprint import Footprint
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.store import integrity
from omnirun.jobs.store.folder import ResultFolder
from omnirun.jobs.store.journal import Entry, Journal, ResultsChangedError
from omnirun.jobs.store.segment_store import SegmentStore, retry_seed
from omnirun.jobs.store.shards import ShardWriter
from omnirun.jobs.store.stored import CHECKSUMS, JOB, METRICS, RETRY_SEED, SCRATCH, SHARD_RANGE, files_of, record_line
from omnirun.request.result import Result
from omnirun.system import files


class ResultWriter:
    """Writes each item's audio, subtitles, tensors and record.

    Entering begins a run. Leaving, for whatever reason, puts every result that was added on the disk, and then raises
    OSError if the folder is not as the job wrote it.
    """

    def __init__(self, folder: ResultFolder, footprint: Footprint, shard_mb: int | None) -> None:
        self._folder = folder
        self._locked = folder.locked
        self._footprint = footprint
        self._shards = ShardWriter(self._locked, shard_mb * 2**20) if shard_mb else None

    def __enter__(self) -> Self:
        self._folder.begin(sharded=self._shards is not None)
        self._locked.remove(METRICS)  # Any metrics in the folder describe an earlier run.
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
            self._verify()  # If the folder was changed, report that, since it is the cause of any other error.
            if error:
                error.add_note("Finished results are kept.")

    def segments(self, item: Item) -> SegmentStore:
        return SegmentStore(self._locked, self._journal.add, item, self._folder.retry_seed(item))

    def checked(self, item: Item, result: Result, segments: SegmentStore) -> Result:
        """Return the item's final result, or an error result if writing it would replace a file that must stay."""
        for name in self._file_names(item, result, segments).values():
            if not self._locked.has(name):
                continue
            if source := self._footprint.read_as(self._locked.stat(name)):
                cause = f"the job reads as {source}"
            elif not self._folder.may_replace(name):
                cause = "something else wrote"
            else:
                continue
            error = f"this result would replace {name}, which {cause}. Move that file, or change the id."
            return Result(id=result.id, index=result.index, seed=result.seed, finish_reason="error", error=error)
        return result

    def add(self, item: Item, result: Result, segments: SegmentStore) -> list[Path]:
        """Write the item's final result, and return the paths of its files. `segments` hold a long text's audio.

        A long text that fails keeps its segments for the next run.
        """
        names = self._file_names(item, result, segments)
        partials = {field: f"{SCRATCH}/{files.partial_name()}" for field in names}
        shard = None
        checksums = {}
        try:
            if names:
                self._locked.check()
            if "audio" in names and result.sample_rate:
                audio = segments.audio(result)
                samples = segments.num_samples(result)
                audio_format = self._footprint.audio_format(item)
                write_audio(partials["audio"], audio, samples, result.sample_rate, audio_format, self._locked.opener)
            if "subtitles" in names and (subtitles_format := self._footprint.subtitles_format(item)):
                with self._locked.open(partials["subtitles"], "xb") as file:
                    file.write(subtitles(result.segments or [], subtitles_format).encode())
            if "tensors" in names:
                with self._locked.open(partials["tensors"], "xb") as file:
                    file.write(safetensors.torch.save(result.tensors))
            elif self._shards and result.tensors and not _is_cut_short(result, segments):
                self._locked.check()
                content = safetensors.torch.save(result.tensors)
                shard, shard_range = self._shards.append(content)
                checksums["tensors"] = integrity.range_checksum(content)
            for field, partial in partials.items():
                with self._locked.open(partial, "rb") as file:
                    checksums[field] = integrity.file_checksum(file)
        except BaseException:
            for partial in partials.values():
                self._locked.remove(partial)
            raise

        # A record holds the names of its files in place of their data.
        fields = attrs.asdict(attrs.evolve(result, audio=None), recurse=False)
        fields["tensors"] = None
        fields["metadata"] = item.metadata or None
        fields["warnings"] = result.warnings or None
        del fields["quality"]  # scoring adds it later
        del fields["error_kind"]  # the folder's format has no such key
        fields.update(names)
        if shard:
            fields["tensors"] = shard
            fields[SHARD_RANGE] = shard_range
        fields[CHECKSUMS] = checksums or None
        fields[RETRY_SEED] = retry_seed(result)
        fields["request_sha256"] = item.sha256
        if item.revision_sha256 != item.sha256:
            fields["revision_sha256"] = item.revision_sha256
        line = record_line({name: value for name, value in fields.items() if value is not None or name == "seed"})
        renames = {partials[field]: name for field, name in names.items()}
        obsolete = []
        if result.finish_reason in ("stop", "length"):
            unreplaced = set(self._folder.outdated.get(item.id, ())).difference(names.values())
            obsolete = [*segments.obsolete(), *filter(self._folder.may_replace, unreplaced)]
        self._journal.add(Entry(renames, line, obsolete=obsolete, shard=shard))
        return [self._folder.path / name for name in (*names.values(), shard) if name]

    def _file_names(self, item: Item, result: Result, segments: SegmentStore) -> dict[str, str]:
        """The names of the files that are one final result's alone, keyed by the record field that holds each."""
        if _is_cut_short(result, segments):
            return {}
        if item.id in self._folder.outdated and result.finish_reason not in ("stop", "length"):
            return {}  # The whole files from before the edit are worth more than part of the new ones.
        names = {}
        if segments.num_samples(result) and result.sample_rate:
            names["audio"] = f"{item.id}.{self._footprint.audio_format(item)}"
            if result.segments and (subtitles_format := self._footprint.subtitles_format(item)):
                names["subtitles"] = f"{item.id}.{subtitles_format}"
        if not self._shards and result.tensors:
            names["tensors"] = f"{item.id}.safetensors"
        return names

    def _verify(self) -> None:
        """Raise OSError if anything but this job has changed the folder or the job's files in it."""
        self._locked.check()
        self._journal.check_records()
        changed = (name for record in self._folder.records() for name in files_of(record) if not self._is_intact(name))
        if first := next(changed, None):
            others = set(changed) - {first}  # Many records name the same shard.
            raise ResultsChangedError(self._locked, first, others=len(others)) from None
        if self._locked.version(JOB) != self._job_version:
            raise ResultsChangedError(self._locked, JOB) from None
        if not self._locked.has(SCRATCH):
            raise ResultsChangedError(self._locked, SCRATCH) from None

    def _is_intact(self, name: str) -> bool:
        expected = self._journal.versions.get(name) or self._folder.initial_versions.get(name)
        if self._shards:
            expected = self._shards.versions.get(name, expected)
        return bool(self._locked.version(name) == expected)


def _is_cut_short(result: Result, segments: SegmentStore) -> bool:
    """Whether this is a long text that failed after some of its segments."""
    return bool(segments.progress.segments) and result.finish_reason not in ("stop", "length")
