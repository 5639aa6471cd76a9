"""task=generate: runs one request, or a file of requests, into a result folder or into one audio file."""

import logging

from omnirun.audio.audio_file import ENCODINGS, rate_problem
from omnirun.errors import ConfigError
from omnirun.jobs.job import Job
from omnirun.jobs.run import run_job
from omnirun.jobs.stream import stream_audio
from omnirun.system import files

logger = logging.getLogger(__name__)

_AUDIO_SUFFIXES = tuple(f".{name}" for name in ENCODINGS)


def run_generate(job: Job) -> int:
    if job.files.output_file is None:
        _check_output(job)
    else:
        _check_output_file(job, job.files.output_file)
    return stream_audio(job) if job.files.output_file == "-" else run_job(job)


def _check_output(job: Job) -> None:
    output = job.files.output or ""
    if output == "-" or output.lower().endswith(_AUDIO_SUFFIXES):
        logger.warning("output names a folder, even as '%s'. For the audio alone, write output_file instead.", output)
    if job.speaks and (problem := rate_problem(job.request.audio_format, job.request.sample_rate)):
        raise ConfigError(problem)


def _check_output_file(job: Job, name: str) -> None:
    if job.files.input is not None:
        raise ConfigError("output_file holds one request's audio, and input gives many. Use output=FOLDER.")
    if job.files.output is not None:
        raise ConfigError("output gives a result folder, and output_file one audio file in its place. Keep one.")
    if not job.speaks:
        raise ConfigError("output_file is for audio, and this model makes text. Use +runner=ar_mtp or omni.")
    if job.request.export or (job.request.talker or {}).get("export"):
        raise ConfigError("output_file holds only audio, so request.export would be lost. Use output=FOLDER.")

    path = files.user_path(name)
    audio_format = "wav" if name == "-" else path.suffix.lower().removeprefix(".")
    if audio_format not in ENCODINGS:
        raise ConfigError(f"output_file must end in one of {', '.join(_AUDIO_SUFFIXES)}, or be - for standard output.")
    if job.request.audio_format not in (None, audio_format):
        raise ConfigError(
            f"this output_file is {audio_format}, and request.audio_format is {job.request.audio_format}. "
            "Remove request.audio_format."
        )
    if problem := rate_problem(audio_format, job.request.sample_rate):
        raise ConfigError(problem)
    if not files.can_name_a_file(path.name):
        raise ConfigError(f"output_file cannot have this name. {files.NAME_RULE}")
