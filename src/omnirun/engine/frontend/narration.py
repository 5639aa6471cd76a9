"""Speaks a long text as a batch of ordinary requests, and gives their audio back in order.

It runs in the caller's thread, so the step loop knows nothing of it, and a slow reader holds it back.
"""

import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.inputs.resolved import LongText
from omnirun.engine.inputs.voice_keeper import VoiceKeeper
from omnirun.engine.step.protocols import ABORT, Stop, Submission
from omnirun.engine.step.stopwatch import Stopwatch
from omnirun.errors import Failure, RequestError
from omnirun.request.result import FinishReason, Result, TimedSegment

logger = logging.getLogger(__name__)

PARAGRAPH_PAUSE_S = 0.6
VOICE_CODES = "talker.voice"  # in a stored segment that sets the voice of the later ones, its codes
_MAX_ATTEMPTS = 3  # at a segment that reaches its length limit
_BATCHES_AHEAD = 2  # of segments that may be started before the reader has taken the first of them


class Progress(NamedTuple):
    """How much of a long text has been spoken."""

    segments: int = 0
    samples: int = 0
    rules: int = 2  # the version of the rules that cut the text; see request/segments.py
    voice_codes: tuple[tuple[int, Tensor], ...] = ()  # the number and codes of each segment that set the voice

    def after(self, segment: Result) -> "Progress":
        length = 0 if segment.audio is None else len(segment.audio)
        voice_codes = self.voice_codes
        if VOICE_CODES in segment.tensors:
            voice_codes += ((self.segments, segment.tensors[VOICE_CODES]),)
        return self._replace(segments=self.segments + 1, samples=self.samples + length, voice_codes=voice_codes)


@attrs.define
class _Attempt:
    """The request that is speaking one segment."""

    submission: Submission
    number: int  # from 0
    chunks: list[Result] = attrs.Factory(list)  # that wait for the segments before it


