"""The requests of one call to the engine, as its caller's thread sees them."""

import functools
import weakref
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING

import attrs

from omnirun.api import routing
from omnirun.api.outbox import Outbox
from omnirun.api.wake_queue import WakeQueue
from omnirun.engine.driver import Driver
from omnirun.engine.handle import Caller, Handle, OpenHandle
from omnirun.engine.inputs.open_settings import OpenSettings
from omnirun.engine.step.protocols import ABORT, FirstAudioSink, Loop, Stop
from omnirun.errors import RequestError
from omnirun.request.request import Request
from omnirun.request.result import Result, join
from omnirun.system import machine

if TYPE_CHECKING:
    from omnirun.narrator.takes import TakeStore

_MAX_WAITING_BATCHES = 64  # So many batches of finished results may wait for an earlier request.


@attrs.define
class _Running:
    """A request whose last chunk has not been read."""

    handle: Handle
    unjoined: list[Result] | None  # Its chunks so far, if the reader wants them as one result.


@attrs.define
class _Refused:
    """The Handle of a request that cannot run. Its one chunk says why."""

    id: str
    result: Result

    def take(self) -> Result:
        return self.result

    def finish(self, stop: Stop) -> None:
        pass


class Call:
    """Starts requests, and hands their results to one reader. Nothing runs until the reader first asks for one."""

    def __init__(self, driver: Driver, loop: weakref.ref[Loop], sink: FirstAudioSink, *, streams: bool) -> None:
        """If it `streams`, the reader gets each chunk as it comes, and otherwise one result for each request."""
        self.driver = driver
        self._loop = loop
        self._sink = sink
        self._streams = streams
        self._outbox = Outbox(driver, loop)
        self._awake = WakeQueue()  # A request's index is put here whenever it may have a chunk.
        self._running: dict[int, _Running] = {}  # by index

    def add(self, index: int, request: Request, takes: "TakeStore | None" = None) -> "routing.Prepared | RequestError":
        """Start a request. One that cannot run gets an error result.

        With a store of `takes`, a long text gives a result for each segment, so that its audio need not fit in memory.
        """
        request_id = _id_of(request, index)
        loop = self.driver.open_loop(self._loop)
        caller = self._new_caller(loop, index)
        try:
            with self.driver.preparing():
                prepared = routing.prepare(loop.input_processor, request, request_id, takes)
                handle = routing.start(caller, prepared)
        except RequestError as error:
            self._refuse(index, request_id, error)
            return error
        self._track(index, handle, joins=not self._streams and takes is None)
        return prepared

    def open(self, request: Request) -> tuple[OpenSettings, OpenHandle] | RequestError:
        """Start the call's only request, whose input will arrive in pieces. One that cannot run gets an error."""
        request_id = _id_of(request, 0)
        loop = self.driver.open_loop(self._loop)
        caller = self._new_caller(loop, 0)
        try:
            with self.driver.preparing():
                processor = loop.input_processor
                settings = OpenSettings(processor, request)
                handle = routing.start_open(caller, processor, settings, request_id)
        except RequestError as error:
            self._refuse(0, request_id, error)
            return error
        self._track(0, handle, joins=False)
        return settings, handle

    def get(self, *, in_background: bool = False) -> Result:
        """The next result or chunk. Unless `in_background`, this thread may run the steps."""
        self.send(wake=in_background)
        while True:
            if not in_background:
                self.driver.run_until(lambda: not self._awake.empty)
            if result := self._take(self._awake.get(), wake=in_background):
                return result

    def poll(self) -> Result | None:
        """The next result or chunk, if it has come."""
        self.send(wake=True)
        while not self._awake.empty:
            if result := self._take(self._awake.get(), wake=True):
                return result
        return None

    async def aget(self) -> Result:
        self.send(wake=True)
        while True:
            if result := self._take(await self._awake.aget(), wake=True):
                return result

    def run(
        self, requests: "Iterable[tuple[Request, TakeStore | None]]", window: int, *, ordered: bool
    ) -> Generator[Result, None, None]:
        """Run the requests, at most `window` at a time. Unless `ordered`, yield their results as they finish."""
        source = enumerate(requests)
        num_yielded = 0
        waiting: dict[int, Result] = {}  # results by their place in the output, until all before it are yielded
        try:
            while True:
                while len(self._running) < window and len(waiting) < _MAX_WAITING_BATCHES * window:
                    entry = next(source, None)
                    if entry is None:
                        break
                    index, (request, takes) = entry
                    self.add(index, request, takes)
                if not self._running:
                    return
                result = self.get()
                place = result.index if ordered else num_yielded
                waiting[place] = result
                while num_yielded in waiting:
                    yield waiting.pop(num_yielded)
                    num_yielded += 1
        finally:
            self.abandon()
            machine.release_worker_threads()

    def send(self, *, wake: bool) -> None:
        """Pass on to the loop what the requests have asked of it. With `wake`, a background thread runs its steps."""
        self.driver.check_process()
        if self._outbox.send() and wake:
            self.driver.wake()

    def abandon(self) -> None:
        """Abort whatever is still running. It takes no lock, so it is safe in a finalizer."""
        for running in list(self._running.values()):
            running.handle.finish(ABORT)

    def _new_caller(self, loop: Loop, index: int) -> Caller:
        self.driver.refuse_reentry()
        return Caller(
            inbox=self._outbox,
            wake=functools.partial(self._awake.put, index),
            max_batch=loop.max_batch,
            index=index,
            streams=self._streams,
            first_audio_sink=self._sink,
        )

    def _track(self, index: int, handle: Handle, *, joins: bool) -> None:
        self._running[index] = _Running(handle, [] if joins else None)
        self.driver.track(handle)

    def _refuse(self, index: int, request_id: str, error: RequestError) -> None:
        result = Stop.refusal(error).applied_to(Result(id=request_id, index=index))
        self._running[index] = _Running(_Refused(request_id, result), None)
        self._awake.put(index)

    def _take(self, index: int, *, wake: bool) -> Result | None:
        """What the reader gets of a request that has woken it, if anything."""
        running = self._running.get(index)
        if running is None:
            return None
        chunk = running.handle.take()
        self.send(wake=wake)  # The handle may have begun another attempt, or another segment.
        if chunk is None:
            return None
        if chunk.finish_reason:
            del self._running[index]
        if running.unjoined is None or (chunk.finish_reason and not running.unjoined):
            return chunk
        running.unjoined.append(chunk)
        return join(running.unjoined) if chunk.finish_reason else None


def _id_of(request: Request, index: int) -> str:
    if not isinstance(request, Request):
        raise TypeError(f"expected an omnirun.Request, not {type(request).__name__}")
    return str(index if request.id is None else request.id)
