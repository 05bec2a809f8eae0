"""Small pictures, files and colour profiles for the reading tests."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image

# Four flat quarters survive lossy coding, and every flip or turn changes them.
QUARTERS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [220, 220, 60]]], np.uint8)
PICTURE = QUARTERS.repeat(16, axis=0).repeat(32, axis=1)


def encode(image, format, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    file = io.BytesIO()
    if format == "HEIC":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, format, **options)
    return file.getvalue()


def looks_like(rgb, expected):
    return rgb.shape == expected.shape and np.abs(rgb.astype(int) - expected).mean() < 6


def png(width, height, depth, colour_type, rows, transparent=b""):
    """Pillow cannot write every depth, nor a header that promises more than the file holds."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0),
        **({b"tRNS": transparent} if transparent else {}),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )


def linear_profile(space):
    """An ICC profile with a gamma of 1, under which 128 shows as 188."""
    line = b"curv" + struct.pack(">IIH2x", 0, 1, 256)
    if space == "GRAY":
        return _profile(b"mntrGRAYXYZ ", {b"kTRC": line})
    primaries = {
        b"r": (0.4361, 0.2225, 0.0139),
        b"g": (0.3851, 0.7169, 0.0971),
        b"b": (0.1431, 0.0606, 0.7141),
    }
    tags = {band + b"XYZ": b"XYZ \0\0\0\0" + _fixed(*xyz) for band, xyz in primaries.items()}
    return _profile(b"mntrRGB XYZ ", tags | {band + b"TRC": line for band in primaries})


def grey_ink_profile():
    """A CMYK profile in which only black ink shows."""
    ramp = bytes(range(256))
    table = bytes([255, 128, 128, 0, 128, 128]) * 8
    lut = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + _fixed(*np.eye(3).flat) + ramp * 4 + table + ramp * 3
    return _profile(b"prtrCMYKLab ", {b"A2B0": lut})


def _fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _profile(kind, tags):
    start = 132 + 12 * len(tags)
    table = body = b""
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data
    header = struct.pack(">I4xI12s12x4s28x", start + len(body), 0x02100000, kind, b"acsp")
    return (header + _fixed(0.9642, 1, 0.8249)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body
