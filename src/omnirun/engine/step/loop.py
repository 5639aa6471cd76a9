"""One model's step: the scheduler plans it, the runner executes and samples, and each request gets its output."""

import time
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

import attrs

from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.step.drafts import Drafts
from omnirun.engine.step.grammar_masks import GrammarMasks
from omnirun.engine.step.pacer import Pacer
from omnirun.engine.step.protocols import ABORT, Command, Connector, Stop, Submission
from omnirun.engine.step.request_state import END_OF_INPUT, RequestState
from omnirun.errors import Failure, RequestError
from omnirun.models.loading.places import WeightUpdate
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.compile.function import RunsAs
from omnirun.runner.drafting.head import HeadCounts
from omnirun.runner.output import AsyncModelRunnerOutput
from omnirun.runner.runner import Runner
from omnirun.runner.sampling.logits import Constraints
from omnirun.runner.sections import Section
from omnirun.runner.user_code import blame
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.scheduler import Scheduler
from omnirun.scheduler.status import RequestStatus
from omnirun.system import machine
from omnirun.system.threads import ThreadGovernor


class _InFlight(NamedTuple):
    """A step that has been launched, and whose output the host has not read."""

    keys: list[int]
    output: AsyncModelRunnerOutput
    failures: dict[int, Failure]  # the connector's failures, by request key


class _Stopped(NamedTuple):
    """The requests whose turns ended with a step."""

    stops: dict[int, Stop]
    last_output: AsyncModelRunnerOutput | None = None  # the final audio and exports of those that are finishing


