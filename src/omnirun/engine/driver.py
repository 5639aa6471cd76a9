"""Decides which thread runs the steps.

A caller that only waits for whole results runs them itself, where a profiler or a debugger sees them. Streams and
coroutines get a background thread, which lives as long as there is work.
"""

import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from omnirun.engine.handle import Handle
from omnirun.engine.step.protocols import ABORT, Command, Loop
from omnirun.system import machine
from omnirun.system.threads import side_work

logger = logging.getLogger(__name__)

_drivers: "weakref.WeakSet[Driver]" = weakref.WeakSet()


class _WhenIdle:
    """A command that waits until the loop has no work, and holds back all that were posted after it."""

    def __init__(self, command: Command) -> None:
        self.outcome: Future[object] = Future()
        self._command = command

    def __call__(self) -> None:
        if self.outcome.set_running_or_notify_cancel():
            try:
                self.outcome.set_result(self._command())
            except BaseException as error:  # it is raised in the caller's thread
                self.outcome.set_exception(error)


class Driver:
    """Queues commands for a Loop, and has exactly one thread at a time run its steps."""

    def __init__(self, loop: Loop, *, forkable: bool = True) -> None:
        """`forkable` is False for a loop that has a GPU or other ranks, which a child process cannot inherit."""
        self._loop: Loop | None = loop
        self._posted: deque[Command] = deque()
        self._handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        self._step_lock = threading.Lock()  # held by the thread that runs the steps
        self._needs_thread = False  # someone relies on a background thread
        self._closing = False
        self._stepper: threading.Thread | None = None
        self._forkable = forkable
        self._preparing: list[None] = []  # an entry for each thread that is checking a request
        self._lost_in_fork: str | None = None  # why this process cannot use its copy of the engine
        _drivers.add(self)

    @property
    def closed(self) -> bool:
        return self._closing

    def check_open(self) -> None:
        """Raises if the engine is closed, or if this process cannot use it."""
        self.check_process()
        if self._closing:
            raise RuntimeError("this engine is closed. Make another with omnirun.load.")

    def open_loop(self, reference: weakref.ref[Loop]) -> Loop:
        """The loop, or a stage of it, which a `close` in another thread cannot take away. Raises as `check_open`."""
        loop = reference()
        self.check_open()
        assert loop, "the driver holds it until it is closed"
        return loop

    def check_process(self) -> None:
        """Raises in a forked child in which no result would ever come."""
        if self._lost_in_fork:
            raise RuntimeError(
                f"this process was forked from one whose engine {self._lost_in_fork}, so it cannot use that engine. "
                "Call omnirun.load in the child, or start processes with 'spawn'."
            )

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Surrounds the checking of a request, which takes locks that a forked child would never see released."""
        self.check_process()
        self._preparing.append(None)
        try:
            with side_work():
                yield
        finally:
            self._preparing.pop()

    def post(self, command: Command) -> None:
        """Have `command` run before the next step. It takes no lock, so it is safe in a finalizer."""
        if self._loop is not None:
            self._posted.append(command)

    def run_when_idle(self, command: Command) -> None:
        """Run `command` once the requests that were sent so far have no work left, and before any later one starts."""
        self.refuse_reentry()

        def unless_closed() -> None:
            self.check_open()
            command()

        waiting = _WhenIdle(unless_closed)
        try:
            self.post(waiting)
            self.check_open()
            self.run_until(waiting.outcome.done)
            waiting.outcome.result()
        finally:
            waiting.outcome.cancel()  # after Ctrl-C it must not happen later

    def refuse_reentry(self) -> None:
        """Raises in the thread that is running a step, which could never get an answer."""
        if self._stepper is threading.current_thread():
            raise RuntimeError("a sink or a part cannot wait for the engine that is calling it. Use another thread.")

    def track(self, handle: Handle) -> None:
        """Let `abort` and `close` find a request, for as long as someone holds its handle."""
        self._handles[id(handle)] = handle
        if self._closing:  # Another thread has closed the engine while this request was being checked.
            handle.finish(ABORT)

    def abort(self, request_id: str | None = None) -> None:
        """End the requests that have this id, or all of them."""
        for reference in self._handles.valuerefs():  # This is a copy, so other threads may add to the mapping.
            handle = reference()
            if handle and request_id in (None, handle.id):
                handle.finish(ABORT)

    def wake(self) -> None:
        """Have the steps run, without the calling thread, until no work is left."""
        if self._lost_in_fork:
            return
        self._needs_thread = True
        machine.release_worker_threads()
        if self._step_lock.acquire(blocking=False):
            threading.Thread(target=self._run_in_background, name="omnirun", daemon=True).start()

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Run steps in this thread until `is_done`. If another thread is running them, leave them to it."""
        if is_done():
            return
        if not self._step_lock.acquire(blocking=False):
            self.wake()
            return
        try:
            while not is_done() and self.step():
                pass
        finally:
            self._stop_stepping()

    def close(self) -> None:
        if self._lost_in_fork:
            return
        self.refuse_reentry()
        self._closing = True
        with self._step_lock:
            if self._loop is not None:
                self._loop.step([*self._commands(), self._loop.abort_all])
            self._loop = None
        self.abort()  # A narrator may have no request in the loop just now.

    def step(self) -> bool:
        """Run one step, if there is work. Returns whether there was. Only one thread at a time may call it."""
        if self._closing or self._loop is None or not (self._posted or self._loop.has_work):
            return False
        self._stepper = threading.current_thread()
        try:
            self._loop.step(self._commands())
        finally:
            self._stepper = None
        return True

    def _note_fork(self) -> None:
        """Runs in a forked child, which has none of the other threads. Only an engine that was idle survives that."""
        if self._loop is None:
            return
        if not self._forkable:
            self._lost_in_fork = "uses a GPU or pipeline ranks"
        elif self._step_lock.locked() or self._preparing or self._loop.has_grammar_threads:
            self._lost_in_fork = "was in the middle of a request"

    def _commands(self) -> Iterator[Command]:
        """Those that have been posted by now. Later ones wait a step, so that a busy sender cannot hold it up."""
        for _ in range(len(self._posted)):
            if isinstance(self._posted[0], _WhenIdle) and not self._closing and self._loop and self._loop.has_work:
                return
            yield self._posted.popleft()

    def _run_in_background(self) -> None:
        try:
            self._needs_thread = False
            while self.step():
                pass
        except BaseException:
            logger.exception("a step failed, and with it the requests that the engine held")
            self._needs_thread = bool(self._posted)
        finally:
            self._stop_stepping()

    def _stop_stepping(self) -> None:
        self._step_lock.release()
        if self._needs_thread:
            self.wake()


def _note_fork() -> None:
    for driver in list(_drivers):
        driver._note_fork()


# A child would wait forever for the GNU OpenMP workers of the thread that forked it, so they are let go first.
os.register_at_fork(before=machine.release_worker_threads, after_in_child=_note_fork)


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends takes the process down."""
    for driver in list(_drivers):
        if driver._step_lock.locked():
            driver.close()
