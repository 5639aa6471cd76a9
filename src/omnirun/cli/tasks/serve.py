"""task=serve: runs the HTTP server, in this process or as replicas on Ray."""

import os
import signal
import socket
from pathlib import Path

import attrs

from omnirun.api.assemble import assemble
from omnirun.config.schema import ServerConfig
from omnirun.errors import ConfigError
from omnirun.jobs.job import Job
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.request.request import PROMPT_FIELDS, given_fields
from omnirun.system.files import user_path


def run_serve(job: Job) -> int:
    try:
        from omnirun.serve.gate import is_loopback
        from omnirun.serve.server import Server
        from omnirun.serve.service import Service
    except ImportError as error:
        raise ConfigError(f"task=serve needs more packages ({error}). Run: pip install 'omnirun[serve]'") from None
    if (
        job.files.text is not None
        or job.files.input is not None
        or given_fields(job.request).keys() & {*PROMPT_FIELDS, "audio"}
    ):
        raise ConfigError("task=serve takes its prompts from its clients. Remove text=, input= and any other prompt.")
    api_key = os.environ.get("OMNIRUN_API_KEY")
    if api_key is not None:
        api_key = api_key.strip()
        if not api_key:
            raise ConfigError("OMNIRUN_API_KEY is empty. Give it a value, or unset it.")
    if "*" in job.server.allowed_origins and not api_key:
        raise ConfigError(
            "with '*' in server.allowed_origins, any page that you visit could use this server and delete its voices. "
            "Set OMNIRUN_API_KEY, or name the origins."
        )
    with _bind(job.server) as listener:
        if not (api_key or job.server.allow_anyone or is_loopback(listener.getsockname()[0])):
            raise ConfigError(
                f"with server.host={job.server.host} and no key, anyone who can reach this machine could use the "
                "server and its voices. Set OMNIRUN_API_KEY, or server.allow_anyone=true if it is meant to be open."
            )
        path = job.engine.model.path
        name = Path(path).resolve().name if user_path(path).is_dir() else path.removeprefix("bundled:")
        if job.ray.workers:
            config = attrs.evolve(job.server, port=listener.getsockname()[1])
            listener.close()
            ended_by = _serve_replicas(job, config, name, api_key)
        else:
            assembly = assemble(job.engine)
            with assembly.engine:
                server = Server(Service(assembly, job.server, name), api_key)
                server.run([listener])
            ended_by = server.signal
    return 130 if ended_by == signal.SIGINT else 0


def _serve_replicas(job: Job, config: ServerConfig, name: str, api_key: str | None) -> int | None:
    from omnirun.jobs.cluster import joined

    find_checkpoint(job.engine.model, with_weights=False)  # Report a mistyped path before waiting for a cluster.
    with joined(job) as (recipe, options):
        from omnirun.serve.replicas import serve_replicas

        return serve_replicas(
            recipe.assemble, options, job.ray.workers, job.engine.scheduler.max_batch, config, name, api_key
        )


def _bind(config: ServerConfig) -> socket.socket:
    """Bind the port before the model loads, to fail early if it is in use. Listening waits for the engine."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((config.host, config.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise ConfigError(
            f"cannot listen on {config.host}:{config.port} ({error}). Change server.host or server.port."
        ) from None
    return listener
