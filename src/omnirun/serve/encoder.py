"""Encodes audio samples as the bytes of one audio file, a chunk at a time."""

import io
import struct
from fractions import Fraction
from typing import Any, Literal

import av
import numpy as np

from omnirun.request.result import Samples

AudioFormat = Literal["wav", "pcm", "mp3", "opus", "flac", "aac"]
MEDIA_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "flac": "audio/flac",
    "aac": "audio/aac",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
}

_UNKNOWN_SIZE = 0xFFFFFFFF
_WAV_HEADER_BYTES = 44
_BITS_PER_SECOND = 64_000
# For each compressed format: FFmpeg's container, its codec, and the options that stop the container from buffering.
_CODECS: dict[str, tuple[str, str, dict[str, str]]] = {
    "mp3": ("mp3", "libmp3lame", {"id3v2_version": "0"}),
    "opus": ("ogg", "libopus", {"page_duration": "20000"}),
    "flac": ("flac", "flac", {}),
    "aac": ("adts", "aac", {}),
}


class _UnseekableBuffer(io.BytesIO):
    """The output buffer of a stream. A container that cannot seek writes its header once, without the length."""

    def seekable(self) -> bool:
        return False


class Encoder:
    """Encodes the chunks of one audio file, and changes their speed and sample rate if asked.

    With `streams`, each call returns the bytes that are ready. Without it, the last call returns the whole file, and
    the header has the true length.
    """

    def __init__(self, audio_format: AudioFormat, rate: int, out_rate: int, speed: float, *, streams: bool) -> None:
        self._format = audio_format
        self._rate = rate
        self._out_rate = out_rate
        self._streams = streams
        self._file = _UnseekableBuffer() if streams else io.BytesIO()
        needs_filters = out_rate != rate or speed != 1
        self._filters = _filter_graph(rate, out_rate, speed) if needs_filters else None
        self._container: Any = None
        self._samples_in = 0
        self._samples_out = 0
        # Whether a call is cheap enough to run on the event loop.
        self.is_quick = streams and audio_format not in _CODECS and not needs_filters
        if audio_format == "wav":
            self._file.write(_wav_header(out_rate, _UNKNOWN_SIZE))

    def __call__(self, samples: Samples, *, last: bool) -> bytes:
        pcm = (samples.clip(-1, 1) * 32767).round().astype("<i2")
        pcm = self._apply_filters(pcm, last)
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
            return _wav_header(self._out_rate, len(data)) + data
        return content

    def _apply_filters(self, pcm: Any, last: bool) -> Any:
        if self._filters is None:
            return pcm
        if len(pcm):
            self._filters.push(_frame(pcm, self._rate, self._samples_in))
            self._samples_in += len(pcm)
        if last:
            self._filters.push(None)
        pieces = [pcm[:0]]
        try:
            while True:
                frame: Any = self._filters.pull()
                pieces.append(frame.to_ndarray()[0])
        except (BlockingIOError, EOFError):  # the graph needs more input, or has ended
            return np.concatenate(pieces)

    def _compress(self, pcm: Any, last: bool) -> None:
        if self._container is None:
            container, codec, options = _CODECS[self._format]
            self._container = av.open(self._file, "w", container, options={**options, "flush_packets": "1"})
            stream = self._container.add_stream(codec, self._out_rate, layout="mono")
            stream.bit_rate = min(_BITS_PER_SECOND, 4 * self._out_rate)
        [stream] = self._container.streams
        if last and not (len(pcm) or self._samples_out):
            # A container writes its header with its first packet, so empty audio needs one silent sample.
            pcm = np.zeros(1, pcm.dtype)
        if len(pcm):
            self._container.mux(stream.encode(_frame(pcm, self._out_rate, self._samples_out)))
            self._samples_out += len(pcm)
        if last:
            self._container.mux(stream.encode(None))
            self._container.close()


def _frame(pcm: Any, rate: int, start: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
    frame.sample_rate = rate
    frame.pts = start
    frame.time_base = Fraction(1, rate)
    return frame


def _filter_graph(rate: int, out_rate: int, speed: float) -> av.filter.Graph:
    """Builds an FFmpeg graph that changes the speed without changing the pitch, and then resamples."""
    if speed == 1:
        tempos = []
    elif 0.5 <= speed <= 2:
        tempos = [speed]
    else:  # atempo sounds best from 0.5 to 2, so two filters share a larger change
        tempos = [speed**0.5] * 2
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="s16", layout="mono", time_base=Fraction(1, rate)),
        *(graph.add("atempo", str(tempo)) for tempo in tempos),
        graph.add("aformat", f"sample_fmts=s16:sample_rates={out_rate}"),
        graph.add("abuffersink"),
    ).configure()
    return graph


def _wav_header(rate: int, size: int) -> bytes:
    """Returns the header for `size` bytes of mono 16-bit PCM."""
    riff_size = min(size + 36, _UNKNOWN_SIZE)
    # After its tag: the chunk's size, PCM, channels, sample rate, bytes a second, bytes a sample, bits a sample.
    format_chunk = b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16
    return struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", riff_size, b"WAVE", *format_chunk, b"data", size)
