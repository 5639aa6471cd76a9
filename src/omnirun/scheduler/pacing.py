"""What the scheduler is told on behalf of listeners. Whoever tells it has the clock."""

import enum
from typing import NamedTuple


class Urgency(enum.IntEnum):
    """Orders the requests of one priority. Each may lose its slot to one above it, except that AHEAD keeps its own."""

    URGENT = enum.auto()  # a listener needs its audio soon
    AHEAD = enum.auto()  # it is being heard and has a slot, but its listener has plenty to play
    NORMAL = enum.auto()
    LATER = enum.auto()  # it will be heard after another request, which has not ended


class StepLimit(NamedTuple):
    """The largest step that a request may join. Both are at least 1, so that a step always has room for someone."""

    num_requests: int
    num_prefill_tokens: int
