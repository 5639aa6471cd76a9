"""The engine as its users see it."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Generator, Iterable
from typing import Self

from omnirun import machine
from omnirun.engine.channel import Channel
from omnirun.engine.driver import Driver
from omnirun.engine.live import LiveRequest, Started
from omnirun.engine.loop import FirstAudioSink, StepLoop
from omnirun.engine.opening import Opening
from omnirun.engine.tracker import Tracker
from omnirun.errors import RequestError
from omnirun.request.request import Request
from omnirun.request.result import Result

_MAX_HELD_BATCHES = 64  # of finished results that wait for an earlier request


class Engine:
    """Made by `omnirun.load`. It may be used from any threads and coroutines, whose requests share batches."""

    def __init__(self, loop: StepLoop) -> None:
        self._driver = Driver(loop)
        self._max_batch = loop.scheduler.config.max_batch

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """One result for each request, in order. A request that cannot run gets `finish_reason="error"`."""
        return sorted(self._run(requests, sys.maxsize, ordered=False), key=lambda result: result.index)

    def generate_iter(self, requests: Iterable[Request], *, ordered: bool = True) -> Generator[Result, None, None]:
        """Like `generate`, but takes requests only as the batch has room. Unless `ordered`, yields as they finish."""
        return self._run(requests, self._max_batch, ordered=ordered)

    def stream(self, request: Request) -> Generator[Result, None, None]:
        """Yield output as it comes. The last chunk has the `finish_reason`. Leaving early aborts the request."""
        channel = Channel()
        trackers = self._track([(0, request)], channel, streams=True)
        try:
            self._start(trackers)
            self._driver.wake()
            while not (chunk := channel.get()).finish_reason:
                yield chunk
            yield chunk
        finally:
            self._abandon(trackers)

    async def agenerate(self, requests: Iterable[Request]) -> list[Result]:
        """Like `generate`. Cancelling it aborts its requests."""
        channel, numbered = Channel(), list(enumerate(_iterable(requests)))
        trackers = await asyncio.to_thread(self._track, numbered, channel, streams=False)
        try:
            self._start(trackers)
            self._driver.wake()
            return sorted([await channel.aget() for _ in numbered], key=lambda result: result.index)
        finally:
            self._abandon(trackers)

    async def astream(self, request: Request) -> AsyncGenerator[Result, None]:
        """Like `stream`."""
        channel = Channel()
        trackers = await asyncio.to_thread(self._track, [(0, request)], channel, streams=True)
        try:
            self._start(trackers)
            self._driver.wake()
            while not (chunk := await channel.aget()).finish_reason:
                yield chunk
            yield chunk
        finally:
            self._abandon(trackers)

    def open(self, request: Request | None = None) -> LiveRequest:
        """Start a request that takes more input as it runs. It needs no prompt yet."""
        loop, channel, request = self._driver.loop, Channel(), _checked(Request() if request is None else request)
        try:
            opening = Opening(loop.intake, request, _id_of(request, 0))
        except RequestError as error:
            channel.put(_refusal(request, 0, error))
            return LiveRequest(channel, None)
        tracker = Tracker(opening.placeholder, loop.runner.context.model, 0, channel.put, streams=True)
        tracker.opened, tracker.input_ended = True, False
        self._start([tracker])
        live = LiveRequest(channel, Started(self._driver, tracker, opening))
        live.feed(request)
        return live

    def abort(self, request_id: str) -> None:
        """End the requests that have this id, queued or running, with `finish_reason="abort"`."""
        self._driver.post(lambda loop: loop.abort(t for t in loop.trackers.values() if t.request.id == str(request_id)))
        self._driver.wake()

    def set_first_audio_sink(self, sink: FirstAudioSink | None) -> None:
        """`sink(id, samples, sample_rate)` is offered each request's first audio, in the thread that runs the steps.

        If it returns True, those samples are left out of the request's own output. If it raises, the request fails.
        """
        self._driver.loop.first_audio_sink = sink

    def close(self) -> None:
        """Abort what is running, and let go of the model."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, requests: Iterable[Request], window: int, *, ordered: bool) -> Generator[Result, None, None]:
        source, channel = enumerate(_iterable(requests)), Channel()
        running: dict[int, list[Tracker]] = {}  # no tracker for a request that was refused
        finished: dict[int, Result] = {}
        yielded = 0
        try:
            while True:
                new = []
                while len(running) < window and len(finished) < _MAX_HELD_BATCHES * window:
                    if (item := next(source, None)) is None:
                        break
                    running[item[0]] = self._track([item], channel, streams=False)
                    new += running[item[0]]
                self._start(new)
                if not running:
                    return
                result = self._driver.wait(channel)
                del running[result.index]
                finished[result.index if ordered else yielded] = result
                while yielded in finished:
                    yield finished.pop(yielded)
                    yielded += 1
        finally:
            self._abandon([tracker for trackers in running.values() for tracker in trackers])
            machine.release_worker_threads()

    def _track(self, numbered: list[tuple[int, Request]], channel: Channel, *, streams: bool) -> list[Tracker]:
        """A tracker for each request that can run. The others' errors go into the channel."""
        loop, trackers = self._driver.loop, []
        for index, request in numbered:
            try:
                prepared = loop.intake.prepare(_checked(request), _id_of(request, index))
                trackers.append(Tracker(prepared, loop.runner.context.model, index, channel.put, streams=streams))
            except RequestError as error:
                channel.put(_refusal(request, index, error))
        return trackers

    def _start(self, trackers: list[Tracker]) -> None:
        """One command for all, so that no step sees only some of them."""
        if trackers:
            self._driver.submit(lambda loop: loop.add(trackers))

    def _abandon(self, trackers: list[Tracker]) -> None:
        if unfinished := [tracker for tracker in trackers if tracker.finish_reason is None]:
            self._driver.post(lambda loop: loop.abort(unfinished))


def _iterable(requests: Iterable[Request]) -> Iterable[Request]:
    if isinstance(requests, Request | str):
        raise TypeError("expected an iterable of omnirun.Request, such as [Request(text=...)]")
    return requests


def _checked(request: Request) -> Request:
    if not isinstance(request, Request):
        raise TypeError(f"expected an omnirun.Request, not {type(request).__name__}")
    return request


def _id_of(request: Request, index: int) -> str:
    return str(index if request.id is None else request.id)


def _refusal(request: Request, index: int, error: RequestError) -> Result:
    return Result(id=_id_of(request, index), index=index, finish_reason="error", error=str(error))
