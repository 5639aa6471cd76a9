"""One request on its way through both stages."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from torch import Tensor

from omnirun.engine.handle import Caller
from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.protocols import ABORT, Stop, Submission
from omnirun.engine.step.stopwatch import Stopwatch
from omnirun.errors import RequestError
from omnirun.narrator.pieces import PieceNarrator
from omnirun.omni.bridges import Bridge, new_bridge
from omnirun.omni.processor import RELAYED, TALKER_EXPORTS, SpokenRequest, ThinkerInputProcessor
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result, join

_ENDING_FIELDS = "segment_end", "finish_reason", "error", "error_kind", "first_output_ms", "total_ms"


class Relay:
    """Submits a request to the thinker, gives the answer to a Narrator, and delivers the output of both.

    Within a step, a stage only queues a chunk here and calls `wake`. The work is done in `advance`, between steps.
    """

    def __init__(
        self,
        processor: ThinkerInputProcessor,
        thinker: StepLoop,
        talker: StepLoop,
        submission: Submission,
        wake: Callable[[int], object],
    ) -> None:
        """`wake` is called with the request's key, whenever `advance` may have something to do."""
        self.key = submission.key
        self.finished = False
        self._processor = processor
        self._thinker = thinker
        self._talker = talker
        self._submission = submission
        self._wake = functools.partial(wake, self.key)
        self._stopwatch = Stopwatch()
        self._held_chunks: list[Result] = []  # These wait for a caller who wants one result.
        self._warnings: set[str] = set()  # Those that have been delivered.

        self._turn: PreparedRequest = submission.request  # The thinker's request, with the prompt of its latest turn.
        self._text_chunks: deque[tuple[Result, PreparedRequest]] = deque()  # Each has the request of its turn.
        self._turn_end: Result | None = None  # The last chunk of an answer, which waits for the end of its speech.
        self._answer = ""  # This turn's text, for a talker that is given tokens.
        self._speech_was_capped = False
        self._bridge: Bridge | None = None
        self._heard_states: dict[int, Tensor] = {}  # The thinker's states of the audio in all turns so far.
        self._spoken = submission.request if isinstance(submission.request, SpokenRequest) else None
        self._narrator = self._new_narrator(self._spoken) if self._spoken else None

        thinker.add(attrs.evolve(submission, deliver=self._on_text, streams=True, first_audio_sink=None))

    @property
    def has_waiting_text(self) -> bool:
        """Whether some of the answer waits until the talker is ready for it."""
        return self._narrator is not None and self._narrator.has_waiting_text

    @property
    def lead(self) -> int:
        """The characters or tokens that the thinker has written, and the talker could read but has not."""
        narrator = self._narrator
        if narrator is None:
            return 0
        key = narrator.open_key
        return narrator.num_waiting + (0 if key is None else self._talker.num_unread_rows(key))

    def advance(self) -> None:
        """Pass on the chunks that the stages have left."""
        while not self.finished:
            if self._narrator and (speech := self._narrator.take()):
                self._take_speech(speech)
            elif self._text_chunks and not self._turn_end:
                self._take_text(*self._text_chunks.popleft())
            elif self._turn_end and (self._narrator is None or self._narrator.is_idle):
                self._end_turn(self._turn_end)
            else:
                return

    def finish(self, stop: Stop) -> None:
        """Ends both stages. The caller keeps what they have made."""
        if self.finished:
            return
        self._thinker.finish(self.key, ABORT)
        for chunk, _ in self._text_chunks:
            self._deliver_text(chunk)
        if self._narrator:
            self._narrator.finish(ABORT)
            while speech := self._narrator.take():
                self._deliver_speech(speech)
        self.finished = True
        self._wake()
        self._deliver(stop.applied_to(Result(id=self._turn.id)))

    def _new_narrator(self, request: SpokenRequest) -> PieceNarrator:
        talker = self._talker
        submission = self._submission
        caller = Caller(
            inbox=talker, wake=self._wake, streams=submission.streams, first_audio_sink=submission.first_audio_sink
        )
        # An update costs about as much whatever it holds, so the text gathers while one is queued.
        return PieceNarrator(
            caller,
            talker.input_processor,
            request.speaker,
            request.talker_template,
            is_ready_for_update=lambda key: not talker.has_queued_update(key),
        )

    def _on_text(self, chunk: Result) -> None:
        self._turn = self._thinker.current_turn(self.key) or self._turn
        self._text_chunks.append((chunk, self._turn))
        self._wake()

    def _take_text(self, chunk: Result, turn: PreparedRequest) -> None:
        """Deliver a chunk of the answer, and pass it over the bridge to the narrator."""
        self._deliver_text(chunk)
        stop = Stop.of(chunk)
        if stop and stop.reason in ("error", "abort"):
            self.finish(stop)
            return
        last = bool(stop or chunk.segment_end)
        self._answer += chunk.text or ""
        if self._spoken and self._narrator:
            try:
                if self._bridge is None:
                    self._bridge = new_bridge(self._processor, turn, self._spoken.speaker, self._heard_states)
                self._narrator.add(self._bridge(chunk, last=last), last=False)
            except RequestError as error:
                self._narrator.finish(Stop.refusal(error))
        if last:
            self._turn_end = chunk
            self._bridge = None

    def _take_speech(self, chunk: Result) -> None:
        self._deliver_speech(chunk)
        self._speech_was_capped |= bool(chunk.capped_segments)
        if stop := Stop.of(chunk):  # The narrator is never given a `last` piece, so it ends only if it is cut short.
            self.finish(Stop.error(stop.failure.within("talker")) if stop.failure else stop)

    def _end_turn(self, last_text: Result) -> None:
        """An answer has been written and spoken."""
        capped = self._speech_was_capped
        self._turn_end = None
        self._answer = ""
        self._speech_was_capped = False
        if last_text.finish_reason:
            self.finish(Stop("length" if capped else last_text.finish_reason))
        else:
            self._deliver(Result(id=last_text.id, segment_end="length" if capped else last_text.segment_end))

    def _deliver_text(self, chunk: Result) -> None:
        tensors = {name: x for name, x in chunk.tensors.items() if name != RELAYED}
        if chunk.token_ids and not self._spoken:
            self._stopwatch.note_output()
        if chunk.token_ids or chunk.text or chunk.tool_calls or chunk.prompt_logprobs or chunk.warnings or tensors:
            # How and when the turn ends is the relay's to say, once the answer has been spoken.
            ending: dict[str, Any] = dict.fromkeys(_ENDING_FIELDS)
            self._deliver(attrs.evolve(chunk, tensors=tensors, **ending))

    def _deliver_speech(self, chunk: Result) -> None:
        if chunk.first_output_ms is not None:
            self._stopwatch.note_output(chunk.first_output_ms)
        if not (chunk.token_ids or chunk.segments or chunk.warnings or (chunk.audio is not None and len(chunk.audio))):
            return
        tensors = {name if name in TALKER_EXPORTS else f"talker.{name}": x for name, x in chunk.tensors.items()}
        segments = [segment | {"text": segment["text"] or self._answer} for segment in chunk.segments or ()]
        self._deliver(
            Result(id=chunk.id, audio=chunk.audio, tensors=tensors, segments=segments or None, warnings=chunk.warnings)
        )

    def _deliver(self, chunk: Result) -> None:
        """Every chunk has both text and audio, even if one of them is empty."""
        sampling = self._turn.sampling
        speech = self._processor.speech_processor.model.speech
        asked_rate = self._spoken.speaker.settings.sample_rate if self._spoken else None
        warnings = [warning for warning in chunk.warnings if warning not in self._warnings]
        self._warnings.update(warnings)
        chunk = attrs.evolve(
            chunk,
            index=self._submission.index,
            seed=sampling.seed,
            text=chunk.text or ("" if self._processor.model.vocabulary else None),
            logprobs=chunk.logprobs or (None if sampling.logprobs is None else []),
            audio=np.empty(0, np.float32) if chunk.audio is None else chunk.audio,
            sample_rate=asked_rate or (speech.codec.sample_rate if speech else None),
            warnings=warnings,
        )
        chunk = self._stopwatch.stamp(chunk)
        if self._submission.streams:
            self._submission.deliver(chunk)
            return
        self._held_chunks.append(chunk)
        if self.finished:
            self._submission.deliver(join(self._held_chunks))
