"""Reads and checks recordings: a voice to clone, or audio input for a model."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

import attrs
import numpy as np

from omnirun.audio import containers
from omnirun.errors import RequestError
from omnirun.request.payload import to_tensor
from omnirun.request.result import Samples
from omnirun.system.files import user_path

if TYPE_CHECKING:
    import av

_MIN_RATE = 1000
_MAX_RATE = 192_000
_MAX_CHANNELS = 8
# The most samples to decode, summed over the channels. A small file can decode to any number of them.
_MAX_VALUES = 60 * _MAX_RATE * _MAX_CHANNELS
_SILENT = 1e-4  # -80 dBFS
_VORBIS_BLOCK = 4096  # the most samples that a packet holds
# FFmpeg skips a damaged stretch of these containers without an error, which leaves a gap in the packets' times. Each
# has the shortest gap, in seconds, that counts as damage. A browser's WebM has short ones when its machine is busy.
_DAMAGED_GAP_S = {"ogg": 0.1, "flac": 0.01, "matroska,webm": 0.5}
# A header may promise this much more than its file holds, since programs estimate a length, or count the header too.
_SPARE_SECONDS = 0.1
_SPARE_MP3_FRAMES = 2
_TAG = re.compile(b"ID3|TAG|LYRICSBEGIN")  # one of these lies between MP3 files that were joined
_ZEROS = bytes(32)
_CANCELLED = 0.05  # channels have opposite signs if their sum keeps less than this share of their energy
# FFmpeg's names for the containers that hold their own sound. Playlists and scripts, which name other files and URLs,
# must stay off this list, because a recording may be a stranger's upload.
_CONTAINERS = "wav,w64,aiff,au,caf,nistsphere,voc,ircam,flac,mp3,aac,amr,ogg,mov,matroska,asf,avi"


@attrs.frozen(eq=False)
class Reference:
    """A decoded recording, at its original sample rate."""

    samples: Samples = attrs.field(repr=False)  # mono
    rate: int

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(b"%d " % self.rate + self.samples.tobytes()).digest()


def read_reference(source: object) -> Reference:
    """Reads the recording of a voice to clone. Raises RequestError."""
    reference = _read(source, "ref_audio", min_seconds=0.25, max_seconds=60)
    if np.abs(reference.samples).max() < _SILENT:
        raise RequestError("ref_audio is silent. Give a recording of speech.")
    return reference


def read_recording(source: object) -> Reference:
    """Reads one recording of a request's `audio` input. Raises RequestError."""
    return _read(source, "audio", min_seconds=0.05, max_seconds=900)


def recordings(audio: object) -> list[object]:
    """Returns a request's `audio` field as a list. The field holds one recording or a list of them."""
    match audio:
        case None:
            return []
        case (_, int() | np.integer()):  # one recording, as (samples, rate)
            return [audio]
    return list(audio) if isinstance(audio, list | tuple) else [audio]


def _read(source: object, name: str, min_seconds: float, max_seconds: int) -> Reference:
    """Reads a path, a file's bytes, or (samples, rate). `name` is the field to blame in a RequestError."""
    match source:
        case str() | os.PathLike():
            path = user_path(source)
            if not os.path.isfile(path):
                raise RequestError(f"{name} {str(path)[:300]!r} is not a file. Give the path of a recording.")
            try:
                with path.open("rb") as file:
                    samples, rate = _decode(file, name, max_seconds)
            except OSError as error:
                raise RequestError(f"{name} cannot be read: {error}") from None
        case bytes():
            with tempfile.TemporaryFile() as copy:
                copy.write(source)
                copy.seek(0)
                samples, rate = _decode(copy, name, max_seconds)
        case (values, int() | np.integer() as given_rate):
            samples = _channels_last(values, name)
            rate = int(given_rate)
        case _:
            raise RequestError(f"{name} must be a path, the bytes of an audio file, or (samples, sample rate).")
    max_seconds = _allowed_seconds(name, samples.shape[1], rate, max_seconds)
    seconds = len(samples) / rate
    if not min_seconds <= seconds <= max_seconds:
        length = f"over {max_seconds}" if seconds > max_seconds else f"{seconds:.2f}"
        raise RequestError(f"{name} lasts {length} s. Give {min_seconds} to {max_seconds} s of speech.")
    mono = _mixed_down(samples)
    if not np.isfinite(mono).all():
        raise RequestError(f"{name} holds samples that are not numbers. Export it again.")
    return Reference(mono, rate)


