"""The header and the samples of a WAV file that is written as its audio is made."""

import struct

import numpy as np
import numpy.typing as npt

from omnirun.request.result import Samples

_UNKNOWN_SIZE = 0xFFFFFFFF


def to_pcm16(samples: Samples) -> npt.NDArray[np.int16]:
    """Returns the samples as little-endian 16-bit PCM. Those beyond full scale are clipped."""
    scaled: Samples = samples.clip(-1, 1) * 32767
    return scaled.round().astype("<i2")


def wav_header(rate: int, size: int = _UNKNOWN_SIZE) -> bytes:
    """Returns the header for `size` bytes of mono 16-bit PCM, or for a stream whose length is not known yet."""
    riff_size = min(size + 36, _UNKNOWN_SIZE)
    # After its tag: the chunk's size, PCM, channels, sample rate, bytes a second, bytes a sample, bits a sample.
    format_chunk = b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16
    return struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", riff_size, b"WAVE", *format_chunk, b"data", size)
