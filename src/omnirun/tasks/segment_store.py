"""The finished segments of a long text, kept on disk until the last has come."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import safetensors.torch
import torch

import omnirun
from omnirun import files
from omnirun.engine.narration import Progress
from omnirun.request.result import Result, Samples
from omnirun.tasks.inputs import Row


class SegmentStore:
    def __init__(self, scratch: Path, row: Row) -> None:
        # Another version may cut the text elsewhere.
        name = hashlib.sha256(ascii((omnirun.__version__, row.id, row.sha256)).encode()).hexdigest()[:32]
        self._scratch, self._folder = scratch, scratch / name
        self.progress, self.seed = Progress(), None
        while self._path(self.progress.segments).exists():
            with self._open(self.progress.segments) as file:
                self._count(file.get_slice("audio").get_shape()[0])
                self.seed = json.loads(file.metadata()["fields"])["seed"]

    def append(self, chunk: Result) -> None:
        fields = attrs.asdict(chunk, recurse=False)
        tensors = {"audio": torch.from_numpy(fields.pop("audio")), **fields.pop("tensors")}
        self._folder.mkdir(exist_ok=True)
        content = safetensors.torch.save(tensors, {"fields": json.dumps(fields)})
        files.write_bytes(self._path(self.progress.segments), content, self._scratch)
        self._count(len(tensors["audio"]))

    def chunks(self) -> Iterator[Result]:
        """Without their audio."""
        for number in range(self.progress.segments):
            with self._open(number) as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys() if name != "audio"}
                yield Result(**json.loads(file.metadata()["fields"]), tensors=tensors)

    def audio(self) -> Iterator[Samples]:
        for number in range(self.progress.segments):
            with self._open(number) as file:
                yield file.get_tensor("audio").numpy()

    def delete(self) -> None:
        if self.progress.segments:
            shutil.rmtree(self._folder)

    def _count(self, samples: int) -> None:
        self.progress = Progress(self.progress.segments + 1, self.progress.samples + samples)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"

    def _open(self, number: int) -> Any:
        return safetensors.safe_open(self._path(number), "pt")
