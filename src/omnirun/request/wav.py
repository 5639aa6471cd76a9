"""The header of a WAV file that is written as its audio is made."""

import struct

_UNKNOWN_SIZE = 0xFFFFFFFF


def wav_header(rate: int, size: int = _UNKNOWN_SIZE) -> bytes:
    """Returns the header for `size` bytes of mono 16-bit PCM, or for a stream whose length is not known yet."""
    riff_size = min(size + 36, _UNKNOWN_SIZE)
    # After its tag: the chunk's size, PCM, channels, sample rate, bytes a second, bytes a sample, bits a sample.
    format_chunk = b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16
    return struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", riff_size, b"WAVE", *format_chunk, b"data", size)
