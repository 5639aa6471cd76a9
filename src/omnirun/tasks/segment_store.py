"""The finished segments of a long text, kept on disk until the last has come."""

import hashlib
from collections.abc import Iterator

import attrs
from safetensors import SafetensorError

from omnirun.engine.frontend.narration import Progress
from omnirun.request.result import Result, Samples, pack, unpack
from omnirun.tasks.inputs import Item
from omnirun.tasks.journal import Entry, Journal
from omnirun.tasks.locked_folder import LockedFolder
from omnirun.tasks.stored import SCRATCH

# A text must go on under the rules that began to cut it, so each version of them has a label in its stores' names.
# The first is the version of the only release that had those rules. New stores take the last.
_LABELS = {1: "0.1.0", 2: "rules 2"}


class SegmentStore:
    def __init__(self, folder: LockedFolder, journal: Journal, item: Item) -> None:
        self._folder, self._journal = folder, journal
        self.seed: int | None = None
        self.has_tensors = False
        for rules, label in _LABELS.items():
            self._key = hashlib.sha256(ascii((label, item.id, item.sha256)).encode()).hexdigest()[:32]
            self.progress = Progress(rules=rules)
            self._resume()
            if self.progress.segments:
                break

    @property
    def name(self) -> str:
        """Of its folder, within the result folder."""
        return f"{SCRATCH}/{self._key}"

    def append(self, chunk: Result) -> None:
        number = self.progress.segments
        self._folder.check()
        self._folder.make_folder(self.name)
        with self._folder.open(self._partial(number), "xb") as file:
            file.write(pack(chunk))
        self._journal.add(Entry({self._partial(number): self._file(number)}))
        self._count(chunk)

    def chunks(self) -> Iterator[Result]:
        """Without their audio."""
        return (attrs.evolve(chunk, audio=None) for chunk in self._stored())

    def audio(self) -> Iterator[Samples]:
        return (chunk.audio for chunk in self._stored() if chunk.audio is not None)

    def _resume(self) -> None:
        while self._folder.has(name := self._file(self.progress.segments)):
            try:
                chunk = unpack(self._folder.read(name))
            except (SafetensorError, ValueError):  # it is damaged, so the text goes on from here
                return
            self._count(chunk)
            self.seed = chunk.seed

    def _count(self, chunk: Result) -> None:
        self.progress = self.progress.after(chunk)
        self.has_tensors |= bool(chunk.tensors)

    def _file(self, number: int) -> str:
        return f"{self.name}/{number}.safetensors"

    def _partial(self, number: int) -> str:
        return f"{SCRATCH}/.{self._key}-{number}.partial"

    def _stored(self) -> Iterator[Result]:
        for number in range(self.progress.segments):
            try:
                content = self._folder.read(self._partial(number))
            except FileNotFoundError:  # the journal has renamed it
                content = self._folder.read(self._file(number))
            yield unpack(content)
