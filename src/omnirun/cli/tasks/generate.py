"""task=generate: runs one request, or a file of requests, and writes the results to a folder."""

import contextlib
import functools
import heapq
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from omnirun.api.assemble import Assembly, assemble
from omnirun.audio.audio_file import ENCODINGS, rate_problem
from omnirun.errors import ConfigError, RequestError
from omnirun.jobs import background
from omnirun.jobs.identity.footprint import Footprint, SavedItems, read_ahead
from omnirun.jobs.identity.job_identity import ItemDigests, default_folder, job_settings, with_same_sources
from omnirun.jobs.identity.origin import dtypes_in, in_dtypes, job_sources, without_written_files
from omnirun.jobs.inputs.items import BAD_ID, InputFile, Item
from omnirun.jobs.job import Job, dated_folder
from omnirun.jobs.metrics import Meter, capped_words, engine_facts, recount
from omnirun.jobs.store import saved_config, segment_store
from omnirun.jobs.store.folder import ResultFolder
from omnirun.jobs.store.segment_store import SegmentStore, generate_by_segment, is_segment
from omnirun.jobs.store.stored import METRICS, SCRATCH
from omnirun.jobs.store.writer import ResultWriter
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields
from omnirun.request.result import Result
from omnirun.system import files

if TYPE_CHECKING:
    from omnirun.jobs.scorers import Scorer

logger = logging.getLogger(__name__)

Run = Callable[[Iterable[tuple[Request, segment_store.Progress]]], Iterator[Result]]

_DEFAULT_QUESTION = "Why is the sky blue?"
_DEFAULT_SENTENCE = "This machine turns written words into speech."
_SHORT_PROMPT = 500  # Counted in characters, or in tokens for a prompt of token ids.
_SHORT_OUTPUT = 1024
_MAX_ERRORS_SHOWN = 10
_PRIORITY_WINDOW = 4096  # This many items of a file are read ahead, and priorities apply only among them.
_PRIORITY_WINDOW_CHARACTERS = 2**22


def run_generate(job: Job) -> int:
    scorers = _find_scorers(job)  # Importing them is no part of the engine's start.
    started = time.perf_counter()
    _check_outputs(job)
    source = read_source(job)
    single: Request | None = None  # The request, if the command line gave one instead of an input file.
    items: Iterable[Item]
    total: int | None  # None for a pipe.
    if isinstance(source, Item):
        if isinstance(source.request, Request):
            single = source.request
        items = [source]
        total = 1
    else:
        items = source
        total = source.count
    is_pipe = total is None
    footprint = Footprint(job)
    settings = job_settings(job)
    sources = job_sources(job)
    with_digest = ItemDigests(job, settings)
    input_sha256 = with_digest(source).sha256 if isinstance(source, Item) else source.sha256

    with contextlib.ExitStack() as stack:
        folder = None
        if path := _resumable_path(job, source, settings, input_sha256, map(with_digest, items)):
            path = path if job.files.output else with_same_sources(path, sources)
            folder = stack.enter_context(ResultFolder(path, settings, input_sha256, sources, total))
            if not job.files.overwrite:
                try:
                    folder.scan(None if is_pipe else map(with_digest, items), footprint)
                except ConfigError:
                    # The scan's error advises overwrite=true. If that would be refused too, report why instead.
                    folder.protect_inputs(footprint, () if is_pipe else items)
                    raise
            if is_pipe and folder.is_used:
                items = read_ahead(items)
            can_reread = not is_pipe or isinstance(items, SavedItems)
            folder.protect_inputs(footprint, items if can_reread else ())
            if folder.num_finished == total:
                _close_finished_job(folder, "generate" if scorers else "do")
                return 0 if _score(job, scorers, folder, items, with_digest) else 1
        engine_stack = stack.enter_context(contextlib.ExitStack())
        run, facts = start(_as_it_began(job, folder) if folder else job, single, engine_stack)
        startup_s = time.perf_counter() - started

        if folder is None:
            # A dated folder is made only now, so that a refused job leaves nothing behind.
            folder = stack.enter_context(ResultFolder(dated_folder(), settings, input_sha256, sources, total))
        folder.job_file.dtypes = dtypes_in(facts())
        stack.callback(folder.job_file.revise_sources, functools.partial(without_written_files, job))
        unfinished: Iterable[Item] = (item for item in items if not folder.is_finished(item))
        if scorers and is_pipe:  # The scorers need the requests again.
            items = SavedItems(())
            unfinished = map(items.add, unfinished)
        window = 0 if is_pipe else _PRIORITY_WINDOW  # A pipe's item starts at once, without waiting for later ones.
        ordered = map(with_digest, _by_priority(unfinished, job.request.priority or 0, window))
        checked = (_with_checked_rate(item, job.request) for item in ordered)
        with ResultWriter(folder, footprint, job.files.shard_mb) as writer:
            saved_config.save(folder.locked, job.tree, SCRATCH)
            meter, written = _run_and_write(writer, run, checked, folder.num_finished, total, single)
        for file in written:
            logger.info("Wrote %s", file)
        folder.locked.write_json(METRICS, meter.report(facts(), startup_s), SCRATCH)
        if not meter.errors:
            folder.end()
        if job.ray.workers:
            engine_stack.close()  # The scorers run in this process, so the cluster is not kept waiting for them.
        is_scored = _score(job, scorers, folder, items, with_digest)
    logger.info("%s. Results are in %s", meter.summary(folder.num_capped), folder.path)
    return 0 if is_scored and not meter.errors else 1


