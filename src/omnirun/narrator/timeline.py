"""Places the chunks of a text's segments in the audio of the whole text."""

import logging
from collections.abc import Iterable

import attrs
import numpy as np
import torch

from omnirun.engine.step.speech_output import CUT_OFF
from omnirun.engine.step.stopwatch import Stopwatch
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result, TimedSegment

logger = logging.getLogger(__name__)

_MAX_LOGGED = 10  # So many warnings about one text's segments are logged, beside those that reached their limits.


class Timeline:
    """The pauses, the times and the warnings of one text."""

    def __init__(self, template: PreparedRequest, index: int) -> None:
        """The `template` is any request that has the text's id, seed, exports and audio settings."""
        assert template.audio, "only a talker's text has a timeline"
        self.stopwatch = Stopwatch()
        self._id = template.id
        self._index = index
        self._seed = template.sampling.seed
        self._sample_rate = template.audio.sample_rate
        self._exports_waveform = "waveform" in template.export.names
        self._num_samples = 0
        self._segment_start: int | None = None  # The sample at which the current segment's speech began.
        self._given_warnings: set[str] = set()
        self._num_logged = 0

    def num_samples(self, seconds: float) -> int:
        return round(seconds * self._sample_rate)

    def empty_chunk(self) -> Result:
        tensors = {"waveform": torch.empty(0)} if self._exports_waveform else {}
        return Result(id=self._id, audio=np.empty(0, np.float32), sample_rate=self._sample_rate, tensors=tensors)

    def place(self, chunk: Result, pause_s: float, text: str | None) -> Result:
        """A chunk of the current segment, with its pause if it is the first, and with its times if it is the last.

        A segment without a `text` is left out of the result's `segments`.
        """
        num_new = 0 if chunk.audio is None else len(chunk.audio)
        if self._segment_start is None:
            pause = self.num_samples(pause_s)
            chunk = with_pause(chunk, pause)
            self._num_samples += pause
            self._segment_start = self._num_samples
        self._num_samples += num_new
        if not chunk.finish_reason:
            return chunk

        start = self._segment_start
        self._segment_start = None
        if chunk.segments:  # The engine's own time includes the samples that the first-audio sink took.
            self._num_samples = start + self.num_samples(chunk.segments[0]["end_s"])
        if text is None:
            return attrs.evolve(chunk, segments=None)
        timed = TimedSegment(text=text, start_s=start / self._sample_rate, end_s=self._num_samples / self._sample_rate)
        is_capped = chunk.finish_reason == "length"
        return attrs.evolve(chunk, segments=[timed], capped_segments=[timed] if is_capped else None)

    def located(self, warnings: Iterable[str], pause_s: float) -> list[str]:
        """Warnings about the chunk that is placed next, which say where its segment is. They are logged too."""
        start = self._segment_start
        if start is None:
            start = self._num_samples + self.num_samples(pause_s)
        located = []
        for warning in warnings:
            located.append(f"in the segment at {start / self._sample_rate:.1f} s, {warning}")
            if warning == CUT_OFF or self._num_logged < _MAX_LOGGED:
                self._num_logged += 1
                logger.warning("request %r: %s", self._id, located[-1])
        return located

    def stamp(self, chunk: Result, general_warnings: Iterable[str]) -> Result:
        """A chunk as the reader gets it: with the whole text's seed and times, and with each warning only once."""
        warnings = dict.fromkeys([*chunk.warnings, *general_warnings])
        new = [warning for warning in warnings if warning not in self._given_warnings]
        self._given_warnings.update(new)
        return self.stopwatch.stamp(attrs.evolve(chunk, index=self._index, seed=self._seed, warnings=new))

    def has_given(self, warnings: Iterable[str]) -> bool:
        return self._given_warnings.issuperset(warnings)


def with_pause(chunk: Result, num_samples: int) -> Result:
    """The chunk with silence before its audio, and before the waveform that it exports."""
    if not num_samples:
        return chunk
    tensors = dict(chunk.tensors)
    if "waveform" in tensors:
        tensors["waveform"] = torch.nn.functional.pad(tensors["waveform"], (num_samples, 0))
    audio = None if chunk.audio is None else np.pad(chunk.audio, (num_samples, 0))
    return attrs.evolve(chunk, audio=audio, tensors=tensors)


def without_pause(chunk: Result, num_samples: int) -> Result:
    """Undoes `with_pause`."""
    tensors = dict(chunk.tensors)
    if "waveform" in tensors:
        tensors["waveform"] = tensors["waveform"][num_samples:]
    return attrs.evolve(chunk, audio=None if chunk.audio is None else chunk.audio[num_samples:], tensors=tensors)
