"""Carries values from any thread to one consumer, which may be a coroutine."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """A queue without a limit, so that a slow reader never stalls a step."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._notify: Callable[[], object] = lambda: None

    @property
    def empty(self) -> bool:
        return self._queue.empty()

    def put(self, value: T) -> None:
        self._queue.put(value)
        with contextlib.suppress(RuntimeError):  # the consumer's event loop has closed
            self._notify()

    def get(self) -> T:
        return self._queue.get()

    async def aget(self) -> T:
        arrived = asyncio.Event()
        self._notify = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        while self.empty:
            await arrived.wait()
            arrived.clear()
        return self._queue.get_nowait()
