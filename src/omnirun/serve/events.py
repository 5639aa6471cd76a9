"""Server-sent events."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import fastapi
import msgspec
from fastapi.responses import StreamingResponse

from omnirun.serve.errors import ApiError

UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def event_stream(
    http: fastapi.Request, events: AsyncIterator[Any], on_error: Callable[[ApiError], object], *, named: bool = False
) -> StreamingResponse:
    """Streams `events`: a string is sent as it is, and anything else as JSON.

    If `events` raises an ApiError, `on_error` turns it into the last event. With `named`, each event's `type` is
    also sent in an `event:` line.
    """

    def line(event: Any) -> bytes:
        data = event.encode() if isinstance(event, str) else msgspec.json.encode(event)
        name = b"event: %s\n" % event["type"].encode() if named else b""
        return b"%sdata: %s\n\n" % (name, data)

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield line(event)
        except ApiError as error:
            http.state.error_status = error.status  # the gate counts and logs this in place of the 200 that was sent
            yield line(on_error(error))

    return StreamingResponse(lines(), headers=UNBUFFERED, media_type="text/event-stream")
