import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.images.pictures import PICTURE, encode, grey_ink_profile, linear_profile, looks_like, png
from vlm_pipeline.images.colour import to_srgb
from vlm_pipeline.images.reading import read_image


def first_pixel(mode, colour, format, **options):
    return read_image(encode(Image.new(mode, (8, 8), colour), format, **options))[0, 0].tolist()


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_alpha_lies_on_white(format):
    assert first_pixel("RGBA", (0, 0, 0, 51), format) == pytest.approx([204] * 3, abs=3)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_transparent_palette_entry(format):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([9, 9, 9, 200, 0, 0])
    assert read_image(encode(image, format, transparency=0)).tolist() == [[[255] * 3, [200, 0, 0]]]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "opaque"),
    [
        (2, 0, bytes([0b01_10_0000]), [1], 170),
        (4, 0, b"\x35", [3], 85),
        (8, 0, b"\x03\x05", [3], 5),
        (16, 0, b"\x30\x01\x30\x02", [0x3001], 0x30),
        (16, 2, b"\x30\x01" * 3 + b"\x01\x30" * 3, [0x3001] * 3, 1),
    ],
)
def test_transparent_colour_at_every_depth(depth, colour_type, row, key, opaque):
    data = png(2, 1, depth, colour_type, [row], struct.pack(f">{len(key)}H", *key))
    assert read_image(data).tolist() == [[[255] * 3, [opaque] * 3]]


@pytest.mark.parametrize(
    ("format", "values"),
    [
        ("PNG", np.uint16([[0, 51 * 257, 65535]])),
        ("TIFF", np.uint16([[0, 51 * 257, 65535]])),
        ("TIFF", np.array([[0, 51 * 257, 65535]], ">u2")),
        ("TIFF", np.int32([[0, 51, 255]])),
        ("TIFF", np.int32([[0, 200_000, 1_000_000]])),
        ("TIFF", np.float32([[np.nan, 0.2, 1]])),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(format, values):
    assert read_image(encode(values, format))[0, :, 0].tolist() == [0, 51, 255]


def test_deep_grey_whose_zero_is_white():
    assert first_pixel("I;16", 51 * 257, "TIFF", tiffinfo={262: 0}) == [204] * 3


@pytest.mark.parametrize("mode", ["1", "L", "LA", "La", "P", "PA", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV"])
def test_every_pillow_mode(mode):
    board = np.uint8([[0, 255], [255, 0]])
    image = Image.fromarray(board).convert("LA" if mode == "La" else "RGBA").convert(mode)
    assert looks_like(read_image(image), np.dstack([board] * 3))


def test_twelve_bit_grey():
    sixteen = encode(np.frombuffer(b"\x33\x3f\xff\0", "<u2")[None], "TIFF")  # 0x333 and 0xfff, packed
    bits_per_sample = struct.pack("<HHI", 258, 3, 1)
    twelve = sixteen.replace(bits_per_sample + b"\x10", bits_per_sample + b"\x0c")
    assert read_image(twelve)[0, :, 0].tolist() == [51, 255]


def test_lab():
    assert first_pixel("LAB", (137, 128, 128), "TIFF") == pytest.approx([128] * 3, abs=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_rgb_profile(format):
    pixel = first_pixel("RGB", (128, 128, 128), format, icc_profile=linear_profile("RGB"))
    assert pixel == pytest.approx([188] * 3, abs=3)


@pytest.mark.parametrize(("mode", "colour"), [("L", 128), ("LA", (128, 255)), ("I;16", 128 * 257)])
def test_grey_profile(mode, colour):
    assert first_pixel(mode, colour, "PNG", icc_profile=linear_profile("GRAY")) == pytest.approx([188] * 3, abs=1)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_with_and_without_a_profile(format):
    cyan = (255, 0, 0, 0)
    assert first_pixel("CMYK", cyan, format) == pytest.approx([0, 255, 255], abs=2)
    assert first_pixel("CMYK", cyan, format, icc_profile=grey_ink_profile()) == pytest.approx([255] * 3, abs=2)


@pytest.mark.parametrize("profile", [b"junk", linear_profile("RGB")[:150], grey_ink_profile()], ids=len)
def test_unusable_profile_is_ignored(profile):
    assert np.array_equal(read_image(encode(PICTURE, "PNG", icc_profile=profile)), PICTURE)


def test_srgb_needs_no_work():
    image = Image.fromarray(PICTURE)
    image.info["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert to_srgb(image) is image
