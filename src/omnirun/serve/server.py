"""Runs the app under uvicorn until a signal, then lets running requests finish."""

import logging
import math
import socket
import time
from types import FrameType
from typing import Any

import uvicorn

from omnirun.serve.app import make_app
from omnirun.serve.config import url_of
from omnirun.serve.service import Service
from omnirun.serve.socket_protocol import SocketProtocol

logger = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def __init__(self, service: Service, api_key: str | None) -> None:
        config = uvicorn.Config(
            make_app(service, api_key),
            ws=SocketProtocol,
            ws_max_size=service.config.max_body_mb << 20,
            ws_ping_interval=None,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            log_level="critical",  # it calls a stream that was cut on purpose an error, and logs URLs with their keys
            timeout_keep_alive=math.ceil(service.config.idle_timeout_s),  # its own 5 s races with clients' 5 s
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self.signal: int | None = None
        self._service, self._deadline = service, math.inf
        self._stalled: dict[tuple[object, ...], float] = {}  # a connection in one state, and since when

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.add_threads()
        await super().startup(sockets)
        for listener in sockets or ():
            logger.info("Serving on %s", url_of(*listener.getsockname()[:2]))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the wait."""
        service = self._service
        self._deadline = 0 if service.draining else time.monotonic() + service.config.drain_timeout_s
        self.signal, service.draining = sig, True

    async def on_tick(self, counter: int) -> bool:
        unsent = self._drop_stalled()
        drained = self._service.draining and not (self._service.busy or unsent)
        return await super().on_tick(counter) or drained or time.monotonic() > self._deadline

    def _drop_stalled(self) -> int:
        """No route sees a client that never finishes its headers, or never reads the end of a response.

        Returns the bytes that wait to be sent.
        """
        now, before, total = time.monotonic(), self._stalled, 0
        self._stalled = {}
        connection: Any
        for connection in list(self.server_state.connections):
            total += (unsent := connection.transport.get_write_buffer_size())
            is_http = not isinstance(connection, SocketProtocol)
            cycle = connection.cycle if is_http else None
            if unsent or (is_http and (cycle is None or cycle.response_complete)):
                state = connection, cycle, unsent
                self._stalled[state] = since = before.get(state, now)
                if now - since > self._service.config.idle_timeout_s:
                    connection.transport.abort()
        return total
