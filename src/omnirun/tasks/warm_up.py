"""task=warm_up: fills the cache with all that a later start needs, and runs no request."""

import logging
import time

from omnirun import disk_cache
from omnirun.engine.startup.assemble import assemble
from omnirun.tasks import background
from omnirun.tasks.job import Job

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
