"""Schedule, execute, sample, deliver."""

import itertools
import time

from omnirun import machine
from omnirun.engine.intake import Intake
from omnirun.engine.tracker import Tracker
from omnirun.request.request import Request
from omnirun.request.result import FinishReason
from omnirun.runner.runner import Runner
from omnirun.scheduler.scheduler import Scheduler


class StepLoop:
    """Not thread-safe: `Engine` serializes its callers."""

    def __init__(self, scheduler: Scheduler, runner: Runner, intake: Intake) -> None:
        self.scheduler, self.runner, self._intake = scheduler, runner, intake
        self._keys = itertools.count()
        self._trackers: dict[int, Tracker] = {}

    def submit(self, request: Request, request_id: str, index: int) -> Tracker:
        """Raises RequestError."""
        submitted = time.perf_counter()
        prepared = self._intake.prepare(request, next(self._keys))
        tracker = Tracker(prepared, self.runner.context.model, request_id, index, submitted)
        self._trackers[prepared.key] = tracker
        self.scheduler.add(prepared)
        return tracker

    def step(self) -> None:
        try:
            with machine.own_modes(self.runner.context.backend.device):
                self._step()
        except BaseException as error:
            # Half a step cannot be resumed. Failing its requests leaves an engine that works, after Ctrl-C too.
            self.runner.abandon_step([*self._trackers, *self.scheduler.clear()])
            for tracker in self._trackers.values():
                tracker.end("error", f"the step was cut short by {type(error).__name__}. Submit the request again.")
            self._trackers.clear()
            raise

    def finish(self, tracker: Tracker, reason: FinishReason) -> None:
        if tracker.finish_reason is None:
            self.scheduler.finish(tracker.request.key)
            tracker.end(reason)
            del self._trackers[tracker.request.key]

    def abort_all(self) -> None:
        for tracker in list(self._trackers.values()):
            self.finish(tracker, "abort")

    def _step(self) -> None:
        plan = self.scheduler.schedule()
        self.runner.execute_model(plan)
        if not plan.num_scheduled_tokens:
            return
        output = self.runner.sample_tokens().get_output()
        for key, fed in plan.num_scheduled_tokens.items():
            tracker = self._trackers[key]
            if reason := tracker.absorb(output, fed):
                tracker.absorb(self.runner.drain(key, tracker.frames).get_output())
                self.finish(tracker, reason)
