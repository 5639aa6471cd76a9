"""Checks an Ogg file's pages. FFmpeg skips a damaged one, and near either end of the file it leaves no trace."""

import os
import zlib

_HEADER = 27  # bytes, of which the last is the length of the table of segments that follows
_ENDS_STREAM = 4  # a flag
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def first_damaged_page(descriptor: int) -> int | None:
    """The offset of the first page that is not as it was written. A file may be cut short, or have a tag at its end."""
    offset = 0
    has_ended = True  # so that a tag before the first page is not taken for damage
    while len(start := os.pread(descriptor, _HEADER + 255, offset)) >= _HEADER:
        if not start.startswith(b"OggS"):
            return None if has_ended else offset
        table_end = _HEADER + start[_HEADER - 1]
        size = table_end + sum(start[_HEADER:table_end])
        page = os.pread(descriptor, size, offset)
        if len(page) < size:
            return None
        if _checksum(page[:22] + bytes(4) + page[26:]) != page[22:26]:
            return offset
        has_ended = bool(page[5] & _ENDS_STREAM)
        offset += size
    return None


def _checksum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with the order of the bits mirrored, and without its two inversions."""
    crc = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4, "big").translate(_MIRRORED)
