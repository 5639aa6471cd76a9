"""What the WebSocket route needs from uvicorn's protocol, and cannot have through ASGI."""

import time
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from omnirun.serve.pacing import MessageRate

_SLICE_BYTES = 1024  # at most 170 frames
_TURN_BYTES = 64 * _SLICE_BYTES
_RETRY_S = 0.001


class SocketProtocol(WebSocketsSansIOProtocol):
    """Counts pings as activity, and holds frames of every kind to the message rate.

    One read from the network can hold 40,000 frames, which uvicorn would parse without a pause.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unparsed = bytearray()
        self._rate = MessageRate()

    def handle_ping(self) -> None:
        self.scope["state"]["active_at"] = time.monotonic()
        super().handle_ping()

    def handle_events(self) -> None:
        self._rate.count(len(self.conn.events))
        super().handle_events()

    def data_received(self, data: bytes) -> None:
        waiting = bool(self._unparsed)
        self._unparsed += data
        if waiting:
            self.transport.pause_reading()
        else:
            self._parse()

    def _parse(self) -> None:
        route_is_behind = not (self.queue.empty() or self.close_sent)
        for _ in range(0 if route_is_behind else _TURN_BYTES // _SLICE_BYTES):
            if not self._unparsed or self._rate.delay_s() or self.transport.is_closing():
                break
            piece = bytes(self._unparsed[:_SLICE_BYTES])
            del self._unparsed[:_SLICE_BYTES]
            super().data_received(piece)
        if self.transport.is_closing():
            return
        if self._unparsed:
            self.read_paused = False  # otherwise uvicorn would resume reading when the route takes a message
            self.transport.pause_reading()
            self.loop.call_later(max(self._rate.delay_s(), _RETRY_S), self._parse)
        elif not self.read_paused:
            self.transport.resume_reading()
