"""The engine as its users see it."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from typing import Self

from omnirun.engine.loop import StepLoop
from omnirun.engine.tracker import Tracker
from omnirun.errors import RequestError
from omnirun.request.request import Request
from omnirun.request.result import Result

_MAX_HELD_BATCHES = 64  # of finished results that wait for an earlier request


class Engine:
    """Made by `omnirun.load`. Whoever waits for output runs the steps, so calls from several threads share batches."""

    def __init__(self, loop: StepLoop) -> None:
        self._loop: StepLoop | None = loop
        self._max_batch = loop.scheduler.config.max_batch
        self._lock = threading.Lock()
        # A dropped iterator may be finalized in the middle of a step, so its requests wait here for the next one.
        self._abandoned: deque[Tracker] = deque()

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """One result for each request, in order. A request that cannot run gets `finish_reason="error"`."""
        return list(self.generate_iter(requests))

    def generate_iter(self, requests: Iterable[Request], *, ordered: bool = True) -> Generator[Result, None, None]:
        """Like `generate`, but takes requests only as the batch has room. Unless `ordered`, yields as they finish."""
        if isinstance(requests, Request | str):
            raise TypeError("expected an iterable of omnirun.Request, such as [Request(text=...)]")
        source = enumerate(requests)
        running: dict[int, Tracker] = {}
        finished: dict[int, Result] = {}
        yielded, exhausted = 0, False
        try:
            while running or finished or not exhausted:
                if finished and (not ordered or yielded in finished):
                    yield finished.pop(yielded if ordered else next(iter(finished)))
                    yielded += 1
                elif (
                    not exhausted
                    and len(running) < self._max_batch
                    and len(finished) < _MAX_HELD_BATCHES * self._max_batch
                ):
                    if (item := next(source, None)) is None:
                        exhausted = True
                    elif isinstance(outcome := self._submit(*item), Result):
                        finished[item[0]] = outcome
                    else:
                        running[item[0]] = outcome
                else:
                    with self._lock:
                        if not any(tracker.finish_reason for tracker in running.values()):
                            self._step()
                        for index in [index for index, tracker in running.items() if tracker.finish_reason]:
                            finished[index] = running.pop(index).take()
        finally:
            self._abandoned.extend(running.values())

    def stream(self, request: Request) -> Generator[Result, None, None]:
        """Yield output as it comes. The last chunk has the `finish_reason`. Leaving early aborts the request."""
        tracker = self._submit(0, request)
        if isinstance(tracker, Result):
            yield tracker
            return
        try:
            while True:
                with self._lock:
                    if not tracker.has_news:
                        self._step()
                        continue
                    chunk = tracker.take()
                yield chunk
                if chunk.finish_reason:
                    return
        finally:
            if tracker.finish_reason is None:
                self._abandoned.append(tracker)

    def close(self) -> None:
        """Abort what is running, and let go of the model."""
        with self._lock:
            if self._loop is not None:
                self._loop.abort_all()
            self._loop = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, index: int, request: Request) -> Tracker | Result:
        if not isinstance(request, Request):
            raise TypeError(f"expected an omnirun.Request, not {type(request).__name__}")
        request_id = str(index if request.id is None else request.id)
        try:
            with self._lock:
                return self._open_loop().submit(request, request_id, index)
        except RequestError as error:
            return Result(id=request_id, index=index, finish_reason="error", error=str(error))

    def _step(self) -> None:
        loop = self._open_loop()
        while self._abandoned:
            loop.finish(self._abandoned.popleft(), "abort")
        loop.step()

    def _open_loop(self) -> StepLoop:
        if self._loop is None:
            raise RuntimeError("this engine is closed. Make another with omnirun.load.")
        return self._loop
