"""The requests that wait for a slot."""

import heapq
from collections import OrderedDict

from omnirun.scheduler.sequence import Sequence


class WaitingQueue:
    """Knows which request is first in order, and which has waited longest. A long queue costs a step nothing."""

    def __init__(self) -> None:
        self._members: dict[int, Sequence] = {}
        self._heap: list[tuple[tuple[int, ...], Sequence]] = []  # stale entries are dropped from its top
        # The members to which the least share applies, beginning with the one that has waited longest.
        self._by_waiting_time: OrderedDict[int, Sequence] = OrderedDict()
        self._latest_arrival = -1  # among the requests that have been admitted

    @property
    def first(self) -> Sequence | None:
        while self._heap and self._is_stale(*self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][1] if self._heap else None

    @property
    def overtaken(self) -> Sequence | None:
        """The request that has waited longest, if one that arrived during its wait has been admitted before it."""
        longest = next(iter(self._by_waiting_time.values()), None)
        return longest if longest and longest.waits_since < self._latest_arrival else None

    def put(self, sequence: Sequence) -> None:
        """Add a request, or move one whose order has changed."""
        self._members[sequence.key] = sequence
        if sequence.has_least_share:
            self._by_waiting_time.setdefault(sequence.key, sequence)
        else:
            self._by_waiting_time.pop(sequence.key, None)
        heapq.heappush(self._heap, (sequence.order, sequence))
        if len(self._heap) > 4 * len(self._members):  # in a queue that never empties, stale entries never reach the top
            self._heap = sorted((member.order, member) for member in self._members.values())

    def remove(self, sequence: Sequence) -> None:
        del self._members[sequence.key]
        self._by_waiting_time.pop(sequence.key, None)
        if sequence.status.has_slot:
            self._latest_arrival = max(self._latest_arrival, sequence.arrival)

    def _is_stale(self, order: tuple[int, ...], sequence: Sequence) -> bool:
        return sequence.key not in self._members or order != sequence.order
