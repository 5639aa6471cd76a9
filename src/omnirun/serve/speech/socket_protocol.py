"""Extends uvicorn's WebSocket protocol with what the speech socket cannot do through ASGI."""

import time
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from omnirun.serve.pacing import MessageRate

_SLICE_BYTES = 1024  # a slice holds at most 170 frames
_SLICES_PER_PASS = 64  # how many are parsed before the event loop runs other work
_NEXT_PASS_S = 0.001
_RETRY_S = 0.01  # while the route has messages to read


class SocketProtocol(WebSocketsSansIOProtocol):
    """Counts pings as activity, and limits frames of every kind to the message rate.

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
        parse_is_scheduled = bool(self._unparsed)
        self._unparsed += data
        if parse_is_scheduled:
            self.transport.pause_reading()
        else:
            self._parse()

    def _parse(self) -> None:
        """Parses as much as the rate allows. If bytes remain, pauses reading and schedules another pass."""
        route_is_behind = not (self.queue.empty() or self.close_sent)
        if not route_is_behind:
            for _ in range(_SLICES_PER_PASS):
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
            least_s = _RETRY_S if route_is_behind else _NEXT_PASS_S
            self.loop.call_later(max(self._rate.delay_s(), least_s), self._parse)
        elif not self.read_paused:
            self.transport.resume_reading()
