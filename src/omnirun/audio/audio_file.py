"""Writes an audio file piece by piece, so that the audio need not fit in memory."""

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
_MAX_WAV_SAMPLES = 2**31 - 64  # WAV stores sizes in 32 bits. RF64 is the same format with 64-bit sizes.
_OPUS_RATES = 8000, 12_000, 16_000, 24_000, 48_000


def rate_problem(audio_format: str | None, rate: int | None) -> str | None:
    """Why a file of this format cannot have the sample rate that a request asks for, or None if it can."""
    if audio_format != "opus" or rate is None or rate in _OPUS_RATES:
        return None
    return f"opus cannot have this sample_rate. Give one of {', '.join(map(str, _OPUS_RATES))}, or another format."


def write_audio(
    path: str | Path,
    pieces: Iterable[Samples],
    samples: int,
    rate: int,
    audio_format: str,
    opener: Callable[[str, int], int] | None = None,
) -> None:
    """Write `pieces`, which hold `samples` samples in all, as one mono file. Raises OSError if that fails."""
    container, subtype = ENCODINGS[audio_format]
    if container == "WAV" and samples > _MAX_WAV_SAMPLES:
        container = "RF64"
    with open(path, "w+b", buffering=0, opener=opener) as file:
        try:
            # Pass a descriptor: libsndfile would write a Python file through callbacks, which swallow Ctrl-C.
            with soundfile.SoundFile(os.dup(file.fileno()), "w", rate, 1, subtype, format=container) as audio:
                for piece in pieces:
                    audio.write(piece)
        except soundfile.SoundFileError as error:
            raise OSError(f"audio cannot be written ({error})") from None
        finally:
            # libsndfile hides why a write failed, and hides some failures altogether.
            # Writing one more byte here raises the real error.
            size = file.seek(0, os.SEEK_END)
            file.write(b"\0")
            file.truncate(size)
