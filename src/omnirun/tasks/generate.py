"""task=generate: one request or a file of them, into a result folder."""

import contextlib
import functools
import heapq
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import attrs
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from omnirun import files
from omnirun.engine.frontend import narration
from omnirun.engine.frontend.engine import generate_by_segment
from omnirun.engine.startup.assemble import assemble
from omnirun.errors import ConfigError, RequestError
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields
from omnirun.request.result import Result
from omnirun.tasks import background
from omnirun.tasks.folder import ResultFolder
from omnirun.tasks.footprint import Footprint, SavedItems, read_ahead
from omnirun.tasks.identity import ItemDigests, job_settings, sha256
from omnirun.tasks.inputs import BAD_ID, InputFile, Item
from omnirun.tasks.job import Job, output_folder
from omnirun.tasks.metrics import Meter, engine_facts, recount
from omnirun.tasks.segment_store import SegmentStore
from omnirun.tasks.stored import METRICS, SCRATCH
from omnirun.tasks.writer import ResultWriter

logger = logging.getLogger(__name__)

Run = Callable[[Iterable[tuple[Request, narration.Progress]]], Iterator[Result]]

_DEFAULT_QUESTION = "Why is the sky blue?"
_DEFAULT_SENTENCE = "This machine turns written words into speech."
_SHORT_PROMPT = 500  # characters or tokens
_SHORT_OUTPUT = 1024
_MAX_ERRORS_SHOWN = 10
_PRIORITY_WINDOW = 4096  # rows of a file that are read ahead, among which priorities apply
_PRIORITY_WINDOW_CHARACTERS = 2**22


def run_generate(job: Job) -> int:
    started, source, digested = time.perf_counter(), _source(job), ItemDigests(job)
    single = source.request if isinstance(source, Item) and isinstance(source.request, Request) else None
    items: Iterable[Item] = [source] if isinstance(source, Item) else source
    total = 1 if isinstance(source, Item) else source.count
    footprint = Footprint(job)
    settings, input_sha256 = job_settings(job), (digested(source) if isinstance(source, Item) else source).sha256
    with contextlib.ExitStack() as stack:
        folder = None
        if path := _lasting_path(job, source, [settings, input_sha256]):
            folder = stack.enter_context(ResultFolder(path, settings, input_sha256))
            if not job.files.overwrite:
                try:
                    folder.survey(map(digested, items) if total else None)
                except ConfigError:
                    folder.spare(footprint, items if total else ())  # lest it advise an overwrite that would be refused
                    raise
            if total is None and folder.is_used:
                items = read_ahead(items)
            folder.spare(footprint, items if total or isinstance(items, SavedItems) else ())
            if folder.num_finished == total:
                _tidy(folder)
                return 0
        run, facts = _start(job, single, stack)
        startup_s = time.perf_counter() - started

        # A dated folder is made only now, so that a refused job leaves nothing behind.
        folder = folder or stack.enter_context(ResultFolder(output_folder(None, job.run_dir), settings, input_sha256))
        unfinished = (item for item in items if not folder.is_finished(item))
        window = _PRIORITY_WINDOW if total else 0  # a pipe is not kept waiting
        ordered = map(digested, _by_priority(unfinished, job.request.priority or 0, window))
        with ResultWriter(folder, footprint) as writer:
            meter, written = _fill(writer, run, ordered, folder.num_finished, total, single)
        for file in written:
            logger.info("Wrote %s", file)
        folder.locked.write_json(METRICS, meter.report(facts(), startup_s), SCRATCH)
        if not meter.errors:
            folder.end()
    made = f"{meter.audio_s:.1f} s of audio" if meter.audio_s else f"{meter.output_tokens} tokens"
    failed = f"; {meter.errors} of {meter.requests} requests failed" if meter.errors else ""
    logger.info("Made %s in %.1f s%s. Results are in %s", made, meter.wall_s, failed, folder.path)
    return 1 if meter.errors else 0


def _tidy(folder: ResultFolder) -> None:
    """For a job whose every row is finished: do what a kill after the last row would have left undone."""
    if not folder.has_this_input or not folder.has_metrics:
        folder.begin()  # its rows may have moved
    if not folder.has_metrics:
        folder.locked.write_json(METRICS, recount(folder.locked, folder.records()), SCRATCH)
    folder.end()
    message = "Nothing to do: %s already holds all %d results. overwrite=true starts afresh."
    logger.info(message, folder.path, folder.num_finished)


def _start(job: Job, probe: Request | None, stack: contextlib.ExitStack) -> tuple[Run, Callable[[], dict[str, Any]]]:
    """What runs the requests, and what describes it afterwards."""
    if job.ray.workers:
        from omnirun.tasks.cluster import joined

        recipe, options = stack.enter_context(joined(job))
        from omnirun.tasks.workers import Workers

        workers = Workers(recipe, options, job.ray.workers, job.engine.scheduler.max_batch, probe)
        return workers.run, workers.facts
    failed_before = background.has_failed()
    assembly = assemble(job.engine, probe, wait_for_compiler=failed_before or not _is_short(job, probe))
    if any(stage.compiler.skipped_builds for stage in assembly.stages):
        logger.info("Running uncompiled, while a background process compiles for next time (compile.background).")
        if background.has_room():
            background.start(job.tree)
        else:
            stack.callback(background.start, job.tree)
    elif failed_before and assembly.compiler.mode == "inductor" and not assembly.fell_back:
        background.forget_failure()
    return functools.partial(generate_by_segment, assembly.engine), functools.partial(engine_facts, assembly)


