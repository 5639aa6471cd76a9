"""The spoken segments of a long text, kept on disk so that a later run speaks only those that it lacks.

A *take* is one segment without the pause before it. The narrator knows it by a key that covers its text and its voice.
Its file's name begins with a digest of every other setting, so a take is never used under other settings.
"""

import contextlib
import logging
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import torch
from safetensors import SafetensorError

from omnirun.jobs.digests import sha256
from omnirun.jobs.identity.job_identity import JobIdentity
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.store.journal import Entry
from omnirun.jobs.store.locked_folder import LockedFolder, ResultsChangedError
from omnirun.jobs.store.stored import SCRATCH, TAKES, parse_object, takes_folder
from omnirun.narrator.takes import SpokenSegment, Take
from omnirun.narrator.text.script import Line
from omnirun.narrator.timeline import with_pause
from omnirun.request.payload import raw_bytes
from omnirun.request.result import Result, Samples, join, pack, unpack

logger = logging.getLogger(__name__)

SUFFIX = ".safetensors"
# A text that must be cut as it was before has this file among its takes, some of which are then named by their numbers.
LINES = "lines.json"
# The names of two tensors in a take's file. No export can have either.
CHECKSUM = "talker.checksum"
_VOICE_CODES = "talker.voice"
_NEW_VOICE = (
    "this talker takes its voice from the first segments, and one of those has changed, so all that follows it is "
    "spoken anew. To keep the takes through such an edit, give ref_audio and ref_text"
)


def takes_prefix(identity: JobIdentity, takes_sha256: str, item: Item) -> str | None:
    """What the names of an item's takes begin with, or None if it can have none. `takes_sha256` is from job.json.

    The takes of a long text outlive the job. Those of any other item lie in the scratch folder, and go with it.
    """
    settings = identity.segment_settings(item)
    if settings is None:
        return None
    parent = TAKES if identity.is_long(item) else SCRATCH
    return f"{parent}/{takes_folder(item.id)}/{sha256(sha256([takes_sha256, settings]))[:16]}-"


class Takes:
    """One item's `TakeStore`. It offers the earlier takes, stores the new ones, and joins them all at the end."""

    def __init__(
        self, folder: LockedFolder, commit: Callable[[Entry], None], prefix: str | None, request_sha256: str | None
    ) -> None:
        """`commit` syncs a new file and gives it its final name, at once or later."""
        self._folder = folder
        self._commit = commit
        self._prefix = prefix or ""
        self._parent = os.path.dirname(self._prefix)
        self._earlier_files = list(folder.files_under(self._parent)) if prefix else []
        own_files = [name for name in self._earlier_files if name.startswith(self._prefix) and name.endswith(SUFFIX)]
        self._earlier_keys = {name.removeprefix(self._prefix).removesuffix(SUFFIX) for name in own_files}
        self._places: list[tuple[str, int]] = []  # The key of each segment so far, and the samples before it.
        self._used_keys: set[str] = set()
        self._unnoted: deque[SpokenSegment] = deque()  # The segments that were put, until their chunks come.
        self._chunks: list[Result] = []  # The chunks that have come, without their audio and tensors.
        self._num_samples = 0
        self._has_tensors = False
        self._has_reused = False
        self._has_explained = False

        self.lines: list[Line] | None = None
        if self._prefix + LINES in self._earlier_files:
            cut = parse_object(folder.read(self._prefix + LINES))
            if cut.get("request_sha256") == request_sha256:  # After an edit, the text is cut anew.
                self.lines = [Line(*line) for line in cut["lines"]]

    @property
    def num_segments(self) -> int:
        return len(self._chunks)

    @property
    def has_takes(self) -> bool:
        return bool(self._earlier_keys)

    def earlier_seed(self) -> int | None:
        """The seed of the earlier takes, which may have been drawn at random."""
        takes = (_unpack_take(key, self._read_if_there(key)) for key in self._earlier_keys)
        return next((take.speech.seed for take in takes if take), None)

    def get(self, key: str, number: int) -> Take | None:
        return _find_take(self._read_earlier, key, number if self.lines else None)

    def put(self, segment: SpokenSegment) -> None:
        key = segment.take.key
        if not segment.is_reused or self.lines:  # A take that was found by its number is stored under its key too.
            if key in self._used_keys:  # Segments can share a key, as those with nothing to say do.
                key = f"{key}-{len(self._places)}"
            self._write(key, _pack_take(segment.take))
        self._places.append((key, segment.pause_samples))
        self._used_keys.add(key)
        self._unnoted.append(segment)

    def note(self, chunk: Result) -> SpokenSegment | None:
        """Count one of the item's chunks. Returns its segment, or None if it is a whole result or a failure."""
        if not self._unnoted:
            return None
        segment = self._unnoted.popleft()
        self._chunks.append(attrs.evolve(chunk, audio=None, tensors={}))
        self._num_samples += 0 if chunk.audio is None else len(chunk.audio)
        self._has_tensors = self._has_tensors or bool(chunk.tensors)
        self._explain_lost_takes(segment, chunk)
        return segment

    def for_worker(self) -> "SentTakes":
        """A worker of Ray's may not see the folder, so it is sent the files' contents."""
        keys = self._earlier_keys | self._used_keys
        return SentTakes({key: self._read_if_there(key) for key in keys}, self.lines)

    def joined(self) -> Result:
        """All the segments as one result, without its audio."""
        chunks = []
        for chunk, (key, pause) in zip(self._chunks, self._places, strict=True):
            tensors = self._speech(key).tensors if self._has_tensors else {}
            chunks.append(with_pause(attrs.evolve(chunk, tensors=tensors), pause))
        return join(chunks)

    def num_samples(self, result: Result) -> int:
        """The length of the `audio` of the item's final result."""
        return self._num_samples if result.audio is None else len(result.audio)

    def audio(self, result: Result) -> Iterator[Samples]:
        """The final result's own audio or, if it was `joined`, that of the stored segments with their pauses."""
        if result.audio is not None:
            yield result.audio
            return
        for key, pause in self._places:
            yield np.zeros(pause, np.float32)
            audio = self._speech(key).audio
            if audio is not None:
                yield audio

    def obsolete(self) -> list[str]:
        """The files and folders that no later run needs, once the whole result is on the disk."""
        if self._prefix.startswith(SCRATCH):
            return [self._parent] if self._places else []
        used_files = set(map(self._file, self._used_keys))
        return [name for name in self._earlier_files if name not in used_files]

    def _explain_lost_takes(self, segment: SpokenSegment, chunk: Result) -> None:
        """Log once why a text is spoken anew although it has earlier takes."""
        if segment.is_reused:
            self._has_reused = True
            return
        if self._has_explained or not self._earlier_files:
            return
        has_kept_none = chunk.finish_reason and not self._has_reused
        if segment.take.voice_codes is not None and not self.lines and self._earlier_keys - self._used_keys:
            reason = _NEW_VOICE
        elif has_kept_none and self._earlier_keys:
            reason = "no earlier take has the words and the voice of any segment, so all of it was spoken anew"
        elif has_kept_none:
            reason = "its earlier takes had another model, voice or other settings, so all of it was spoken anew"
        else:
            return
        self._has_explained = True
        logger.info("request %r: %s.", chunk.id, reason)

    def _speech(self, key: str) -> Result:
        take = _unpack_take(key, self._read_if_there(key))
        if take is None:
            raise ResultsChangedError(self._folder, self._file(key))
        return take.speech

    def _file(self, key: str) -> str:
        return f"{self._prefix}{key}{SUFFIX}"

    def _partial(self, key: str) -> str:
        return f"{SCRATCH}/.{sha256(self._file(key))[:32]}.partial"

    def _write(self, key: str, content: bytes) -> None:
        self._folder.check()
        self._folder.make_folder(os.path.dirname(self._parent))
        self._folder.make_folder(self._parent)
        with self._folder.open(self._partial(key), "xb") as file:
            file.write(content)
        self._commit(Entry({self._partial(key): self._file(key)}))

    def _read_earlier(self, key: str) -> bytes | None:
        return self._read_if_there(key) if key in self._earlier_keys else None

    def _read_if_there(self, key: str) -> bytes | None:
        for name in self._partial(key), self._file(key):  # A new take has the first name until it is committed.
            with contextlib.suppress(FileNotFoundError):
                return self._folder.read(name)
        return None


