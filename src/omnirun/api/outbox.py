"""The way into a loop from threads that do not run its steps."""

import weakref
from collections import deque
from collections.abc import Callable

from omnirun.engine.driver import Driver
from omnirun.engine.step.protocols import ABORT, Inbox, Loop, Stop, Submission
from omnirun.request.prepared import PreparedRequest
from omnirun.request.result import Result


class Outbox:
    """Stands in for a loop, and has the same `add`, `update` and `finish`, which are the Inbox protocol.

    It keeps those calls until `send`, so that requests that are made together start in the same step.
    It takes no lock, so it is safe in any thread and in a finalizer.
    """

    def __init__(self, driver: Driver, loop: weakref.ref[Loop]) -> None:
        self._driver = driver
        self._loop = loop
        self._unsent: deque[Callable[[Inbox], None]] = deque()
        self._has_news = False
        self._has_sent = False

    def add(self, submission: Submission) -> None:
        self._keep(lambda loop: loop.add(submission))

    def update(self, key: int, request: PreparedRequest | None, *, last: bool) -> None:
        self._keep(lambda loop: loop.update(key, request, last=last))

    def finish(self, key: int, stop: Stop) -> None:
        """This is passed on at once, since whoever ends a request may not be the one who reads it.

        Before the first `send` it waits too. It would start the other requests, and their reader may never come.
        """
        self._keep(lambda loop: loop.finish(key, stop))
        if self._has_sent:
            self._post()

    def send(self) -> bool:
        """Have the calls made before the loop's next step. Returns whether there were any since the last `send`."""
        if not self._has_news:
            return False
        self._has_news = False
        self._has_sent = True
        self._post()
        return True

    def _keep(self, call: Callable[[Inbox], None]) -> None:
        self._unsent.append(call)
        self._has_news = True

    def _post(self) -> None:
        self._driver.post(lambda: self._make_calls(self._loop() or _ClosedLoop()))
        if self._driver.closed:
            self._make_calls(_ClosedLoop())

    def _make_calls(self, loop: Inbox) -> None:
        """Later calls wait for their own `send`, so that a busy sender cannot hold up the step."""
        for _ in range(len(self._unsent)):
            try:
                call = self._unsent.popleft()
            except IndexError:  # The engine is closing, and another thread has made the rest.
                return
            call(loop)


class _ClosedLoop:
    """Stands for the loop of an engine that has closed. It aborts each new request, so that no reader waits."""

    def add(self, submission: Submission) -> None:
        submission.deliver(ABORT.applied_to(Result(id=submission.request.id, index=submission.index)))

    def update(self, key: int, request: PreparedRequest | None, *, last: bool) -> None:
        pass

    def finish(self, key: int, stop: Stop) -> None:
        pass
