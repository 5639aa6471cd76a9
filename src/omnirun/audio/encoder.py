"""Encodes audio samples as the bytes of one audio file, a chunk at a time."""

import io
from fractions import Fraction
from typing import Any, Literal

import av
import numpy as np

from omnirun.audio.wav import to_pcm16, wav_header
from omnirun.request.result import Samples

AudioFormat = Literal["wav", "pcm", "mp3", "opus", "flac", "aac", "ulaw", "alaw"]
MEDIA_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "flac": "audio/flac",
    "aac": "audio/aac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "ulaw": "audio/basic",
    "alaw": "audio/PCMA",
}

_WAV_HEADER_BYTES = 44
_BITS_PER_SECOND = 64_000
# For each compressed format: FFmpeg's container, its codec, and the options that stop the container from buffering.
_CODECS: dict[str, tuple[str, str, dict[str, str]]] = {
    "mp3": ("mp3", "libmp3lame", {"id3v2_version": "0"}),
    "opus": ("ogg", "libopus", {"page_duration": "20000"}),
    "flac": ("flac", "flac", {}),
    "aac": ("adts", "aac", {}),
    "ulaw": ("mulaw", "pcm_mulaw", {}),
    "alaw": ("alaw", "pcm_alaw", {}),
}


class _UnseekableBuffer(io.BytesIO):
    """The output buffer of a stream. A container that cannot seek writes its header once, without the length."""

    def seekable(self) -> bool:
        return False


class Encoder:
    """Encodes the chunks of one audio file.

    With `streams`, each call returns the bytes that are ready. Without it, the last call returns the whole file, and
    the header has the true length.
    """

    def __init__(self, audio_format: AudioFormat, rate: int, *, streams: bool) -> None:
        self._format = audio_format
        self._rate = rate
        self._streams = streams
        self._file = _UnseekableBuffer() if streams else io.BytesIO()
        self._container: Any = None
        self._num_samples = 0
        # Whether a call is cheap enough to run on the event loop.
        self.is_quick = streams and audio_format not in _CODECS
        if audio_format == "wav":
            self._file.write(wav_header(rate))

    def __call__(self, samples: Samples, *, last: bool) -> bytes:
        pcm = to_pcm16(samples)
        if self._format in _CODECS:
            self._compress(pcm, last)
        else:
            self._file.write(pcm.tobytes())
        if not (self._streams or last):
            return b""
        content = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        if self._format == "wav" and not self._streams:
            data = content[_WAV_HEADER_BYTES:]
            return wav_header(self._rate, len(data)) + data
        return content

    def _compress(self, pcm: Any, last: bool) -> None:
        if self._container is None:
            container, codec, options = _CODECS[self._format]
            self._container = av.open(self._file, "w", container, options={**options, "flush_packets": "1"})
            stream = self._container.add_stream(codec, self._rate, layout="mono")
            stream.bit_rate = min(_BITS_PER_SECOND, 4 * self._rate)
        [stream] = self._container.streams
        if last and not (len(pcm) or self._num_samples):
            # A container writes its header with its first packet, so empty audio needs one silent sample.
            pcm = np.zeros(1, pcm.dtype)
        if len(pcm):
            self._container.mux(stream.encode(_frame(pcm, self._rate, self._num_samples)))
            self._num_samples += len(pcm)
        if last:
            self._container.mux(stream.encode(None))
            self._container.close()


def _frame(pcm: Any, rate: int, start: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
    frame.sample_rate = rate
    frame.pts = start
    frame.time_base = Fraction(1, rate)
    return frame
