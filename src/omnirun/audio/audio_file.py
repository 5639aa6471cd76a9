"""Encodes audio piece by piece, for a file on disk or for a response, so that it need not fit in memory."""

import io
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import numpy.typing as npt

from omnirun.audio.wav import wav_header
from omnirun.request.result import Samples

AudioFormat = Literal["wav", "pcm", "mp3", "opus", "flac", "aac", "ulaw", "alaw"]
ENCODINGS = "wav", "flac", "mp3", "opus"  # the formats that a job writes

# FFmpeg's container for each format, its codec, and the container's options.
_CODECS: dict[str, tuple[str, str, dict[str, str]]] = {
    "mp3": ("mp3", "libmp3lame", {"id3v2_version": "0"}),
    "opus": ("ogg", "libopus", {}),
    "flac": ("flac", "flac", {"metadata_header_padding": "0"}),
    "aac": ("adts", "aac", {}),
    "ulaw": ("mulaw", "pcm_mulaw", {}),
    "alaw": ("alaw", "pcm_alaw", {}),
    "rf64": ("wav", "pcm_s16le", {"rf64": "always"}),
}
_BIT_RATE = 64_000
_STORED_OPUS_BIT_RATE = 40_000  # Opus is chosen for small files
_MAX_WAV_SAMPLES = 2**31 - 64  # WAV stores sizes in 32 bits. RF64 is the same format with 64-bit sizes.
_OPUS_RATES = 8000, 12_000, 16_000, 24_000, 48_000


class Encoder:
    """Writes mono 16-bit samples to an empty file. If that can seek, its header gets their number at the end.

    FFmpeg does the work, except for WAV and bare PCM, which are not worth the time that importing it takes.
    """

    def __init__(self, file: BinaryIO, audio_format: str, rate: int, max_bit_rate: int = _BIT_RATE) -> None:
        self.num_samples = 0
        self.uses_ffmpeg = audio_format in _CODECS
        self._file = file
        self._format = audio_format
        self._rate = rate
        self._bit_rate = min(max_bit_rate, 4 * rate)
        self._container: Any = None
        if audio_format == "wav":
            file.write(wav_header(rate))

    def write(self, pcm: npt.NDArray[np.int16], *, last: bool) -> None:
        """Raises OSError if the audio cannot be written."""
        if self.uses_ffmpeg:
            self._compress(pcm, last)
        else:
            self._file.write(pcm.tobytes())
        self.num_samples += len(pcm)
        if last and self._format == "wav" and self._file.seekable():
            self._file.seek(0)
            self._file.write(wav_header(self._rate, 2 * self.num_samples))

    def _compress(self, pcm: npt.NDArray[np.int16], last: bool) -> None:
        import av

        if last and not (len(pcm) or self.num_samples):
            # A container writes its header with its first packet, so empty audio needs one silent sample.
            pcm = np.zeros(1, pcm.dtype)
        try:
            if self._container is None:
                self._container = self._new_container()
            [stream] = self._container.streams
            if len(pcm):
                frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
                frame.sample_rate = self._rate
                frame.pts = self.num_samples
                frame.time_base = Fraction(1, self._rate)
                self._container.mux(stream.encode(frame))
            if last:
                self._container.mux(stream.encode(None))
                self._container.close()
        except av.FFmpegError as error:
            raise OSError(f"audio cannot be written ({error.strerror})") from None

    def _new_container(self) -> Any:
        import av

        name, codec, options = _CODECS[self._format]
        if not self._file.seekable():
            options = options | {"flush_packets": "1"}
            if name == "ogg":  # It holds packets back until a page is full, by default for a second.
                options["page_duration"] = "20000"  # microseconds
        # FFmpeg would write a Python file through callbacks, in which a file on disk can swallow Ctrl-C.
        target = self._file if isinstance(self._file, io.BytesIO) else f"/dev/fd/{self._file.fileno()}"
        container = av.open(target, "w", name, container_options=options)
        stream: Any = container.add_stream(codec, self._rate, layout="mono")
        stream.bit_rate = self._bit_rate
        return container


def rate_problem(audio_format: str | None, rate: int | None) -> str | None:
    """Why audio in this format cannot have the sample rate that a request asks for, or None if it can."""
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
    is_huge_wav = audio_format == "wav" and samples > _MAX_WAV_SAMPLES
    max_bit_rate = _STORED_OPUS_BIT_RATE if audio_format == "opus" else _BIT_RATE
    with open(path, "wb", opener=opener) as file:
        encoder = Encoder(file, "rf64" if is_huge_wav else audio_format, rate, max_bit_rate)
        for piece in pieces:
            encoder.write(_quantized(piece, audio_format), last=False)
        encoder.write(np.empty(0, np.int16), last=True)


def _quantized(samples: Samples, audio_format: str) -> npt.NDArray[np.int16]:
    """The samples that `soundfile.write` would store. For WAV it rounds to 32 bits, and keeps the upper 16."""
    scaled = np.floor(np.rint(samples * 2**31) / 2**16) if audio_format == "wav" else np.rint(samples * 2**15)
    pcm: npt.NDArray[np.int16] = scaled.clip(-(2**15), 2**15 - 1).astype("<i2")
    return pcm
