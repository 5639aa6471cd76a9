"""Reads a long text as a batch of segments, and gives their audio back in order. It runs in the caller's thread."""

import functools
import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import numpy as np
import torch

from omnirun.engine.inputs.processor import InputProcessor, LongText
from omnirun.engine.step.request_state import RequestState
from omnirun.errors import RequestError
from omnirun.request.result import CappedSegment, FinishReason, Result

logger = logging.getLogger(__name__)

PARAGRAPH_PAUSE_S = 0.6
_ATTEMPTS = 3
_AHEAD = 2  # batches of segments that may be started before the first of them is taken


class Progress(NamedTuple):
    segments: int = 0
    samples: int = 0
    rules: int = 2  # the version of the rules that cut the text; see request/segments.py

    def after(self, segment: Result) -> "Progress":
        length = 0 if segment.audio is None else len(segment.audio)
        return self._replace(segments=self.segments + 1, samples=self.samples + length)


@attrs.define
class _Reading:
    tracker: RequestState
    attempt: int
    chunks: list[Result] = attrs.Factory(list)


class Narration:
    """Each chunk is one segment, which is held until it is known not to need another attempt.

    The exception is the first segment of a `live` narration, which flows as it is made and so has one attempt.
    """

    def __init__(
        self,
        intake: InputProcessor,
        script: LongText,
        index: int,
        deliver: Callable[["Narration", Result], None],
        *,
        max_batch: int,
        live: bool,
        done: Progress,
    ) -> None:
        self.id, self.index, self.finished = script.id, index, False
        self.interrupted = False  # any thread may set it
        self._intake, self._script, self._deliver = intake, script, functools.partial(deliver, self)
        self._window, self._live = _AHEAD * max_batch, live
        self._head, self._samples = done.segments, done.samples
        self._readings: dict[int, _Reading] = {}
        self._new: list[RequestState] = []
        self._failure: Result | None = None
        self._head_start: int | None = None  # the sample at which the head segment's speech began
        self._capped = False
        self._submitted = time.perf_counter()
        self._first_output_ms: float | None = None

    @property
    def trackers(self) -> list[RequestState]:
        return [reading.tracker for reading in self._readings.values()]

    def due(self) -> list[RequestState]:
        """The segments to start now."""
        end = min(self._head + self._window, len(self._script.segments))
        for number in range(self._head + len(self._readings), end):
            if not self._failure:
                self._begin(number, 0)
        new, self._new = self._new, []
        return new

    def absorb(self, chunk: Result) -> None:
        reading = self._readings[chunk.index]
        if chunk.finish_reason == "length" and not reading.tracker.request.max_tokens:  # it was only to be read
            chunk = attrs.evolve(chunk, finish_reason="stop")
        sampled = reading.tracker.request.sampling.draw.temperature > 0
        if chunk.finish_reason in ("abort", "error"):
            self._fail(chunk.index, chunk.finish_reason, chunk.error)
        elif (
            chunk.finish_reason == "length"
            and sampled
            and not reading.tracker.streams
            and reading.attempt + 1 < _ATTEMPTS
        ):
            self._begin(chunk.index, reading.attempt + 1)
        else:
            reading.chunks.append(chunk)

    def chunks(self) -> Iterator[Result]:
        """What is now in order."""
        if self.interrupted:
            self._fail(self._head, "abort", None)
        while (reading := self._readings.get(self._head)) and reading.chunks:
            yield self._release(reading.chunks.pop(0))
        if self._failure and not self.finished:
            self.finished = True
            yield self._stamped(self._failure)

    def _begin(self, number: int, attempt: int) -> None:
        request, text = self._script.request, self._script.segments[number].text
        seed, priority = derived_seed(request.seed or 0, number, attempt), request.priority or 0
        flows = self._live and number == 0
        own = attrs.evolve(request, text=text, seed=seed, priority=priority + (self._live and not flows))
        try:
            prepared = self._intake.prepare_merged(own, self.id, quiet=True)
        except RequestError as error:
            self._fail(number, "error", str(error))
            return
        tracker = RequestState(prepared, self._intake.model, number, self._deliver, streams=flows)
        tracker.skips_sink = True
        self._readings[number] = _Reading(tracker, attempt)
        self._new.append(tracker)

    def _fail(self, number: int, reason: FinishReason, error: str | None) -> None:
        message = error and f"segment {number + 1} of {len(self._script.segments)}: {error}"
        silence, rate = np.empty(0, np.float32), self._script.sample_rate
        failure = Result(id=self.id, audio=silence, sample_rate=rate, finish_reason=reason, error=message)
        self._failure = self._failure or failure

    def _release(self, chunk: Result) -> Result:
        segment, rate, pause = self._script.segments[self._head], self._script.sample_rate, 0
        if self._head_start is None:
            pause = round(PARAGRAPH_PAUSE_S * rate) if segment.opens_paragraph and self._head else 0
            self._head_start = self._samples + pause
        audio = np.pad(chunk.audio if chunk.audio is not None else np.empty(0, np.float32), (pause, 0))
        tensors = chunk.tensors | ({"waveform": torch.tensor(audio)} if "waveform" in chunk.tensors else {})
        self._samples += len(audio)
        self._first_output_ms = self._first_output_ms or self._elapsed_ms()

        capped = None
        if chunk.finish_reason == "length":
            capped = [CappedSegment(text=segment.text, start_s=self._head_start / rate, end_s=self._samples / rate)]
            message = "request %r: the segment at %.1f s reached its length limit, and may babble or be cut off"
            logger.warning(message, self.id, self._head_start / rate)
            self._capped = True
        if chunk.finish_reason:
            del self._readings[self._head]
            self._head, self._head_start = self._head + 1, None
            self.finished = self._head == len(self._script.segments)
        reason: FinishReason | None = ("length" if self._capped else "stop") if self.finished else None
        chunk = attrs.evolve(chunk, audio=audio, tensors=tensors, capped_segments=capped, finish_reason=reason)
        return self._stamped(chunk)

    def _stamped(self, chunk: Result) -> Result:
        total_ms = self._elapsed_ms() if self.finished else None
        seed, first_output_ms = self._script.request.seed, self._first_output_ms
        return attrs.evolve(chunk, index=self.index, seed=seed, first_output_ms=first_output_ms, total_ms=total_ms)

    def _elapsed_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self._submitted)


def derived_seed(seed: int, number: int, attempt: int) -> int:
    """The first attempt at the first segment keeps the seed, so a text that needs no cut sounds as it would uncut."""
    digest = hashlib.sha256(f"{seed} {number} {attempt}".encode()).digest()
    return int.from_bytes(digest[:4]) if number or attempt else seed
