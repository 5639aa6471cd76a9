"""Runs the app under uvicorn until a signal, then lets running requests finish."""

import logging
import math
import socket
import time
from types import FrameType
from typing import Any

import uvicorn

from omnirun.serve.app import make_app
from omnirun.serve.service import Service
from omnirun.serve.speech.socket_protocol import SocketProtocol

logger = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """A uvicorn server that drains its requests at a signal, and drops connections that have stalled."""

    def __init__(self, service: Service, api_key: str | None) -> None:
        config = uvicorn.Config(
            make_app(service, api_key),
            ws=SocketProtocol,
            ws_max_size=service.config.max_body_mb << 20,
            ws_ping_interval=None,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            # uvicorn logs a stream that was cut on purpose as an error, and logs URLs, which may hold the API key.
            log_level="critical",
            # uvicorn's default of 5 s races with the 5 s for which clients keep an idle connection.
            timeout_keep_alive=math.ceil(service.config.idle_timeout_s),
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self.signal: int | None = None
        self._service = service
        self._drain_deadline = math.inf
        # When each stalled connection was first seen in its present state: (connection, request cycle, unsent bytes).
        self._stalled_since: dict[tuple[object, ...], float] = {}

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.add_threads()
        await super().startup(sockets)
        for listener in sockets or ():
            logger.info("Serving on %s", url_of(*listener.getsockname()[:2]))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the drain. A second signal ends the drain at once."""
        service = self._service
        self._drain_deadline = 0 if service.draining else time.monotonic() + service.config.drain_timeout_s
        self.signal = sig
        service.draining = True

    async def on_tick(self, counter: int) -> bool:
        """Returns whether the server should exit."""
        unsent = self._drop_stalled()
        drained = self._service.draining and not (self._service.busy or unsent)
        return await super().on_tick(counter) or drained or time.monotonic() > self._drain_deadline

    def _drop_stalled(self) -> int:
        """Aborts connections that have stalled for the idle timeout. Returns the total bytes that wait to be sent.

        This catches the clients that no route sees: those that never finish their headers, and those that never read
        the end of a response.
        """
        now = time.monotonic()
        previous = self._stalled_since
        self._stalled_since = {}
        total_unsent = 0
        connection: Any
        for connection in list(self.server_state.connections):
            unsent = connection.transport.get_write_buffer_size()
            total_unsent += unsent
            is_http = not isinstance(connection, SocketProtocol)
            cycle = connection.cycle if is_http else None
            awaits_request = is_http and (cycle is None or cycle.response_complete)
            if unsent or awaits_request:
                state = connection, cycle, unsent
                since = previous.get(state, now)
                self._stalled_since[state] = since
                if now - since > self._service.config.idle_timeout_s:
                    connection.transport.abort()
        return total_unsent


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
