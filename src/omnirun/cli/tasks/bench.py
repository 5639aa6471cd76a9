"""task=bench: times a fixed set of synthetic requests."""

import contextlib
import functools
import json
import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from omnirun.api.assemble import Assembly, assemble
from omnirun.api.engine import Engine
from omnirun.config.schema import BenchConfig
from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError
from omnirun.jobs.job import Job, dated_folder
from omnirun.jobs.metrics import Meter, engine_facts
from omnirun.jobs.store import saved_config
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.stored import METRICS, OVERWRITE_HINT, RESULTS
from omnirun.jobs.sweeps.report import Point, print_table
from omnirun.models.api import Model
from omnirun.request.request import Request
from omnirun.system.files import user_path

logger = logging.getLogger(__name__)

# Prompts use token ids below this. Every vocabulary has them, and speed does not depend on which ids are used.
_NUM_TOKEN_IDS = 256


class Report(NamedTuple):
    """More files for a benchmark's folder. `make` gets the engine and a function that runs one more repeat."""

    names: Sequence[str]
    make: Callable[[Assembly, Callable[[], object]], Sequence[bytes]]


def run_bench(job: Job, report: Report | None = None) -> int:
    if job.files.text is not None or job.files.input is not None:
        raise ConfigError(
            f"task={job.task.name} makes its own prompts. Remove text= and input=, and set bench.input_tokens."
        )
    report = report or Report((), lambda assembly, run_once: ())
    with contextlib.ExitStack() as stack:
        folder = None
        if job.files.output:
            folder = stack.enter_context(LockedFolder(user_path(job.files.output)))
            _refuse_others_files(folder, report.names, overwrite=job.files.overwrite)
        metrics, assembly, run_once = _benchmark(job)
        labels = {"model": job.engine.model.path, "concurrency": str(job.bench.concurrency)}
        print_table([Point(labels, metrics)])
        contents = report.make(assembly, run_once)
        if folder is None:
            # A dated folder is made only now, so that a refused job leaves nothing behind.
            folder = stack.enter_context(LockedFolder(dated_folder()))
        saved_config.save(folder, job.tree)
        folder.write_json(METRICS, metrics | {"files": report.names} if report.names else metrics)
        for name, content in zip(report.names, contents, strict=True):
            with folder.replacing(name) as file:
                file.write(content)
            logger.info("Wrote %s", folder.path / name)
    logger.info("The median of %d repeats is in %s", job.bench.repeats, folder.path / METRICS)
    return 0


def _refuse_others_files(folder: LockedFolder, names: Sequence[str], *, overwrite: bool) -> None:
    """Refuse a folder that holds a job's results or, unless `overwrite`, a file of these names that is not ours."""
    if folder.has(RESULTS):
        raise ConfigError(f"output '{folder.path}' holds the results of another job. Choose another folder.")
    ours = []
    with contextlib.suppress(ValueError, OSError):
        match json.loads(folder.read(METRICS)):
            case {"bench": _, "repeats_wall_s": _} as metrics:
                ours = [METRICS, *metrics.get("files", ())]
    for name in METRICS, *names:
        if folder.has(name) and name not in ours and not overwrite:
            raise ConfigError(f"output '{folder.path}' has a {name} that is not a benchmark's. {OVERWRITE_HINT}")


def _benchmark(job: Job) -> tuple[dict[str, Any], Assembly, Callable[[], Meter]]:
    """Start an engine and run the requests several times.

    Returns the metrics of the median repeat, the engine, and a function that runs another repeat.
    """
    bench = job.bench
    started = time.perf_counter()
    requests = _requests(bench)
    assembly = assemble(_for_bench(job.engine, bench.concurrency), probe=requests[0])
    if job.engine.talker:
        requests = [_for_pipeline(request, assembly.root.input_processor.model) for request in requests]
    startup_s = time.perf_counter() - started

    run_once = functools.partial(_measure, assembly.engine, requests)
    for _ in range(bench.warmup):
        run_once()
    runs = [run_once() for _ in range(bench.repeats)]
    median = sorted(runs, key=lambda run: run.wall_s)[len(runs) // 2]
    metrics = median.report(engine_facts(assembly), startup_s)
    metrics |= {
        "bench": attrs.asdict(bench),
        "repeats": [run.timings() for run in runs],
        "repeats_wall_s": [run.wall_s for run in runs],
    }
    return metrics, assembly, run_once


def _for_bench(config: EngineConfig, concurrency: int) -> EngineConfig:
    return attrs.evolve(
        config,
        scheduler=attrs.evolve(config.scheduler, max_batch=concurrency),
        cache=attrs.evolve(config.cache, prefix=False),
        talker=config.talker and _for_bench(config.talker, concurrency),
    )


def _requests(bench: BenchConfig) -> list[Request]:
    rng = random.Random(0)
    return [
        Request(
            token_ids=rng.choices(range(_NUM_TOKEN_IDS), k=bench.input_tokens),
            max_tokens=bench.output_tokens,
            ignore_eos=True,
            seed=seed,
        )
        for seed in range(bench.requests or bench.concurrency)
    ]


def _for_pipeline(request: Request, thinker: Model) -> Request:
    """Make the thinker write only letters, and the talker make as many frames as the thinker makes tokens."""
    letters = None
    if thinker.vocabulary:
        letters = [thinker.vocabulary.encode_plain(letter)[-1] for letter in "aeiou"]
    talker = {"max_tokens": request.max_tokens, "ignore_eos": True}
    return attrs.evolve(request, allowed_token_ids=letters, talker=talker)


def _measure(engine: Engine, requests: list[Request]) -> Meter:
    meter = Meter()
    for result in engine.generate_iter(requests, ordered=False):
        if len(result.token_ids) != requests[0].max_tokens:
            raise ConfigError(
                f"a bench request made {len(result.token_ids)} of its {requests[0].max_tokens} tokens. "
                "Lower bench.input_tokens or bench.output_tokens until both fit model.max_len."
            )
        meter.add(result)
    return meter
