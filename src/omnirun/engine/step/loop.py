"""Schedule, execute, sample, deliver."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import attrs

from omnirun import machine
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.step.grammar_masks import GrammarMasks
from omnirun.engine.step.request_state import RequestState
from omnirun.errors import RequestError
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import FinishReason, Samples
from omnirun.runner.output import AsyncModelRunnerOutput, ModelRunnerOutput
from omnirun.runner.runner import Runner
from omnirun.runner.user_code import blame
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.scheduler import Scheduler
from omnirun.threads import ThreadGovernor

Command = Callable[["Loop"], object]
FirstAudioSink = Callable[[str, Samples, int], bool]


class Loop(Protocol):
    """What an engine drives. It is not thread-safe: other threads reach it through the commands that `step` takes."""

    max_batch: int
    trackers: dict[int, RequestState]

    @property
    def input_processor(self) -> InputProcessor: ...

    @property
    def has_work(self) -> bool: ...

    @property
    def failure(self) -> str | None:
        """What broke a step, until a later one has given output."""

    def step(self, commands: Iterable[Command] = ()) -> None: ...

    def add(self, trackers: Iterable[RequestState]) -> None: ...

    def update(self, tracker: RequestState, request: PreparedRequest | None, *, last: bool) -> None: ...

    def finish(self, tracker: RequestState, reason: FinishReason, error: str | None = None) -> None: ...

    def set_first_audio_sink(self, sink: FirstAudioSink | None) -> None: ...


def abort(loop: Loop, trackers: Iterable[RequestState]) -> None:
    for tracker in list(trackers):
        loop.finish(tracker, "abort")


class _Endings(NamedTuple):
    """The segments that ended with a step, and the last output of those that end their requests."""

    reasons: dict[int, FinishReason]
    tails: AsyncModelRunnerOutput | None = None


class StepLoop:
    """The Loop of one model."""

    def __init__(self, scheduler: Scheduler, runner: Runner, intake: InputProcessor) -> None:
        self.scheduler, self.runner, self.input_processor = scheduler, runner, intake
        self.trackers: dict[int, RequestState] = {}
        self.failure: str | None = None
        self.max_batch = scheduler.config.max_batch
        self._first_audio_sink: FirstAudioSink | None = None
        drafter, overlap = runner.parts.drafter, scheduler.config.overlap
        self._drafter = drafter if drafter and drafter.max_tokens else None
        self.device = runner.context.device
        self._overlap = (self.device.type == "cuda" if overlap is None else overlap) and not self._drafter
        self._threads = ThreadGovernor()
        self._masks = GrammarMasks(scheduler)
        self._unread: tuple[list[int], AsyncModelRunnerOutput] | None = None

    @property
    def has_work(self) -> bool:
        return self._unread is not None or self.scheduler.has_work

    def step(self, commands: Iterable[Command] = ()) -> None:
        try:
            with machine.own_modes(self.device), self._threads.limiting():
                for command in commands:
                    command(self)
                self._step()
        except BaseException as error:
            self.fail(error)
            raise

    def counts(self) -> dict[str, int]:
        return attrs.asdict(self.scheduler.counts) | attrs.asdict(self.runner.parts.capture.counts)

    def fail(self, error: BaseException) -> str:
        """Half a step cannot be resumed. Failing its requests leaves an engine that works, after Ctrl-C too."""
        self._unread, failed, self.trackers = None, self.trackers, {}
        self.failure = type(error).__name__
        message = f"the step was cut short by {self.failure}. Submit the request again."
        self.scheduler.clear()
        for tracker in failed.values():
            tracker.finish_reason, tracker.error = "error", message
            tracker.emit()
        self.runner.reset()
        return message

    def set_first_audio_sink(self, sink: FirstAudioSink | None) -> None:
        self._first_audio_sink = sink

    def add(self, trackers: Iterable[RequestState]) -> None:
        """A request whose input has not ended starts with its first update."""
        for tracker in trackers:
            self.trackers[tracker.key] = tracker
            if tracker.input_ended:
                self.scheduler.add(tracker.request)

    def update(self, tracker: RequestState, request: PreparedRequest | None, *, last: bool) -> None:
        """Updates take effect in order, each when the request has run out of work, so their timing changes nothing."""
        if tracker.finish_reason:
            return
        tracker.input_ended = last
        if request and tracker.key not in self.scheduler.sequences:
            tracker.begin_segment(request)
            self.scheduler.add(request)
        elif request:
            if tracker.updates and _only_extends(request, tracker.updates[-1]):
                tracker.updates.pop()
            tracker.updates.append(request)
        if tracker.segment_end:
            self._resume(tracker)

    def finish(self, tracker: RequestState, reason: FinishReason, error: str | None = None) -> None:
        if tracker.finish_reason is None:
            self.scheduler.finish(tracker.key)
            tracker.error = tracker.error or error
            tracker.finish_reason = "error" if tracker.error else reason
            tracker.emit()
            self.trackers.pop(tracker.key, None)

    def _step(self) -> None:
        if self._unread and self.scheduler.may_preempt:
            self._end(self._read())
        self._masks.recall()
        plan = self.scheduler.schedule()
        self._draft(plan)
        self._execute(plan)
        # With overlap, the device is busy with this step's backbone while the host reads the step before,
        # and with its sampling while the host waits for the last audio of the requests that ended there.
        ended = self._read()
        if not plan.num_scheduled_tokens:
            self._end(ended)
            self._masks.wait()
            return
        going = [key for key in plan.num_scheduled_tokens if key not in ended.reasons]
        masks, late = self._masks.collect([self.trackers[key] for key in going], plan)
        output = self.runner.sample_tokens(masks, [*ended.reasons, *late])
        self._unread = [key for key in going if key not in late], output
        self._end(ended)
        # First audio that has reached the host does not wait for the next step to be launched.
        if not self._overlap or (any(not self.trackers[key].samples for key in output.audio_keys) and output.ready):
            self._end(self._read())

    def _execute(self, plan: SchedulerOutput) -> None:
        self.runner.execute_model(plan)

    def _draft(self, plan: SchedulerOutput) -> None:
        if self._drafter is None:
            return
        vocab = range(self.runner.context.vocab_size)
        for key, start in zip(plan.cached_requests.keys, plan.cached_requests.num_computed_tokens, strict=True):
            sequence = self.scheduler.sequences[key]
            sampling, export = sequence.request.sampling, sequence.request.export
            # The host would learn too late that a stop string had cut a draft short to keep its rows out of an export.
            unsafe = sampling.grammar or (sampling.stop and export.by_position)
            # A pipeline takes the rows that come with the first token to end at the prompt's end.
            hearing = sequence.request.prompt.features and start < sequence.request.prompt.length
            if start == sequence.num_known - 1 and not (unsafe or hearing):
                try:
                    guesses = map(int, self._drafter(sequence.rows[: sequence.num_known, 0]))
                    usable = itertools.islice(guesses, self.scheduler.config.max_step_tokens)
                    drafts = list(itertools.takewhile(vocab.__contains__, usable))
                except BaseException as error:
                    self.trackers[key].error = blame("the drafter", error)
                else:
                    self.scheduler.add_drafts(key, drafts, plan)

    def _read(self) -> _Endings:
        """Deliver the unread step, if any. `_end` must follow, before the next plan."""
        if self._unread is None:
            return _Endings({})
        (keys, pending), self._unread = self._unread, None
        output, reasons, frames = pending.get_output(), {}, {}
        self.failure = None
        for tracker in [self.trackers[key] for key in keys if key in self.trackers]:  # the others were aborted
            tokens, reason = self._absorb(tracker, output)
            self.scheduler.record(tracker.key, tokens)
            if reason:
                reasons[tracker.key] = reason
                if reason != "error" and self._is_final(tracker, reason):
                    frames[tracker.key] = tracker.frames
            elif tracker.streams and tracker.has_news:
                tracker.emit()
        return _Endings(reasons, self.runner.drain(frames, ending=True) if frames else None)

    def _end(self, ended: _Endings) -> None:
        tails = ended.tails and ended.tails.get_output()
        for key, reason in ended.reasons.items():
            tracker = self.trackers[key]
            if reason == "error" or self._is_final(tracker, reason):
                if tails:
                    self._absorb(tracker, tails)
                self.finish(tracker, reason)
                continue
            self.scheduler.pause(key)
            tracker.end_segment(reason)
            if self.runner.streamer is None:
                tracker.emit()
            self._resume(tracker)

    def _is_final(self, tracker: RequestState, reason: FinishReason) -> bool:
        return not tracker.opened or (reason == "stop" and self.runner.streamer is not None)

    def _absorb(self, tracker: RequestState, output: ModelRunnerOutput) -> tuple[list[list[int]], FinishReason | None]:
        silent = not tracker.samples
        tokens, reason = tracker.absorb(output)
        if silent and tracker.samples and self._first_audio_sink and not tracker.skips_sink:
            tracker.offer_first_audio(self._first_audio_sink)
        return tokens, "error" if tracker.error else reason

    def _resume(self, tracker: RequestState) -> None:
        """Give a paused request its next update that leaves it something to do."""
        sequence = self.scheduler.sequences[tracker.key]
        while tracker.updates:
            request = tracker.updates.popleft()
            try:
                if request.prompt.continues:
                    request = self.input_processor.splice(tracker.request, sequence.rows[: sequence.num_kept], request)
            except RequestError as error:
                self.finish(tracker, "error", str(error))
                return
            if request.max_positions > sequence.num_kept:
                tracker.begin_segment(request)
                self.scheduler.update(request)
                break
        if tracker.segment_end:
            tail = self.runner.drain({tracker.key: tracker.frames}, ending=tracker.input_ended)
            self._absorb(tracker, tail.get_output())
        if tracker.segment_end and tracker.input_ended:
            self.finish(tracker, tracker.segment_end)
        elif tracker.error:
            self.finish(tracker, "error")
        elif tracker.has_news:
            tracker.emit()


def _only_extends(later: PreparedRequest, earlier: PreparedRequest) -> bool:
    """Whether a talker's update does all that the one before it would have done, and in the same way."""
    same = (later.sampling, later.salt) == (earlier.sampling, earlier.salt)
    return same and not later.prompt.continues and later.max_positions >= earlier.max_positions
