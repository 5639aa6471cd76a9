"""What the Pacer (engine/step/pacer.py) tells the scheduler, which has no clock, about real-time audio streams."""

import enum
from typing import NamedTuple


class Urgency(enum.IntEnum):
    """Orders the requests of one priority. Each may lose its slot to one above it, except that AHEAD keeps its own."""

    URGENT = enum.auto()  # a listener needs its audio soon
    AHEAD = enum.auto()  # it is being heard and has a slot, but its listener has plenty to play
    NORMAL = enum.auto()
    LATER = enum.auto()  # it will be heard after another request, which has not ended


class StepLimit(NamedTuple):
    """The largest step that a request may join. Both sizes are at least 1, so that someone always has room."""

    num_requests: int
    num_prefill_tokens: int
    is_tight: bool  # a listener could run dry if the request took a seat that it is owed
