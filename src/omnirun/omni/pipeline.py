"""Steps the two stages alternately, in one thread: two would fight for a CPU's cores, and a GPU has one queue."""

import time
from collections.abc import Iterable

from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.protocols import ABORT, Command, Stop, Submission
from omnirun.models.loading.places import WeightUpdate
from omnirun.omni.processor import ThinkerInputProcessor
from omnirun.omni.relay import Relay
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.compile.function import RunsAs, slowest
from omnirun.system import machine

# While the talker has work too, the thinker takes several steps in a row, so that its weights stay in the CPU's cache.
_MAX_BURST_STEPS = 8
_MAX_BURST_S = 0.05


class Pipeline:
    """The Loop of a thinker and a talker. It uses two StepLoops as any caller would, and a Relay for each request."""

    def __init__(self, thinker: StepLoop, talker: StepLoop, max_lead: int) -> None:
        """A thinker is held back while it is more than `max_lead` characters or tokens ahead of its talker."""
        self.input_processor = ThinkerInputProcessor(thinker.input_processor, talker.input_processor)
        self.max_batch = thinker.max_batch
        self.device = thinker.device
        self._thinker = thinker
        self._talker = talker  # It may have requests of its own too, such as those of the server's speech route.
        self._max_lead = max_lead
        self._relays: dict[int, Relay] = {}  # by the thinker's request key
        self._awake: dict[int, None] = {}  # an ordered set of the keys of the relays that may have something to do
        self._held: set[int] = set()  # the keys of the thinkers that are too far ahead
        self._owed_s = 0.0  # the time owed to the talker, which gets as much as the thinker if it can use it
        self._burst_steps = 0  # the steps that the thinker may still take before the talker's next one

    @property
    def has_work(self) -> bool:
        return self._thinker.has_work or self._talker.has_work

    @property
    def failure(self) -> str | None:
        return self._thinker.failure or self._talker.failure

    @property
    def has_grammar_threads(self) -> bool:
        return self._thinker.has_grammar_threads

    def describe_parts(self) -> dict[str, RunsAs]:
        """Both stages have a backbone and a sampler, and the slower way counts."""
        thinker = self._thinker.describe_parts()
        talker = self._talker.describe_parts()
        return thinker | {name: slowest({way, thinker.get(name, way)}) for name, way in talker.items()}

    def step(self, commands: Iterable[Command] = ()) -> None:
        try:
            with machine.own_modes(self._thinker.device):
                for command in commands:
                    command()
            self._step_one_stage()
            with machine.own_modes(self._talker.device):
                self._advance_relays()
        except BaseException as error:
            relays = self._relays
            self._relays = {}
            stop = self._thinker.fail_all(error)
            self._talker.fail_all(error)
            for relay in relays.values():
                relay.finish(stop)
            self._awake.clear()
            self._held.clear()
            raise

    def add(self, submission: Submission) -> None:
        relay = Relay(self.input_processor, self._thinker, self._talker, submission, wake=self._awake.setdefault)
        self._relays[submission.key] = relay
        # Only a step that gives output clears the talker's failure. This answer may have no speech, so run a probe.
        if self._talker.failure and not self._talker.has_work:
            processor = self._talker.input_processor
            probe = processor.prepare(processor.probe, "", quiet=True)
            self._talker.add(Submission(request=probe, deliver=lambda result: None))

    def update(self, key: int, request: PreparedRequest | None, *, last: bool) -> None:
        self._thinker.update(key, request, last=last)

    def finish(self, key: int, stop: Stop) -> None:
        if relay := self._relays.get(key):
            relay.finish(stop)

    def abort_all(self) -> None:
        for relay in self._relays.values():
            relay.finish(ABORT)
        self._talker.abort_all()

    def update_weights(self, update: WeightUpdate) -> None:
        self._thinker.update_weights(update)

    def _step_one_stage(self) -> None:
        started = time.perf_counter()
        if self._thinker.has_work and (self._burst_steps or not self._talker.has_work):
            self._thinker.step(held=self._held)
            # Time is owed only within a burst. Outside one, the talker had no work and so did not wait.
            owed_before = max(self._owed_s, 0) if self._burst_steps else 0
            self._owed_s = owed_before + time.perf_counter() - started
            self._burst_steps = max(self._burst_steps - 1, 0) if self._owed_s < _MAX_BURST_S else 0
        else:
            self._talker.step()
            self._owed_s -= time.perf_counter() - started
            self._burst_steps = _MAX_BURST_STEPS if self._owed_s <= 0 and self._talker.has_work else 0

    def _advance_relays(self) -> None:
        """A relay stays awake while its thinker is held or its text waits, since any talker step may change that."""
        for key in list(self._awake):
            relay = self._relays[key]
            relay.advance()
            if relay.finished:
                del self._relays[key]
            if not relay.finished and relay.lead > self._max_lead:
                self._held.add(key)
            else:
                self._held.discard(key)
                if relay.finished or not relay.has_waiting_text:
                    del self._awake[key]
