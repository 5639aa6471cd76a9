"""task=generate: one request or a file of them, into a result folder."""

import hashlib
import heapq
import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from omnirun.engine.assemble import assemble
from omnirun.engine.engine import Engine
from omnirun.errors import ConfigError, RequestError
from omnirun.models.checkpoint import local_fingerprint
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields
from omnirun.request.result import Result
from omnirun.tasks.folder import ResultFolder, check_id, write_json
from omnirun.tasks.inputs import InputFile, Row
from omnirun.tasks.job import Job, output_folder
from omnirun.tasks.metrics import Meter

logger = logging.getLogger(__name__)

_DEFAULT_QUESTION = "Why is the sky blue?"
_DEFAULT_SENTENCE = "This machine turns written words into speech."
_MAX_ERRORS_SHOWN = 10
_PRIORITY_WINDOW = 4096  # rows of a file that are read ahead, among which priorities apply
_PRIORITY_WINDOW_CHARACTERS = 2**22
_DECISIVE_PARTS = ("sampler", "mtp_head", "hidden_exporter", "logits_processors")


def run_generate(job: Job) -> int:
    started = time.perf_counter()
    source = _source(job)
    single = source.request if isinstance(source, Row) and isinstance(source.request, Request) else None
    folder = _named_folder(job, source)
    if folder and len(folder.finished) == (total := 1 if isinstance(source, Row) else source.count):
        logger.info("Nothing to do: %s already holds all %d results. overwrite=true starts afresh.", folder.path, total)
        return 0
    assembly = assemble(job.engine, probe=single)
    startup_s = time.perf_counter() - started

    # A dated folder is made only now, so that a refused job leaves nothing behind.
    folder = folder or _open(job, source, output_folder(None, job.run_dir))
    rows, total = ([source], 1) if isinstance(source, Row) else (source, source.count)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    meter = Meter()
    with folder, Progress(*columns, console=Console(stderr=True), disable=single is not None) as progress:
        bar = progress.add_task("Generating", total=total, completed=len(folder.finished))
        window = _PRIORITY_WINDOW if total else 0  # a pipe is not kept waiting
        for row, result in _run(assembly.engine, rows, folder.finished, job.request.priority or 0, window):
            own_format = row.request.audio_format if isinstance(row.request, Request) else None
            files = folder.add(result, own_format or job.request.audio_format or "wav")
            meter.add(result)
            progress.advance(bar)
            if result.error and meter.errors <= _MAX_ERRORS_SHOWN:
                logger.error("%s", result.error)
            if single:
                _show(result, files)
        write_json(folder.path / "metrics.json", meter.report(assembly, startup_s))
    made = f"{meter.audio_s:.1f} s of audio" if meter.audio_s else f"{meter.output_tokens} tokens"
    failed = f"; {meter.errors} of {meter.requests} requests failed" if meter.errors else ""
    logger.info("Made %s in %.1f s%s. Results are in %s", made, meter.wall_s, failed, folder.path)
    return 1 if meter.errors else 0


def _source(job: Job) -> Row | InputFile:
    prompts = {name: value for name, value in given_fields(job.request).items() if name in PROMPT_FIELDS}
    given = [key for key in ("text", "input") if job.tree[key] is not None] + [f"request.{name}" for name in prompts]
    if len(given) > 1:
        raise ConfigError(f"{' and '.join(given)} each give a prompt. Keep one.")
    if job.files.input is not None:
        if job.request.id is not None:
            raise ConfigError("request.id would give every row one id. Put an id in each row of a .jsonl file.")
        return InputFile(job.files.input)
    if not prompts:
        default = _DEFAULT_SENTENCE if "mtp_head" in job.engine.parts else _DEFAULT_QUESTION
        prompts = {"text": default if job.files.text is None else job.files.text}
    request_id = "0" if job.request.id is None else job.request.id
    try:
        check_id(request_id)
    except RequestError as error:
        raise ConfigError(f"request.id: {error}") from None
    return Row(0, None, request_id, Request(**prompts))


