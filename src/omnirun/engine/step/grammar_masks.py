"""Gathers the grammars' masks for a step. A request whose mask is late sits steps out, so no other waits for it."""

import concurrent.futures
import functools
from collections import deque
from collections.abc import Container, Iterable

from omnirun.engine.step.request_state import RequestState
from omnirun.models.text.grammar import Matcher, Worker

_ROUND_S = 0.002  # how long a step waits for its masks before it gives them more threads
_PATIENCE_S = 0.003  # how long it goes on waiting once every mask has a thread


class GrammarMasks:
    """Computes a step's masks in other threads while the step waits, and keeps track of those that are behind.

    On a GPU that is during the forward pass, and on a CPU after it. Beside it, each mask would stall all its threads.
    """

    def __init__(self) -> None:
        self._late: dict[int, Matcher] = {}  # by request key
        self._busy: list[Worker] = []  # when they were last looked at
        self._idle: list[Worker] = []

    def collect(self, states: Iterable[RequestState]) -> tuple[dict[int, bytes], set[int]]:
        """The masks by request key, and the keys that must not sample in this step."""
        matchers = {state.key: state.matcher for state in states if state.matcher}
        if not matchers:
            return {}, set()
        self._compute([x for key, x in matchers.items() if x.mask is None and key not in self._late])
        masks = {key: matcher.mask for key, matcher in matchers.items() if matcher.mask is not None}
        late = matchers.keys() - masks.keys()
        self._late.update({key: matchers[key] for key in late})
        return masks, late

    def still_late(self, unfinished: Container[int]) -> set[int]:
        """The keys whose masks have still not come, and which the next plan must leave out."""
        for worker in self._busy[::-1]:
            if worker.job.done():
                self._busy.remove(worker)
                worker.job.result()  # It raises what the job raised.
                if not worker.is_demoted:
                    self._idle.append(worker)
            else:
                worker.demote_if_slow()
        self._late = {key: x for key, x in self._late.items() if key in unfinished and x.mask is None}
        return set(self._late)

    def wait(self) -> None:
        """Wait briefly for a late mask. Without this, a loop that has nothing else to run would spin."""
        if self._late:
            futures = [worker.job for worker in self._busy]
            concurrent.futures.wait(futures, _PATIENCE_S, concurrent.futures.FIRST_COMPLETED)

    def release_threads(self, unfinished: Iterable[RequestState]) -> None:
        """Let the threads end once no request has a grammar. A forked child would wait for them in vain."""
        if (self._idle or self._busy) and not any(state.matcher for state in unfinished):
            self._idle.clear()
            self._busy.clear()

    def _compute(self, matchers: list[Matcher]) -> None:
        """Returns when all have their masks, or when each that has none is slow, and has a thread to itself.

        Most masks take less time than it takes to wake a thread, so one thread begins on them all. The threads double
        in each round that leaves some waiting, which both shares out long work and gets round a slow mask.
        """
        waiting = deque(matchers)
        futures: list[concurrent.futures.Future[object]] = []
        while waiting and len(futures) < len(matchers):
            for _ in range(min(len(waiting), max(len(futures), 1))):
                worker = self._idle.pop() if self._idle else Worker()
                worker.submit(functools.partial(_compute_masks, waiting))
                self._busy.append(worker)
                futures.append(worker.job)
            if not concurrent.futures.wait(futures, _ROUND_S).not_done:
                return
        concurrent.futures.wait(futures, _PATIENCE_S)


def _compute_masks(waiting: deque[Matcher]) -> None:
    """Several threads may share one queue."""
    while True:
        try:
            matcher = waiting.popleft()
        except IndexError:
            return
        matcher.compute_mask()
