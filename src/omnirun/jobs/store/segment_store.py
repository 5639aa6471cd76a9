"""The spoken segments of a long text, kept on disk so that a later run speaks only those that it lacks.

A *take* is one segment without the pause before it. The engine knows it by a key that covers its text and its voice.
Its file's name begins with a digest of every other setting, so a take is never used under other settings.
"""

import contextlib
import hashlib
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from safetensors import SafetensorError

from omnirun.api.engine import Engine, generate_stored
from omnirun.engine.step.speech_output import FLAWS
from omnirun.jobs.digests import sha256
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.store.journal import Entry
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import SCRATCH, TAKES, takes_folder
from omnirun.narrator.takes import SpokenSegment, Take
from omnirun.request.payload import raw_bytes
from omnirun.request.request import Request
from omnirun.request.result import Result, Samples, join, pack, unpack

logger = logging.getLogger(__name__)

_SUFFIX = ".safetensors"
_CHECKSUM = "talker.checksum"  # No export can have this name.
_NEW_VOICE = (
    "this talker takes its voice from the first segments, and one of those has changed, so all that follows it is "
    "spoken anew. To keep the takes through such an edit, give ref_audio and ref_text"
)


VOICE_CODES = "talker.voice"


@attrs.define
class Progress:
    """The TakeStore of one run of a text."""

    segments: int = 0
    samples: int = 0
    rules: int = 3
    takes: Mapping[str, Result] = attrs.Factory(dict)
    lines: None = None
    latest: SpokenSegment | None = None

    def get(self, key: str, number: int) -> Take | None:
        speech = self.takes.get(key)
        return Take(key, speech, speech.tensors.pop(VOICE_CODES, None)) if speech else None

    def put(self, segment: SpokenSegment) -> None:
        self.latest = segment

    def after(self, chunk: Result) -> "Progress":
        length = 0 if chunk.audio is None else len(chunk.audio)
        return attrs.evolve(self, segments=self.segments + 1, samples=self.samples + length)


def generate_by_segment(engine: Engine, jobs: Iterable[tuple[Request, Progress]]) -> Iterator[Result]:
    stores: list[Progress] = []

    def noted() -> Iterator[tuple[Request, Progress]]:
        for request, progress in jobs:
            stores.append(progress)
            yield request, progress

    for chunk in generate_stored(engine, noted()):
        segment = stores[chunk.index].latest
        stores[chunk.index].latest = None
        if segment:
            metadata = {"take": segment.take.key, "pause_samples": segment.pause_samples, "reused": segment.is_reused}
            voice = {} if segment.take.voice_codes is None else {VOICE_CODES: segment.take.voice_codes}
            chunk = attrs.evolve(chunk, metadata=metadata, tensors=chunk.tensors | voice)
        yield chunk


