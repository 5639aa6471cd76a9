"""Steps the two stages in turns, in one thread: two would fight for a CPU's cores, and a GPU has one queue."""

import time
from collections.abc import Iterable

from omnirun import machine
from omnirun.engine.pipeline.relay import Relay, Stages
from omnirun.engine.step.loop import Command, FirstAudioSink
from omnirun.engine.step.request_state import RequestState
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import PROBE
from omnirun.request.result import FinishReason

# While the talker is behind, the thinker takes several steps in a row, so that each one's weights stay in the cache.
_LONG_TURN_STEPS, _LONG_TURN_S = 8, 0.05


class Pipeline:
    """A Loop whose trackers are the thinker's."""

    def __init__(self, stages: Stages, max_lead: int) -> None:
        self.input_processor, self.max_batch = stages.input_processor, stages.thinker.max_batch
        self.trackers: dict[int, RequestState] = {}
        self._stages, self._thinker, self._talker, self._max_lead = stages, stages.thinker, stages.talker, max_lead
        self._relays: dict[int, Relay] = {}
        self._awake: dict[Relay, None] = {}
        self._owed_s = 0.0  # to the talker, which gets as much time as the thinker if it has a use for it
        self._thinker_steps = 0  # left in its turn

    @property
    def has_work(self) -> bool:
        return self._thinker.has_work or self._talker.has_work

    @property
    def failure(self) -> str | None:
        return self._thinker.failure or self._talker.failure

    def set_first_audio_sink(self, sink: FirstAudioSink | None) -> None:
        self._talker.set_first_audio_sink(sink)

    def step(self, commands: Iterable[Command] = ()) -> None:
        try:
            with machine.own_modes(self._thinker.device):
                for command in commands:
                    command(self)
            self._step_one()
            with machine.own_modes(self._talker.device):
                self._relay()
        except BaseException as error:
            relays, self._relays, self.trackers = self._relays, {}, {}
            message = self._thinker.fail(error)
            self._talker.fail(error)
            for relay in relays.values():
                relay.stop("error", message)
            self._awake.clear()
            raise

    def add(self, trackers: Iterable[RequestState]) -> None:
        for tracker in trackers:
            self.trackers[tracker.key] = tracker
            self._relays[tracker.key] = Relay(self._stages, tracker, self._awake.setdefault)
            self._thinker.add([tracker])
        if self._talker.failure and not self._talker.has_work:  # an answer without speech would never clear it
            intake = self._talker.input_processor
            probe = intake.prepare_merged(intake.merge(PROBE), "", quiet=True)
            tracker = RequestState(probe, intake.model, 0, lambda result: None, streams=False)
            tracker.skips_sink = True
            self._talker.add([tracker])

    def update(self, tracker: RequestState, request: PreparedRequest | None, *, last: bool) -> None:
        self._thinker.update(tracker, request, last=last)

    def finish(self, tracker: RequestState, reason: FinishReason, error: str | None = None) -> None:
        if relay := self._relays.get(tracker.key):
            relay.stop(reason, error)
            self._awake[relay] = None

    def _step_one(self) -> None:
        thinker, talker, started = self._thinker, self._talker, time.perf_counter()
        if thinker.has_work and (self._thinker_steps or not talker.has_work):
            thinker.step()
            self._owed_s = max(self._owed_s, 0) * bool(self._thinker_steps) + time.perf_counter() - started
            self._thinker_steps = max(self._thinker_steps - 1, 0) if self._owed_s < _LONG_TURN_S else 0
        else:
            talker.step()
            self._owed_s -= time.perf_counter() - started
            self._thinker_steps = _LONG_TURN_STEPS if self._owed_s <= 0 and talker.has_work else 0

    def _relay(self) -> None:
        for relay in list(self._awake):
            relay.advance()
            ahead = relay.lead > self._max_lead
            self._thinker.scheduler.hold(key := relay.thinker.key, ahead)
            if relay.finished:
                del self._relays[key], self.trackers[key]
            if relay.finished or not (ahead or relay.has_payloads):
                del self._awake[relay]