def _as_it_began(job: Job, folder: ResultFolder) -> Job:
    """The job for starting an engine whose results are like those that the folder already holds."""
    return in_dtypes(job, folder.kept_dtypes)


def _find_scorers(job: Job) -> "list[Scorer]":
    if not job.quality:
        return []
    from omnirun.jobs.scorers import find_scorers

    return find_scorers(job)


def _score(
    job: Job, scorers: "list[Scorer]", folder: ResultFolder, items: Iterable[Item], with_digest: ItemDigests
) -> bool:
    """Bring the folder's scores up to date. Returns False if a scorer failed."""
    if not scorers and not folder.had_scores:
        return True
    from omnirun.jobs.scoring import Scoring

    return Scoring(job, scorers, folder, with_digest).run(
        items, progress_bar(hidden=not job.files.input or not scorers)
    )


def _check_outputs(job: Job) -> None:
    output = job.files.output or ""
    if output == "-" or output.lower().endswith(tuple(f".{name}" for name in ENCODINGS)):
        logger.warning("output names a folder, even as '%s'. For the audio alone, write output_file instead.", output)
    if job.speaks and (problem := rate_problem(job.request.audio_format, job.request.sample_rate)):
        raise ConfigError(problem)


def _with_checked_rate(item: Item, defaults: Request) -> Item:
    """The item, refused if its audio could not be written in its format."""
    if not isinstance(item.request, Request):
        return item
    audio_format = item.request.audio_format or defaults.audio_format
    problem = rate_problem(audio_format, item.request.sample_rate or defaults.sample_rate)
    return attrs.evolve(item, request=RequestError(problem)) if problem else item


def _close_finished_job(folder: ResultFolder, work: str) -> None:
    """Every item is finished already. Do the steps that a run would have missed if killed after its last record."""
    if not folder.job_file.is_current or not folder.has_metrics:
        folder.begin()  # This renumbers the records, in case the items have moved within the input.
    if not folder.has_metrics:
        folder.locked.write_json(METRICS, recount(folder.locked, folder.records()), SCRATCH)
    folder.end()
    message = "Nothing to %s: %s already holds all %d results%s. overwrite=true starts afresh."
    logger.info(message, work, folder.path, folder.num_finished, capped_words(folder.num_capped))


def start(job: Job, probe: Request | None, stack: contextlib.ExitStack) -> tuple[Run, Callable[[], dict[str, Any]]]:
    """Start the engine, or Ray's workers. Returns a function to run requests, and one to get the engine's facts."""
    if job.ray.workers:
        from omnirun.jobs.cluster import joined

        recipe, options = stack.enter_context(joined(job))
        from omnirun.jobs.workers import Workers

        workers = Workers(recipe, options, job.ray.workers, job.engine.scheduler.max_batch, probe)
        return workers.run, workers.facts
    assembly = start_engine(job, probe, stack)
    return functools.partial(generate_by_segment, assembly.engine), functools.partial(engine_facts, assembly)


def start_engine(job: Job, probe: Request | None, stack: contextlib.ExitStack) -> Assembly:
    """Start the engine in this process. A short job without a seed leaves the compiling to the background."""
    failed_before = background.has_failed()
    # Uncompiled code rounds differently, so a seed would give other samples than it does on every later run.
    is_seeded = job.request.seed is not None or (job.request.talker or {}).get("seed") is not None
    wait = failed_before or is_seeded or not _is_short(job, probe)
    assembly = assemble(job.engine, probe, wait_for_compiler=wait)
    if any(stage.compiler.skipped_builds for stage in assembly.stages):
        logger.info("Running uncompiled, while a background process compiles for next time (compile.background).")
        if background.has_room():
            background.start(job.tree)
        else:
            stack.callback(background.start, job.tree)
    elif failed_before and assembly.compiler.mode == "inductor" and not assembly.fell_back:
        background.forget_failure()
    return assembly


