"""One request on its way through both stages."""

from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from torch import Tensor

from omnirun.engine.attempts import Attempt, derived_seed, flaw_of
from omnirun.engine.inputs.resolved import ResolvedRequest
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.protocols import ABORT, Listener, Stop, Submission
from omnirun.engine.step.request_state import RequestState
from omnirun.engine.step.speech_output import STOPPED_EARLY, not_spoken, silence
from omnirun.engine.step.stopwatch import Stopwatch
from omnirun.errors import Failure, RequestError, SilentTextError
from omnirun.narrator.voice_keeper import VoiceKeeper
from omnirun.omni.bridges import Bridge, Payload, StateBridge, TextBridge, TextOnly
from omnirun.omni.processor import RELAYED, TALKER_EXPORTS, SpokenRequest, ThinkerInputProcessor
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.result import Result, TimedSegment, join
from omnirun.scheduler.status import RequestStatus

_ENDING_FIELDS = "segment_end", "finish_reason", "error", "error_kind", "first_output_ms", "total_ms"


@attrs.frozen
class Stages:
    input_processor: ThinkerInputProcessor
    thinker: StepLoop
    talker: StepLoop


@attrs.define
class _Utterance:
    """An open request of the talker. A long answer is spoken as several, one after another."""

    input: StreamingInput
    state: RequestState  # only to be read
    opened_ms: float
    attempt: Attempt
    payloads: list[Payload] = attrs.Factory(list)  # that it has been given
    has_all_text: bool = False

    @property
    def finished(self) -> bool:
        return self.state.status is RequestStatus.FINISHED

    @property
    def takes_text(self) -> bool:
        """An update costs about as much whatever it holds, so text gathers in the relay while one is queued."""
        return not self.has_all_text and (self.finished or not self.state.updates)


