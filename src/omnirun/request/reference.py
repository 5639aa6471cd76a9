"""A recording of the voice to clone."""

import hashlib
import io
import os
from pathlib import Path
from typing import BinaryIO

import attrs
import numpy as np
import soundfile

from omnirun.errors import RequestError
from omnirun.request.payload import to_tensor
from omnirun.request.result import Samples

MIN_SECONDS, MAX_SECONDS = 0.25, 60
_MIN_RATE, _MAX_RATE, _MAX_CHANNELS = 1000, 192_000, 8
_SILENT = 1e-4  # -80 dBFS


@attrs.frozen(eq=False)
class Reference:
    samples: Samples = attrs.field(repr=False)  # mono
    rate: int

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(b"%d " % self.rate + self.samples.tobytes()).digest()


def read_reference(source: object) -> Reference:
    """From a path, a file's bytes, or (samples, rate). Raises RequestError."""
    match source:
        case str() | os.PathLike():
            if not (path := Path(source).expanduser()).is_file():
                raise RequestError(f"ref_audio {str(path)[:300]!r} is not a file. Give the path of a recording.")
            with path.open("rb") as file:
                samples, rate = _decode(file)
        case bytes():
            samples, rate = _decode(io.BytesIO(source))
        case (values, int() | np.integer() as given_rate):
            samples, rate = _by_channel(values), int(given_rate)
        case _:
            raise RequestError("ref_audio must be a path, the bytes of an audio file, or (samples, sample rate).")
    _check_size(len(samples), samples.shape[1], rate)
    mono = samples.mean(1)
    if not np.isfinite(mono).all():
        raise RequestError("ref_audio holds samples that are not numbers. Export it again.")
    if np.abs(mono).max() < _SILENT:
        raise RequestError("ref_audio is silent. Give a recording of speech.")
    return Reference(mono, rate)


def _decode(file: BinaryIO) -> tuple[Samples, int]:
    try:
        with soundfile.SoundFile(file) as audio:
            _check_size(audio.frames, audio.channels, audio.samplerate)
            return audio.read(audio.frames, "float32", always_2d=True), audio.samplerate
    except soundfile.SoundFileError:
        raise RequestError("ref_audio is damaged, or is not WAV, FLAC, MP3 or Ogg. Save it as one of those.") from None


def _by_channel(values: object) -> Samples:
    samples = to_tensor("ref_audio", values)
    if not samples.is_floating_point() or samples.dim() not in (1, 2):
        raise RequestError("ref_audio's samples must be floats from -1 to 1, in one or two dimensions.")
    samples = samples[:, None] if samples.dim() == 1 else samples
    return (samples.T if len(samples) < samples.shape[1] else samples).float().numpy()


def _check_size(frames: int, channels: int, rate: int) -> None:
    if not (_MIN_RATE <= rate <= _MAX_RATE and 0 < channels <= _MAX_CHANNELS):
        raise RequestError(
            f"ref_audio has {channels} channels at {rate} Hz. "
            f"Give at most {_MAX_CHANNELS}, at {_MIN_RATE:,} to {_MAX_RATE:,} Hz."
        )
    if not MIN_SECONDS <= frames / rate <= MAX_SECONDS:
        raise RequestError(f"ref_audio lasts {frames / rate:.2f} s. Give {MIN_SECONDS} to {MAX_SECONDS} s of speech.")
