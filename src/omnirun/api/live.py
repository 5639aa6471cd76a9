"""A request whose input is still arriving."""

import contextlib
import threading
import weakref
from typing import NamedTuple, Self

from omnirun.api.call import Call
from omnirun.engine.handle import OpenHandle
from omnirun.engine.inputs.open_settings import OpenSettings
from omnirun.engine.step.protocols import ABORT, Stop
from omnirun.errors import RequestError
from omnirun.request.request import Request
from omnirun.request.result import Result


class _Accepted(NamedTuple):
    """An open request that the engine has accepted."""

    call: Call
    settings: OpenSettings
    handle: OpenHandle


class LiveRequest:
    """Made by `Engine.open`. Iterate over it, with `for` or `async for`, for its chunks.

    Only one thread may read the chunks, but `feed`, `end` and `abort` are safe in any. Dropping it, or leaving its
    `with` block, aborts it.
    """

    def __init__(self, call: Call, request: Request) -> None:
        opened = call.open(request)
        # Both of these become None with the last chunk, after which they would only keep the model alive.
        self._call: Call | None = call
        self._accepted = None if isinstance(opened, RequestError) else _Accepted(call, *opened)
        self._lock = threading.Lock()
        self._input_ended = False
        self._final_characters_read = 0
        self._finalizer = weakref.finalize(self, call.abandon)
        self.feed(request)

    def feed(self, more: str | Request) -> None:
        """More text, or a Request with more input and new settings. What cannot be applied fails the request.

        Settings stay in force for later pieces. `id`, `priority`, `steer`, the exports and the voice cannot change.
        """
        if not isinstance(more, str | Request):
            raise TypeError(f"expected a str or an omnirun.Request, not {type(more).__name__}")
        self._send(Request(text=more) if isinstance(more, str) else more, last=False)

    def end(self) -> None:
        """No more input will come."""
        self._send(Request(), last=True)

    def abort(self) -> None:
        """End the request now, with `finish_reason="abort"`."""
        if accepted := self._accepted:
            accepted.handle.finish(ABORT)
            accepted.call.driver.wake()

    @property
    def characters_read(self) -> int:
        """About how many of the characters fed so far a talker had read, when it made the last chunk taken."""
        accepted = self._accepted
        return accepted.handle.characters_read if accepted else self._final_characters_read

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if self._call is None:
            raise StopIteration
        return self._note(self._call.get(in_background=True))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if self._call is None:
            raise StopAsyncIteration
        return self._note(await self._call.aget())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def _note(self, chunk: Result) -> Result:
        if chunk.finish_reason:
            self._final_characters_read = self.characters_read
            self._call = None
            self._accepted = None
            self._finalizer.detach()
        return chunk

    def _send(self, more: Request, *, last: bool) -> None:
        accepted = self._accepted
        with accepted.call.driver.preparing() if accepted else contextlib.nullcontext(), self._lock:
            if self._input_ended and not last:
                raise RuntimeError("feed was called after end. Open another request.")
            ended_before = self._input_ended
            self._input_ended = last
            if ended_before or not accepted:
                return
            try:
                accepted.handle.feed(accepted.settings.apply(more), last=last)
            except RequestError as error:
                accepted.handle.finish(Stop.refusal(error))
        accepted.call.send(wake=True)
