"""Speaks a long text as a batch of ordinary requests, and gives their audio back in order.

It runs in the caller's thread, so the step loop knows nothing of it, and a slow reader holds it back.
"""

import functools
import hashlib
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from omnirun.engine.attempts import Attempt, derived_seed, flaw_of
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.inputs.resolved import LongText
from omnirun.engine.step.protocols import ABORT, Listener, Stop, Submission
from omnirun.engine.step.speech_output import CUT_OFF
from omnirun.engine.step.stopwatch import Stopwatch
from omnirun.errors import Failure, RequestError, SilentTextError
from omnirun.models.api import Speech
from omnirun.narrator.text.script import Line
from omnirun.narrator.text.segments import RULES, spoken_length
from omnirun.narrator.voice_keeper import VoiceKeeper
from omnirun.request.prepared import AudioParams, PreparedRequest, Prompt
from omnirun.request.result import FinishReason, Result, TimedSegment

logger = logging.getLogger(__name__)

VOICE_CODES = "talker.voice"  # in a stored segment that sets the voice of the later ones, its codes
_BATCHES_AHEAD = 2  # of segments that may be started before the reader has taken the first of them
_MAX_LOGGED = 10  # of one text's warnings about its segments, apart from those that reached their limits


class Progress(NamedTuple):
    """What earlier runs have made of a long text."""

    segments: int = 0  # how many of its first segments are finished
    samples: int = 0
    rules: int = RULES  # the version of the rules that cut the text; see narrator/text/segments.py
    voice_codes: tuple[tuple[int, Tensor], ...] = ()  # the number and codes of each segment that set the voice
    takes: Mapping[str, Result] = {}  # segments of an earlier version of the text, without their pauses, by `_take_key`

    def rules_for(self, speech: Speech | None) -> int:
        """A take that is longer than the model's segments was cut by version 2, and its text goes on in that way."""
        if speech and speech.max_letters and self.rules > 2:
            for take in filter(None, map(self.takes.get, self.takes)):
                if any(spoken_length(segment["text"]) > speech.max_letters for segment in take.segments or ()):
                    return 2
        return self.rules

    def after(self, segment: Result) -> "Progress":
        length = 0 if segment.audio is None else len(segment.audio)
        voice_codes = self.voice_codes
        if VOICE_CODES in segment.tensors:
            voice_codes += ((self.segments, segment.tensors[VOICE_CODES]),)
        return self._replace(segments=self.segments + 1, samples=self.samples + length, voice_codes=voice_codes)


@attrs.define
class _Attempt(Attempt):
    """One try at a segment. It has no submission if there is nothing to say, or if an earlier take is used."""

    prompt: Prompt | None = None
    submission: Submission | None = None
    chunks: deque[Result] = attrs.Factory(deque)  # that wait for the segments before it

    @property
    def is_reused(self) -> bool:
        return self.prompt is not None and self.submission is None


