"""The raw bytes of chosen tags in a TIFF structure: an EXIF block, a TIFF file or most RAW files.

Pillow refuses the headers of several RAW formats, and passes over a tag that is cut off without an error.
"""

import struct
from typing import BinaryIO

from PIL.ExifTags import IFD, Base

MAX_BLOCK_BYTES = 32 << 20
PANASONIC_PREVIEW = 0x2E  # a whole JPEG, which holds an RW2 file's XMP

Tags = dict[int, bytes]

_WANTED = {
    *(Base.Model, Base.DateTime, Base.DateTimeOriginal, Base.ImageDescription, Base.UserComment),
    *(Base.Artist, Base.Copyright, Base.XPTitle, Base.XPComment, Base.XPKeywords),
    *(Base.XMLPacket, Base.IPTCNAA, Base.ImageResources, IFD.Exif, PANASONIC_PREVIEW),
}
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 6: 1, 7: 1, 9: 4, 13: 4, 16: 8, 18: 8, 129: 1}
_BIG_TIFF = 43
_MAX_ENTRIES = 0xFFFF


def read_exactly(stream: BinaryIO, start: int, size: int) -> bytes:
    """Raises ValueError unless the stream has all of these bytes."""
    if not 0 <= size <= MAX_BLOCK_BYTES:
        raise ValueError(f"a block claims {size:,} bytes")
    stream.seek(start)
    data = stream.read(size)
    if len(data) < size:
        raise ValueError("a block is cut off")
    return data


def read_tags(stream: BinaryIO) -> Tags:
    """The descriptive tags of the first directory and of its EXIF directory."""
    order = "<" if read_exactly(stream, 0, 2) == b"II" else ">"

    def number(start: int, code: str) -> int:
        return int(struct.unpack(order + code, read_exactly(stream, start, struct.calcsize(order + code)))[0])

    count_code, offset_code, width = ("Q", "Q", 8) if number(2, "H") == _BIG_TIFF else ("H", "I", 4)

    def directory(start: int) -> Tags:
        tags = {}
        first = start + struct.calcsize(count_code)
        for index in range(min(number(start, count_code), _MAX_ENTRIES)):
            entry = first + index * (4 + 2 * width)
            tag = number(entry, "H")
            if tag in _WANTED:
                size = _TYPE_BYTES.get(number(entry + 2, "H"), 0) * number(entry + 4, offset_code)
                value = entry + 4 + width
                tags[tag] = read_exactly(stream, value if size <= width else number(value, offset_code), size)
        return tags

    tags = directory(number(width, offset_code))
    exif_start = int.from_bytes(tags.pop(IFD.Exif, b""), "little" if order == "<" else "big")
    return directory(exif_start) | tags if exif_start else tags
