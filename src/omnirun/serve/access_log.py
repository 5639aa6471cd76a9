"""The outermost middleware: it gives each request an id, and logs a line when the request ends."""

import logging
import re
import secrets
import time
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

REQUEST_ID = "X-Request-Id"
_SAFE_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
_RESPONSE_STARTS = "http.response.start", "websocket.accept", "websocket.http.response.start"
_POLLED_PATHS = "/health", "/metrics"


class AccessLog:
    """Of what a client sends, only a request id of plain characters can reach the log."""

    def __init__(self, app: ASGIApp, *, logs: bool, sends_id: bool) -> None:
        self._app = app
        self._logs = logs
        self._sends_id = sends_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started = time.monotonic()
        request_id = Headers(scope=scope).get(REQUEST_ID, "")
        if not _SAFE_ID.fullmatch(request_id):
            request_id = f"req_{secrets.token_hex(12)}"
        state = scope.setdefault("state", {})
        state["request_id"] = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] in _RESPONSE_STARTS:
                state["status"] = message.get("status", 101)  # the gate corrects it for a response that is cut off
                if self._sends_id:
                    header = REQUEST_ID.lower().encode(), request_id.encode()
                    message = {**message, "headers": [*(message.get("headers") or ()), header]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._logs:
                self._log(scope, time.monotonic() - started)

    def _log(self, scope: Scope, seconds: float) -> None:
        status = scope["state"].get("status", "-")
        if scope["path"] in _POLLED_PATHS and status == 200:
            return
        # A route's path is its template, without the name of a voice. A request that the gate refuses has no route.
        route = scope["route"].path if "route" in scope else "-"
        method = "WS"
        if scope["type"] == "http":
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        request_id = scope["state"]["request_id"]
        logger.info("%s %s %s %s %s %.0f ms", now, request_id, method, route, status, seconds * 1e3)
