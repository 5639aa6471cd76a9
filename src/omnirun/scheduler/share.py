"""The least share of the steps, which no priority and no listener can take from a request.

A *seat* is one request's place in one step. While requests are being passed over, one seat in eight is theirs.
"""

from collections.abc import Collection, Set

from omnirun.scheduler.queue import WaitingQueue
from omnirun.scheduler.sequence import Sequence

_PRICE = 7  # so many seats of other requests earn one for those that are passed over
_MAX_DEFERRED = 4  # the owed seats that can be put off for a listener who has no time to spare


class LeastShare:
    """Counts the seats that are owed to requests that have been passed over, and says whose they are."""

    def __init__(self, queue: WaitingQueue) -> None:
        self.guest: Sequence | None = None  # it got its slot by waiting, and is not preempted
        self._queue = queue
        self._credit = 0  # in seats of other requests
        self._queue_waits_since = 0  # the whole queue takes its seats as one request does

    @property
    def next_guest(self) -> Sequence | None:
        """The waiting request for which the next free slot and blocks are kept. There is one guest at a time."""
        return self._queue.overtaken if self._credit >= _PRICE and not self.guest else None

    def choose(self, passed_over: Collection[Sequence], step: int, *, defers: bool) -> list[Sequence]:
        """Those that are owed a seat in this step, which are those that have gone longest without one."""
        count = self._credit // _PRICE - (_MAX_DEFERRED if defers else 0)
        owed = sorted(passed_over, key=self._waits_since)[: max(count, 0)]
        if not all(sequence.status.has_slot for sequence in owed):
            self._queue_waits_since = step
        return owed

    def admit(self, sequence: Sequence) -> None:
        """Call it just before a waiting request gets a slot."""
        if sequence is self.next_guest:
            self.guest = sequence

    def settle(self, scheduled: Set[int], owed: list[Sequence], *, passed_over: bool, is_limited: bool) -> None:
        """Count a step's seats. Few are saved up in a step that `is_limited`, or they would come in a burst."""
        if not (passed_over or self._queue.overtaken):
            self._credit = min(self._credit, _PRICE - 1)
            return
        # While others wait only for a slot, the guest's seats are the share. Otherwise guests could crowd out the rest.
        takers = [self.guest] if self.guest and not passed_over else owed
        num_taken = sum(sequence.key in scheduled for sequence in takers)
        self._credit = max(self._credit - num_taken * _PRICE, 0)
        if is_limited:
            self._credit = min(self._credit, (_MAX_DEFERRED + 1) * _PRICE)
        self._credit += len(scheduled) - num_taken

    def _waits_since(self, sequence: Sequence) -> int:
        return sequence.waits_since if sequence.status.has_slot else self._queue_waits_since
