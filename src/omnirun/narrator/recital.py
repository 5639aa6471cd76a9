"""Speaks an open request's text as several utterances, one after another.

It runs in the threads that feed and read the request, so the step loop knows nothing of it. Until the end, the loop
always holds one utterance, if only an empty one, so that whatever ends the loop's requests reaches the reader.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from omnirun.engine.attempts import derived_seed
from omnirun.engine.driver import Driver
from omnirun.engine.inputs.processor import InputProcessor, refusing
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.inputs.warnings import VOICE_MAY_DRIFT
from omnirun.engine.started import Started
from omnirun.engine.step.protocols import ABORT, FirstAudioSink, Loop, Stop
from omnirun.engine.step.speech_output import STOPPED_EARLY, not_spoken, silence
from omnirun.engine.step.stopwatch import Stopwatch
from omnirun.errors import Failure, RequestError, SilentTextError
from omnirun.narrator.narration import listener_of
from omnirun.narrator.text.cutter import Cutter, Piece
from omnirun.narrator.text.speakable import Unmarked
from omnirun.narrator.voice_keeper import VoiceKeeper
from omnirun.request.request import Request
from omnirun.request.result import Result, TimedSegment


def needs_recital(processor: InputProcessor, settings: Request) -> bool:
    """Whether an open request's settings, or its model, call for more than one utterance."""
    speech = processor.model.speech
    if speech is None:
        return False
    is_limited = speech.max_letters is not None and settings.split != "none"
    return is_limited or settings.split == "sentence" or bool(settings.paragraph_pause_s)