def _named_folder(job: Job, source: Row | InputFile) -> ResultFolder | None:
    """The folder, if the same command would find it again."""
    if job.files.output:
        return _open(job, source, Path(job.files.output).expanduser())
    if isinstance(source, InputFile) and source.sha256:
        digest = hashlib.sha256(json.dumps(_settings(job, source), sort_keys=True).encode()).hexdigest()
        return _open(job, source, Path("outputs") / f"{source.stem}-{digest[:10]}")
    return None


def _open(job: Job, source: Row | InputFile, path: Path) -> ResultFolder:
    ids = [source.id] if isinstance(source, Row) else (row.id for row in source) if source.sha256 else None
    return ResultFolder(path, _settings(job, source), ids, overwrite=job.files.overwrite)


def _settings(job: Job, source: Row | InputFile) -> dict[str, Any]:
    """What decides the output. Batch sizes, devices and compiling only decide how fast it comes."""
    single = isinstance(source, Row) and isinstance(source.request, Request) and given_fields(source.request)
    return {
        "runner": {name: job.tree["runner"].get(name) for name in _DECISIVE_PARTS},
        # Without the defaults, so that a new key leaves older folders resumable.
        "model": attrs.asdict(job.engine.model, filter=lambda key, value: key.name != "dims" and value != key.default),
        "checkpoint_files": local_fingerprint(job.engine.model),
        "request": {**given_fields(job.request), **(single or {})},
        "input_sha256": source.sha256 if isinstance(source, InputFile) else None,
    }


def _run(
    engine: Engine, rows: Iterable[Row], finished: set[int], priority: int, window: int
) -> Iterator[tuple[Row, Result]]:
    """Each unfinished row with its result, as they finish."""
    seen: dict[str, int | None] = {}
    in_flight: dict[int, Row] = {}

    def requests() -> Iterator[Request]:
        unfinished = (row for row in (_checked(row, seen) for row in rows) if row.index not in finished)
        for position, row in enumerate(_by_priority(unfinished, priority, window)):
            in_flight[position] = row
            # A row that is already refused goes in as an empty request, which comes straight back as an error.
            yield row.request if isinstance(row.request, Request) else Request()

    for result in engine.generate_iter(requests(), ordered=False):
        row = in_flight.pop(result.index)
        error = str(row.request) if isinstance(row.request, RequestError) else result.error
        if error and row.line:
            error = f"line {row.line}: {error}"
        yield row, attrs.evolve(result, id=row.id, index=row.index, error=error)


def _by_priority(rows: Iterable[Row], default: int, window: int) -> Iterator[Row]:
    """Reads ahead only while rows are small, since one may hold megabytes of embeddings."""
    heap: list[tuple[int, int, Row]] = []
    size = 0
    for row in rows:
        own = row.request.priority if isinstance(row.request, Request) else None
        heapq.heappush(heap, (own if isinstance(own, int) else default, row.index, row))
        size += row.characters
        while len(heap) > window or size > _PRIORITY_WINDOW_CHARACTERS:
            size -= (first := heapq.heappop(heap)[2]).characters
            yield first
    yield from (row for _, _, row in sorted(heap))


def _checked(row: Row, seen: dict[str, int | None]) -> Row:
    if isinstance(row.request, Request):
        try:
            check_id(row.id)
            if (first := seen.setdefault(row.id, row.line)) != row.line:
                raise RequestError(f"line {first} has the same id. Give each row its own.")
        except RequestError as error:
            return attrs.evolve(row, request=error)
    return row


def _show(result: Result, files: list[Path]) -> None:
    if result.audio is None and result.token_ids:
        print(result.token_ids if result.text is None else result.text)
        sys.stdout.flush()
    if result.finish_reason == "length" and result.token_ids:
        logger.info("The output stopped at its length limit: request.max_tokens, or model.max_len.")
    for path in files:
        logger.info("Wrote %s", path)
