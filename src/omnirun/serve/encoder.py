"""Samples to the bytes of one audio file, a piece at a time."""

import io
import struct
from fractions import Fraction
from typing import Any, Literal

import av
import numpy as np

from omnirun.request.result import Samples

AudioFormat = Literal["wav", "pcm", "mp3", "opus", "flac", "aac"]
MEDIA_TYPES = {name: f"audio/{name}" for name in ("wav", "pcm", "flac", "aac")} | {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
}

_UNKNOWN_SIZE = 0xFFFFFFFF
_BITS_PER_SECOND = 64_000
_CODECS: dict[str, tuple[str, str, dict[str, str]]] = {  # container, codec, and options that hold nothing back
    "mp3": ("mp3", "libmp3lame", {"id3v2_version": "0"}),
    "opus": ("ogg", "libopus", {"page_duration": "20000"}),
    "flac": ("flac", "flac", {}),
    "aac": ("adts", "aac", {}),
}


class _Pipe(io.BytesIO):
    """A container that cannot seek writes its header once, without the length."""

    def seekable(self) -> bool:
        return False


class Encoder:
    """Unless it `streams`, all the bytes come with the last piece, and the header has the true length."""

    def __init__(self, audio_format: AudioFormat, rate: int, out_rate: int, speed: float, *, streams: bool) -> None:
        self._format, self._rate, self._out_rate, self._streams = audio_format, rate, out_rate, streams
        self._file = _Pipe() if streams else io.BytesIO()
        self._filters = _filters(rate, out_rate, speed) if (out_rate, speed) != (rate, 1) else None
        self._container: Any = None
        self._samples_in = self._samples_out = 0
        self.is_quick = audio_format not in _CODECS and not self._filters and streams  # enough for the event loop
        if audio_format == "wav":
            self._file.write(_wav_header(out_rate, _UNKNOWN_SIZE))

    def __call__(self, samples: Samples, *, last: bool) -> bytes:
        pcm = self._filtered((samples.clip(-1, 1) * 32767).round().astype("<i2"), last)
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
            return _wav_header(self._out_rate, len(content) - 44) + content[44:]
        return content

    def _filtered(self, pcm: Any, last: bool) -> Any:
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
        except (BlockingIOError, EOFError):
            return np.concatenate(pieces)

    def _compress(self, pcm: Any, last: bool) -> None:
        if self._container is None:
            container, codec, options = _CODECS[self._format]
            self._container = av.open(self._file, "w", container, options={**options, "flush_packets": "1"})
            stream = self._container.add_stream(codec, self._out_rate, layout="mono")
            stream.bit_rate = min(_BITS_PER_SECOND, 4 * self._out_rate)
        [stream] = self._container.streams
        if last and not (len(pcm) or self._samples_out):  # a container gets its header with its first packet
            pcm = np.zeros(1, pcm.dtype)
        if len(pcm):
            self._container.mux(stream.encode(_frame(pcm, self._out_rate, self._samples_out)))
            self._samples_out += len(pcm)
        if last:
            self._container.mux(stream.encode(None))
            self._container.close()


def _frame(pcm: Any, rate: int, start: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
    frame.sample_rate, frame.pts, frame.time_base = rate, start, Fraction(1, rate)
    return frame


def _filters(rate: int, out_rate: int, speed: float) -> av.filter.Graph:
    """atempo keeps the pitch. It is at its best from 0.5 to 2, so other speeds take two."""
    graph, tempos = av.filter.Graph(), [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="s16", layout="mono", time_base=Fraction(1, rate)),
        *(graph.add("atempo", str(tempo)) for tempo in tempos),
        graph.add("aformat", f"sample_fmts=s16:sample_rates={out_rate}"),
        graph.add("abuffersink"),
    ).configure()
    return graph


def _wav_header(rate: int, size: int) -> bytes:
    layout = b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16  # mono, in integers of 16 bits
    return struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", min(size + 36, _UNKNOWN_SIZE), b"WAVE", *layout, b"data", size)
