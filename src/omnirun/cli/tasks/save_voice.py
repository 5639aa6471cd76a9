"""task=save_voice: saves a recording as a named voice, without loading a model."""

import logging

from omnirun.audio.recordings import read_reference
from omnirun.audio.voices import Voice, VoiceFolder
from omnirun.errors import ConfigError, RequestError
from omnirun.jobs.job import Job
from omnirun.system.files import user_path

logger = logging.getLogger(__name__)


def run_save_voice(job: Job) -> int:
    request = job.request
    if request.voice is None or request.ref_audio is None:
        raise ConfigError("task=save_voice needs request.voice=NAME and request.ref_audio=FILE.")
    folder = VoiceFolder(job.engine.voices_dir)
    try:
        voice = Voice(read_reference(request.ref_audio), request.ref_text)
        old = folder.find(request.voice)
        if old and old.exists() and isinstance(request.ref_audio, str) and old.samefile(user_path(request.ref_audio)):
            raise RequestError(f"the voice would replace its own recording, {old}. Choose another name.")
        path = folder.save(request.voice, voice, overwrite=job.files.overwrite)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    logger.info("Wrote %s. A model that clones speaks with it as request.voice=%s", path, request.voice)
    return 0
