"""Which files a job reads and writes, so that it never replaces one that it reads."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from omnirun.audio.voices import VoiceFolder
from omnirun.config.schema import ModelConfig
from omnirun.errors import ConfigError
from omnirun.jobs.disk_map import DiskMap
from omnirun.jobs.identity.named_files import named_paths
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.job import Job
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.models.loading.hub import ADAPTER_CONFIG
from omnirun.request.request import Request, given_fields, with_files
from omnirun.system.files import user_path


class Footprint:
    """Tracks the files that a job reads, and predicts the files that it will write.

    A file is identified by its device and inode, which are the same through every link and every spelling of its path.
    The constructor registers what the job reads whatever its items say: its input, its weights and the files named in
    `request.*` or in a part's settings. `add` registers the files of the items.
    """

    def __init__(self, job: Job) -> None:
        self._defaults = job.request
        self._shards = job.files.shard_mb is not None
        self._speaks = job.speaks
        self._find_voice = functools.lru_cache(VoiceFolder(job.engine.voices_dir).find)
        self._read = DiskMap()  # Identity of each file that the job reads -> its name for messages.
        if job.files.input == "-":
            self._read[_identity(os.fstat(sys.stdin.fileno()))] = "standard input"
        elif job.files.input is not None:
            self._add_file(job.files.input)
        for _, stage, _ in job.stages:
            self._add_weights(stage.model)
        for name in named_paths(job.users_settings):
            self._add_file(name)
        self._add_request(job.request)

    def add(self, items: Iterable[Item]) -> None:
        for item in items:
            for name in item.files:
                self._add_file(name)
            if isinstance(item.request, Request):
                self._add_request(item.request)

    def read_as(self, stat: os.stat_result | None) -> str | None:
        """The name under which the job reads this file, or None if the job does not read it."""
        if stat is None:
            return None
        name: str | None = self._read.get(_identity(stat))
        return name

    def audio_format(self, item: Item) -> str:
        own = item.request.audio_format if isinstance(item.request, Request) else None
        return own or self._defaults.audio_format or "wav"

    def subtitles_format(self, item: Item) -> Literal["srt", "vtt"] | None:
        own = item.request.subtitles if isinstance(item.request, Request) else None
        return (own or self._defaults.subtitles) if self._speaks else None

    def outputs(self, item: Item) -> Iterator[str]:
        """The names of the files that an item is expected to write."""
        if not isinstance(item.request, Request):
            return
        if self._speaks:
            yield f"{item.id}.{self.audio_format(item)}"
        if subtitles_format := self.subtitles_format(item):
            yield f"{item.id}.{subtitles_format}"
        if self._shards:  # A shard has a new name, so it replaces nothing.
            return
        for request in item.request, self._defaults:
            if request.export or (isinstance(request.talker, dict) and request.talker.get("export")):
                yield f"{item.id}.safetensors"

    def _add_weights(self, model: ModelConfig) -> None:
        names = [model.path, model.adapter]
        if (user_path(model.path) / ADAPTER_CONFIG).exists():
            with contextlib.suppress(ConfigError):  # The engine's start will say what is wrong with the adapter.
                names.append(find_checkpoint(model, with_weights=False).name)
        for name in filter(None, names):
            for weights in user_path(name).glob("*.safetensors"):
                self._add_file(weights)

    def _add_request(self, request: Request) -> None:
        with_files(given_fields(request), self._add_file)
        if isinstance(request.voice, str):
            saved_voice = self._find_voice(request.voice)
            if saved_voice:
                self._add_file(saved_voice)

    def _add_file(self, name: str | Path) -> str:
        """Register a file that the job reads. Returns its name, so that this can be the callback of `with_files`."""
        with contextlib.suppress(OSError, ValueError):  # The request's own error will say what is wrong with the path.
            self._read[_identity(user_path(name).stat())] = f"'{name}'"
        return str(name)


def _identity(stat: os.stat_result) -> str:
    return f"{stat.st_dev} {stat.st_ino}"
