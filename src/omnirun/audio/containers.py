"""Checks an audio file against what its container says about it.

FFmpeg is built to play whatever it can. It skips a damaged stretch, and ends at a cut, without an error.
"""

import os
import re
import zlib
from collections.abc import Callable
from typing import Literal

_START = 4096  # the bytes in which a file's headers are looked for
# These containers state their own size, which the group holds.
_STATED_SIZES: dict[bytes, Literal["little", "big"]] = {
    rb"RIFF(.{4})": "little",  # WAV and AVI
    rb"(?:RIFX|FORM)(.{4})": "big",  # WAV and AIFF
    rb"(?:RF64|BW64).{16}(.{8})": "little",
    rb"riff.{12}(.{8})": "little",  # Wave64
    rb"\.snd.{4}(.{4})": "big",  # AU
    rb"\x30\x26\xb2\x75.*?\xa1\xdc\xab\x8c.{36}(.{8})": "little",  # WMA
}
# A program that writes to a pipe cannot go back to fill in the size, and states 0, or about 2 or 4 GiB.
_UNKNOWN_SIZE = 10**9
_MP3_FRAME_COUNT = re.compile(rb"(?:(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})", re.DOTALL)
_MAX_MP3_FRAME = 1441

_MAX_PIECES = 200_000  # a stranger's upload could hold millions of empty ones, and a recording does not
_ALL_THE_REST = -1  # the size of a piece after which nothing more can be checked

_OGG_HEADER = 27  # bytes, of which the last is the length of the table of segments that follows
_ENDS_STREAM = 4  # a flag of an Ogg page
# How the encoders that always set that flag sign a file. Android's and Telegram's recorders leave the flag out of whole
# files, and sign as "libopus" without a version, or with one that ends in "-fixed".
_FLAGS_LAST_PAGE = re.compile(rb"Lavf|libVorbis|libFLAC|libopus [\d.]++(?!-)")
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

# The ids of Matroska's outer elements have four bytes. The others are those of what a cluster may hold.
_ELEMENT_ID = re.compile(rb"(?:[\x10-\x1f].{3}|[\xa0\xa3\xa7\xab\xaf\xbf\xe7\xec]|\x58\x54)(?=[^\0])", re.DOTALL)
_SEGMENT = b"\x18\x53\x80\x67"
_CLUSTER = b"\x1f\x43\xb6\x75"


def stated_size(descriptor: int) -> int:
    """Returns the file's size as its header gives it, to within a few bytes, or 0 if it gives none."""
    start = os.pread(descriptor, _START, 0)
    for pattern, byte_order in _STATED_SIZES.items():
        if match := re.match(pattern, start, re.DOTALL):
            size = int.from_bytes(match[1], byte_order)
            return size if size < _UNKNOWN_SIZE else 0
    return 0


def stated_mp3_frames(descriptor: int, first_sound: int) -> int:
    """Returns the count in the silent frame that an encoder puts before the offset `first_sound`, or else 0."""
    start = max(first_sound - _MAX_MP3_FRAME, 0)
    match = _MP3_FRAME_COUNT.search(os.pread(descriptor, first_sound - start, start))
    return int.from_bytes(match[1]) if match else 0


def first_fault(descriptor: int, container: str) -> int | None:
    """Returns the offset at which a file is damaged or cut short, if its container is a chain of pieces.

    `container` is FFmpeg's name for it.
    """
    if container not in _PIECE_SIZES:
        return None
    file_size = os.fstat(descriptor).st_size
    offset = 0
    for _ in range(_MAX_PIECES):
        size = _PIECE_SIZES[container](descriptor, offset)
        if size is None:
            return offset or None  # a file may begin with a tag, or in the middle of a broadcast
        offset += size
        if size == _ALL_THE_REST or offset == file_size:
            return None
        if offset > file_size:
            return file_size
    return None


def _ogg_page(descriptor: int, offset: int) -> int | None:
    start = os.pread(descriptor, _OGG_HEADER + 255, offset)
    if len(start) < _OGG_HEADER or not start.startswith(b"OggS"):
        return None
    table_end = _OGG_HEADER + start[_OGG_HEADER - 1]
    size = table_end + sum(start[_OGG_HEADER:table_end])
    page = os.pread(descriptor, size, offset)
    if _ogg_checksum(page[:22] + bytes(4) + page[26:]) != page[22:26]:
        return None
    following = os.pread(descriptor, 4, offset + size)
    if page[5] & _ENDS_STREAM:  # a tag may follow, or another stream
        return size if following == b"OggS" else _ALL_THE_REST
    lacks_last_page = not following and _FLAGS_LAST_PAGE.search(os.pread(descriptor, _START, 0))
    return size + _OGG_HEADER if lacks_last_page else size


def _ogg_checksum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with the order of the bits mirrored, and without its two inversions."""
    crc = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4, "big").translate(_MIRRORED)


def _aac_frame(descriptor: int, offset: int) -> int | None:
    """A frame of ADTS, or a tag."""
    header = os.pread(descriptor, 10, offset)
    if re.match(rb"\xff[\xf0\xf1\xf8\xf9]", header):
        return (int.from_bytes(header[3:6]) >> 5) % 2**13 or None
    if header.startswith(b"ID3"):  # its size has seven bits in each byte
        return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:])))
    return _ALL_THE_REST if header.startswith((b"TAG", b"APETAGEX", b"LYRICS", b"3DI")) else None


def _mp4_box(descriptor: int, offset: int) -> int | None:
    header = os.pread(descriptor, 16, offset)
    size = int.from_bytes(header[:4])
    if size == 1:  # the size has 64 bits, and follows the name
        size = int.from_bytes(header[8:])
    if 8 <= size <= os.fstat(descriptor).st_size - offset:
        return size
    if header[4:8] == b"mdat":  # the sound, whose size is 0 if it runs to the end of the file
        return size or _ALL_THE_REST
    # Some phones append data of their own, which is no box. In a file of fragments, that is where the next should be.
    has_fragments = b"mvex" in os.pread(descriptor, _START, 0)
    return None if has_fragments else _ALL_THE_REST


def _caf_chunk(descriptor: int, offset: int) -> int | None:
    header = os.pread(descriptor, 12, offset)
    if offset == 0:
        return 8  # the file's own header
    size = int.from_bytes(header[4:], signed=True)
    return _ALL_THE_REST if size < 0 or header.startswith(b"\0") else 12 + size


def _matroska_element(descriptor: int, offset: int) -> int | None:
    """Of a segment or a cluster, whose size a browser leaves open, only the header counts. Its elements come next."""
    header = os.pread(descriptor, 12, offset)
    element = _ELEMENT_ID.match(header)
    if not element:
        return None
    number = header[element.end() :]
    width = 9 - number[0].bit_length()  # leading zeros and a one give the width, and the other bits give the size
    size = int.from_bytes(number[:width]) % 2 ** (7 * width)
    header_size = element.end() + width
    is_open = size == 2 ** (7 * width) - 1
    is_cut = not is_open and offset + header_size + size > os.fstat(descriptor).st_size
    holds_elements = element[0] in (_SEGMENT, _CLUSTER)
    return header_size if holds_elements and not is_cut else header_size + size


# Each returns the size of the piece at an offset, or None if no intact piece begins there.
_PIECE_SIZES: dict[str, Callable[[int, int], int | None]] = {
    "ogg": _ogg_page,
    "aac": _aac_frame,
    "mov,mp4,m4a,3gp,3g2,mj2": _mp4_box,
    "caf": _caf_chunk,
    "matroska,webm": _matroska_element,
}