class Relay:
    """Submits a request to the thinker, feeds the answer to the talker, and delivers the output of both.

    The stages only leave their chunks here and call `wake`. The work is done in `advance`, between steps.
    """

    def __init__(self, stages: Stages, submission: Submission, wake: Callable[["Relay"], None]) -> None:
        request = submission.request
        self.key = submission.key
        self.id = request.id
        self.finished = False
        self._stages = stages
        self._submission = submission
        self._wake = wake
        self._talker_request = request.talker if isinstance(request, SpokenRequest) else None
        self._voice_keeper: VoiceKeeper | None = None
        speaker = stages.input_processor.speaker
        speech = speaker.model.speech
        if self._talker_request and speech and speech.keep_voice:
            self._voice_keeper = VoiceKeeper(speech, self._talker_request, speaker.max_len)
            self._talker_request = self._voice_keeper.request
        self._stopwatch = Stopwatch()

        self._text_chunks: deque[tuple[Result, PreparedRequest]] = deque()  # each with the request of its turn
        self._turn_end: Result | None = None  # the last chunk of an answer, which waits for the end of its speech
        self._bridge: Bridge | None = None
        self._feature_states: dict[int, Tensor] = {}  # see StateBridge
        self._payloads: deque[Payload] = deque()  # what the talker has yet to be given
        self._payloads_size = 0  # their characters and tokens

        self._utterance: _Utterance | None = None
        self._num_utterances = 0
        self._speech_chunks: deque[Result] = deque()
        self._speech_was_capped = False
        self._spoken_s = 0.0  # the length of the utterances that have ended
        self._answer = ""  # this turn's text, for a talker that is given tokens
        self._warnings: set[str] = set()  # those that have been delivered
        self._listener = Listener(self._talker_request.fields.speed or 1.0) if self._talker_request else None
        self._held_chunks: list[Result] = []  # for a caller who wants one result

        stages.thinker.add([attrs.evolve(submission, deliver=self._on_text, streams=True, first_audio_sink=None)])
        self._thinker = stages.thinker.requests[self.key]  # only to be read

    @property
    def has_payloads(self) -> bool:
        return bool(self._payloads)

    @property
    def lead(self) -> int:
        """The characters or tokens that the thinker has written, and the talker could read but has not."""
        return self._payloads_size + (self._utterance.state.num_unread_rows if self._utterance else 0)

    def advance(self) -> None:
        try:
            while not self.finished and self._do_one_thing():
                pass
        except RequestError as error:
            self.finish(Stop.error(Failure("request", str(error)).within("talker")))

    def finish(self, stop: Stop) -> None:
        """Ends both stages. The caller keeps what they have made."""
        if self.finished:
            return
        self._stages.thinker.finish(self.key, ABORT)
        if self._utterance:
            self._stages.talker.finish(self._utterance.state.key, ABORT)
        for chunk, _ in self._text_chunks:
            self._deliver_text(chunk)
        for chunk in self._speech_chunks:
            self._deliver_speech(chunk)
        self.finished = True
        self._deliver(stop.applied_to(Result(id=self.id)))

    def _on_text(self, chunk: Result) -> None:
        self._text_chunks.append((chunk, self._thinker.request))
        self._wake(self)

    def _on_speech(self, chunk: Result) -> None:
        self._speech_chunks.append(chunk)
        self._wake(self)

    def _do_one_thing(self) -> bool:
        """Returns whether there was a thing to do."""
        utterance = self._utterance
        if self._speech_chunks:
            self._take_speech(self._speech_chunks.popleft())
        elif self._text_chunks and not self._turn_end:
            self._take_text(*self._text_chunks.popleft())
        elif utterance and utterance.has_all_text and utterance.finished:
            self._utterance = None
        elif self._payloads and (utterance is None or utterance.takes_text):
            self._feed(utterance or self._open_utterance(self._payloads[0], Attempt()))
        elif self._turn_end and not utterance and not self._payloads:
            self._end_turn(self._turn_end)
        else:
            return False
        return True

    def _take_speech(self, chunk: Result) -> None:
        if utterance := self._utterance:
            if flaw_of(chunk) and utterance.attempt.can_repeat(utterance.state.request):
                self._repeat(utterance)
                return
            utterance.attempt.was_heard = True
        self._deliver_speech(chunk)
        stop = Stop.of(chunk)
        if stop is None:
            return
        if self._voice_keeper and self._utterance:
            self._voice_keeper.end(self._utterance.state.request.prompt, stop.reason)
            self._talker_request = self._voice_keeper.request
            self._warn(self._voice_keeper.warnings)
        if stop.failure:
            self.finish(Stop.error(stop.failure.within("talker")))
        elif stop.reason == "abort":
            self.finish(stop)
        elif stop.reason == "length":
            self._speech_was_capped = True

    def _repeat(self, utterance: _Utterance) -> None:
        """Put an utterance's payloads back, and open another attempt at it."""
        self._payloads.extendleft(reversed(utterance.payloads))
        self._payloads_size += sum(len(payload.text) + len(payload.token_ids) for payload in utterance.payloads)
        self._num_utterances -= 1
        self._open_utterance(self._payloads[0], Attempt(utterance.attempt.number + 1))

    def _take_text(self, chunk: Result, request: PreparedRequest) -> None:
        self._deliver_text(chunk)
        stop = Stop.of(chunk)
        if stop and stop.reason in ("error", "abort"):
            self.finish(stop)
            return
        last = bool(stop or chunk.segment_end)
        self._answer += chunk.text or ""
        if self._talker_request:
            if self._bridge is None:
                self._bridge = self._new_bridge(request, self._talker_request)
                vocabulary = self._stages.input_processor.model.vocabulary
                has_tools = request.sampling.tools is not None
                if (has_tools or request.sampling.stop) and vocabulary:
                    self._bridge = TextOnly(self._bridge, vocabulary, has_tools=has_tools)
            payloads = self._bridge(chunk, last=last)
            self._payloads += payloads
            self._payloads_size += sum(len(payload.text) + len(payload.token_ids) for payload in payloads)
        if last:
            self._turn_end = chunk
            self._bridge = None

    def _end_turn(self, last_text: Result) -> None:
        """An answer has been written and spoken."""
        capped = self._speech_was_capped
        self._turn_end = None
        self._answer = ""
        self._speech_was_capped = False
        if last_text.finish_reason:
            self.finish(Stop("length" if capped else last_text.finish_reason))
        else:
            self._deliver(Result(id=self.id, segment_end="length" if capped else last_text.segment_end))

    def _new_bridge(self, request: PreparedRequest, talker: ResolvedRequest) -> Bridge:
        processor = self._stages.input_processor
        if processor.link:
            return StateBridge(processor.link, request, self._feature_states)
        no_text = attrs.evolve(processor.speaker.with_model_defaults(talker.fields), token_ids=[0])
        prompt = talker.prompter(no_text)
        taken = prompt.length
        if self._voice_keeper:  # the context may yet grow
            taken = max(taken, self._voice_keeper.max_context)
        return TextBridge(processor, request, talker.fields, taken)

    def _open_utterance(self, first: Payload, attempt: Attempt) -> _Utterance:
        processor = self._stages.input_processor
        talker = self._talker_request
        assert talker, "only an answer that is spoken has payloads"
        seed = derived_seed(talker.fields.seed or 0, self._num_utterances, attempt.number)
        fields = attrs.evolve(talker.fields, seed=seed)
        feed = processor.link.open(first.conversation) if processor.link and first.conversation else None
        talker_input = StreamingInput(processor.speaker, fields, self.id, prompter=talker.prompter, feed=feed)
        submission = Submission(
            request=talker_input.placeholder,
            deliver=self._on_speech,
            index=self._num_utterances,
            streams=self._submission.streams,
            listener=self._listener if self._submission.streams else None,
            is_open=True,
            first_audio_sink=None if self._num_utterances else attempt.watching(self._submission.first_audio_sink),
        )
        self._stages.talker.add([submission])
        state = self._stages.talker.requests[submission.key]
        self._utterance = _Utterance(talker_input, state, self._stopwatch.elapsed_ms(), attempt)
        self._num_utterances += 1
        if first.pause_s and not attempt.number:
            pause, pause_s = silence(submission.request, first.pause_s)
            self._spoken_s += pause_s
            self._deliver(pause)
        return self._utterance

    def _feed(self, utterance: _Utterance) -> None:
        """Give the utterance all the payloads that belong to it, as one update."""
        text = ""
        token_ids = []
        while self._payloads and not utterance.has_all_text:
            payload = self._payloads.popleft()
            utterance.payloads.append(payload)
            text += payload.text
            token_ids += payload.token_ids
            utterance.has_all_text = payload.last
        self._payloads_size -= len(text) + len(token_ids)
        if utterance.finished:  # a talker may stop before its text does
            if any(map(str.isalnum, text)) or token_ids:
                self._warn([STOPPED_EARLY])
            return
        last = utterance.has_all_text
        try:
            update = utterance.input(Request(text=text or None, token_ids=token_ids or None), last=last)
        except SilentTextError as error:
            self._stages.talker.finish(utterance.state.key, Stop("stop"))
            self._warn([not_spoken(error)])
        else:
            self._stages.talker.update(utterance.state.key, update, last=last)

    def _warn(self, warnings: list[str]) -> None:
        if not self._warnings.issuperset(warnings):
            self._deliver(Result(id=self.id, warnings=warnings))

    def _deliver_text(self, chunk: Result) -> None:
        tensors = {name: x for name, x in chunk.tensors.items() if name != RELAYED}
        if chunk.token_ids and not self._talker_request:
            self._stopwatch.note_output()
        if chunk.token_ids or chunk.text or chunk.tool_calls or chunk.prompt_logprobs or chunk.warnings or tensors:
            # How and when the turn ends is the relay's to say, once the answer has been spoken.
            ending: dict[str, Any] = dict.fromkeys(_ENDING_FIELDS)
            self._deliver(attrs.evolve(chunk, tensors=tensors, **ending))

    def _deliver_speech(self, chunk: Result) -> None:
        if self._voice_keeper:
            chunk = self._voice_keeper.take(chunk)
        tensors = {name if name in TALKER_EXPORTS else f"talker.{name}": x for name, x in chunk.tensors.items()}
        if self._utterance and chunk.first_output_ms is not None:
            self._stopwatch.note_output(self._utterance.opened_ms + chunk.first_output_ms)
        segments = None
        if chunk.segments:
            [own] = chunk.segments
            start_s = self._spoken_s
            self._spoken_s += own["end_s"]
            segments = [TimedSegment(text=own["text"] or self._answer, start_s=start_s, end_s=self._spoken_s)]
        if tensors or segments or chunk.warnings or (chunk.audio is not None and len(chunk.audio)):
            speech = Result(id=self.id, audio=chunk.audio, tensors=tensors, segments=segments, warnings=chunk.warnings)
            self._deliver(speech)

    def _deliver(self, chunk: Result) -> None:
        """Every chunk has both text and audio, even if one of them is empty."""
        processor = self._stages.input_processor
        sampling = self._thinker.request.sampling
        speech = processor.speaker.model.speech
        asked_rate = self._talker_request.fields.sample_rate if self._talker_request else None
        warnings = [warning for warning in chunk.warnings if warning not in self._warnings]
        self._warnings.update(warnings)
        chunk = attrs.evolve(
            chunk,
            index=self._submission.index,
            seed=sampling.seed,
            text=chunk.text or ("" if processor.model.vocabulary else None),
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