class Narration:
    """Each chunk that it gives is one segment, held back until it is known not to need another attempt.

    If it `streams`, a listener cannot wait for that, so each segment is given as it is made. It can then have
    another attempt only while it waits for the segments before it.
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
        self._listener = listener_of(text.audio) if streams else None
        self._is_stored = is_stored
        self._takes = progress.takes
        self._voice_keepers = _voice_keepers(processor, text, progress)
        self._current = progress.segments  # the segment whose audio the reader gets next
        self._current_start: int | None = None  # the sample at which its speech began
        self._num_samples = progress.samples
        self._attempts: dict[int, _Attempt] = {}  # by segment
        self._unsubmitted: list[Submission] = []
        self._early_stop: Stop | None = None
        self._interrupted = False
        self._has_capped_segment = False
        self._general_warnings: set[str] = set()  # those about the whole text that the reader has been given
        self._num_logged = 0
        self._stopwatch = Stopwatch()

    @property
    def keys(self) -> list[int]:
        """The keys of its requests that may still be running."""
        return [attempt.submission.key for attempt in self._attempts.values() if attempt.submission]

    @property
    def is_waiting(self) -> bool:
        """Whether it can go on only when the step delivers a chunk."""
        attempt = self._attempts.get(self._current)
        return attempt is not None and not attempt.chunks and not self._early_stop

    def interrupt(self) -> None:
        """End it as aborted, when its reader next asks for chunks. It is safe in any thread."""
        self._interrupted = True

    def due(self) -> list[Submission]:
        """The requests to submit now."""
        end = min(self._current + self._window, len(self._text.segments))
        for segment in range(self._current + len(self._attempts), end):
            keeper = self._voice_keepers.get(self._text.segments[segment].voice)
            needs_voice = keeper is not None and not keeper.is_settled and segment > self._current
            if self._early_stop or needs_voice:
                break
            self._begin(segment, 0)
        due = self._unsubmitted
        self._unsubmitted = []
        return due

    def receive(self, chunk: Result) -> None:
        """Take a chunk of one segment, whose number is the chunk's index."""
        attempt = self._attempts[chunk.index]
        assert attempt.submission, "only a segment that was submitted has chunks delivered"
        request = attempt.submission.request
        if chunk.finish_reason == "length" and not request.max_tokens:  # it was only to be prefilled
            chunk = attrs.evolve(chunk, finish_reason="stop")
        is_capped = chunk.finish_reason == "length" and not attempt.submission.streams
        stop = Stop.of(chunk)
        if (is_capped or flaw_of(chunk)) and attempt.can_repeat(request):
            self._begin(chunk.index, attempt.number + 1)
        elif stop and stop.reason in ("abort", "error") and not flaw_of(chunk):
            self._stop_early(chunk.index, stop)
        else:
            attempt.chunks.append(chunk)

    def chunks(self) -> Iterator[Result]:
        """The chunks that the reader can have now."""
        if self._interrupted:
            self._stop_early(self._current, ABORT)
        while (attempt := self._attempts.get(self._current)) and attempt.chunks:
            chunk = attempt.chunks.popleft()
            if flaw := flaw_of(chunk):  # it fails the text only now, so that the segments before it are not lost
                self._stop_early(self._current, Stop.error(flaw))
            else:
                attempt.was_heard |= bool(chunk.token_ids)
                yield self._release(chunk, attempt)
        if self._early_stop and not self.finished:
            self.finished = True
            yield self._stamp(self._early_stop.applied_to(self._empty_chunk()))

    def _begin(self, segment: int, number: int) -> None:
        line = self._text.segments[segment]
        if not line.text:
            self._skip(segment, [])
            return
        keeper = self._voice_keepers.get(line.voice)
        resolved = keeper.request if keeper else self._text.speakers[line.voice].request
        seed = derived_seed(self._text.request.fields.seed or 0, segment, number)
        try:
            request = self._processor.prepare(resolved.with_fields(text=line.text, seed=seed), self.id, quiet=True)
        except SilentTextError as error:
            self._skip(segment, [str(error)])
            return
        except RequestError as error:
            self._stop_early(segment, Stop.error(Failure("request", str(error))))
            return

        attempt = _Attempt(number, prompt=request.prompt)
        self._attempts[segment] = attempt
        if take := self._earlier_take(request, line):
            attempt.chunks.append(take)
            return
        if self._listener and line.pause_s:  # the listener can play the pause while the segment is begun
            attempt.chunks.append(self._empty_chunk())
        streams = self._listener is not None
        # A listener hears its requests in the order in which they are added, and a later attempt is out of that order.
        listener = listener_of(self._text.audio) if streams and number else self._listener
        attempt.submission = Submission(
            request=request, deliver=self._deliver, index=segment, streams=streams, listener=listener
        )
        self._unsubmitted.append(attempt.submission)

    def _skip(self, segment: int, warnings: list[str]) -> None:
        """The segment has its pause, and no speech."""
        chunk = attrs.evolve(self._empty_chunk(), warnings=warnings, finish_reason="stop")
        self._attempts[segment] = _Attempt(chunks=deque([chunk]))

    def _earlier_take(self, request: PreparedRequest, line: Line) -> Result | None:
        """An earlier run's take of this line, as the step would have delivered it."""
        prompt = request.prompt
        take = self._takes.get(_take_key(prompt, line)) if self._is_stored else None
        if take is None or (take.capped_segments and request.must_end):
            return None
        warnings = [prompt.warning] if prompt.warning else []
        if take.capped_segments:
            return attrs.evolve(take, id=self.id, finish_reason="length", warnings=[*warnings, CUT_OFF])
        stopped_unasked = take.token_ids and take.token_ids[-1] not in request.sampling.asked_stop_ids
        if stopped_unasked and prompt.has_text_left(len(take.token_ids) - 1):
            return None
        return attrs.evolve(take, id=self.id, finish_reason="stop", warnings=warnings)

    def _empty_chunk(self) -> Result:
        return Result(id=self.id, audio=np.empty(0, np.float32), sample_rate=self._text.audio.sample_rate)

    def _stop_early(self, segment: int, stop: Stop) -> None:
        if stop.failure:
            stop = Stop.error(stop.failure.within(f"segment {segment + 1} of {len(self._text.segments)}"))
        self._early_stop = self._early_stop or stop

    def _release(self, chunk: Result, attempt: _Attempt) -> Result:
        """A chunk of the current segment, as a chunk of the whole text."""
        line = self._text.segments[self._current]
        chunk = self._keep_voice(chunk, attempt, line)
        rate = self._text.audio.sample_rate
        pause = 0
        if self._current_start is None:
            pause = round(line.pause_s * rate)
            self._current_start = self._num_samples + pause
        audio = np.pad(chunk.audio if chunk.audio is not None else np.empty(0, np.float32), (pause, 0))
        tensors = dict(chunk.tensors)
        if "waveform" in (self._text.request.fields.export or ()):
            tensors["waveform"] = torch.tensor(audio)
        self._num_samples += len(audio)
        self._stopwatch.note_output()
        timed = TimedSegment(text=line.text, start_s=self._current_start / rate, end_s=self._num_samples / rate)

        is_capped = chunk.finish_reason == "length"
        self._has_capped_segment |= is_capped
        metadata = {}
        if self._is_stored:
            metadata = {"take": _take_key(attempt.prompt, line), "pause_samples": pause}
            metadata |= {"reused": True} if attempt.is_reused else {}
        released = attrs.evolve(
            chunk,
            audio=audio,
            tensors=tensors,
            segments=[timed] if chunk.finish_reason and line.text else None,
            capped_segments=[timed] if is_capped else None,
            warnings=self._warnings(chunk, timed["start_s"]),
            metadata=metadata,
            finish_reason=self._end_segment() if chunk.finish_reason else None,
        )
        return self._stamp(released)

    def _end_segment(self) -> FinishReason | None:
        """Go on to the next segment. Returns why the whole text has ended, if it has."""
        del self._attempts[self._current]
        self._current += 1
        self._current_start = None
        self.finished = self._current == len(self._text.segments)
        if not self.finished:
            return None
        return "length" if self._has_capped_segment else "stop"

    def _warnings(self, chunk: Result, start_s: float) -> list[str]:
        """A warning about the whole text is given once. One about a segment says where that segment is."""
        general = [*self._text.warnings]
        for keeper in self._voice_keepers.values():
            general += keeper.warnings
        warnings = [warning for warning in dict.fromkeys(general) if warning not in self._general_warnings]
        self._general_warnings.update(warnings)
        for warning in chunk.warnings:
            if warning in self._general_warnings:
                continue
            warnings.append(f"in the segment at {start_s:.1f} s, {warning}")
            if warning == CUT_OFF or self._num_logged < _MAX_LOGGED:
                self._num_logged += 1
                logger.warning("request %r: %s", self.id, warnings[-1])
        return warnings

    def _keep_voice(self, chunk: Result, attempt: _Attempt, line: Line) -> Result:
        keeper = self._voice_keepers.get(line.voice)
        if keeper is None or attempt.prompt is None:
            return chunk
        if VOICE_CODES in chunk.tensors:  # an earlier take that set the voice
            keeper.keep(attempt.prompt, chunk.tensors[VOICE_CODES])
            return chunk
        chunk = keeper.take(chunk)
        if not chunk.finish_reason:
            return chunk
        kept_codes = keeper.end(attempt.prompt, chunk.finish_reason)
        if kept_codes is None or not self._is_stored:
            return chunk
        return attrs.evolve(chunk, tensors=chunk.tensors | {VOICE_CODES: kept_codes})

    def _stamp(self, chunk: Result) -> Result:
        return self._stopwatch.stamp(attrs.evolve(chunk, index=self._index, seed=self._text.request.fields.seed))