def _decode(file: BinaryIO, name: str, max_seconds: int) -> tuple[Samples, int]:
    """Returns the first audio track as [samples, channels], and its rate. Decoding stops just past `max_seconds`."""
    import av

    # FFmpeg gets a file descriptor and no other protocol, so it can open nothing else. A Python file object would not
    # do, because FFmpeg swallows a Ctrl-C that arrives in its callbacks.
    options = {
        "fd": str(file.fileno()),
        "protocol_whitelist": "fd",
        "format_whitelist": _CONTAINERS,
        "codec_whitelist": _audio_decoders(),
    }
    # Before version 19, PyAV raises on a tag that is not UTF-8 unless it is given this argument, which 19 removed.
    tag_options: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open("fd:", container_options=options, **tag_options) as container:
            if not container.streams.audio:
                raise RequestError(f"{name} has no audio track. Give a recording of speech.")
            samples, rate = _join_frames(_frames(container, file, name), name, max_seconds)
            stream = container.streams.audio[0]
            is_vorbis = (container.format.name, stream.codec_context.name) == ("ogg", "vorbis")
            stated_length = stream.duration or 0
            # FFmpeg leaves the last block's padding on a Vorbis stream that fits in one Ogg page.
            if is_vorbis and stated_length and 0 < len(samples) - stated_length < _VORBIS_BLOCK:
                samples = samples[:stated_length]
            return samples, rate
    except av.FFmpegError:
        raise RequestError(
            f"{name} is damaged, or is not WAV, FLAC, MP3, M4A, Ogg or WebM. Save it as one of those."
        ) from None


def _frames(container: "av.container.InputContainer", file: BinaryIO, name: str) -> Iterator["av.AudioFrame"]:
    """Yields the first audio track's frames. Raises RequestError if a part of the sound is known to be missing."""
    import av

    stream = container.streams.audio[0]
    kind = container.format.name
    seconds = 0.0
    expected_pts = None
    skipped = b""  # the first of the packets since the last sound that held none
    offsets = []  # of the packets in the file
    fault = containers.first_fault(file.fileno(), kind)
    for packet in container.demux(stream):
        if packet.pos is not None:
            if fault is not None and packet.pos >= fault:
                break
            offsets.append(packet.pos)
        if packet.pts is not None and kind in _DAMAGED_GAP_S:
            if expected_pts is not None and (packet.pts - expected_pts) * packet.time_base > _DAMAGED_GAP_S[kind]:
                raise _damaged(name, seconds)
            expected_pts = packet.pts + packet.duration if packet.duration else None
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            # In these formats a tag, some padding or half of a last sample can arrive as an audio packet.
            if kind not in ("mp3", "aac", "wav"):
                raise _damaged(name, seconds) from None
            skipped = skipped or bytes(packet)
            continue
        is_blank = bytes(packet).startswith(_ZEROS)
        if is_blank and (kind == "mp3" or stream.codec_context.name == "opus"):  # these decoders do not object to it
            skipped = skipped or bytes(packet)
        if frames:
            if skipped and seconds and not _TAG.search(skipped):
                raise _damaged(name, seconds)
            skipped = b""
        seconds += sum(frame.samples / frame.sample_rate for frame in frames)
        yield from frames
    if fault is not None or _is_cut_short(container, file.fileno(), seconds, offsets):
        raise _damaged(name, seconds)


