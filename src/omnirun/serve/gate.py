"""What every request passes on its way to a route: who may come in, with how much, and for how long."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnirun.serve.errors import ApiError
from omnirun.serve.service import Service

logger = logging.getLogger(__name__)

_PUBLIC = "/", "/health"
_CLIENT_LEFT = 499


class Gate:
    """A route finds an ExitStack as `state.cleanup`, which is closed however the request ends."""

    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self._app, self._service, self._key = app, service, api_key
        self._patience = service.config.idle_timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        status, complete = None, False

        async def timed_send(message: Message) -> None:
            nonlocal status, complete
            async with asyncio.timeout(self._patience):
                await send(message)
            status = status or message.get("status", 101)
            complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            with contextlib.ExitStack() as cleanup:
                scope.setdefault("state", {})["cleanup"] = cleanup
                self._authorize(HTTPConnection(scope))
                if scope.get("method") in (None, "POST"):
                    await self._admit(scope, cleanup)
                if scope["type"] == "websocket":
                    await self._app(scope, receive, timed_send)
                else:
                    await self._until_disconnected(scope, await self._body(scope, receive), receive, timed_send)
                    status = status if complete else _CLIENT_LEFT
        except (TimeoutError, ConnectionError):
            status = _CLIENT_LEFT
        except Exception as error:
            if not isinstance(error, ApiError):
                logger.exception("a request failed")
            refusal = error if isinstance(error, ApiError) else ApiError(500, "the server failed. See its log.")
            if status is None:  # otherwise the connection is cut, which tells the client that the rest is missing
                await refusal.response()(scope, receive, send)
            status = refusal.status
        self._service.metrics.responses.labels(scope["route"].path if "route" in scope else "", status).inc()

    def _authorize(self, client: HTTPConnection) -> None:
        if client.scope["path"] in _PUBLIC and client.scope.get("method") in ("GET", "HEAD"):
            return
        if self._key:
            scheme, _, given = client.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":  # a browser cannot give a socket headers
                given = client.query_params.get("api_key", "") if client.scope["type"] == "websocket" else ""
            if not hmac.compare_digest(given.strip().encode(), self._key.encode()):
                raise ApiError(401, "the API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
        elif (origin := client.headers.get("origin")) and not self._is_own(origin, client.headers.get("host")):
            raise ApiError(403, "pages from other sites may use this server only if OMNIRUN_API_KEY is set.")

    def _is_own(self, origin: str, host: str | None) -> bool:
        """A site can point its own name at 127.0.0.1, so on loopback a matching Host is not enough."""
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        return page.netloc == host and (is_loopback(page.hostname) or not is_loopback(self._service.config.host))

    async def _admit(self, scope: Scope, cleanup: contextlib.ExitStack) -> None:
        service, busy = self._service, scope["type"] == "http"
        if trouble := await service.trouble():
            raise ApiError(503, trouble)
        if service.admitted >= service.capacity:
            raise ApiError(429, f"the server holds its limit of {service.capacity} requests. Try again shortly.")

        def count(change: int) -> None:
            service.admitted += change
            service.busy += change * busy

        count(1)
        cleanup.callback(count, -1)

    async def _body(self, scope: Scope, receive: Receive) -> bytes:
        megabytes = self._service.config.max_body_mb if scope["method"] == "POST" else 0
        body, size, more = bytearray(), int(HTTPConnection(scope).headers.get("content-length", 0)), True
        while max(size, len(body)) <= max(megabytes << 20, 1024):
            if not more:
                return bytes(body)
            try:
                message = await asyncio.wait_for(receive(), self._patience)
            except TimeoutError:
                raise ApiError(408, f"the request's body stopped arriving for {self._patience:g} s.") from None
            if message["type"] == "http.disconnect":
                raise ConnectionError
            body += message["body"]
            more = message.get("more_body", False)
        raise ApiError(413, f"the request's body is over the limit of {megabytes} MB.")

    async def _until_disconnected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, inbox.get, send))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, gone], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            gone.cancel()
            route.cancel()
            await asyncio.wait([route])


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
