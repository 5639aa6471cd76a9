"""Gathers the grammars' masks for a step. A request whose mask is late sits steps out, so no other waits for it."""

import concurrent.futures

from omnirun.engine.step.request_state import RequestState
from omnirun.models.text.grammar import Matcher
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.scheduler import Scheduler

_PATIENCE_S = 0.005  # of one step, for all its masks. They have already had the time of its backbone


class GrammarMasks:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._late: dict[int, Matcher] = {}  # by request key

    def collect(self, trackers: list[RequestState], plan: SchedulerOutput) -> tuple[dict[int, bytes], set[int]]:
        """The masks by request key, and the keys that must not sample in this step."""
        matchers = {tracker.key: tracker.matcher for tracker in trackers if tracker.matcher}
        if not matchers:
            return {}, set()
        futures = {key: matcher.mask() for key, matcher in matchers.items()}
        done, _ = concurrent.futures.wait(futures.values(), _PATIENCE_S)
        masks = {key: future.result() for key, future in futures.items() if future in done}
        late = matchers.keys() - masks.keys()
        for key in late:
            self._late[key] = matchers[key]
            self._scheduler.defer(key, plan)
        return masks, late

    def recall(self) -> None:
        """Before a plan: let the requests whose masks have come go on."""
        for key, matcher in list(self._late.items()):
            if key not in self._scheduler.sequences:
                del self._late[key]
            elif matcher.mask().done():
                del self._late[key]
                self._scheduler.recall(key)

    def wait(self) -> None:
        """For a step with nothing to run, which would otherwise spin."""
        if self._late:
            futures = [matcher.mask() for matcher in self._late.values()]
            concurrent.futures.wait(futures, _PATIENCE_S, concurrent.futures.FIRST_COMPLETED)
