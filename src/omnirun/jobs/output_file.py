"""task=generate with `output_file`: writes one request's audio to a file, or streams it to standard output."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from omnirun.audio.audio_file import ENCODINGS, rate_problem, write_audio
from omnirun.audio.subtitles import subtitles
from omnirun.audio.wav import to_pcm16, wav_header
from omnirun.cli.tasks import generate
from omnirun.errors import ConfigError
from omnirun.jobs.identity.footprint import Footprint
from omnirun.jobs.identity.job_identity import ItemDigests, job_settings
from omnirun.jobs.identity.origin import changed_source, dtypes_in, in_dtypes, job_sources, without_written_files
from omnirun.jobs.inputs.items import Item
from omnirun.jobs.job import Job
from omnirun.jobs.metrics import Meter
from omnirun.jobs.store import own_subtitles
from omnirun.jobs.store.journal import Entry
from omnirun.jobs.store.locked_folder import LockedFolder
from omnirun.jobs.store.segment_store import SegmentStore, is_segment, retry_seed, stored_takes
from omnirun.jobs.store.stored import RETRY_SEED, SCRATCH, TAKES, parse_object
from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.system import files

logger = logging.getLogger(__name__)


def run_output_file(job: Job) -> int:
    _check_job(job)
    item = generate.read_source(job)
    assert isinstance(item, Item)
    assert isinstance(item.request, Request)
    request = attrs.evolve(item.request, id=item.id)
    footprint = Footprint(job)
    if job.files.output_file == "-":
        return _stream(job, request, footprint)
    return _write(job, ItemDigests(job, job_settings(job))(item), request, footprint)


def _check_job(job: Job) -> None:
    if job.files.input is not None:
        raise ConfigError("output_file holds one request's audio, and input gives many. Use output=FOLDER.")
    if job.files.output is not None:
        raise ConfigError("output gives a result folder, and output_file one audio file in its place. Keep one.")
    if not job.speaks:
        raise ConfigError("output_file is for audio, and this model makes text. Use +runner=ar_mtp or omni.")
    if job.request.export or (job.request.talker or {}).get("export"):
        raise ConfigError("output_file holds only audio, so request.export would be lost. Use output=FOLDER.")


def _audio_format(job: Job, suffix: str) -> str:
    """The format that the file's suffix names."""
    audio_format = suffix.lower().removeprefix(".")
    if audio_format not in ENCODINGS:
        suffixes = ", ".join(f".{name}" for name in ENCODINGS)
        raise ConfigError(f"output_file must end in one of {suffixes}, or be - for standard output.")
    if job.request.audio_format not in (None, audio_format):
        raise ConfigError(
            f"this output_file is {audio_format}, and request.audio_format is {job.request.audio_format}. "
            "Remove request.audio_format."
        )
    if problem := rate_problem(audio_format, job.request.sample_rate):
        raise ConfigError(problem)
    return audio_format


def _write(job: Job, item: Item, request: Request, footprint: Footprint) -> int:
    path = files.user_path(job.files.output_file or "")
    audio_format = _audio_format(job, path.suffix)
    if not files.can_name_a_file(path.name):
        raise ConfigError(f"output_file cannot have this name. {files.NAME_RULE}")
    paths = [path]
    if job.request.subtitles:
        paths.append(path.with_suffix(f".{job.request.subtitles}"))
    for target in paths:
        _check_replaceable(target, footprint)

    with contextlib.ExitStack() as stack:
        work = stack.enter_context(_work_folder(path, footprint))
        _refuse_foreign_subtitles(job, work, paths)
        run, note = _start(job, item, request, work, stack)
        seed = note.get(RETRY_SEED) if note.get("request_sha256") == item.sha256 else None
        segments = SegmentStore(work, functools.partial(_commit, work), item, seed)
        try:
            result, meter = _speak(run, item, request, segments)
        finally:
            note["sources"] = without_written_files(job, note["sources"])
            _write_note(work, item, note)
        if result.finish_reason not in ("stop", "length"):
            if (seed := retry_seed(result)) is not None:
                _write_note(work, item, note | {"request_sha256": item.sha256, RETRY_SEED: seed})
            logger.error("%s", result.error)
            return 1
        if segments.progress.segments:
            result = segments.joined()
        generate.show(result)
        if not segments.num_samples(result):
            logger.error("the request made no audio, so %s was not written.", path)
            return 1
        _refuse_foreign_subtitles(job, work, paths)  # A file may have come since the job began.
        _save(work, paths, audio_format, result, segments)
        _tidy(work, item, segments)
    for target in paths:
        logger.info("Wrote %s", target)
    logger.info("%s.", meter.summary())
    return 0


def _start(
    job: Job, item: Item, request: Request, work: LockedFolder, stack: contextlib.ExitStack
) -> tuple[generate.Run, dict[str, Any]]:
    """Start an engine that can go on from the stored takes, or else drop them. Also returns the note beside them."""
    sources = job_sources(job)
    note = parse_object(work.read(_note_name(item))) if work.has(_note_name(item)) else {}
    changed = changed_source(note, sources)
    starts_afresh = job.files.overwrite or changed is not None
    if starts_afresh:
        note = {}
    run, facts = generate.start(in_dtypes(job, dtypes_in(note)), request, stack)
    if changed:
        logger.info("%s has changed since the earlier takes, so all of the text is spoken anew.", changed)
    if starts_afresh:
        work.remove_tree(TAKES)
    note = {"sources": sources} | note | dtypes_in(facts())
    _write_note(work, item, note)
    return run, note