def _is_short(job: Job, single: Request | None) -> bool:
    """Whether the job would end sooner uncompiled than it would after waiting for the compiler."""
    if single is None or single.text_file or job.engine.ranks.count > 1 or job.engine.connector.role:
        return False
    prompt = single.text or single.token_ids or str(single.messages)
    return len(prompt) <= _SHORT_PROMPT and (job.request.max_tokens or 0) <= _SHORT_OUTPUT


def _fill(
    writer: ResultWriter, run: Run, items: Iterable[Item], finished: int, total: int | None, single: Request | None
) -> tuple[Meter, list[Path]]:
    """Also returns the files of a single request."""
    columns, meter = (*Progress.get_default_columns(), MofNCompleteColumn()), Meter()
    written: list[Path] = []
    with Progress(*columns, console=Console(stderr=True), disable=bool(single and not single.text_file)) as progress:
        bar = progress.add_task("Generating", total=total, completed=finished)
        for item, result, earlier in _run(run, items, writer):
            if result.finish_reason:
                result = writer.checked(item, result, earlier)
            meter.add(result, opens=not earlier.progress.segments)
            if not result.finish_reason:
                earlier.append(result)
                progress.update(bar, description=f"Made {timedelta(seconds=round(meter.audio_s))} of audio")
                continue
            written = writer.add(item, result, earlier)
            progress.advance(bar)
            if result.error and meter.errors <= _MAX_ERRORS_SHOWN:
                logger.error("%s", result.error)
            if single:
                _show(result)
    return meter, written if single else []


def _source(job: Job) -> Item | InputFile:
    prompts = {name: value for name, value in given_fields(job.request).items() if name in PROMPT_FIELDS}
    given = [key for key in ("text", "input") if job.tree[key] is not None] + [f"request.{name}" for name in prompts]
    if len(given) > 1:
        raise ConfigError(f"{' and '.join(given)} each give a prompt. Keep one.")
    if job.files.input is not None:
        if job.request.id is not None:
            raise ConfigError("request.id would give every row one id. Put an id in each row of a .jsonl file.")
        return InputFile(job.files.input)
    if not prompts and (job.files.text is not None or job.request.audio is None):
        default = _DEFAULT_SENTENCE if "mtp_head" in job.engine.parts else _DEFAULT_QUESTION
        prompts = {"text": default if job.files.text is None else job.files.text}
    request_id = "0" if job.request.id is None else job.request.id
    if not files.can_name_a_file(request_id):
        raise ConfigError(f"request.id: {BAD_ID}")
    return Item(0, None, request_id, Request(**prompts))


def _lasting_path(job: Job, source: Item | InputFile, identity: object) -> Path | None:
    """The result folder, if the same command would find it again."""
    if job.files.output:
        return files.user_path(job.files.output)
    name = job.request.text_file if isinstance(source, Item) else source.path
    return Path("outputs") / f"{Path(name).stem[:60]}-{sha256(identity)[:10]}" if name else None


def _run(run: Run, items: Iterable[Item], writer: ResultWriter) -> Iterator[tuple[Item, Result, SegmentStore]]:
    """Each result, or segment of a long text, with its row and the segments before it."""
    in_flight: dict[int, tuple[Item, SegmentStore]] = {}

    def jobs() -> Iterator[tuple[Request, narration.Progress]]:
        for position, item in enumerate(items):
            in_flight[position] = item, (earlier := writer.segments(item))
            # A row that is already refused goes in as an empty request, which comes straight back as an error.
            request = attrs.evolve(item.request, id=item.id) if isinstance(item.request, Request) else Request()
            yield request if earlier.seed is None else attrs.evolve(request, seed=earlier.seed), earlier.progress

    for result in run(jobs()):
        item, earlier = in_flight.pop(result.index) if result.finish_reason else in_flight[result.index]
        error = str(item.request) if isinstance(item.request, RequestError) else result.error
        if error and item.line:
            error = f"line {item.line}: {error}"
        yield item, attrs.evolve(result, id=item.id, index=item.index, error=error), earlier


def _by_priority(items: Iterable[Item], default: int, window: int) -> Iterator[Item]:
    """Reads ahead only while rows are small, since one may hold megabytes of embeddings."""
    heap: list[tuple[int, int, Item]] = []
    size = 0
    for item in items:
        own = item.request.priority if isinstance(item.request, Request) else None
        heapq.heappush(heap, (own if isinstance(own, int) else default, item.index, item))
        size += item.characters
        while len(heap) > window or size > _PRIORITY_WINDOW_CHARACTERS:
            size -= (first := heapq.heappop(heap)[2]).characters
            yield first
    yield from (item for _, _, item in sorted(heap))


def _show(result: Result) -> None:
    if result.token_ids and (result.audio is None or result.text is not None):
        print(result.token_ids if result.text is None else result.text)
        sys.stdout.flush()
    if result.finish_reason == "length" and result.token_ids:
        logger.info("The output stopped at its length limit: request.max_tokens, or model.max_len.")
