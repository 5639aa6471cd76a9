"""Writes audio that may be longer than memory."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import soundfile

from omnirun.request.result import Samples

ENCODINGS = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "opus": ("OGG", "OPUS"),
}
_MAX_WAV_SAMPLES = 2**31 - 64  # its sizes have 32 bits; RF64 is the same file with 64


def write_audio(
    path: str | Path,
    pieces: Iterable[Samples],
    samples: int,
    rate: int,
    audio_format: str,
    opener: Callable[[str, int], int] | None = None,
) -> None:
    """Raises OSError. libsndfile gets a descriptor: from a Python file's callbacks, it would swallow Ctrl-C."""
    container, subtype = ENCODINGS[audio_format]
    container = "RF64" if container == "WAV" and samples > _MAX_WAV_SAMPLES else container
    with open(path, "w+b", buffering=0, opener=opener) as file:
        try:
            with soundfile.SoundFile(os.dup(file.fileno()), "w", rate, 1, subtype, format=container) as audio:
                for piece in pieces:
                    audio.write(piece)
        except soundfile.SoundFileError as error:
            raise OSError(f"audio cannot be written ({error})") from None
        finally:
            # libsndfile hides why a write failed, and some failures altogether. One more byte meets the same error.
            size = file.seek(0, os.SEEK_END)
            file.write(b"\0")
            file.truncate(size)
