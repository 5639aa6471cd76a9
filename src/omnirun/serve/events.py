"""Server-sent events."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from fastapi.responses import StreamingResponse

from omnirun.serve.errors import ApiError

UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def event_stream(events: AsyncIterator[Any], on_error: Callable[[ApiError], object]) -> StreamingResponse:
    """Streams `events`: a string is sent as it is, and anything else as JSON.

    If `events` raises an ApiError, `on_error` turns it into the last event.
    """

    def line(event: object) -> bytes:
        data = event.encode() if isinstance(event, str) else msgspec.json.encode(event)
        return b"data: %s\n\n" % data

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield line(event)
        except ApiError as error:
            yield line(on_error(error))

    return StreamingResponse(lines(), headers=UNBUFFERED, media_type="text/event-stream")
