"""The states that a request goes through, and the events that move it between them."""

import enum


class RequestStatus(enum.Enum):
    """Where a request is. Only the scheduler changes it, and only through `after`."""

    WAITING_FOR_PROMPT = enum.auto()  # an open request that has had no input yet
    WAITING = enum.auto()  # in the queue, either new or preempted
    RUNNING = enum.auto()
    PAUSED = enum.auto()  # an open request that has used up its input; it keeps its slot until another needs it
    PAUSED_PREEMPTED = enum.auto()  # the same, after it has lost its slot
    FINISHED = enum.auto()

    @property
    def has_slot(self) -> bool:
        return self in (RequestStatus.RUNNING, RequestStatus.PAUSED)

    @property
    def is_paused(self) -> bool:
        return self in (RequestStatus.PAUSED, RequestStatus.PAUSED_PREEMPTED)

    def after(self, event: "Event") -> "RequestStatus":
        if self not in _TRANSITIONS[event]:
            raise RuntimeError(f"a request that is {self.name} cannot {event.name}")
        return _TRANSITIONS[event][self]


class Event(enum.Enum):
    """What can happen to a request."""

    START = enum.auto()  # its prompt has come
    ADMIT = enum.auto()  # it gets a slot and blocks
    PREEMPT = enum.auto()  # it loses them
    PAUSE = enum.auto()  # it has finished a turn
    RESUME = enum.auto()  # more input has come
    FINISH = enum.auto()


_TRANSITIONS: dict[Event, dict[RequestStatus, RequestStatus]] = {
    Event.START: {RequestStatus.WAITING_FOR_PROMPT: RequestStatus.WAITING},
    Event.ADMIT: {RequestStatus.WAITING: RequestStatus.RUNNING},
    Event.PREEMPT: {RequestStatus.RUNNING: RequestStatus.WAITING, RequestStatus.PAUSED: RequestStatus.PAUSED_PREEMPTED},
    Event.PAUSE: {RequestStatus.RUNNING: RequestStatus.PAUSED},
    Event.RESUME: {RequestStatus.PAUSED: RequestStatus.RUNNING, RequestStatus.PAUSED_PREEMPTED: RequestStatus.WAITING},
    Event.FINISH: {status: RequestStatus.FINISHED for status in RequestStatus if status is not RequestStatus.FINISHED},
}
