"""The rarer files of a real photo library."""

import gzip
import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, PngImagePlugin

import vlm_pipeline as vp
from tests.images.test_video import film

PATCHES = (
    np.array([[[200, 40, 40], [40, 160, 60]], [[40, 60, 200], [240, 240, 240]]], np.uint8).repeat(32, 0).repeat(48, 1)
)
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 3 2"><rect width="3" height="2" fill="#c82828"/>%s</svg>'


def tiff(*pages):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for data, settings in pages:
            writer.write(data, **settings)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        imagecodecs.jpegxl_encode(PATCHES, lossless=True),
        imagecodecs.jpegxl_encode(PATCHES.astype(np.uint16) * 257, lossless=True, usecontainer=True),
        tiff((PATCHES / np.float32(255), {"photometric": "rgb"})),
        tiff((np.moveaxis(PATCHES / 255, 2, 0), {"photometric": "rgb", "planarconfig": "separate"})),
        tiff((PATCHES[::8, ::8], {"subfiletype": 1, "subifds": 1}), (PATCHES, {})),
    ],
    ids=["jxl", "deep jxl", "float tiff", "planar tiff", "thumbnail first"],
)
def test_lossless_forms(data):
    np.testing.assert_array_equal(vp.read_image(bytes(data)), PATCHES)


def test_sensor_data_is_developed():
    rows, columns = np.indices(PATCHES.shape[:2])
    mosaic = ((PATCHES[rows, columns, rows % 2 + columns % 2] / 255) ** 2.2 * 60_000).astype(np.uint16)
    tags = [
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Test"),
    ]
    rgb = vp.read_image(tiff((mosaic, {"photometric": "cfa", "extratags": tags})))
    assert [int(rgb[y, x].argmax()) for y, x in ((16, 24), (16, 72), (48, 24))] == [0, 1, 2]


def test_svg_is_drawn_and_reads_no_other_file(tmp_path):
    for data in (SVG % b"", gzip.compress(SVG % b"")):
        assert (vp.read_image(data).shape, tuple(vp.read_image(data)[9, 9])) == ((683, 1024, 3), (200, 40, 40))
    Image.new("RGB", (4, 4)).save(secret := tmp_path / "secret.png")
    with pytest.raises(vp.ImageError, match="outside itself"):
        vp.read_image(SVG % (b'<image href="%s"/>' % bytes(secret)))
    with pytest.raises(vp.ImageError):
        vp.read_image(
            b'<!DOCTYPE svg [<!ENTITY a SYSTEM "%s">]>' % secret.as_uri().encode() + SVG % b"<text>&a;</text>"
        )


@pytest.mark.parametrize(("transfer", "white", "grey"), [(16, 0.58, 0.38), (18, 0.75, 0.38)])
def test_hdr_reference_levels(transfer, white, grey):
    """BT.2408's signal levels for white and for an 18% card."""
    (info := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, transfer, 0, 1]))
    Image.fromarray(np.uint8([[round(255 * white), round(255 * grey), 0]])).convert("RGB").save(
        file := io.BytesIO(), "PNG", pnginfo=info
    )
    assert vp.read_image(file.getvalue())[0, :, 1].tolist() == pytest.approx([240, 100, 0], abs=8)


@pytest.mark.parametrize(
    "data",
    [
        tiff((PATCHES[..., 0].astype(np.uint16) * 4, {})),
        tiff((PATCHES[..., 0] / np.float32(1e5), {})),
        tiff((PATCHES.astype(np.uint16) * 4, {"photometric": "rgb"})),
        bytes(imagecodecs.png_encode(PATCHES.astype(np.uint16) * 4)),
    ],
    ids=["16-bit grey", "float", "16-bit colour", "png"],
)
def test_a_narrow_range_is_stretched(data):
    assert np.ptp(vp.read_image(data)) == 255


@pytest.mark.parametrize(("ink", "ground"), [("white", 32), ("black", 255)])
def test_lettering_on_a_transparent_ground_can_be_seen(ink, ground):
    ImageDraw.Draw(logo := Image.new("RGBA", (200, 80))).text((9, 9), "NORTH", ink, font_size=40)
    assert vp.read_image(logo)[0, 0].tolist() == [ground] * 3


def test_a_fax_has_square_pixels():
    Image.new("1", (204, 98)).save(file := io.BytesIO(), "TIFF", dpi=(204, 98))
    assert vp.read_image(file.getvalue()).shape == (204, 204, 3)


def test_read_video_takes_a_path_or_bytes(tmp_path):
    frames = vp.read_video(path := film(tmp_path / "clip.mp4"), frames=3)
    assert [each.shape for each in frames] == [(32, 64, 3)] * 3
    np.testing.assert_array_equal(frames, vp.read_video(path.read_bytes(), 3))