def _is_short(job: Job, single: Request | None) -> bool:
    """Whether the job would end sooner uncompiled than it would after waiting for the compiler."""
    if single is None or single.text_file or job.engine.ranks.count > 1 or job.engine.connector.role:
        return False
    prompt = single.text or single.token_ids or str(single.messages)
    return len(prompt) <= _SHORT_PROMPT and (job.request.max_tokens or 0) <= _SHORT_OUTPUT


def _run_and_write(
    writer: ResultWriter, run: Run, items: Iterable[Item], finished: int, total: int | None, single: Request | None
) -> tuple[Meter, list[Path]]:
    """Run the items and write their results. Returns the metrics and, for a single request, the files written."""
    meter = Meter()
    written: list[Path] = []
    with progress_bar(hidden=single is not None and not single.text_file) as progress:
        bar = progress.add_task("Generating", total=total, completed=finished)
        for item, chunk, segments in _run_items(run, items, writer):
            meter.add(chunk, is_first=not segments.progress.segments)
            if is_segment(chunk):
                segments.append(chunk)
                progress.update(bar, description=meter.status())
            if not chunk.finish_reason:
                continue
            result = writer.checked(item, segments.joined() if is_segment(chunk) else chunk, segments)
            if result.error and not chunk.error:
                meter.errors += 1
            written = writer.add(item, result, segments)
            progress.advance(bar)
            if result.error and meter.errors <= _MAX_ERRORS_SHOWN:
                logger.error("%s", result.error)
            if single:
                show(result)
    return meter, written if single else []


def progress_bar(*, hidden: bool) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), disable=hidden)


def read_source(job: Job) -> Item | InputFile:
    """The job's input file, or else the one item that its command line describes."""
    prompts = {name: value for name, value in given_fields(job.request).items() if name in PROMPT_FIELDS}
    given = [key for key in ("text", "input") if job.tree[key] is not None]
    given += [f"request.{name}" for name in prompts]
    if len(given) > 1:
        raise ConfigError(f"{' and '.join(given)} each give a prompt. Keep one.")
    if job.files.input is not None:
        if job.request.id is not None:
            raise ConfigError("request.id would give every request one id. Put an id in each line of a .jsonl file.")
        return InputFile(
            job.files.input,
            job.input_columns,
            job.files.input_quoted,
            file_format=job.files.input_format,
            encoding=job.files.input_encoding,
            speaks=job.speaks,
        )
    if job.input_columns.named:
        raise ConfigError("input_columns names the columns of an input file. Add input=FILE, or remove it.")
    if not prompts:
        if job.files.text is not None:
            prompts = {"text": job.files.text}
        elif job.request.audio is None:
            prompts = {"text": _DEFAULT_SENTENCE if job.speaks and not job.engine.talker else _DEFAULT_QUESTION}
    request_id = "0" if job.request.id is None else job.request.id
    if not files.can_name_a_file(request_id):
        raise ConfigError(f"request.id: {BAD_ID}")
    return Item(0, None, request_id, Request(**prompts))


def _resumable_path(
    job: Job, source: Item | InputFile, settings: dict[str, Any], input_sha256: str | None, items: Iterable[Item]
) -> Path | None:
    """The result folder that the same command would find again, or None if the job gets a new dated folder."""
    if job.files.output:
        return files.user_path(job.files.output)
    name = job.request.text_file if isinstance(source, Item) else source.path
    if not name:
        return None
    return default_folder(name, settings, input_sha256, items if job.speaks else ())


def _run_items(run: Run, items: Iterable[Item], writer: ResultWriter) -> Iterator[tuple[Item, Result, SegmentStore]]:
    """Yield each result, or each segment of a long text, with its item and the store of the segments before it."""
    in_flight: dict[int, tuple[Item, SegmentStore]] = {}

    def jobs() -> Iterator[tuple[Request, segment_store.Progress]]:
        for position, item in enumerate(items):
            segments = writer.segments(item)
            in_flight[position] = (item, segments)
            # An item that is already refused goes in as an empty request, which comes straight back as an error.
            request = attrs.evolve(item.request, id=item.id) if isinstance(item.request, Request) else Request()
            yield segments.seeded(request), segments.progress

    for result in run(jobs()):
        item, segments = in_flight[result.index]
        if result.finish_reason:
            del in_flight[result.index]
        error = str(item.request) if isinstance(item.request, RequestError) else result.error
        if error:
            error = item.explain(error)
        yield item, attrs.evolve(result, id=item.id, index=item.index, error=error), segments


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


def show(result: Result) -> None:
    if result.token_ids and (result.sample_rate is None or result.text is not None):
        print(result.token_ids if result.text is None else result.text)
        for call in result.tool_calls or ():
            print(json.dumps(call, ensure_ascii=False))
        sys.stdout.flush()
    if result.finish_reason == "length" and result.token_ids:
        logger.info("The output stopped at its length limit: request.max_tokens, or model.max_len.")
