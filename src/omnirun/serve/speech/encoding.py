"""The audio of a response, in the client's format."""

import asyncio
import io

import av  # noqa: F401  # the encoder needs it, and its first import would stall the streams that are running

from omnirun.audio.audio_file import AudioFormat, Encoder
from omnirun.audio.wav import to_pcm16
from omnirun.request.result import Result, Samples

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


class _UnseekableBuffer(io.BytesIO):
    """The output buffer of a stream. An encoder that cannot seek writes its header once, without the length."""

    def seekable(self) -> bool:
        return False


class ChunkEncoder:
    """Encodes the audio of one request's chunks. Slow encoding runs in a worker thread.

    With `streams`, each call returns the bytes that are ready. Without it, the last call returns the whole file.
    """

    def __init__(self, audio_format: AudioFormat, sample_rate: int, *, streams: bool) -> None:
        self.format = audio_format
        self.sample_rate = sample_rate
        self._streams = streams
        self._buffer = _UnseekableBuffer() if streams else io.BytesIO()
        self._encoder = Encoder(self._buffer, audio_format, sample_rate)

    @property
    def seconds(self) -> float:
        """The length of the audio that it has been given."""
        return self._encoder.num_samples / self.sample_rate

    async def __call__(self, chunk: Result) -> bytes:
        if chunk.audio is None:
            return b""
        last = bool(chunk.finish_reason)
        if self._streams and not self._encoder.uses_ffmpeg:
            return self._encode(chunk.audio, last)
        return await asyncio.to_thread(self._encode, chunk.audio, last)

    def _encode(self, samples: Samples, last: bool) -> bytes:
        self._encoder.write(to_pcm16(samples), last=last)
        if not (self._streams or last):
            return b""
        content = self._buffer.getvalue()
        self._buffer.seek(0)
        self._buffer.truncate()
        return content
