"""Recordings: of a voice to clone, or for a model to listen to."""

import hashlib
import os
import tempfile
from typing import BinaryIO

import attrs
import numpy as np
import soundfile

from omnirun.errors import RequestError
from omnirun.files import user_path
from omnirun.request.payload import to_tensor
from omnirun.request.result import Samples

_MIN_RATE, _MAX_RATE, _MAX_CHANNELS = 1000, 192_000, 8
_MAX_VALUES = 60 * _MAX_RATE * _MAX_CHANNELS  # in all channels; a small file can decode to any number
_SILENT = 1e-4  # -80 dBFS


@attrs.frozen(eq=False)
class Reference:
    samples: Samples = attrs.field(repr=False)  # mono
    rate: int

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(b"%d " % self.rate + self.samples.tobytes()).digest()


def read_reference(source: object) -> Reference:
    """A voice to clone."""
    reference = _read(source, "ref_audio", 0.25, 60)
    if np.abs(reference.samples).max() < _SILENT:
        raise RequestError("ref_audio is silent. Give a recording of speech.")
    return reference


def read_recording(source: object) -> Reference:
    """Something to listen to."""
    return _read(source, "audio", 0.05, 900)


def recordings(audio: object) -> list[object]:
    """The `audio` field, which is one recording or a list of them."""
    match audio:
        case None:
            return []
        case (_, int() | np.integer()):
            return [audio]
    return list(audio) if isinstance(audio, list | tuple) else [audio]


def _read(source: object, name: str, shortest: float, longest: int) -> Reference:
    """From a path, a file's bytes, or (samples, rate). Raises RequestError."""
    match source:
        case str() | os.PathLike():
            if not (path := user_path(source)).is_file():
                raise RequestError(f"{name} {str(path)[:300]!r} is not a file. Give the path of a recording.")
            with path.open("rb") as file:
                samples, rate = _decode(file, name, longest)
        case bytes():
            with tempfile.TemporaryFile() as copy:
                copy.write(source)
                copy.seek(0)
                samples, rate = _decode(copy, name, longest)
        case (values, int() | np.integer() as given_rate):
            samples, rate = _by_channel(values, name), int(given_rate)
        case _:
            raise RequestError(f"{name} must be a path, the bytes of an audio file, or (samples, sample rate).")
    longest = _allowed_seconds(name, samples.shape[1], rate, longest)
    if not shortest <= (seconds := len(samples) / rate) <= longest:
        length = f"over {longest}" if seconds > longest else f"{seconds:.2f}"
        raise RequestError(f"{name} lasts {length} s. Give {shortest} to {longest} s of speech.")
    mono = samples.mean(1)
    if not np.isfinite(mono).all():
        raise RequestError(f"{name} holds samples that are not numbers. Export it again.")
    return Reference(mono, rate)


class _Forwards(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read, which fails in a FLAC file that was streamed."""

    def seekable(self) -> bool:
        return False


def _decode(file: BinaryIO, name: str, longest: int) -> tuple[Samples, int]:
    """Up to just past the limit. libsndfile gets a descriptor: in a Python file's callbacks it would swallow Ctrl-C."""
    try:
        with _Forwards(os.dup(file.fileno())) as audio:
            longest = _allowed_seconds(name, audio.channels, rate := audio.samplerate, longest)
            samples = audio.read(min(audio.frames, longest * rate + 1), "float32", always_2d=True)
            unread = os.fstat(file.fileno()).st_size - 1.05 * os.lseek(file.fileno(), 0, os.SEEK_CUR) > 4096
            # It stops at the length that a header gives, or that it guesses from an MP3's first frame.
            if unread and len(samples) <= longest * rate and (audio.format == "MP3" or not len(samples)):
                raise RequestError(f"{name}'s header does not give its true length. Save it again, or as WAV.")
            return samples, rate
    except soundfile.SoundFileError:
        raise RequestError(f"{name} is damaged, or is not WAV, FLAC, MP3 or Ogg. Save it as one of those.") from None


def _by_channel(values: object, name: str) -> Samples:
    samples = to_tensor(name, values)
    if not samples.is_floating_point() or samples.dim() not in (1, 2):
        raise RequestError(f"{name}'s samples must be floats from -1 to 1, in one or two dimensions.")
    samples = samples[:, None] if samples.dim() == 1 else samples
    return (samples.T if len(samples) < samples.shape[1] else samples).float().numpy()


def _allowed_seconds(name: str, channels: int, rate: int, longest: int) -> int:
    if not (_MIN_RATE <= rate <= _MAX_RATE and 0 < channels <= _MAX_CHANNELS):
        raise RequestError(
            f"{name} has {channels} channels at {rate} Hz. "
            f"Give at most {_MAX_CHANNELS}, at {_MIN_RATE:,} to {_MAX_RATE:,} Hz."
        )
    return min(longest, _MAX_VALUES // (channels * rate))
