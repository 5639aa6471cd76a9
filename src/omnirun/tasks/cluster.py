"""Joins a Ray cluster or starts one, and says what each of omnirun's processes asks of it."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import attrs

from omnirun.engine.startup.assemble import Assembly, assemble
from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError, gist
from omnirun.request.request import Request
from omnirun.tasks.job import Job

logger = logging.getLogger(__name__)

# Without the second, Ray listens on every interface. It reads them as it is imported.
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@attrs.frozen
class Recipe:
    """All that another process needs to build the job's engine."""

    tree: dict[str, Any]
    folder: str
    module_path: list[str]

    def assemble(self, probe: Request | None = None) -> Assembly:
        with contextlib.suppress(OSError):  # on another machine, only absolute paths may work
            os.chdir(self.folder)
        sys.path += self.module_path
        return assemble(EngineConfig.from_tree(self.tree), probe)


@contextlib.contextmanager
def joined(job: Job) -> Iterator[tuple[Recipe, dict[str, Any]]]:
    """Gives a recipe, and Ray's options for a process that follows it."""
    local = job.ray.address is None
    with mock.patch.dict(os.environ, _LOCAL if local else {}):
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
            yield Recipe(job.tree, os.getcwd(), sys.path), _resources(job, nodes, fixed=local)
        finally:
            ray.shutdown()


def _resources(job: Job, nodes: list[dict[str, float]], *, fixed: bool) -> dict[str, Any]:
    """Ray waits for ever for what it lacks, which only a cluster that can grow may provide."""
    config, have = job.ray, {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU")}
    share = min(have["CPU"] / config.workers, max(node.get("CPU", 0) for node in nodes))
    cpus = config.cpus or int(share) or int(100 * share) / 100
    gpus = float(have["GPU"] > 0 and job.engine.device != "cpu") if config.gpus is None else config.gpus
    for kind, each in ("CPU", cpus), ("GPU", gpus):
        if fixed and each * config.workers > have[kind]:
            raise ConfigError(
                f"{config.workers} workers need {each * config.workers:g} {kind}s, and there are {have[kind]:g}. "
                f"Lower ray.workers or ray.{kind.lower()}s."
            )
    return {"num_cpus": cpus, "num_gpus": gpus}
