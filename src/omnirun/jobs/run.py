"""Runs a job: finds what its store lacks, has an engine make that, and writes the results."""

import contextlib
import heapq
import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from omnirun.audio.audio_file import rate_problem
from omnirun.errors import RequestError
from omnirun.jobs.engines import Engines, JobEngine, start_engine
from omnirun.jobs.identity.job_identity import JobIdentity
from omnirun.jobs.identity.origin import dtypes_in, in_dtypes, with_model_keys
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.job import Job, dated_folder
from omnirun.jobs.metrics import Meter, capped_words, recount
from omnirun.jobs.source import SavedItems, Source, read_source
from omnirun.jobs.store.folder import ResultFolder, resumable_folder
from omnirun.jobs.store.output_file import OutputFile
from omnirun.jobs.store.store import JobStore
from omnirun.jobs.store.takes import Takes
from omnirun.jobs.store.writer import ResultWriter, Task
from omnirun.request.request import Request
from omnirun.request.result import Result

if TYPE_CHECKING:
    from omnirun.jobs.scorers import Scorer

logger = logging.getLogger(__name__)

_MAX_ERRORS_SHOWN = 10
_PRIORITY_WINDOW = 4096  # This many items of a file are read ahead, and priorities apply only among them.
_PRIORITY_WINDOW_CHARACTERS = 2**22


def run_job(job: Job) -> int:
    """Returns the exit status."""
    scorers = _find_scorers(job)  # Importing them is no part of the engine's start.
    started = time.perf_counter()
    source = read_source(job)
    identity = JobIdentity(job, source)

    with contextlib.ExitStack() as stack:
        store = _resumable_store(identity)
        if store:
            stack.enter_context(store)
            store.scan()
        if isinstance(store, ResultFolder) and store.num_finished == source.count:
            _close_finished_job(store, "generate" if scorers else "do")
            return 0 if _score(scorers, store) else 1
        engine_stack = stack.enter_context(contextlib.ExitStack())
        engines = _start_engines(job, source, store, engine_stack)
        startup_s = time.perf_counter() - started

        if store is None:
            # A dated folder is made only now, so that a refused job leaves nothing behind.
            store = stack.enter_context(ResultFolder(dated_folder(), identity))
        items = _pending_items(job, source, store, keeps_pipe=bool(scorers))
        store.begin(dtypes_in(engines.facts()))
        with ResultWriter(store) as writer:
            meter, written = _run_and_write(engines, writer, items, store)
        for file in written:
            logger.info("Wrote %s", file)
        store.end(meter.report(engines.facts(), startup_s))
        if not isinstance(store, ResultFolder):
            logger.info("%s.", meter.summary())
            return 1 if meter.errors else 0
        if job.ray.workers:
            engine_stack.close()  # The scorers run in this process, so the cluster is not kept waiting for them.
        is_scored = _score(scorers, store)
    logger.info("%s. Results are in %s", meter.summary(store.num_capped), store.path)
    return 0 if is_scored and not meter.errors else 1


def _resumable_store(identity: JobIdentity) -> JobStore | None:
    """The store that the same command would find again, or None if the job gets a new dated folder."""
    if identity.job.files.output_file is not None:
        return OutputFile(identity)
    path = resumable_folder(identity)
    return ResultFolder(path, identity) if path else None


def _close_finished_job(folder: ResultFolder, work: str) -> None:
    """Every item is finished already. Do the steps that a run would have missed if killed after its last record."""
    has_metrics = bool(folder.metrics())
    if not folder.job_file.has_same_input or not has_metrics:
        folder.rewrite(folder.job_file.dtypes)  # This renumbers the records, in case the items have moved.
    folder.end(None if has_metrics else recount(folder.locked, folder.records()))
    message = "Nothing to %s: %s already holds all %d results%s. overwrite=true starts afresh."
    logger.info(message, work, folder.path, folder.num_finished, capped_words(folder.num_capped))


def _start_engines(job: Job, source: Source, store: JobStore | None, stack: contextlib.ExitStack) -> Engines:
    """Start the engine, or Ray's workers, such that their results are like those that the store already holds."""
    probe = source.single_request
    if store and store.goes_on:
        job = in_dtypes(job, store.job_file.dtypes)
    lenient_defaults = None
    if store and store.goes_on and store.job_file.ignores_unusable_fields:
        job = with_model_keys(job, [{"strict_generation": False, "strict_voices": False}] * len(job.stages))
        # A field cannot be dropped from an engine's defaults, so those are put in each request instead.
        lenient_defaults = job.engine.request
        job = attrs.evolve(job, engine=attrs.evolve(job.engine, request=Request()), tree=job.tree | {"request": {}})
        probe = None
    if not job.ray.workers:
        return JobEngine(start_engine(job, probe, stack), lenient_defaults)

    from omnirun.jobs.cluster import joined

    recipe, options = stack.enter_context(joined(job))
    from omnirun.jobs.workers import Workers

    return Workers(job, recipe, options, probe, lenient_defaults)


