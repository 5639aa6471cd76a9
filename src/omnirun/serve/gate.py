"""The middleware in front of every route: authentication, admission, the limit on body size, and timeouts."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import re

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnirun.serve.errors import ApiError
from omnirun.serve.page import routes as playground
from omnirun.serve.service import Service

logger = logging.getLogger(__name__)

_PUBLIC_PATHS = playground.PATHS | {"/health"}
_CLIENT_LEFT = 499
_FOREIGN_HOST = (
    "without an API key, this server answers only to names such as localhost and 127.0.0.1. To use another name, "
    "start it with OMNIRUN_API_KEY, or add the name's origin to server.allowed_origins."
)


class Gate:
    """ASGI middleware that admits or refuses each request, turns exceptions into responses, and counts statuses.

    It gives each route an ExitStack as `state.cleanup`, and closes that stack however the request ends.
    """

    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self._app = app
        self._service = service
        self._api_key = api_key
        self._idle_timeout_s = service.config.idle_timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        status: int | None = None  # None until the response has begun
        complete = False

        async def timed_send(message: Message) -> None:
            nonlocal status, complete
            async with asyncio.timeout(self._idle_timeout_s):
                await send(message)
            if status is None:
                status = message.get("status", 101)  # the message that accepts a WebSocket has no status
            complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            with contextlib.ExitStack() as cleanup:
                scope.setdefault("state", {})["cleanup"] = cleanup
                self._check_host(HTTPConnection(scope))
                self._authorize(HTTPConnection(scope))
                if scope["type"] == "websocket" or scope["method"] == "POST":
                    await self._admit(scope, cleanup)
                if scope["type"] == "websocket":
                    await self._app(scope, receive, timed_send)
                else:
                    body = await self._read_body(scope, receive)
                    await self._run_until_disconnect(scope, body, receive, timed_send)
                    if not complete:
                        status = _CLIENT_LEFT
        except (TimeoutError, ConnectionError):
            status = _CLIENT_LEFT
        except Exception as error:
            if isinstance(error, ApiError):
                api_error = error
            else:
                logger.exception("request %s failed", scope["state"]["request_id"])
                api_error = ApiError(500, "the server failed. See its log.")
            # If the response has begun, the connection is cut instead, which tells the client that the rest is missing.
            if status is None:
                await api_error.response()(scope, receive, send)
            status = api_error.status
        status = scope["state"].get("error_status", status)  # a stream of events may have ended with an error
        scope["state"]["status"] = status  # for the access log
        route = scope["route"].path if "route" in scope else ""
        self._service.metrics.responses.labels(route, status).inc()

    def _check_host(self, client: HTTPConnection) -> None:
        """Another site can point its own name at 127.0.0.1. Only the Host header tells its pages from this server's."""
        config = self._service.config
        if self._api_key or config.allow_anyone or "host" not in client.headers:
            return
        name = _host_name(client.headers["host"])
        listed = [_host_name(_authority(origin)) for origin in config.allowed_origins]
        if not (is_loopback(name) or name.endswith(".localhost") or name in (config.host.lower(), *listed)):
            raise ApiError(403, _FOREIGN_HOST)

    def _authorize(self, client: HTTPConnection) -> None:
        """Checks the API key and, where CORS would not protect the server, the site of the page that calls it."""
        if client.scope["path"] in _PUBLIC_PATHS and client.scope.get("method") in ("GET", "HEAD"):
            return
        if self._api_key and not hmac.compare_digest(_client_key(client).strip().encode(), self._api_key.encode()):
            raise ApiError(401, "the API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
        allowed = self._service.config.allowed_origins
        origin = client.headers.get("origin")
        if not origin or origin in allowed or "*" in allowed:
            return
        # A page can send a key over HTTP only after a preflight. A socket has none, so any list is applied here.
        if self._api_key and not (allowed and client.scope["type"] == "websocket"):
            return
        if _authority(origin) != client.headers.get("host"):
            raise ApiError(403, "a page from another site may use this server only if it is in server.allowed_origins.")

    async def _admit(self, scope: Scope, cleanup: contextlib.ExitStack) -> None:
        """Counts the request against the server's capacity until `cleanup` closes, or raises ApiError."""
        service = self._service
        if trouble := await service.trouble():
            raise ApiError(503, trouble)
        if service.admitted >= service.capacity:
            raise ApiError(429, f"the server holds its limit of {service.capacity} requests. Try again shortly.")

        def count(change: int) -> None:
            service.admitted += change
            if scope["type"] == "http":  # a socket counts its utterances as busy, not itself
                service.busy += change

        count(1)
        cleanup.callback(count, -1)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        """Reads the whole body. Raises ApiError if it is too large or stalls, and ConnectionError on a disconnect."""
        megabytes = self._service.config.max_body_mb if scope["method"] == "POST" else 0
        max_bytes = max(megabytes << 20, 1024)
        declared_bytes = int(HTTPConnection(scope).headers.get("content-length", 0))
        body = bytearray()
        more = True
        while max(declared_bytes, len(body)) <= max_bytes:
            if not more:
                return bytes(body)
            try:
                message = await asyncio.wait_for(receive(), self._idle_timeout_s)
            except TimeoutError:
                raise ApiError(408, f"the request's body stopped arriving for {self._idle_timeout_s:g} s.") from None
            if message["type"] == "http.disconnect":
                raise ConnectionError
            body += message["body"]
            more = message.get("more_body", False)
        if not megabytes:
            raise ApiError(413, f"a {scope['method']} request takes no body. Remove it.")
        raise ApiError(413, f"the request's body is over the limit of {megabytes} MB.")

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Runs the route on a body that has already been read, and cancels it if the client disconnects."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, inbox.get, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()  # raises the route's exception, if any
        finally:
            disconnect.cancel()
            route.cancel()
            await asyncio.wait([route])


def _client_key(client: HTTPConnection) -> str:
    """Returns the API key that the client sent, or an empty string."""
    scheme, _, key = client.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return key
    if client.scope["type"] == "websocket":  # a browser cannot set a WebSocket's headers
        return client.query_params.get("api_key", "")
    return ""


def _authority(origin: str) -> str:
    return origin.partition("://")[2]


def _host_name(authority: str) -> str:
    """Drops the port, and the brackets around an IPv6 address."""
    return re.sub(r":\d+$", "", authority).strip("[]").lower()


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
