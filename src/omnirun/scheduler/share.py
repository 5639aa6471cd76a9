"""The least share of the steps, which no priority and no listener can take from a request.

A *seat* is one request's place in one step. While requests are being passed over, one seat in eight is theirs.
"""

from collections.abc import Collection, Set

from omnirun.scheduler.queue import WaitingQueue
from omnirun.scheduler.sequence import Sequence

_SEATS_TO_EARN_ONE = 7  # After other requests have had this many seats, those that are passed over are owed one.
_MAX_DEFERRED = 4  # the owed seats that can be put off for a listener who has no time to spare


class LeastShare:
    """Counts the seats that are owed to requests that have been passed over, and says whose they are."""

    def __init__(self, queue: WaitingQueue) -> None:
        # The *guest* is the request that got its slot out of order, for having waited longest. It is never preempted.
        self.guest: Sequence | None = None
        self._queue = queue
        self._credit = 0  # the seats that other requests have had, less those that have been made up for
        self._queue_waits_since = 0  # the whole queue takes its seats as one request does

    @property
    def next_guest(self) -> Sequence | None:
        """The waiting request for which the next free slot and blocks are kept. There is one guest at a time."""
        return self._queue.overtaken if self._credit >= _SEATS_TO_EARN_ONE and not self.guest else None

    def choose(self, passed_over: Collection[Sequence], step: int, *, defers: bool) -> list[Sequence]:
        """The requests that get an owed seat in this step, which are those that have gone longest without one.

        With `defers`, the first few owed seats are kept for a later step.
        """
        count = self._credit // _SEATS_TO_EARN_ONE - (_MAX_DEFERRED if defers else 0)
        owed = sorted(passed_over, key=self._waits_since)[: max(count, 0)]
        if not all(sequence.status.has_slot for sequence in owed):
            self._queue_waits_since = step
        return owed

    def admit(self, sequence: Sequence) -> None:
        """Call it just before a waiting request gets a slot."""
        if sequence is self.next_guest:
            self.guest = sequence

    def count_seats(self, scheduled: Set[int], owed: list[Sequence], *, passed_over: bool, is_limited: bool) -> None:
        """Call it after each plan. Few seats are saved up while steps are limited, or they would come in a burst."""
        if not (passed_over or self._queue.overtaken):
            self._credit = min(self._credit, _SEATS_TO_EARN_ONE - 1)
            return
        # While others wait only for a slot, the guest's seats are the share. Otherwise guests could crowd out the rest.
        takers = [self.guest] if self.guest and not passed_over else owed
        num_taken = sum(sequence.key in scheduled for sequence in takers)
        self._credit = max(self._credit - num_taken * _SEATS_TO_EARN_ONE, 0)
        if is_limited:
            self._credit = min(self._credit, (_MAX_DEFERRED + 1) * _SEATS_TO_EARN_ONE)
        self._credit += len(scheduled) - num_taken

    def _waits_since(self, sequence: Sequence) -> int:
        return sequence.waits_since if sequence.status.has_slot else self._queue_waits_since