def _note_name(item: Item) -> str:
    """The file that holds the origin of the takes that have this item's settings."""
    return f"{TAKES}/{item.settings_sha256}.json"


def _write_note(work: LockedFolder, item: Item, note: dict[str, Any]) -> None:
    if item.is_long:  # Only a long text's takes outlive the job.
        work.make_folder(TAKES)
        work.write_json(_note_name(item), note, SCRATCH)


def _speak(run: generate.Run, item: Item, request: Request, segments: SegmentStore) -> tuple[Result, Meter]:
    """Returns the request's last chunk. Those that are segments have gone to the store."""
    meter = Meter()
    with generate.progress_bar(hidden=not item.is_long) as progress:
        bar = progress.add_task("Generating", total=1)
        for result in run([(segments.seeded(request), segments.progress)]):
            meter.add(result)
            if is_segment(result):
                segments.append(result)
            progress.update(bar, description=meter.status(), completed=meter.requests)
    return result, meter


def _tidy(work: LockedFolder, item: Item, segments: SegmentStore) -> None:
    """Keep only what the run after an edit can use."""
    if segments.progress.segments <= 1:  # An edit leaves nothing of such a text, so its take is not worth a folder.
        work.remove_tree(TAKES)
        return
    for name in segments.obsolete():
        work.remove_tree(name)
    if item.is_long:
        for name in list(work.files_under(TAKES)):
            if name.endswith(".json") and name != _note_name(item):
                work.remove(name)


def _refuse_foreign_subtitles(job: Job, work: LockedFolder, paths: list[Path]) -> None:
    """The user has named the audio file, and so agreed to replace it. They have not named the subtitles."""
    for path in paths[1:]:
        if path.exists() and not job.files.overwrite and not own_subtitles.is_own(path, stored_takes(work)):
            raise ConfigError(
                f"the subtitles would replace '{path}', which omnirun did not write, or which has been edited since. "
                "Move it, give output_file another name, or add overwrite=true."
            )


def _check_replaceable(path: Path, footprint: Footprint) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise ConfigError(f"'{path}' is a folder or a device. Give output_file another name.")
    if source := footprint.read_as(path.stat()):
        raise ConfigError(f"this job reads {source}, and would replace it as '{path}'. Give output_file another name.")


@contextlib.contextmanager
def _work_folder(path: Path, footprint: Footprint) -> Iterator[LockedFolder]:
    """A hidden folder beside the file, for unfinished files and for takes. It goes again unless it holds takes."""
    with LockedFolder(path.with_name(f".{path.name}.omnirun")) as work:
        for name in work.files_under("."):
            _check_replaceable(work.path / name, footprint)
        work.remove_tree(SCRATCH)
        work.make_folder(SCRATCH)
        try:
            yield work
        finally:
            work.remove_tree(SCRATCH)
    with contextlib.suppress(OSError):
        work.path.rmdir()


def _commit(work: LockedFolder, entry: Entry) -> None:
    for partial, name in entry.renames.items():
        work.sync(partial)
        work.rename(partial, name)


def _save(work: LockedFolder, paths: list[Path], audio_format: str, result: Result, segments: SegmentStore) -> None:
    """`paths` are those of the audio and of any subtitles. Neither is replaced until both are written."""
    assert result.sample_rate
    partials = {path: f"{SCRATCH}/{files.partial_name()}" for path in paths}
    audio_path, *subtitles_paths = paths
    pieces = segments.audio(result)
    samples = segments.num_samples(result)
    write_audio(partials[audio_path], pieces, samples, result.sample_rate, audio_format, work.opener)
    for path in subtitles_paths:
        content = subtitles(result.segments or [], "srt" if path.suffix == ".srt" else "vtt").encode()
        with work.open(partials[path], "xb") as file:
            file.write(content)
        own_subtitles.remember(content)
    _commit(work, Entry({partial: f"../{path.name}" for path, partial in partials.items()}))
    work.sync("..")


def _stream(job: Job, request: Request, footprint: Footprint) -> int:
    _audio_format(job, ".wav")
    if job.request.subtitles:
        raise ConfigError("request.subtitles needs a file to lie beside. Give output_file a name, or remove it.")
    if job.ray.workers:
        raise ConfigError("output_file=- streams from this process. Remove ray.workers.")
    if sys.stdout.isatty():
        raise ConfigError("output_file=- would write audio to the terminal. Pipe it to a player, or name a file.")
    descriptor = sys.stdout.fileno()
    if source := footprint.read_as(os.fstat(descriptor)):
        raise ConfigError(f"this job reads {source}, which is its standard output too. Send that elsewhere.")

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Whatever is printed must stay out of the audio.
        engine = stack.enter_context(generate.start_engine(job, request, stack).engine)
        chunks = stack.enter_context(contextlib.closing(engine.stream(request)))
        try:
            last = _send_wav(chunks, descriptor)
        except BrokenPipeError:  # The listener has heard enough.
            return 0
    if last.error:
        logger.error("%s", last.error)
        return 1
    return 0


def _send_wav(chunks: Iterable[Result], descriptor: int) -> Result:
    """Write each chunk's audio as it comes, and print the text of an answer. Returns the last chunk."""
    has_header = False
    has_text = False
    for chunk in chunks:
        if chunk.text:
            print(chunk.text, end="", flush=True)
            has_text = True
        if chunk.audio is None or not chunk.sample_rate:
            continue
        content = to_pcm16(chunk.audio).tobytes()
        if not has_header:
            content = wav_header(chunk.sample_rate) + content
            has_header = True
        while content:  # A pipe may accept only part of a write.
            content = content[os.write(descriptor, content) :]
    if has_text:
        print()
    return chunk
