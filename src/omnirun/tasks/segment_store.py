"""The finished segments of a long text, kept on disk until the last has come."""

import hashlib
from collections.abc import Iterator

import attrs
from safetensors import SafetensorError

from omnirun.engine.frontend.narration import VOICE_CODES, Progress
from omnirun.request.result import Result, Samples, pack, unpack
from omnirun.tasks.inputs import Item
from omnirun.tasks.journal import Entry, Journal
from omnirun.tasks.locked_folder import LockedFolder
from omnirun.tasks.stored import SCRATCH

# A text must resume under the segmentation rules that it began with, so a store's name hashes a label for the rules'
# version. Version 1 is labelled with the only release that had it. New stores use the last version.
_LABELS = {1: "0.1.0", 2: "rules 2"}


class SegmentStore:
    """Stores one item's finished segments in the scratch folder, and picks up those that an earlier run left."""

    def __init__(self, folder: LockedFolder, journal: Journal, item: Item) -> None:
        self._folder = folder
        self._journal = journal
        self.seed: int | None = None  # The seed of the earlier run's segments, if there are any.
        self.has_tensors = False
        for rules, label in _LABELS.items():
            self._key = hashlib.sha256(ascii((label, item.id, item.sha256)).encode()).hexdigest()[:32]
            self.progress = Progress(rules=rules)
            self._resume()
            if self.progress.segments:
                break

    @property
    def name(self) -> str:
        """The path of this store's folder, relative to the result folder."""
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
        """The stored segments, without their audio."""
        for chunk in self._stored():
            exports = {name: x for name, x in chunk.tensors.items() if name != VOICE_CODES}
            yield attrs.evolve(chunk, audio=None, tensors=exports)

    def audio(self) -> Iterator[Samples]:
        return (chunk.audio for chunk in self._stored() if chunk.audio is not None)

    def _resume(self) -> None:
        while True:
            name = self._file(self.progress.segments)
            if not self._folder.has(name):
                return
            try:
                chunk = unpack(self._folder.read(name))
            except (SafetensorError, ValueError):  # This segment is damaged, so generation resumes with it.
                return
            self._count(chunk)
            self.seed = chunk.seed

    def _count(self, chunk: Result) -> None:
        self.progress = self.progress.after(chunk)
        if chunk.tensors.keys() - {VOICE_CODES}:
            self.has_tensors = True

    def _file(self, number: int) -> str:
        return f"{self.name}/{number}.safetensors"

    def _partial(self, number: int) -> str:
        return f"{SCRATCH}/.{self._key}-{number}.partial"

    def _stored(self) -> Iterator[Result]:
        for number in range(self.progress.segments):
            try:
                content = self._folder.read(self._partial(number))
            except FileNotFoundError:  # The journal has already given the file its final name.
                content = self._folder.read(self._file(number))
            yield unpack(content)