def _is_cut_short(
    container: "av.container.InputContainer", descriptor: int, seconds: float, packet_offsets: list[int]
) -> bool:
    """Whether the file's header promises more than the `seconds` and the packets that it held.

    FFmpeg's own figure for a stream's length comes from the header in only a few formats. In others it is a guess.
    """
    stream = container.streams.audio[0]
    if container.format.name in ("flac", "nistsphere"):
        return round(seconds * stream.rate) < (stream.duration or 0)
    if container.format.name == "mp3" and packet_offsets:
        stated_frames = containers.stated_mp3_frames(descriptor, packet_offsets[0])
        return stated_frames > len(packet_offsets) + _SPARE_MP3_FRAMES
    stated_seconds = seconds * containers.stated_size(descriptor) / os.fstat(descriptor).st_size
    return stated_seconds > seconds + _SPARE_SECONDS


def _damaged(name: str, seconds: float) -> RequestError:
    return RequestError(
        f"{name} is damaged or cut short at {seconds:.1f} s, where a part of its sound is lost. Export it again."
    )


def _join_frames(frames: Iterable["av.AudioFrame"], name: str, max_seconds: int) -> tuple[Samples, int]:
    import av

    to_floats = av.AudioResampler(format="flt")  # interleaved, with the same channels and rate
    values = bytearray()
    channels = 0
    rate = 0
    length = 0
    for frame in frames:
        if not length:
            channels = frame.layout.nb_channels
            rate = frame.sample_rate
            max_seconds = _allowed_seconds(name, channels, rate, max_seconds)
        if (frame.layout.nb_channels, frame.sample_rate) != (channels, rate):
            raise RequestError(f"{name} changes its rate or its channels part of the way through. Export it again.")
        for converted in to_floats.resample(frame):
            values += converted.to_ndarray().tobytes()
        length += frame.samples
        if length > max_seconds * rate:
            break
    if not length:
        raise RequestError(f"{name} holds no sound. Give a recording of speech.")
    return np.frombuffer(values, np.float32).reshape(-1, channels), rate


@functools.cache
def _audio_decoders() -> str:
    """Returns the names of FFmpeg's audio decoders, as a whitelist.

    If other decoders were allowed, FFmpeg would decode a video's first pictures, of any size, while it opens the file.
    """
    import av

    names = []
    for name in av.codecs_available:
        with contextlib.suppress(ValueError):  # raised for a codec that can only encode
            if av.Codec(name, "r").type == "audio":
                names.append(name)
    return ",".join(names)


def _mixed_down(samples: Samples) -> Samples:
    """Returns the mean of the channels, or the loudest channel if a miswired microphone has made them cancel out."""
    mean: Samples = samples.mean(1)
    energies = np.einsum("sc,sc->c", samples, samples)
    energy_of_sum = np.einsum("s,s->", mean, mean) * len(energies) ** 2
    if energy_of_sum < _CANCELLED * energies.sum():
        return samples[:, int(energies.argmax())].copy()
    return mean


def _channels_last(values: object, name: str) -> Samples:
    """Returns the values as [samples, channels]. Of two dimensions, the shorter is taken to be the channels."""
    samples = to_tensor(name, values)
    if not samples.is_floating_point() or samples.dim() not in (1, 2):
        raise RequestError(f"{name}'s samples must be floats from -1 to 1, in one or two dimensions.")
    if samples.dim() == 1:
        samples = samples[:, None]
    if len(samples) < samples.shape[1]:
        samples = samples.T
    return samples.float().numpy()


def _allowed_seconds(name: str, channels: int, rate: int, max_seconds: int) -> int:
    """Checks the channel count and the rate. Returns `max_seconds`, lowered if needed to stay within _MAX_VALUES."""
    if not (_MIN_RATE <= rate <= _MAX_RATE and 0 < channels <= _MAX_CHANNELS):
        raise RequestError(
            f"{name} has {channels} channels at {rate} Hz. "
            f"Give at most {_MAX_CHANNELS}, at {_MIN_RATE:,} to {_MAX_RATE:,} Hz."
        )
    return min(max_seconds, _MAX_VALUES // (channels * rate))
