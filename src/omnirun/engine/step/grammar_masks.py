"""Gathers the grammars' masks for a step. A request whose mask is late sits steps out, so no other waits for it."""

import concurrent.futures
from collections.abc import Container, Iterable

from omnirun.engine.step.request_state import RequestState
from omnirun.models.text.grammar import Matcher

_PATIENCE_S = 0.005  # how long one step waits for all its masks, which have already had the time of its forward


class GrammarMasks:
    """Each matcher computes its masks in a thread of its own. This keeps track of those that are behind."""

    def __init__(self) -> None:
        self._late: dict[int, Matcher] = {}  # by request key

    def collect(self, states: Iterable[RequestState]) -> tuple[dict[int, bytes], set[int]]:
        """The masks by request key, and the keys that must not sample in this step."""
        matchers = {state.key: state.matcher for state in states if state.matcher}
        if not matchers:
            return {}, set()
        futures = {key: matcher.mask() for key, matcher in matchers.items()}
        done, _ = concurrent.futures.wait(futures.values(), _PATIENCE_S)
        masks = {key: future.result() for key, future in futures.items() if future in done}
        late = matchers.keys() - masks.keys()
        self._late.update({key: matchers[key] for key in late})
        return masks, late

    def still_late(self, unfinished: Container[int]) -> set[int]:
        """The keys whose masks have still not come, and which the next plan must leave out."""
        self._late = {key: x for key, x in self._late.items() if key in unfinished and not x.mask().done()}
        return set(self._late)

    def wait(self) -> None:
        """Wait briefly for a late mask. Without this, a loop that has nothing else to run would spin."""
        if self._late:
            futures = [matcher.mask() for matcher in self._late.values()]
            concurrent.futures.wait(futures, _PATIENCE_S, concurrent.futures.FIRST_COMPLETED)
