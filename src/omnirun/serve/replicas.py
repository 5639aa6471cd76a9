"""Runs the server as Ray Serve replicas, behind Ray's proxy."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp

from omnirun.api.assemble import Assembly
from omnirun.config.schema import ServerConfig
from omnirun.errors import ConfigError, gist
from omnirun.serve import access_log
from omnirun.serve.app import make_app
from omnirun.serve.gate import is_loopback
from omnirun.serve.server import url_of
from omnirun.serve.service import Service

logger = logging.getLogger(__name__)

_NAME = "omnirun"


class _Replica:
    """One Ray Serve replica, with its own engine and app."""

    async def __init__(  # type: ignore[misc]
        self, assemble: Callable[[], Assembly], config: ServerConfig, model_name: str, api_key: str | None
    ) -> None:
        self._service = await asyncio.to_thread(lambda: Service(assemble(), config, model_name))
        self._api_key = api_key
        self._service.add_threads()
        access_log.logger.addHandler(logging.StreamHandler())  # Ray passes a replica's standard error on
        access_log.logger.setLevel(logging.INFO)
        host = ray.util.get_node_ip_address()
        if is_loopback(host):
            _listen_only_on(host)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return make_app(self._service, self._api_key, sends_id=False)

    async def check_health(self) -> None:
        """Raises if the replica cannot serve, which makes Ray replace it."""
        if trouble := await self._service.trouble():
            raise RuntimeError(trouble)


def _listen_only_on(host: str) -> None:
    """Patches Ray to bind a replica's own port to `host`. Ray opens it on every interface, and has no setting."""
    from ray.serve._private import replica

    add_port = vars(replica)["add_port_to_grpc_server"]
    address = url_of(host, 0).removeprefix("http://")
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address)


def serve_replicas(
    assemble: Callable[[], Assembly],
    options: dict[str, Any],
    count: int,
    max_batch: int,
    config: ServerConfig,
    model_name: str,
    api_key: str | None,
) -> int:
    """Serves with `count` replicas until SIGINT or SIGTERM arrives. Returns the signal's number."""
    quiet = {"log_level": "WARNING", "enable_access_log": False}  # a socket's URL may hold the API key
    deployment = serve.deployment(
        name=_NAME,
        num_replicas=count,
        ray_actor_options=options,
        max_ongoing_requests=2 * (max_batch + config.max_queue),  # so that a full replica answers 429 itself
        graceful_shutdown_timeout_s=config.drain_timeout_s,
        graceful_shutdown_wait_loop_s=0.2,
        max_constructor_retry_count=2,
        logging_config=quiet,
    )(serve.ingress()(_Replica))
    if serve.status().proxies:
        raise ConfigError(
            "Ray Serve already runs on this cluster, with its own address. Stop it, or use another cluster."
        )
    serve.start(http_options={"host": config.host, "port": config.port}, logging_config=quiet)
    received: list[int] = []
    stop = threading.Event()

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        stop.set()

    try:
        try:
            serve.run(deployment.bind(assemble, config, model_name, api_key), name=_NAME)
        except RuntimeError as error:
            message = serve.status().applications[_NAME].deployments[_NAME].message or str(error)
            if "ConfigError: " in message:
                reason = message.rpartition("ConfigError: ")[2].partition("\n")[0]
                raise ConfigError(reason) from None
            raise ConnectionError(f"the replicas did not start ({gist(message)})") from None
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, on_signal)
        logger.info("Serving on %s", url_of(config.host, config.port))
        stop.wait()
    finally:
        serve.delete(_NAME)  # this drains the replicas
        serve.shutdown()
    return received[0]
