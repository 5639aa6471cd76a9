"""One request on its way through both stages."""

import time
from collections import deque
from collections.abc import Callable

import attrs
import numpy as np
from torch import Tensor

from omnirun.engine.frontend.narration import derived_seed
from omnirun.engine.inputs.streaming import StreamingInput
from omnirun.engine.pipeline.bridges import Bridge, Payload, StateBridge, TextBridge
from omnirun.engine.pipeline.processor import RELAYED, TALKER_EXPORTS, ThinkerInputProcessor
from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.request_state import RequestState
from omnirun.errors import RequestError
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.result import FinishReason, Result, join


@attrs.frozen
class Stages:
    input_processor: ThinkerInputProcessor
    thinker: StepLoop
    talker: StepLoop


@attrs.define
class _Utterance:
    opening: StreamingInput
    tracker: RequestState
    opened_ms: float
    has_all_text: bool = False


class Relay:
    """It takes the place of its thinker's reader. Both stages only leave their chunks here, for `advance`."""

    def __init__(self, stages: Stages, thinker: RequestState, wake: Callable[["Relay"], None]) -> None:
        self.thinker, self.finished = thinker, False
        self._stages, self._wake, self._settings = stages, wake, thinker.request.talker
        self._deliver, self._streams = thinker.deliver, thinker.streams
        thinker.deliver, thinker.streams = self._on_text, True
        self._written: deque[tuple[Result, PreparedRequest]] = deque()
        self._spoken: deque[Result] = deque()
        self._bridge: Bridge | None = None
        self._heard: dict[int, Tensor] = {}
        self._payloads: deque[Payload] = deque()
        self._waiting = 0  # their characters and tokens
        self._utterance: _Utterance | None = None
        self._utterances = 0
        self._ending: Result | None = None  # the end of an answer, which waits for the end of its speech
        self._capped = False
        self._held: list[Result] = []
        self._submitted = time.perf_counter()
        self._first_output_ms: float | None = None

    @property
    def has_payloads(self) -> bool:
        return bool(self._payloads)

    @property
    def lead(self) -> int:
        """The characters or tokens that the thinker has written, and the talker could read but has not."""
        waiting = self._waiting
        if self._utterance and not ((tracker := self._utterance.tracker).segment_end or tracker.finish_reason):
            prompt = (tracker.updates[-1] if tracker.updates else tracker.request).prompt
            waiting += max(len(prompt.rows) - prompt.length - tracker.frames, 0)
        return waiting

    def advance(self) -> None:
        try:
            while not self.finished and self._advance():
                pass
        except RequestError as error:
            self.stop("error", f"talker: {error}")

    def stop(self, reason: FinishReason, error: str | None = None) -> None:
        """Ends both stages. The caller keeps what they have made."""
        if self.finished:
            return
        self._stages.thinker.finish(self.thinker, "abort")
        if self._utterance:
            self._stages.talker.finish(self._utterance.tracker, "abort")
        for chunk, _ in self._written:
            self._put_text(chunk)
        for chunk in self._spoken:
            self._put_speech(chunk)
        self.finished = True
        self._put(Result(id="", finish_reason=reason, error=error, total_ms=self._elapsed_ms()))

    def _advance(self) -> bool:
        """Does one thing, and says whether there was one to do."""
        utterance = self._utterance
        if self._spoken:
            self._put_speech(chunk := self._spoken.popleft())
            self._capped |= chunk.finish_reason == "length"
            if chunk.finish_reason in ("error", "abort"):
                self.stop(chunk.finish_reason, chunk.error and f"talker: {chunk.error}")
        elif self._written and not self._ending:
            self._read(*self._written.popleft())
        elif utterance and utterance.has_all_text and utterance.tracker.finish_reason:
            self._utterance = None
        elif self._payloads and not (utterance and (utterance.has_all_text or self._is_supplied(utterance))):
            self._feed(utterance or self._open(self._payloads[0]))
        elif self._ending and not (utterance or self._payloads):
            ending, capped, self._ending = self._ending, self._capped, None
            if ending.finish_reason:
                self.stop("length" if capped else ending.finish_reason)
            else:
                self._capped = False
                self._put(Result(id="", segment_end="length" if capped else ending.segment_end))
        else:
            return False
        return True

    def _is_supplied(self, utterance: _Utterance) -> bool:
        """An update costs about as much whatever it holds, so text gathers here while one waits."""
        return bool(utterance.tracker.updates) and not utterance.tracker.finish_reason

    def _read(self, chunk: Result, request: PreparedRequest) -> None:
        self._put_text(chunk)
        if chunk.finish_reason in ("error", "abort"):
            self.stop(chunk.finish_reason, chunk.error)
            return
        last = bool(chunk.finish_reason or chunk.segment_end)
        if self._settings:
            self._bridge = self._bridge or self._new_bridge(request, self._settings)
            self._payloads += (payloads := self._bridge(chunk, last=last))
            self._waiting += sum(len(payload.text) + len(payload.token_ids) for payload in payloads)
        if last:
            self._ending, self._bridge = chunk, None

    def _new_bridge(self, request: PreparedRequest, settings: Request) -> Bridge:
        intake = self._stages.input_processor
        if intake.link:
            return StateBridge(intake.link, request, self._heard)
        taken = intake.speaker.model.prompter(attrs.evolve(intake.speaker.complete(settings), token_ids=[0])).length
        return TextBridge(intake, request, settings, taken)

    def _open(self, first: Payload) -> _Utterance:
        intake, settings = self._stages.input_processor, self._settings or Request()
        seeded = attrs.evolve(settings, seed=derived_seed(settings.seed or 0, self._utterances, 0))
        feed = intake.link.open(first.conversation) if intake.link and first.conversation else None
        opening = StreamingInput(intake.speaker, seeded, self.thinker.request.id, feed)
        tracker = opening.track(self._on_speech)
        tracker.skips_sink, tracker.streams = self._utterances > 0, self._streams
        self._utterance, self._utterances = _Utterance(opening, tracker, self._elapsed_ms()), self._utterances + 1
        self._stages.talker.add([tracker])
        return self._utterance

    def _feed(self, utterance: _Utterance) -> None:
        text, token_ids = "", []
        while self._payloads and not utterance.has_all_text:
            payload = self._payloads.popleft()
            text, utterance.has_all_text = text + payload.text, payload.last
            token_ids += payload.token_ids
        self._waiting -= len(text) + len(token_ids)
        if not utterance.tracker.finish_reason:  # a talker may stop before its text does
            piece, last = Request(text=text or None, token_ids=token_ids or None), utterance.has_all_text
            self._stages.talker.update(utterance.tracker, utterance.opening(piece, last=last), last=last)

    def _on_text(self, chunk: Result) -> None:
        self._written.append((chunk, self.thinker.request))
        self._wake(self)

    def _on_speech(self, chunk: Result) -> None:
        self._spoken.append(chunk)
        self._wake(self)

    def _put_text(self, chunk: Result) -> None:
        tensors = {name: x for name, x in chunk.tensors.items() if name != RELAYED}
        if chunk.token_ids or chunk.text or tensors:
            self._put(
                Result(id="", text=chunk.text, token_ids=chunk.token_ids, logprobs=chunk.logprobs, tensors=tensors)
            )

    def _put_speech(self, chunk: Result) -> None:
        tensors = {name if name in TALKER_EXPORTS else f"talker.{name}": x for name, x in chunk.tensors.items()}
        if self._first_output_ms is None and self._utterance and chunk.first_output_ms is not None:
            self._first_output_ms = self._utterance.opened_ms + chunk.first_output_ms
        if tensors or (chunk.audio is not None and len(chunk.audio)):
            self._put(Result(id="", audio=chunk.audio, tensors=tensors))

    def _put(self, chunk: Result) -> None:
        request, intake = self.thinker.request, self._stages.input_processor
        audio, speech = np.empty(0, np.float32) if chunk.audio is None else chunk.audio, intake.speaker.model.speech
        if self._first_output_ms is None and chunk.token_ids and not self._settings:
            self._first_output_ms = self._elapsed_ms()
        chunk = attrs.evolve(
            chunk,
            id=request.id,
            index=self.thinker.index,
            seed=request.sampling.seed,
            text=chunk.text or ("" if intake.model.vocabulary else None),
            logprobs=chunk.logprobs or (None if request.sampling.logprobs is None else []),
            audio=audio,
            sample_rate=speech.codec.sample_rate if speech else None,
            first_output_ms=self._first_output_ms,
        )
        if self._streams:
            self._deliver(chunk)
            return
        self._held.append(chunk)
        if self.finished:
            self._deliver(join(self._held))

    def _elapsed_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self._submitted)