def _pending_items(job: Job, source: Source, store: JobStore, *, keeps_pipe: bool) -> Iterator[Item]:
    """The unfinished items, in the order in which they start. If it `keeps_pipe`, the source can be read again."""
    items: Iterable[Item] = (item for item in source.items if not store.is_finished(item))
    if keeps_pipe and source.is_pipe:
        saved = SavedItems(())
        source.items = saved
        items = map(saved.add, items)
    window = 0 if source.is_pipe else _PRIORITY_WINDOW  # A pipe's item starts at once, without waiting for later ones.
    ordered = _by_priority(items, job.request.priority or 0, window)
    return (_with_checked_rate(item, job.request) for item in ordered)


def _by_priority(items: Iterable[Item], default: int, window: int) -> Iterator[Item]:
    """Reorder the items by priority, reading at most `window` of them ahead.

    The total size of the items read ahead is limited too, since one item may hold megabytes of embeddings.
    """
    heap: list[tuple[int, int, Item]] = []
    characters = 0
    for item in items:
        priority = default
        if isinstance(item.request, Request) and isinstance(item.request.priority, int):
            priority = item.request.priority
        heapq.heappush(heap, (priority, item.index, item))
        characters += item.characters
        while len(heap) > window or characters > _PRIORITY_WINDOW_CHARACTERS:
            _, _, first = heapq.heappop(heap)
            characters -= first.characters
            yield first
    for _, _, item in sorted(heap):
        yield item


def _with_checked_rate(item: Item, defaults: Request) -> Item:
    """The item, refused if its audio could not be written in its format."""
    if not isinstance(item.request, Request):
        return item
    audio_format = item.request.audio_format or defaults.audio_format
    problem = rate_problem(audio_format, item.request.sample_rate or defaults.sample_rate)
    return attrs.evolve(item, request=RequestError(problem)) if problem else item


def _run_and_write(
    engines: Engines, writer: ResultWriter, items: Iterable[Item], store: JobStore
) -> tuple[Meter, list[Path]]:
    """Run the items and write their results. Returns the metrics and, for a single request, the files written."""
    source = store.identity.source
    is_quick = source.single is not None and not source.path and not store.identity.is_long(source.single)
    meter = Meter()
    written: list[Path] = []
    with _progress_bar(hidden=is_quick) as progress:
        bar = progress.add_task("Generating", total=source.count, completed=store.num_finished)
        for task, chunk in _run_tasks(engines, map(writer.start, items)):
            is_first = not task.takes.num_segments
            if is_first and not meter.requests:  # The parts have now run, and a kill would leave no time for this.
                store.job_file.forget_written_files()
            segment = task.takes.note(chunk)
            meter.add(chunk, segment, is_first=is_first)
            if segment:
                progress.update(bar, description=meter.status())
            if not chunk.finish_reason:
                continue
            result, written = writer.add(task, task.takes.joined() if segment else chunk)
            if result.error and not chunk.error:
                meter.errors += 1
            progress.advance(bar)
            if result.error and meter.errors <= _MAX_ERRORS_SHOWN:
                logger.error("%s", result.error)
            if source.single:
                _show(result)
    return meter, written if source.single else []


def _run_tasks(engines: Engines, tasks: Iterable[Task]) -> Iterator[tuple[Task, Result]]:
    """Yield each result, or each segment of a long text, with its task."""
    in_flight: dict[int, Task] = {}

    def requests() -> Iterator[tuple[Request, Takes]]:
        for position, task in enumerate(tasks):
            in_flight[position] = task
            yield _request(task), task.takes

    for chunk in engines.run(requests()):
        task = in_flight[chunk.index]
        item = task.item
        if chunk.finish_reason:
            del in_flight[chunk.index]
        error = str(item.request) if isinstance(item.request, RequestError) else chunk.error
        if error:
            error = item.explain(error)
        yield task, attrs.evolve(chunk, id=item.id, index=item.index, error=error)


def _request(task: Task) -> Request:
    if isinstance(task.item.request, RequestError):
        return Request()  # This comes straight back as an error.
    request = attrs.evolve(task.item.request, id=task.item.id)
    return request if task.seed is None else attrs.evolve(request, seed=task.seed)


def _show(result: Result) -> None:
    if result.token_ids and (result.sample_rate is None or result.text is not None):
        print(result.token_ids if result.text is None else result.text)
        for call in result.tool_calls or ():
            print(json.dumps(call, ensure_ascii=False))
        sys.stdout.flush()
    if result.finish_reason == "length" and result.token_ids:
        logger.info("The output stopped at its length limit: request.max_tokens, or model.max_len.")


def _find_scorers(job: Job) -> "list[Scorer]":
    if not job.quality:
        return []
    from omnirun.jobs.scorers import find_scorers

    return find_scorers(job)


def _score(scorers: "list[Scorer]", folder: ResultFolder) -> bool:
    """Bring the folder's scores up to date. Returns False if a scorer failed."""
    if not scorers and not folder.had_scores:
        return True
    from omnirun.jobs.scoring import Scoring

    is_single = folder.identity.source.single is not None
    return Scoring(scorers, folder).run(_progress_bar(hidden=is_single or not scorers))


def _progress_bar(*, hidden: bool) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), disable=hidden)
