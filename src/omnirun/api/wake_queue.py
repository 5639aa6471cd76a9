"""Tells a call's reader, from any thread, which of its requests may have a chunk."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import Callable


class WakeQueue:
    """Request indices for one reader, which may be a coroutine. It has no limit, so a slow reader stalls no step."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._notify: Callable[[], object] = lambda: None

    @property
    def empty(self) -> bool:
        return self._queue.empty()

    def put(self, index: int) -> None:
        self._queue.put(index)
        with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
            self._notify()

    def get(self) -> int:
        return self._queue.get()

    async def aget(self) -> int:
        arrived = asyncio.Event()
        self._notify = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        while self.empty:
            await arrived.wait()
            arrived.clear()
        return self._queue.get_nowait()