class Narration:
    """Each chunk that it gives is one segment, held back until it is known not to need another attempt.

    If it `streams`, its first segment is the exception. That is given as it is made, and so has one attempt.
    Where the first segments set the voice, they run one at a time, and the others start when they have ended.
    """

    def __init__(
        self,
        processor: InputProcessor,
        text: LongText,
        index: int,
        deliver: Callable[["Narration", Result], None],
        *,
        max_batch: int,
        streams: bool,
        is_stored: bool,
        progress: Progress,
    ) -> None:
        """`deliver` gets the segments' chunks in the step's thread, and must pass them to `receive` in the caller's.

        If it `is_stored` by segment, its chunks also hold what a later run needs in order to go on from them.
        """
        self.id = text.id
        self.finished = False
        self._processor = processor
        self._text = text
        self._index = index
        self._deliver = functools.partial(deliver, self)
        self._window = _BATCHES_AHEAD * max_batch
        self._streams = streams
        self._is_stored = is_stored
        self._voice_keeper = _voice_keeper(processor, text, progress)
        self._current = progress.segments  # the segment whose audio the reader gets next
        self._current_start: int | None = None  # the sample at which its speech began
        self._num_samples = progress.samples
        self._attempts: dict[int, _Attempt] = {}  # by segment
        self._unsubmitted: list[Submission] = []
        self._early_stop: Stop | None = None
        self._interrupted = False
        self._has_capped_segment = False
        self._stopwatch = Stopwatch()

    @property
    def keys(self) -> list[int]:
        """The keys of its requests that may still be running."""
        return [attempt.submission.key for attempt in self._attempts.values()]

    def interrupt(self) -> None:
        """End it as aborted, when its reader next asks for chunks. It is safe in any thread."""
        self._interrupted = True

    def due(self) -> list[Submission]:
        """The requests to submit now."""
        window = 1 if self._voice_keeper and not self._voice_keeper.is_settled else self._window
        end = min(self._current + window, len(self._text.segments))
        for segment in range(self._current + len(self._attempts), end):
            if not self._early_stop:
                self._begin(segment, 0)
        due = self._unsubmitted
        self._unsubmitted = []
        return due

    def receive(self, chunk: Result) -> None:
        """Take a chunk of one segment, whose number is the chunk's index."""
        attempt = self._attempts[chunk.index]
        request = attempt.submission.request
        if chunk.finish_reason == "length" and not request.max_tokens:  # it was only to be prefilled
            chunk = attrs.evolve(chunk, finish_reason="stop")
        is_random = request.sampling.draw.temperature > 0  # so another seed may do better
        can_retry = is_random and not attempt.submission.streams and attempt.number + 1 < _MAX_ATTEMPTS
        stop = Stop.of(chunk)
        if stop and stop.reason in ("abort", "error"):
            self._stop_early(chunk.index, stop)
        elif chunk.finish_reason == "length" and can_retry:
            self._begin(chunk.index, attempt.number + 1)
        else:
            attempt.chunks.append(chunk)

    def chunks(self) -> Iterator[Result]:
        """The chunks that the reader can have now."""
        if self._interrupted:
            self._stop_early(self._current, ABORT)
        while (attempt := self._attempts.get(self._current)) and attempt.chunks:
            yield self._release(attempt.chunks.pop(0))
        if self._early_stop and not self.finished:
            self.finished = True
            silence = Result(id=self.id, audio=np.empty(0, np.float32), sample_rate=self._text.sample_rate)
            yield self._stamp(self._early_stop.applied_to(silence))

    def _begin(self, segment: int, attempt: int) -> None:
        fields = self._text.request.fields
        streams = self._streams and segment == 0
        priority = fields.priority or 0
        if self._streams and not streams:  # the listener is waiting for the first segment, so the others yield to it
            priority += 1
        seed = derived_seed(fields.seed or 0, segment, attempt)
        resolved = self._voice_keeper.request if self._voice_keeper else self._text.request
        resolved = resolved.with_fields(text=self._text.segments[segment].text, seed=seed, priority=priority)
        try:
            request = self._processor.prepare(resolved, self.id, quiet=True)
        except RequestError as error:
            self._stop_early(segment, Stop.error(Failure("request", str(error))))
            return
        submission = Submission(request=request, deliver=self._deliver, index=segment, streams=streams)
        self._attempts[segment] = _Attempt(submission, attempt)
        self._unsubmitted.append(submission)

    def _stop_early(self, segment: int, stop: Stop) -> None:
        if stop.failure:
            stop = Stop.error(stop.failure.within(f"segment {segment + 1} of {len(self._text.segments)}"))
        self._early_stop = self._early_stop or stop

    def _release(self, chunk: Result) -> Result:
        """A chunk of the current segment, as a chunk of the whole text."""
        chunk = self._keep_voice(chunk)
        segment = self._text.segments[self._current]
        rate = self._text.sample_rate
        pause = 0
        if self._current_start is None:
            if segment.opens_paragraph and self._current:
                pause = round(PARAGRAPH_PAUSE_S * rate)
            self._current_start = self._num_samples + pause
        audio = np.pad(chunk.audio if chunk.audio is not None else np.empty(0, np.float32), (pause, 0))
        tensors = dict(chunk.tensors)
        if "waveform" in tensors:
            tensors["waveform"] = torch.tensor(audio)
        self._num_samples += len(audio)
        self._stopwatch.note_output()

        capped = None
        if chunk.finish_reason == "length":
            start_s = self._current_start / rate
            capped = [TimedSegment(text=segment.text, start_s=start_s, end_s=self._num_samples / rate)]
            message = "request %r: the segment at %.1f s reached its length limit, and may babble or be cut off"
            logger.warning(message, self.id, start_s)
            self._has_capped_segment = True
        if chunk.finish_reason:
            del self._attempts[self._current]
            self._current += 1
            self._current_start = None
            self.finished = self._current == len(self._text.segments)
        reason: FinishReason | None = None
        if self.finished:
            reason = "length" if self._has_capped_segment else "stop"
        return self._stamp(
            attrs.evolve(chunk, audio=audio, tensors=tensors, capped_segments=capped, finish_reason=reason)
        )

    def _keep_voice(self, chunk: Result) -> Result:
        keeper = self._voice_keeper
        if keeper is None:
            return chunk
        chunk = keeper.take(chunk)
        if not chunk.finish_reason:
            return chunk
        kept_codes = keeper.end(self._attempts[self._current].submission.request.prompt, chunk.finish_reason)
        if kept_codes is None or not self._is_stored:
            return chunk
        return attrs.evolve(chunk, tensors=chunk.tensors | {VOICE_CODES: kept_codes})

    def _stamp(self, chunk: Result) -> Result:
        return self._stopwatch.stamp(attrs.evolve(chunk, index=self._index, seed=self._text.request.fields.seed))


def _voice_keeper(processor: InputProcessor, text: LongText, progress: Progress) -> VoiceKeeper | None:
    """The text's keeper, if it needs one, in the state in which an earlier run left it."""
    speech = processor.model.speech
    if speech is None or not text.keeps_voice:
        return None
    keeper = VoiceKeeper(speech, text.request, processor.max_len)
    for segment, codes in progress.voice_codes:
        request = keeper.request.with_fields(text=text.segments[segment].text)
        keeper.keep(request.prompter(processor.with_model_defaults(request.fields)), codes)
    return keeper


def derived_seed(seed: int, segment: int, attempt: int) -> int:
    """The first attempt at the first segment keeps the seed, so a text that needs no cut sounds as it would uncut."""
    digest = hashlib.sha256(f"{seed} {segment} {attempt}".encode()).digest()
    return int.from_bytes(digest[:4]) if segment or attempt else seed
