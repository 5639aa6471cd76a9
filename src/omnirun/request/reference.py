"""Recordings: of a voice to clone, or for a model to listen to."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

import attrs
import numpy as np

from omnirun.errors import RequestError
from omnirun.files import user_path
from omnirun.request.payload import to_tensor
from omnirun.request.result import Samples

if TYPE_CHECKING:
    import av

_MIN_RATE, _MAX_RATE, _MAX_CHANNELS = 1000, 192_000, 8
_MAX_VALUES = 60 * _MAX_RATE * _MAX_CHANNELS  # in all channels; a small file can decode to any number
_SILENT = 1e-4  # -80 dBFS
_VORBIS_BLOCK = 4096  # the most samples that a packet holds
_CANCELLED = 0.05  # channels that keep less of their energy than this when added have opposite signs
# FFmpeg's names for the containers that hold their own sound. Playlists and scripts, which name other files and URLs,
# must stay off this list, because a recording may be a stranger's upload.
_CONTAINERS = "wav,w64,aiff,au,caf,nistsphere,voc,ircam,flac,mp3,aac,amr,ogg,mov,matroska,asf,avi"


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
    mono = _mixed_down(samples)
    if not np.isfinite(mono).all():
        raise RequestError(f"{name} holds samples that are not numbers. Export it again.")
    return Reference(mono, rate)


def _decode(file: BinaryIO, name: str, longest: int) -> tuple[Samples, int]:
    """The first audio track as [samples, channels], and its rate. Decoding stops just past the limit on length."""
    import av

    # FFmpeg gets a descriptor and no other protocol, so it can open nothing else. It would swallow Ctrl-C in the
    # callbacks of a Python file.
    options = {
        "fd": str(file.fileno()),
        "protocol_whitelist": "fd",
        "format_whitelist": _CONTAINERS,
        "codec_whitelist": _audio_decoders(),
    }
    try:
        with av.open("fd:", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise RequestError(f"{name} has no audio track. Give a recording of speech.")
            samples, rate = _gathered(_frames(container), name, longest)
            stream = container.streams.audio[0]
            is_vorbis = (container.format.name, stream.codec_context.name) == ("ogg", "vorbis")
            stated = stream.duration or 0
            # FFmpeg leaves the last block's padding on a Vorbis stream that fits in one Ogg page.
            if is_vorbis and stated and 0 < len(samples) - stated < _VORBIS_BLOCK:
                samples = samples[:stated]
            return samples, rate
    except (av.FFmpegError, EOFError):
        raise RequestError(
            f"{name} is damaged, or is not WAV, FLAC, MP3, M4A, Ogg or WebM. Save it as one of those."
        ) from None


def _frames(container: "av.container.InputContainer") -> Iterator["av.AudioFrame"]:
    """Raises EOFError if a part of the sound is known to be missing."""
    import av

    stream, kind = container.streams.audio[0], container.format.name
    length = 0
    for packet in container.demux(stream):
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            if kind in ("mp3", "aac", "wav"):  # a tag, some padding or half a last sample arrives as a packet of sound
                continue
            raise
        length += sum(frame.samples for frame in frames)
        yield from frames
    if kind == "flac" and length < (stream.duration or 0):  # FFmpeg passes over a damaged stretch without an error
        raise EOFError


def _gathered(frames: Iterable["av.AudioFrame"], name: str, longest: int) -> tuple[Samples, int]:
    import av

    to_floats = av.AudioResampler(format="flt")  # interleaved, with the same channels and rate
    values = bytearray()
    channels, rate, length = 0, 0, 0
    for frame in frames:
        if not length:
            channels, rate = frame.layout.nb_channels, frame.sample_rate
            longest = _allowed_seconds(name, channels, rate, longest)
        if (frame.layout.nb_channels, frame.sample_rate) != (channels, rate):
            raise RequestError(f"{name} changes its rate or its channels part of the way through. Export it again.")
        for converted in to_floats.resample(frame):
            values += converted.to_ndarray().tobytes()
        length += frame.samples
        if length > longest * rate:
            break
    if not length:
        raise RequestError(f"{name} holds no sound. Give a recording of speech.")
    return np.frombuffer(values, np.float32).reshape(-1, channels), rate


@functools.cache
def _audio_decoders() -> str:
    """Given any others, FFmpeg would decode a video's first pictures, of whatever size, while it opens the file."""
    import av

    names = []
    for name in av.codecs_available:
        with contextlib.suppress(ValueError):  # it is only an encoder
            if av.Codec(name, "r").type == "audio":
                names.append(name)
    return ",".join(names)


def _mixed_down(samples: Samples) -> Samples:
    """The mean of the channels, or the loudest of them if a miswired microphone has made them cancel out."""
    mean: Samples = samples.mean(1)
    energies = np.einsum("sc,sc->c", samples, samples)
    energy_of_sum = np.einsum("s,s->", mean, mean) * len(energies) ** 2
    if energy_of_sum < _CANCELLED * energies.sum():
        return samples[:, int(energies.argmax())].copy()
    return mean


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
