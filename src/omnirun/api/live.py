"""A request whose input is still arriving."""

import contextlib
import threading
import weakref
from typing import Self

from omnirun.engine.channel import Channel
from omnirun.engine.started import Started
from omnirun.engine.step.protocols import ABORT, Stop
from omnirun.errors import Failure, RequestError
from omnirun.narrator.recital import Recital
from omnirun.request.request import Request
from omnirun.request.result import Result


class LiveRequest:
    """Made by `Engine.open`. Iterate over it, with `for` or `async for`, for its chunks.

    `feed`, `end` and `abort` are safe in any thread. Dropping it, or leaving its `with` block, aborts it.
    """

    def __init__(self, channel: Channel[Result], started: Started | Recital | None) -> None:
        """`started` is None for a request that was refused. Its channel then holds the error."""
        self._channel = channel
        self._started = started
        self._lock = threading.Lock()
        self._input_ended = False
        self._exhausted = False
        self._final_characters_read = 0
        self._finalizer = weakref.finalize(self, started.driver.post, started.abort) if started else None

    def feed(self, more: str | Request) -> None:
        """More text, or a Request with more input and new settings. What cannot be applied fails the request."""
        if not isinstance(more, str | Request):
            raise TypeError(f"expected a str or an omnirun.Request, not {type(more).__name__}")
        self._send(Request(text=more) if isinstance(more, str) else more, last=False)

    def end(self) -> None:
        """No more input will come."""
        self._send(Request(), last=True)

    def abort(self) -> None:
        if started := self._started:
            started.finish(ABORT)

    @property
    def characters_read(self) -> int:
        """About how many of the characters fed so far a talker had read, when it made the last chunk taken."""
        started = self._started
        return started.characters_read if started else self._final_characters_read

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if self._exhausted:
            raise StopIteration
        self._check_process()
        return self._note(self._channel.get())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if self._exhausted:
            raise StopAsyncIteration
        self._check_process()
        return self._note(await self._channel.aget())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def _check_process(self) -> None:
        if started := self._started:
            started.driver.check_process()

    def _note(self, chunk: Result) -> Result:
        if started := self._started:
            chunk = started.take(chunk)
        if chunk.finish_reason:
            self._final_characters_read = self.characters_read
            self._exhausted = True
            self._started = None  # it would keep the model alive
            if self._finalizer:
                self._finalizer.detach()
        return chunk

    def _send(self, more: Request, *, last: bool) -> None:
        started = self._started
        with started.driver.preparing() if started else contextlib.nullcontext(), self._lock:
            if self._input_ended and not last:
                raise RuntimeError("feed was called after end. Open another request.")
            ended_before = self._input_ended
            self._input_ended = last
            if ended_before or not started:
                return
            try:
                started.feed(more, last=last)
            except RequestError as error:
                started.finish(Stop.error(Failure("request", str(error))))