class SentSegment(NamedTuple):
    """A `SpokenSegment` on its way from a worker to the job's process."""

    key: str
    content: bytes
    pause_samples: int
    is_reused: bool

    def unpacked(self) -> SpokenSegment:
        take = _unpack_take(self.key, self.content)
        assert take, "it has never been on a disk"
        return SpokenSegment(take, self.pause_samples, self.is_reused)


class SentTakes:
    """The `TakeStore` in a worker. It holds a copy of the stored takes, and collects the new ones to send back."""

    def __init__(self, contents: dict[str, bytes | None], lines: Sequence[Line] | None) -> None:
        self.lines = lines
        self.has_takes = bool(contents)
        self._contents = contents
        self._unsent: deque[SpokenSegment] = deque()

    def get(self, key: str, number: int) -> Take | None:
        return _find_take(self._contents.get, key, number if self.lines else None)

    def put(self, segment: SpokenSegment) -> None:
        self._unsent.append(segment)

    def next_segment(self) -> SentSegment | None:
        """The segment of the text's next chunk, or None if that chunk has none."""
        if not self._unsent:
            return None
        segment = self._unsent.popleft()
        return SentSegment(segment.take.key, _pack_take(segment.take), segment.pause_samples, segment.is_reused)


def all_takes(folder: LockedFolder) -> Iterator[Result]:
    """The speech of every undamaged take of a long text in the folder, whatever its settings were."""
    for name in folder.files_under(TAKES):
        if name.endswith(SUFFIX) and (take := _unpack_take(name, folder.read(name))):
            yield take.speech


def pack_with_checksum(speech: Result) -> bytes:
    """The content of a take's file."""
    return pack(attrs.evolve(speech, tensors=speech.tensors | {CHECKSUM: _checksum(speech)}))


def _find_take(read: Callable[[str], bytes | None], key: str, number: int | None) -> Take | None:
    take = _unpack_take(key, read(key))
    if take is None and number is not None:
        take = _unpack_take(key, read(str(number)))
    return take


def _pack_take(take: Take) -> bytes:
    voice = {} if take.voice_codes is None else {_VOICE_CODES: take.voice_codes}
    return pack_with_checksum(attrs.evolve(take.speech, tensors=take.speech.tensors | voice))


def _unpack_take(key: str, content: bytes | None) -> Take | None:
    """A damaged take counts as missing."""
    if content is None:
        return None
    try:
        speech = unpack(content)
        checksum = speech.tensors.pop(CHECKSUM)
    except (SafetensorError, ValueError, KeyError, TypeError):
        return None
    if not torch.equal(checksum, _checksum(speech)):
        return None
    voice_codes = speech.tensors.pop(_VOICE_CODES, None)
    return Take(key, speech, voice_codes)


def _checksum(speech: Result) -> torch.Tensor:
    crc = zlib.crc32(b"" if speech.audio is None else speech.audio.tobytes())
    for name in sorted(speech.tensors):
        crc = zlib.crc32(raw_bytes(speech.tensors[name]), crc)
    return torch.tensor([crc])