class StepLoop:
    """The Loop of one model, like vLLM's EngineCore. It owns the state of each of its requests."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        input_processor: InputProcessor,
        connector: Connector | None = None,
        clock: Callable[[], float] = time.perf_counter,
        *,
        adapts_drafts: bool = True,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.input_processor = input_processor
        self.requests: dict[int, RequestState] = {}  # by key, until they finish
        self.failure: str | None = None
        self.max_batch = scheduler.config.max_batch
        self.device = runner.context.device
        self._model = runner.context.model
        self._connector = connector
        drafter = runner.parts.drafter
        self._drafts = None
        if drafter:
            has_processors = bool(runner.parts.logits_processors)
            self._drafts = Drafts(drafter, runner.context, adaptive=adapts_drafts, has_processors=has_processors)
        overlap = self.device.type == "cuda" if scheduler.config.overlap is None else scheduler.config.overlap
        self._overlap = overlap and not self._drafts  # a drafter needs each step's tokens before the next is planned
        self._threads = ThreadGovernor()
        self._masks = GrammarMasks()
        self._pacer = None
        if speech := self._model.speech:
            samples_per_step = speech.codec.samples_per_frame / speech.layout.steps_per_frame
            self._pacer = Pacer(scheduler, speech.codec.sample_rate, samples_per_step, clock)
        self._in_flight: _InFlight | None = None

    @property
    def has_work(self) -> bool:
        return self._in_flight is not None or self.scheduler.has_work

    @property
    def has_grammar_threads(self) -> bool:
        return any(state.matcher for state in self.requests.values())

    def current_turn(self, key: int) -> PreparedRequest | None:
        """An unfinished request, with the prompt and the settings of its current turn."""
        state = self.requests.get(key)
        return state.request if state else None

    def has_queued_update(self, key: int) -> bool:
        state = self.requests.get(key)
        return state is not None and bool(state.updates)

    def num_unread_rows(self, key: int) -> int:
        """The rows of text that an open talker has been given, and could read without waiting, but has not."""
        state = self.requests.get(key)
        return state.num_unread_rows if state else 0

    def describe_parts(self) -> dict[str, RunsAs]:
        return self.runner.describe_parts()

    def counts(self) -> dict[str, int]:
        counts = attrs.asdict(self.scheduler.counts) | attrs.asdict(self.runner.parts.capture.counts)
        head_drafter = self.runner.head_drafter
        counts |= attrs.asdict(head_drafter.counts if head_drafter else HeadCounts())
        return counts | self._connector.counts() if self._connector else counts

    def add(self, submission: Submission) -> None:
        sequence = self.scheduler.add(submission.request, has_prompt=not submission.is_open)
        state = RequestState(submission, sequence, self._model)
        self.requests[submission.key] = state
        if self._pacer:
            self._pacer.add(state)

    def update(self, key: int, request: PreparedRequest | None, *, last: bool) -> None:
        """Updates take effect in order, each when the turn before it has ended, so their timing changes no output."""
        state = self.requests.get(key)
        if state is None:
            return
        if request and state.status is RequestStatus.WAITING_FOR_PROMPT:
            self.scheduler.start(request)
            state.begin_turn()
        elif request:
            state.queue_update(request)
        if last:
            state.updates.append(END_OF_INPUT)
        if state.status.is_paused:
            with machine.own_modes(self.device):  # It may flush the codec, and the caller may be another stage.
                self._next_turn(state)

    def finish(self, key: int, stop: Stop) -> None:
        if state := self.requests.get(key):
            self.scheduler.finish(key)
            state.deliver(stop)
            del self.requests[key]
            if self._pacer:
                self._pacer.watch(state)

    def abort_all(self) -> None:
        for key in list(self.requests):
            self.finish(key, ABORT)

    def update_weights(self, update: WeightUpdate) -> None:
        if self._connector:
            raise RuntimeError("an engine with a connector shares its KV cache with others, so its weights must stay.")
        if self.requests:
            raise RuntimeError("an open request is waiting for input, and would see two sets of weights. End it first.")
        self.scheduler.clear()
        self.runner.reset()
        try:
            update.write()
        finally:
            if update.has_widened:
                self.runner.compiler.note_new_formats()

    def step(self, commands: Iterable[Command] = (), held: Set[int] = frozenset()) -> None:
        """The running requests whose keys are `held` sit this step out. They still count as work."""
        try:
            with machine.own_modes(self.device), self._threads.limiting(), Section("step"):
                for command in commands:
                    command()
                self._step(held)
        except BaseException as error:
            self.fail_all(error)
            raise
        finally:
            self._masks.release_threads(self.requests.values())

    def fail_all(self, error: BaseException) -> Stop:
        """Half a step cannot be resumed. Failing its requests leaves an engine that works, after Ctrl-C too."""
        self.failure = type(error).__name__
        stop = Stop.error(Failure("engine", f"the step was cut short by {self.failure}. Submit the request again."))
        failed = self.requests
        self.requests = {}
        self._in_flight = None
        self.scheduler.clear()
        if self._pacer:
            self._pacer.clear()
        for state in failed.values():
            state.deliver(stop)
        self.runner.reset()
        return stop

    def _step(self, held: Set[int]) -> None:
        limits = self._pacer.begin_step() if self._pacer else None
        if self._in_flight and self.scheduler.may_preempt:  # a request must have all its tokens before it is preempted
            self._end_turns(self._read_output())
        with Section("scheduler"):
            plan = self.scheduler.schedule(self._masks.still_late(self.requests) | held, limits)
        if self._pacer:
            for new in plan.new_requests:
                self._pacer.watch(self.requests[new.request.key])
        if self._drafts:
            self._drafts.begin_step(plan)
        self._run(plan)
        if self._pacer:
            self._pacer.end_step(plan)

    def _run(self, plan: SchedulerOutput) -> None:
        """Run a plan, and read a step's output.

        With overlap, which is vLLM's async scheduling, that is the output of the step before, and this one stays in
        flight. Without, it is this step's, at the end of the call, and the earlier `_read_output` finds nothing.
        """
        failures = self._execute(plan)

        # With overlap, the host reads the step before while the device runs this step's forward.
        stopped = self._read_output()
        if not plan.num_scheduled_tokens:
            self._end_turns(stopped)
            self._masks.wait()
            return

        keys = [key for key in plan.num_scheduled_tokens if key not in stopped.stops]
        states = [self.requests[key] for key in keys]
        masks, late = self._masks.collect(states)
        for key in late:
            self.scheduler.rewind(key, plan)
        outputs = {state.key: state.turn_token_ids for state in states if state.request.sampling.bad_strings}
        output = self.runner.sample_tokens(Constraints(masks, outputs), late.union(stopped.stops))
        self._in_flight = _InFlight([key for key in keys if key not in late], output, failures)
        # With overlap, the host waits for the last audio of those that stopped while the device samples.
        self._end_turns(stopped)

        if not self._overlap or self._first_audio_is_ready(output):
            self._end_turns(self._read_output())

    def _execute(self, plan: SchedulerOutput) -> dict[int, Failure]:
        """Run the forward. Returns the connector's failures, by request key."""
        if self._connector is None:
            self.runner.execute_model(plan)
            return {}
        self.runner.execute_model(self._connector.before_forward(plan))
        return self._connector.after_forward(plan, self.scheduler.sequences)

    def _first_audio_is_ready(self, output: AsyncModelRunnerOutput) -> bool:
        """A request's first audio is delivered as soon as it has reached the host, even with overlap."""
        return any(not self.requests[key].num_samples for key in output.audio_keys) and output.ready

    def _read_output(self) -> _Stopped:
        """Give each request its share of the step in flight, if any. `_end_turns` must follow before the next plan."""
        step = self._in_flight
        if step is None:
            return _Stopped({})
        self._in_flight = None
        output = step.output.get_output()
        output.errors.update(step.failures)
        if self._drafts:
            self._drafts.end_step(output)
        self.failure = None
        stops = {}
        finishing = {}
        for key in step.keys:
            state = self.requests.get(key)
            if state is None:  # it was aborted while the step was in flight
                continue
            tokens, stop = state.update_from_output(output)
            self.scheduler.record(key, tokens)
            if self._drafts and tokens and not stop:
                stop = self._draft(self._drafts, state)
            if stop:
                stops[key] = stop
                if not stop.failure and self._ends_request(state, stop):
                    finishing[key] = state.num_output_tokens
            elif state.submission.streams and state.has_news:
                state.deliver()
        return _Stopped(stops, self.runner.flush(finishing, ending=True) if finishing else None)

    def _draft(self, drafts: Drafts, state: RequestState) -> Stop | None:
        """Offer the scheduler guesses for the request's next step. A drafter that raises fails that request alone."""
        try:
            guesses = drafts.propose(state.sequence)
        except BaseException as error:
            return Stop.error(blame("the drafter", error))
        self.scheduler.set_drafts(state.key, guesses)
        return None

    def _ends_request(self, state: RequestState, stop: Stop) -> bool:
        """An open request goes on after a turn, unless it has failed or is a talker that has drawn its stop token."""
        if stop.failure or not state.submission.is_open:
            return True
        return stop.reason == "stop" and self._model.speech is not None

    def _end_turns(self, stopped: _Stopped) -> None:
        """Finish the requests that have stopped. An open request that will go on is paused instead."""
        last_output = stopped.last_output.get_output() if stopped.last_output else None
        for key, stop in stopped.stops.items():
            state = self.requests[key]
            if self._ends_request(state, stop):
                if last_output:
                    # This adds its last audio, which may also be its first.
                    _, sink_error = state.update_from_output(last_output)
                    stop = sink_error or stop
                self.finish(key, stop)
            else:
                self.scheduler.pause(key)
                state.end_turn(stop.reason)
                self._next_turn(state)

    def _next_turn(self, state: RequestState) -> None:
        """Resume a paused request with its next update. If there is none, it gets its last audio, and waits or ends."""
        try:
            request = self._next_update(state)
        except RequestError as error:
            self.finish(state.key, Stop.refusal(error))
            return
        stop = None
        if request:
            self.scheduler.resume(request)
            state.begin_turn()
        else:
            ending = END_OF_INPUT in state.updates
            flushed = self.runner.flush({state.key: state.num_output_tokens}, ending=ending)
            _, stop = state.update_from_output(flushed.get_output())
            if ending and not stop:
                stop = Stop(state.last_turn_reason)
        if stop:
            self.finish(state.key, stop)
        elif state.submission.streams and state.has_news:
            state.deliver()

    def _next_update(self, state: RequestState) -> PreparedRequest | None:
        """Take updates from the queue, up to the first that gives the request something to do. Raises RequestError."""
        sequence = state.sequence
        while state.updates and isinstance(request := state.updates[0], PreparedRequest):
            state.updates.popleft()
            if request.prompt.continues:
                request = self.input_processor.splice(state.request, state.rows_before(request), request)
            if request.max_positions > sequence.num_kept:
                return request
        return None
