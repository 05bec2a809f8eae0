"""JPEG XL, through libjxl."""

import re
from typing import BinaryIO

import imagecodecs

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import from_samples
from vlm_pipeline.images.readers.pillow_formats import check_size, decoding

_RATIOS = (None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def read_jpeg_xl(stream: BinaryIO, name: str) -> Rgb:
    """An animation gives its first frame."""
    with decoding(name):
        check_size(*_size(data := stream.read()), name)
        return from_samples(imagecodecs.jpegxl_decode(data, index=0), name)


def _size(data: bytes) -> tuple[int, int]:
    """From the codestream's first bits: the library would allocate the picture before it tells."""
    if not (start := re.search(rb"(?:\A|jxlc|jxlp....)\xff\x0a", data, re.DOTALL)):
        raise ValueError("no codestream")
    bits = int.from_bytes(data[start.end() : start.end() + 12], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    is_small = take(1)
    height, ratio = side(), _RATIOS[take(3)]
    return height * ratio[0] // ratio[1] if ratio else side(), height