def listener_of(audio: AudioParams | None) -> Listener | None:
    """A new listener for a stream, if it is one of speech."""
    return Listener(audio.speed) if audio else None


def _voice_keepers(processor: InputProcessor, text: LongText, progress: Progress) -> dict[str | None, VoiceKeeper]:
    """A keeper for each voice that needs one, in the state in which an earlier run left it."""
    speech = processor.model.speech
    assert speech, "only a talker has long texts"
    keepers = {
        voice: VoiceKeeper(speech, speaker.request, processor.max_len)
        for voice, speaker in text.speakers.items()
        if speaker.keeps_voice
    }
    for segment, codes in progress.voice_codes:
        line = text.segments[segment]
        keeper = keepers[line.voice]
        keeper.keep(processor.prepare(keeper.request.with_fields(text=line.text), text.id, quiet=True).prompt, codes)
    return keepers


def _take_key(prompt: Prompt | None, line: Line) -> str:
    """A digest of a line and of its prompt, which holds the respelled text and the voice, but no sampling setting."""
    digest = hashlib.sha256(ascii((line.text, line.voice, line.repeat)).encode())
    if prompt:
        digest.update(prompt.rows.tobytes())
        digest.update(prompt.embeds_key or prompt.embeds_bytes(0, prompt.length))
    return digest.hexdigest()[:32]
