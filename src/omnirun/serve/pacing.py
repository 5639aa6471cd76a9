"""Keeps one client from having the interpreter to itself, since the steps need the GIL between any two torch ops."""

import contextlib
import time
from collections.abc import Iterator

from omnirun.threads import side_work

MESSAGES_PER_S = 2000  # on one socket
_BURST = 100  # messages
_NOTICEABLE_S, _LONGEST_REST_S = 0.005, 0.2


class MessageRate:
    """A token bucket. Whoever is over the rate is read later, so nothing is lost."""

    def __init__(self) -> None:
        self._paid_until = 0.0

    def count(self, messages: int) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + messages / MESSAGES_PER_S

    def delay_s(self) -> float:
        """How long to wait before reading more."""
        return max(self._paid_until - time.monotonic() - _BURST / MESSAGES_PER_S, 0)


@contextlib.contextmanager
def then_resting() -> Iterator[None]:
    """For a worker thread. After a noticeable piece of work, it leaves twice that time to the other threads."""
    started = time.thread_time()
    with side_work():
        yield
    spent = time.thread_time() - started
    if spent > _NOTICEABLE_S:
        time.sleep(min(2 * spent, _LONGEST_REST_S))