class Takes(Mapping[str, Result]):
    """Takes by their keys. Each is read only when it is asked for, and a damaged one counts as missing."""

    def __init__(self, keys: set[str], read: Callable[[str], bytes]) -> None:
        self._keys = keys
        self._read = read

    def __getitem__(self, key: str) -> Result:
        if key in self._keys:
            with contextlib.suppress(FileNotFoundError, SafetensorError, ValueError):
                return _unpack_take(self._read(key))
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker of Ray's may not see the folder, so it is sent the files' contents."""
        contents = {key: self._read(key) for key in self._keys}
        return Takes, (self._keys, contents.__getitem__)


class SegmentStore:
    """Offers the engine one item's earlier takes, stores the new ones, and joins them all when the last has come.

    The takes of a long text outlive the job. Those of any other item lie in the scratch folder, and go with it.
    """

    def __init__(self, folder: LockedFolder, commit: Callable[[Entry], None], item: Item, seed: int | None) -> None:
        """`commit` syncs a new file and gives it its final name, at once or later. `seed` is a `retry_seed`."""
        self._folder = folder
        self._commit = commit
        self._id = item.id
        self._is_lasting = item.is_long
        self._parent = TAKES if item.is_long else SCRATCH
        self._name = f"{self._parent}/{takes_folder(item.id)}"
        self._prefix = f"{self._name}/{sha256(item.settings_sha256)[:16]}-"
        self._segments: list[tuple[str, int]] = []  # The file of each segment so far, and the samples before it.
        self._chunks: list[Result] = []  # Those segments, without their audio and tensors.
        self._used_files: set[str] = set()
        self._has_tensors = False
        self._seed: int | None = None
        self._adopt_scratch_takes()
        self._earlier_files = list(folder.files_under(self._name))
        self._has_reused = False
        self._has_explained = False

        own_files = (name for name in self._earlier_files if name.startswith(self._prefix))
        keys = {name.removeprefix(self._prefix).removesuffix(_SUFFIX) for name in own_files}
        takes = Takes(keys, lambda key: self._read(self._file(key)))
        self.progress = Progress(takes=takes)
        for key in keys:
            if take := takes.get(key):
                self._seed = take.seed
                break
        if seed is not None:
            self._seed = seed

    def seeded(self, request: Request) -> Request:
        """The request with the seed of its earlier segments, which may have been drawn at random, or of a retry."""
        return request if self._seed is None else attrs.evolve(request, seed=self._seed)

    def append(self, chunk: Result) -> None:
        """Add a chunk that is a whole segment."""
        name = self._file(chunk.metadata["take"])
        pause = chunk.metadata["pause_samples"]
        if not chunk.metadata.get("reused"):
            if name in self._used_files:  # Segments can share a key, as those with nothing to say do.
                name = self._file(f"{chunk.metadata['take']}-{self.progress.segments}")
            audio = None if chunk.audio is None else chunk.audio[pause:]
            tensors = dict(chunk.tensors)
            if "waveform" in tensors:
                tensors["waveform"] = tensors["waveform"][pause:]
            self._write(name, attrs.evolve(chunk, audio=audio, tensors=tensors))
        self._count(chunk, name, pause)
        self._explain_lost_takes(chunk)

    def joined(self) -> Result:
        """All the segments as one result, without its audio."""
        chunks = []
        for chunk, (name, pause) in zip(self._chunks, self._segments, strict=True):
            tensors = _unpack_take(self._read(name)).tensors if self._has_tensors else {}
            tensors.pop(VOICE_CODES, None)
            if "waveform" in tensors:
                tensors["waveform"] = torch.nn.functional.pad(tensors["waveform"], (pause, 0))
            chunks.append(attrs.evolve(chunk, tensors=tensors))
        result = join(chunks)
        # The first release noted no times, and a list that lacked its segments would mislead.
        return attrs.evolve(result, segments=None) if self.progress.rules == 1 else result

    def num_samples(self, result: Result) -> int:
        """The length of the `audio` of the item's final result."""
        return self.progress.samples if result.audio is None else len(result.audio)

    def audio(self, result: Result) -> Iterator[Samples]:
        """The final result's own audio or, if it was `joined`, that of the stored segments with their pauses."""
        if result.audio is not None:
            yield result.audio
            return
        for name, pause in self._segments:
            yield np.zeros(pause, np.float32)
            audio = _unpack_take(self._read(name)).audio
            if audio is not None:
                yield audio

    def obsolete(self) -> list[str]:
        """The files and folders that no later run needs, once the whole result is on the disk."""
        if not self._is_lasting:
            return [self._name] if self._segments else []
        return [name for name in self._earlier_files if name not in self._used_files]

    def _adopt_scratch_takes(self) -> None:
        """An earlier release kept the takes of a talker without an MTP head in the scratch folder, with no settings."""
        if not self._is_lasting:
            return
        scratch = f"{SCRATCH}/{takes_folder(self._id)}"
        prefix = f"{scratch}/{sha256(None)[:16]}-"
        for name in list(self._folder.files_under(scratch)):
            if name.startswith(prefix):
                self._folder.make_folder(self._parent)
                self._folder.make_folder(self._name)
                self._folder.rename(name, self._prefix + name.removeprefix(prefix))

    def _resume_first_release(self, item: Item) -> None:
        """Version 0.1 numbered a text's segments. Such a text goes on after them, cut by that version's rules."""
        folder = hashlib.sha256(ascii(("0.1.0", item.id, item.sha256)).encode()).hexdigest()[:32]
        for number in itertools.count():
            name = f"{SCRATCH}/{folder}/{number}{_SUFFIX}"
            if not self._folder.has(name):
                return
            try:
                chunk = _unpack_take(self._folder.read(name))
            except (SafetensorError, ValueError):  # This segment is damaged, so generation resumes with it.
                return
            self.progress = attrs.evolve(self.progress, rules=1)
            self._count(chunk, name, pause=0)
            self._seed = chunk.seed

    def _explain_lost_takes(self, chunk: Result) -> None:
        """Log once why a text is spoken anew although it has earlier takes."""
        if chunk.metadata.get("reused"):
            self._has_reused = True
            return
        if self._has_explained or not self._earlier_files:
            return
        has_kept_none = chunk.finish_reason and not self._has_reused
        if VOICE_CODES in chunk.tensors and not self._used_files.issuperset(map(self._file, self.progress.takes)):
            reason = _NEW_VOICE
        elif has_kept_none and self.progress.takes:
            reason = "no earlier take has the words and the voice of any segment, so all of it was spoken anew"
        elif has_kept_none:
            reason = "its earlier takes had another model, voice or other settings, so all of it was spoken anew"
        else:
            return
        self._has_explained = True
        logger.info("request %r: %s.", self._id, reason)

    def _count(self, chunk: Result, name: str, pause: int) -> None:
        self.progress = self.progress.after(chunk)
        self._segments.append((name, pause))
        self._used_files.add(name)
        self._chunks.append(attrs.evolve(chunk, audio=None, tensors={}, metadata={}))
        if chunk.tensors.keys() - {VOICE_CODES}:
            self._has_tensors = True

    def _file(self, key: str) -> str:
        return f"{self._prefix}{key}{_SUFFIX}"

    def _write(self, name: str, take: Result) -> None:
        self._folder.check()
        self._folder.make_folder(self._parent)
        self._folder.make_folder(self._name)
        with self._folder.open(_partial(name), "xb") as file:
            file.write(pack(attrs.evolve(take, tensors=take.tensors | {_CHECKSUM: _checksum(take)})))
        self._commit(Entry({_partial(name): name}))

    def _read(self, name: str) -> bytes:
        try:
            return self._folder.read(_partial(name))
        except FileNotFoundError:  # The file has its final name already.
            return self._folder.read(name)


