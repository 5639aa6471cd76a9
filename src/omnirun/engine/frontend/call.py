"""The requests of one call to the engine, as its caller's thread sees them."""

import weakref
from collections import deque
from collections.abc import Generator, Iterable
from typing import Literal

from omnirun import machine
from omnirun.engine.frontend.channel import Channel
from omnirun.engine.frontend.driver import Driver
from omnirun.engine.frontend.narration import Narration, Progress
from omnirun.engine.inputs.processor import LongText, Plan
from omnirun.engine.step.loop import abort
from omnirun.engine.step.request_state import RequestState
from omnirun.errors import RequestError
from omnirun.request.request import Request
from omnirun.request.result import Result, join

# What the caller gets: a result for each request; the same, but a long text's by segment; or all as it comes.
Delivery = Literal["whole", "segments", "live"]
Narrations = weakref.WeakValueDictionary[int, Narration]

_MAX_HELD_BATCHES = 64  # of finished results that wait for an earlier request


class Call:
    def __init__(self, driver: Driver, narrations: Narrations, delivery: Delivery) -> None:
        """`narrations` are all the engine's."""
        self._driver, self._everyones, self._delivery = driver, narrations, delivery
        self._channel: Channel[tuple[Narration | None, Result]] = Channel()
        self._trackers: dict[int, RequestState] = {}  # by index, until their last result has come
        self._narrations: dict[Narration, list[Result]] = {}  # with the chunks that wait to be joined
        self._new: list[RequestState] = []
        self._ready: deque[Result] = deque()

    def add(self, index: int, request: Request, done: Progress | None = None) -> Plan | RequestError:
        """`done` is what an earlier run has read of a long text. A request that cannot run gets an error result."""
        loop, put, live = self._driver.loop, self._channel.put, self._delivery == "live"
        done = done or Progress()
        try:
            with self._driver.preparing():
                plan = loop.input_processor.plan(checked(request), id_of(request, index), rules=done.rules)
        except RequestError as error:
            self._ready.append(refusal(request, index, error))
            return error
        if isinstance(plan, LongText):
            batch = loop.max_batch
            narration = Narration(
                loop.input_processor, plan, index, lambda *x: put(x), max_batch=batch, live=live, done=done
            )
            self._narrations[narration] = []
            self._everyones[id(narration)] = narration
            self._advance(narration)
        else:
            self._trackers[index] = RequestState(
                plan, loop.input_processor.model, index, lambda x: put((None, x)), streams=live
            )
            self._new.append(self._trackers[index])
        return plan

    def get(self, *, in_background: bool = False) -> Result:
        """The next result or chunk. Unless `in_background`, this thread may run the steps."""
        self._start(wake=in_background)
        while not self._ready:
            self._route(*(self._channel.get() if in_background else self._driver.wait(self._channel)))
            self._start(wake=in_background)
        return self._ready.popleft()

    def poll(self) -> Result | None:
        """The next result or chunk, if it has come."""
        while not self._ready and not self._channel.empty:
            self._route(*self._channel.get())
        self._start(wake=True)
        return self._ready.popleft() if self._ready else None

    async def aget(self) -> Result:
        self._start(wake=True)
        while not self._ready:
            self._route(*await self._channel.aget())
            self._start(wake=True)
        return self._ready.popleft()

    def run(
        self, jobs: Iterable[tuple[Request, Progress]], window: int, *, ordered: bool
    ) -> Generator[Result, None, None]:
        """Keeps `window` requests going, and takes the next only when there is room."""
        source, running, yielded = enumerate(jobs), 0, 0
        finished: dict[int, Result] = {}
        try:
            while True:
                while running < window and len(finished) < _MAX_HELD_BATCHES * window:
                    if (job := next(source, None)) is None:
                        break
                    self.add(job[0], *job[1])
                    running += 1
                if not running:
                    return
                result = self.get()
                running -= bool(result.finish_reason)
                finished[result.index if ordered else yielded] = result
                while yielded in finished:
                    yield finished.pop(yielded)
                    yielded += 1
        finally:
            self.abandon()
            machine.release_worker_threads()

    def abandon(self) -> None:
        self._abort([*self._trackers.values(), *(x for narration in self._narrations for x in narration.trackers)])

    def _start(self, *, wake: bool) -> None:
        """One command for all, so that no step sees only some of them."""
        self._driver.check_process()
        new, self._new = self._new, []
        if new and self._driver.closed:  # a long text that was being read when the engine closed
            for tracker in new:
                tracker.finish_reason = "abort"
                tracker.emit()
        elif new:
            self._driver.submit(lambda loop: loop.add(new))
            if wake:
                self._driver.wake()

    def _route(self, narration: Narration | None, result: Result) -> None:
        if narration is None:
            self._ready.append(result)
            if result.finish_reason:
                del self._trackers[result.index]
        elif not narration.finished:
            narration.absorb(result)
            self._advance(narration)

    def _advance(self, narration: Narration) -> None:
        held = self._narrations[narration]
        held += narration.chunks()
        if not narration.finished:
            self._new += narration.due()
            held += narration.chunks()
        if narration.finished:
            del self._narrations[narration]
            unwanted = narration.trackers
            self._new = [tracker for tracker in self._new if tracker not in unwanted]
            self._abort(unwanted)
        if self._delivery != "whole":
            self._ready += held
            held.clear()
        elif narration.finished:
            self._ready.append(join(held))

    def _abort(self, trackers: list[RequestState]) -> None:
        if trackers:
            self._driver.post(lambda loop: abort(loop, trackers))


def checked(request: Request) -> Request:
    if not isinstance(request, Request):
        raise TypeError(f"expected an omnirun.Request, not {type(request).__name__}")
    return request


def id_of(request: Request, index: int) -> str:
    return str(index if request.id is None else request.id)


def refusal(request: Request, index: int, error: RequestError) -> Result:
    return Result(id=id_of(request, index), index=index, finish_reason="error", error=str(error))
