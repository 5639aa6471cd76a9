"""Keeps one client from monopolizing the GIL, which the engine's steps need between any two torch ops."""

import contextlib
import time
from collections.abc import Iterator

from omnirun.system.threads import side_work

MESSAGES_PER_S = 2000  # on one socket
_BURST = 100  # messages
_REST_THRESHOLD_S = 0.005  # work that takes less CPU time than this needs no rest after it
_LONGEST_REST_S = 0.2


class MessageRate:
    """A token bucket for one socket's messages. A client that is over the rate is read later, so nothing is lost."""

    def __init__(self) -> None:
        self._paid_until = 0.0  # when the messages counted so far would end, had they come at exactly the rate

    def count(self, messages: int) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + messages / MESSAGES_PER_S

    def delay_s(self) -> float:
        """How long to wait before reading more. A whole burst is paid for at once, since each waking delays a step."""
        owed_s = self._paid_until - time.monotonic()
        return owed_s if owed_s > _BURST / MESSAGES_PER_S else 0


@contextlib.contextmanager
def then_resting() -> Iterator[None]:
    """Wraps work in a worker thread. After long work, sleeps for twice its CPU time so that other threads can run."""
    started = time.thread_time()
    with side_work():
        yield
    spent = time.thread_time() - started
    if spent > _REST_THRESHOLD_S:
        time.sleep(min(2 * spent, _LONGEST_REST_S))
