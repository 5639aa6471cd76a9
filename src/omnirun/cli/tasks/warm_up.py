"""task=warm_up: fills the cache with all that a later start needs, and runs no request."""

import logging
import time

from omnirun.api.assemble import assemble
from omnirun.jobs import background
from omnirun.jobs.job import Job
from omnirun.system import disk_cache

logger = logging.getLogger(__name__)


def run_warm_up(job: Job) -> int:
    started = time.perf_counter()
    assembly = assemble(job.engine)
    if assembly.fell_back:
        logger.error("not everything could be built, so later starts will not be warm. The warning above says why.")
        return 1
    if job.engine.compile.mode != "eager":
        background.forget_failure()
    logger.info("Ready after %.1f s. The cache is %s", time.perf_counter() - started, disk_cache.root())
    return 0
