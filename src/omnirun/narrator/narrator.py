"""Speaks a text as one request for each of its segments, and gives their audio back in order."""

import abc
from collections import deque
from typing import Generic, TypeVar

import attrs
from torch import Tensor

from omnirun.engine.handle import Caller, RequestHandle, derived_seed
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.step.protocols import ABORT, Listener, Stop
from omnirun.errors import RequestError
from omnirun.narrator.speaker import Speaker
from omnirun.narrator.timeline import Timeline
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.request.request import Request
from omnirun.request.result import FinishReason, Result


@attrs.define(kw_only=True)
class Segment:
    """A segment that has begun. It has no handle if there is nothing to say, or if an earlier take is used."""

    number: int
    speaker: Speaker
    pause_s: float
    handle: RequestHandle | None = None
    own_chunks: deque[Result] = attrs.Factory(deque)  # These do not come from the engine, and go first.

    def take(self) -> Result | None:
        if self.own_chunks:
            return self.own_chunks.popleft()
        return self.handle.take() if self.handle else None

    def request(self, settings: Request, text: str = "") -> Request:
        seed = derived_seed(settings.seed or 0, self.number, 0)
        return attrs.evolve(settings, text=text or None, seed=seed, export=self.speaker.exports)


SegmentT = TypeVar("SegmentT", bound=Segment)


class Narrator(abc.ABC, Generic[SegmentT]):
    """The Handle of a text that is spoken in segments. It runs in the thread that takes its chunks.

    A subclass turns the text into requests: `LineNarrator` a finished one, and `PieceNarrator` one that is still being
    written. This class joins their chunks into those of the whole text.
    """

    def __init__(self, caller: Caller, processor: InputProcessor, template: PreparedRequest) -> None:
        """The `template` is any request that was prepared with the text's settings. It is never submitted."""
        assert template.audio, "only a talker narrates"
        self.id = template.id
        self._timeline = Timeline(template, caller.index)
        self._caller = attrs.evolve(caller, waiting_since=self._timeline.stopwatch.submitted)
        self._processor = processor
        self._seed = template.sampling.seed
        self._listener = Listener(template.audio.speed) if caller.streams else None
        self._general_warnings: list[str] = []  # These are about the whole text, and go out with the next chunk.
        self._segments: deque[SegmentT] = deque()  # The segments that have begun. The reader is at the first.
        self._num_begun = 0
        self._has_all_text = False
        self._has_capped_segment = False
        self._early_stop: Stop | None = None
        self._is_finished = False

    @property
    def is_idle(self) -> bool:
        """Whether all the text that it was given has been spoken and taken."""
        return not (self.has_waiting_text or self._segments)

    @property
    @abc.abstractmethod
    def has_waiting_text(self) -> bool:
        """Whether a request has yet to be given something, if only the news that its text is complete."""

    def take(self) -> Result | None:
        if self._is_finished:
            return None
        self._pass_on_text()
        chunk = self._next_chunk()
        if chunk is None:
            return None
        self._is_finished = chunk.finish_reason is not None
        self._pass_on_text()
        self._caller.wake()  # The next chunk may have come while this one was ahead of it.
        return chunk

    def finish(self, stop: Stop) -> None:
        self._early_stop = self._early_stop or stop
        for segment in list(self._segments):
            if segment.handle:
                segment.handle.finish(ABORT)
        self._caller.wake()

    @abc.abstractmethod
    def _pass_on_next(self) -> bool:
        """Begin a segment, or feed one. Returns False if the next text has to wait. Raises RequestError."""

    @abc.abstractmethod
    def _place(self, segment: SegmentT, chunk: Result, stop: Stop | None) -> Result:
        """A chunk of the current segment, as a chunk of the whole text. With a `stop`, that segment has ended well."""

    @abc.abstractmethod
    def _fail(self, segment: SegmentT, chunk: Result, stop: Stop) -> Result:
        """Finish the text, since this segment has failed or been aborted. Returns what is kept of its last chunk."""

    def _pass_on_text(self) -> None:
        try:
            while self.has_waiting_text and not self._early_stop and self._pass_on_next():
                pass
        except RequestError as error:
            self.finish(Stop.refusal(error))

    def _append(self, segment: SegmentT) -> None:
        """Queue a segment that has begun."""
        if self._listener and segment.pause_s:  # A listener can play the pause while the segment starts.
            segment.own_chunks.appendleft(self._timeline.empty_chunk())
        self._segments.append(segment)
        self._num_begun += 1
        if self._early_stop and segment.handle:  # Another thread has called `finish`, too early to see this segment.
            segment.handle.finish(ABORT)

    def _next_chunk(self) -> Result | None:
        """The current segment's next chunk. With no segment, an empty one may carry the text's end or a warning."""
        timeline = self._timeline
        if self._segments:
            segment = self._segments[0]
            chunk = segment.take()
            return self._read(segment, chunk) if chunk else None
        reason = self._finish_reason()
        stop = Stop(reason) if reason else self._early_stop
        if stop:
            return timeline.stamp(stop.applied_to(timeline.empty_chunk()), self._general_warnings)
        if self.is_idle and not timeline.has_given(self._general_warnings):
            return timeline.stamp(timeline.empty_chunk(), self._general_warnings)
        return None

    def _read(self, segment: SegmentT, chunk: Result) -> Result:
        if segment.handle:
            chunk = segment.speaker.note_codes(chunk)
            is_only_read = segment.handle.request.max_tokens == 0
            if chunk.finish_reason == "length" and is_only_read:
                chunk = attrs.evolve(chunk, finish_reason="stop")
        if chunk.first_output_ms is not None:
            self._timeline.stopwatch.note_output(chunk.first_output_ms)
        stop = Stop.of(chunk)
        if stop:
            self._segments.popleft()
            self._has_capped_segment |= stop.reason == "length"
        if stop and stop.reason in ("abort", "error"):
            kept = self._fail(segment, chunk, stop)
            assert self._early_stop
            return self._timeline.stamp(self._early_stop.applied_to(kept), self._general_warnings)
        return self._place(segment, chunk, stop)

    def _in_timeline(self, segment: Segment, chunk: Result, text: str | None) -> Result:
        """The chunk with the whole text's times and warnings. Only the last segment's ends the text."""
        chunk = self._timeline.place(chunk, segment.pause_s, text)
        if chunk.finish_reason:
            chunk = attrs.evolve(chunk, finish_reason=self._finish_reason())
        return self._timeline.stamp(chunk, self._general_warnings)

    def _offer_voice(self, speaker: Speaker, prompt: Prompt, stop: Stop) -> Tensor | None:
        """Tell a speaker that its segment has ended. Returns the segment's codes, if it keeps them as its voice."""
        voice_codes = speaker.end(prompt, stop.reason)
        for warning in speaker.warnings:
            self._warn(warning)
        return voice_codes

    def _warn(self, warning: str) -> None:
        if warning not in self._general_warnings:
            self._general_warnings.append(warning)

    def _finish_reason(self) -> FinishReason | None:
        """How the text has ended, if all of it has been spoken. An abort that comes after that changes nothing."""
        has_failed = self._early_stop and self._early_stop.failure
        if has_failed or not (self._has_all_text and self.is_idle):
            return None
        return "length" if self._has_capped_segment else "stop"
