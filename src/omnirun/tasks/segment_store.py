"""The finished segments of a long text, kept on disk until the last has come."""

import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import attrs

from omnirun import files
from omnirun.engine.narration import Progress
from omnirun.request.result import Result, Samples, pack, unpack
from omnirun.tasks.inputs import Row
from omnirun.version import __version__


class SegmentStore:
    def __init__(self, scratch: Path, row: Row) -> None:
        # Another version may cut the text elsewhere.
        name = hashlib.sha256(ascii((__version__, row.id, row.sha256)).encode()).hexdigest()[:32]
        self._scratch, self._folder = scratch, scratch / name
        self.progress = Progress()
        self.seed: int | None = None
        while self._path(self.progress.segments).exists():
            self._count(chunk := unpack(self._path(self.progress.segments).read_bytes()))
            self.seed = chunk.seed

    def append(self, chunk: Result) -> None:
        self._folder.mkdir(exist_ok=True)
        files.write_bytes(self._path(self.progress.segments), pack(chunk), self._scratch)
        self._count(chunk)

    def chunks(self) -> Iterator[Result]:
        """Without their audio."""
        return (attrs.evolve(chunk, audio=None) for chunk in self._stored())

    def audio(self) -> Iterator[Samples]:
        return (chunk.audio for chunk in self._stored() if chunk.audio is not None)

    def delete(self) -> None:
        if self.progress.segments:
            shutil.rmtree(self._folder)

    def _count(self, chunk: Result) -> None:
        self.progress = self.progress.after(chunk)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"

    def _stored(self) -> Iterator[Result]:
        return (unpack(self._path(number).read_bytes()) for number in range(self.progress.segments))