def is_segment(chunk: Result) -> bool:
    """Whether a chunk is one segment of a text, rather than a whole result or a failure."""
    return "take" in chunk.metadata


def stored_takes(folder: LockedFolder) -> Iterator[Result]:
    """Every undamaged take of a long text in the folder, whatever its settings were."""
    takes = Takes({name for name in folder.files_under(TAKES) if name.endswith(_SUFFIX)}, folder.read)
    return filter(None, map(takes.get, takes))


def retry_seed(result: Result) -> int | None:
    """The seed for the next run of a request whose speech was flawed. With its own, it would fail in the same way."""
    if not any(flaw.message.removesuffix(".") in (result.error or "") for flaw in FLAWS):
        return None
    return int(sha256(["retry", result.seed])[:8], 16)


def _unpack_take(content: bytes) -> Result:
    """Raises SafetensorError or ValueError if it is damaged. A take of an earlier release has no checksum."""
    take = unpack(content)
    checksum = take.tensors.pop(_CHECKSUM, None)
    if checksum is not None and not torch.equal(checksum, _checksum(take)):
        raise ValueError("a take has been damaged on the disk")
    return take


def _checksum(take: Result) -> torch.Tensor:
    crc = zlib.crc32(b"" if take.audio is None else take.audio.tobytes())
    for name in sorted(take.tensors):
        crc = zlib.crc32(raw_bytes(take.tensors[name]), crc)
    return torch.tensor([crc])


def _partial(name: str) -> str:
    return f"{SCRATCH}/.{sha256(name)[:32]}.partial"