class Recital:
    """It has the methods of `Started`, for the whole text. The next utterance begins when the reader has the last."""

    def __init__(
        self, driver: Driver, opened: StreamingInput, put: Callable[[Result], None], sink: FirstAudioSink | None
    ) -> None:
        """`opened` is never submitted. It only keeps the settings that are in force."""
        self.driver = driver
        self.id = opened.placeholder.id
        self._processor = driver.loop.input_processor
        self._opened = opened
        self._put = put
        self._listener = listener_of(opened.placeholder.audio)
        self._lock = threading.Lock()
        self._stopwatch = Stopwatch()

        speech = self._processor.model.speech
        assert speech, "only a talker recites"
        settings = opened.request.fields
        self._unmarked = Unmarked(in_reasoning=False) if settings.markup == "markdown" else None
        self._cutter = Cutter(settings, None, speech.max_letters)
        self._keeper = VoiceKeeper(speech, opened.request, self._processor.max_len) if speech.keep_voice else None
        self._pieces: deque[tuple[Piece, Request]] = deque()  # that wait for their utterance, each with its settings
        self._information: dict[str, Any] = {}
        self._input_ended = False
        self._num_fed = 0  # characters
        self._num_cut = 0  # those that are left without markup and the gaps between utterances
        self._num_read = 0  # those of the utterances that have ended

        self._early_stop: Stop | None = None
        self._silence: SilentTextError | None = None  # why an utterance was skipped
        self._is_skipping = False  # the rest of an utterance that ended before its text did
        self._has_spoken = False
        self._was_capped = False
        self._spoken_s = 0.0  # the length of the utterances that have ended, and of the pauses
        self._warnings: list[str] = []
        self._delivered_warnings: set[str] = set()

        self._number = 0  # of the current utterance
        self._has_input = False
        self._has_all_input = False
        self._exports = settings.export  # with the codes, while the keeper needs them
        self._utterance = self._open(sink)

    @property
    def characters_read(self) -> int:
        num_read = self._num_read + self._utterance.characters_read
        return min(round(self._num_fed * num_read / max(self._num_cut, 1)), self._num_fed)

    @refusing()
    def feed(self, more: Request, *, last: bool) -> None:
        with self._lock:
            fields = self._opened.with_settings(more)
            is_text = self._processor.prompt_field(fields, any_length=True) in (None, "text")
            if not is_text and self._num_fed:
                raise RequestError("a text that is cut into utterances cannot go on as token_ids. Feed text.")
            if not is_text:
                self._pieces.append((Piece("", ends_utterance=False, pause_s=0), fields))
            if fields.additional_information is not None:  # each utterance needs all of it
                self._information |= fields.additional_information
            fields = attrs.evolve(fields, additional_information=dict(self._information) or None)
            text = fields.text or ""
            self._num_fed += len(text)
            if self._unmarked:
                text = self._unmarked.feed(text, last=last)
            for piece in self._cutter.feed(text, last=last):
                self._pieces.append((piece, fields))
                self._num_cut += len(piece.text)
            self._input_ended = last
            self._pass_on()

    def take(self, chunk: Result) -> Result:
        """A chunk of the current utterance, as a chunk of the whole request."""
        with self._lock:
            chunk = self._utterance.take(chunk)
            if self._keeper:
                chunk = self._keeper.take(chunk)
            if chunk.first_output_ms is not None:
                self._stopwatch.note_output()
            self._has_spoken |= bool(chunk.token_ids)
            if chunk.segments:
                [own] = chunk.segments
                start_s = self._spoken_s
                self._spoken_s += own["end_s"]
                segment = TimedSegment(text=own["text"], start_s=start_s, end_s=self._spoken_s)
                chunk = attrs.evolve(chunk, segments=[segment])
            if stop := Stop.of(chunk):
                ending = self._end_utterance(stop)
                chunk = ending.applied_to(chunk) if ending else attrs.evolve(chunk, finish_reason=None)
            warnings = [
                warning
                for warning in dict.fromkeys([*chunk.warnings, *self._warnings])
                if warning not in self._delivered_warnings
            ]
            self._delivered_warnings.update(warnings)
            self._warnings = []
            return self._stopwatch.stamp(attrs.evolve(chunk, seed=self._opened.request.fields.seed, warnings=warnings))

    def finish(self, stop: Stop) -> None:
        self._early_stop = self._early_stop or stop  # the current utterance may have ended already
        self._utterance.finish(stop)

    def interrupt(self) -> None:
        """Begin no further utterance. It is safe in any thread."""
        self._early_stop = self._early_stop or ABORT

    def abort(self, loop: Loop) -> None:
        self._utterance.abort(loop)

    def _open(self, sink: FirstAudioSink | None) -> Started:
        request = self._keeper.request if self._keeper else self._opened.request
        self._exports = request.fields.export
        fields = self._for_utterance(request.fields)
        streaming_input = StreamingInput(self._processor, fields, self.id, prompter=request.prompter)
        return Started.submit(self.driver, streaming_input, self._put, sink, self._listener)

    def _for_utterance(self, fields: Request) -> Request:
        seed = derived_seed(fields.seed or 0, self._number, 0)
        return attrs.evolve(fields, seed=seed, markup="plain", export=self._exports)

    def _pass_on(self) -> None:
        """Give the current utterance the pieces that belong to it. Raises RequestError."""
        while self._pieces and not self._has_all_input:
            piece, fields = self._pieces.popleft()
            if self._is_skipping:
                self._is_skipping = not piece.ends_utterance
                self._warnings += [STOPPED_EARLY] if any(map(str.isalnum, piece.text)) else []
                continue
            if piece.pause_s:
                pause, pause_s = silence(self._opened.placeholder, piece.pause_s)
                self._spoken_s += pause_s
                self._put(pause)
            self._give(attrs.evolve(self._for_utterance(fields), text=piece.text or None), last=piece.ends_utterance)
        if self._input_ended and not self._has_all_input:
            if self._has_input or not self._number:
                self._give(Request(), last=True)
            else:
                self._has_all_input = True
                self._utterance.finish(Stop("stop"))

    def _give(self, piece: Request, *, last: bool) -> None:
        self._has_input = True
        self._has_all_input = last
        try:
            self._utterance.feed(piece, last=last)
        except SilentTextError as error:
            self._silence = error
            self._warnings.append(not_spoken(error))
            self._utterance.finish(Stop("stop"))

    def _end_utterance(self, stop: Stop) -> Stop | None:
        """Go on to the next utterance. Returns why the whole request has ended, if it has."""
        if stop.reason in ("abort", "error"):
            return stop
        self._was_capped |= stop.reason == "length"
        if self._early_stop:
            return self._early_stop
        if self._input_ended and not self._pieces:
            if self._silence and not self._has_spoken:
                return Stop.error(Failure("request", str(self._silence)))
            return Stop("length" if self._was_capped else "stop")
        if self.driver.closed:
            return ABORT

        prompt = self._utterance.input.latest.prompt
        if self._keeper:
            self._keeper.end(prompt, stop.reason)
            self._warnings += self._keeper.warnings
        elif not prompt.has_voice:
            self._warnings.append(VOICE_MAY_DRIFT)
        self._num_read += self._utterance.characters_read
        self._is_skipping = not self._has_all_input
        self._number += 1
        self._has_input = False
        self._has_all_input = False
        try:
            self._utterance = self._open(sink=None)
            self._pass_on()
        except RequestError as error:
            self._utterance.finish(ABORT)
            return Stop.error(Failure("request", str(error)))
        if self._early_stop:  # it was interrupted while the loop held no utterance
            self._utterance.finish(self._early_stop)
        return None
