"""Joins or starts a Ray cluster, and decides how many CPUs and GPUs each worker asks for."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import attrs

from omnirun.api.assemble import Assembly, assemble
from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError, gist
from omnirun.jobs.job import Job
from omnirun.request.request import Request

logger = logging.getLogger(__name__)

# Ray reads these variables when it is imported. Without the second one, it listens on every network interface.
_LOCAL_CLUSTER_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@attrs.frozen
class Recipe:
    """All that another process needs to build the job's engine."""

    tree: dict[str, Any]
    folder: str
    module_path: list[str]

    def assemble(self, probe: Request | None = None) -> Assembly:
        with contextlib.suppress(OSError):  # Another machine may lack this folder. Only absolute paths work there.
            os.chdir(self.folder)
        sys.path += self.module_path
        return assemble(EngineConfig.from_tree(self.tree), probe)


@contextlib.contextmanager
def joined(job: Job) -> Iterator[tuple[Recipe, dict[str, Any]]]:
    """Stay connected to Ray for the block. Yields the recipe for a worker's engine, and its Ray actor options."""
    local = job.ray.address is None
    with mock.patch.dict(os.environ, _LOCAL_CLUSTER_ENV if local else {}):
        try:
            import ray
        except ImportError as error:
            raise ConfigError(f"ray.workers needs Ray ({error}). Run: pip install 'omnirun[ray]'") from None
        try:
            # Even with reports off, the process behind Ray's dashboard asks the cloud's metadata service where it is.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(job.ray.address or "local", include_dashboard=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"the Ray cluster cannot be reached ({gist(error)}). Check ray.address.") from None
        try:
            logger.info("Starting %d engines on Ray, as soon as it has room for them.", job.ray.workers)
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            recipe = Recipe(job.tree, os.getcwd(), sys.path)
            yield recipe, _worker_resources(job, nodes, fixed_size=local)
        finally:
            ray.shutdown()


def _worker_resources(job: Job, nodes: list[dict[str, float]], *, fixed_size: bool) -> dict[str, Any]:
    """The CPUs and GPUs that each worker asks for.

    Ray waits for ever for resources that it lacks. Only a cluster that can grow may still get them, so asking a
    cluster of fixed size for too much is an error.
    """
    config = job.ray
    total = {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU")}
    largest_node_cpus = max(node.get("CPU", 0) for node in nodes)
    share = min(total["CPU"] / config.workers, largest_node_cpus)
    cpus = config.cpus
    if cpus is None:
        cpus = int(share) if share >= 1 else int(100 * share) / 100
    gpus = config.gpus
    if gpus is None:
        gpus = 1.0 if total["GPU"] > 0 and job.engine.device != "cpu" else 0.0
    for kind, per_worker in ("CPU", cpus), ("GPU", gpus):
        needed = per_worker * config.workers
        if fixed_size and needed > total[kind]:
            raise ConfigError(
                f"{config.workers} workers need {needed:g} {kind}s, and there are {total[kind]:g}. "
                f"Lower ray.workers or ray.{kind.lower()}s."
            )
    return {"num_cpus": cpus, "num_gpus": gpus}
