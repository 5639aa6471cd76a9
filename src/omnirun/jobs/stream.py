"""`output_file=-`: streams one request's audio to standard output, and stores nothing."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable

import attrs

from omnirun.audio.wav import to_pcm16, wav_header
from omnirun.errors import ConfigError
from omnirun.jobs.engines import start_engine
from omnirun.jobs.identity.footprint import Footprint
from omnirun.jobs.job import Job
from omnirun.jobs.source import read_source
from omnirun.request.result import Result

logger = logging.getLogger(__name__)


def stream_audio(job: Job) -> int:
    """Returns the exit status."""
    source = read_source(job)
    assert source.single
    assert source.single_request
    request = attrs.evolve(source.single_request, id=source.single.id)
    if job.request.subtitles:
        raise ConfigError("request.subtitles needs a file to lie beside. Give output_file a name, or remove it.")
    if job.ray.workers:
        raise ConfigError("output_file=- streams from this process. Remove ray.workers.")
    if sys.stdout.isatty():
        raise ConfigError("output_file=- would write audio to the terminal. Pipe it to a player, or name a file.")
    descriptor = sys.stdout.fileno()
    if name := Footprint(job).read_as(os.fstat(descriptor)):
        raise ConfigError(f"this job reads {name}, which is its standard output too. Send that elsewhere.")

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Whatever is printed must stay out of the audio.
        engine = stack.enter_context(start_engine(job, request, stack).engine)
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
