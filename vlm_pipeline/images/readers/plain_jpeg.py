"""Tells the JPEG files that are decoded without a worker process, because their cost is known beforehand."""

import io
from typing import BinaryIO

import numpy as np
from PIL.ImageFile import ImageFile

from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.readers.pillow_formats import decoding, open_image
from vlm_pipeline.images.sources import stream_size

_MAX_BYTES = 64 << 20
_MAX_HEADER_BYTES = 2 << 20
_MAX_SCANNED_PIXELS = 500_000_000  # each scan passes over the whole picture, and may take only a few bytes
_START_OF_SCAN = np.frombuffer(b"\xff\xda", np.uint16)[0]


def is_jpeg(stream: BinaryIO) -> bool:
    head = stream.read(3)
    stream.seek(0)
    return head == b"\xff\xd8\xff"


def open_plain_jpeg(stream: BinaryIO, name: str) -> ImageFile | None:
    """The picture, not yet decoded, if it is a grey or RGB JPEG with few scans and at most a simple profile."""
    if stream_size(stream) > _MAX_BYTES or not is_jpeg(stream):
        return None
    data = stream.read()
    stream.seek(0)
    try:
        with decoding(name):
            image = open_image(io.BytesIO(data[:_MAX_HEADER_BYTES]), "JPEG")
            profile = image.info.get("icc_profile") or b""
            has_tables = b"A2B" in profile or b"D2B" in profile
            scanned_pixels = _most_scans(data) * image.width * image.height
            if image.mode == "CMYK" or has_tables or scanned_pixels > _MAX_SCANNED_PIXELS:
                return None
            return image if len(data) <= _MAX_HEADER_BYTES else open_image(io.BytesIO(data), "JPEG")
    except ImageError:
        return None


def _most_scans(data: bytes) -> int:
    """Every pair of bytes that reads as the marker. This is many times as fast as `bytes.count`."""
    pairs = (np.frombuffer(data, np.uint16, (len(data) - start) // 2, start) for start in (0, 1))
    return sum(int(np.count_nonzero(each == _START_OF_SCAN)) for each in pairs)
