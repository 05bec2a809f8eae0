import io
import re
import subprocess
import sys
import warnings

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from tests.images.pictures import PICTURE, encode, looks_like, png
from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.readers import pillow_formats
from vlm_pipeline.images.reading import read_image, read_page
from vlm_pipeline.samples import SAMPLES

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIC", "AVIF"]
STORED = {  # what a camera writes for PICTURE under each EXIF orientation
    1: PICTURE,
    2: PICTURE[:, ::-1],
    3: PICTURE[::-1, ::-1],
    4: PICTURE[::-1],
    5: PICTURE.swapaxes(0, 1),
    6: np.rot90(PICTURE),
    7: PICTURE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PICTURE, -1),
}


def turned(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(STORED[orientation], format, exif=exif.tobytes())


@pytest.mark.parametrize("format", FORMATS)
def test_format_is_told_by_content(format, tmp_path):
    path = tmp_path / "фото 写真.txt"
    path.write_bytes(encode(PICTURE, format))
    for source in (path, str(path), path.read_bytes()):
        rgb = read_image(source)
        assert looks_like(rgb, PICTURE)
        assert rgb.dtype == np.uint8 and rgb.flags.c_contiguous and rgb.flags.writeable


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIC", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation_is_applied_once(format, orientation):
    assert looks_like(read_image(turned(orientation, format)), PICTURE)


@pytest.mark.parametrize("orientation", STORED)
def test_a_large_image_is_turned_exactly(orientation):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 401, 3), np.uint8))
    image.getexif()[0x0112] = orientation
    assert np.array_equal(read_image(image), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_callers_image_is_turned_and_reads_the_same_twice(format):
    image = Image.open(io.BytesIO(turned(6, format)))
    assert looks_like(read_image(image), PICTURE)
    assert looks_like(read_image(image), PICTURE)


def test_callers_image_is_not_changed():
    image = Image.open(io.BytesIO(turned(6, "JPEG")))
    before = image.tobytes(), image.size, dict(image.info)
    read_image(image)
    assert (image.tobytes(), image.size, image.info) == before


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"junk", b"II*\0\x08\0\0\0\x09\0\x12\x01", b"MM\0*\xff\xff\xff\xff"])
def test_damaged_exif_is_ignored_quietly(format, exif, recwarn):
    assert looks_like(read_image(encode(PICTURE, format, exif=b"Exif\0\0" + exif)), PICTURE)
    assert not recwarn.list


def test_the_host_keeps_its_own_warnings(recwarn):
    read_image(encode(PICTURE, "PNG"))
    warnings.warn("mine", stacklevel=1)
    assert len(recwarn) == 1


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF", "MPO", "TIFF"])
def test_first_of_several_frames(format):
    data = encode(PICTURE, format, save_all=True, append_images=[Image.fromarray(255 - PICTURE)])
    assert looks_like(read_image(data), PICTURE)


def test_primary_image_of_a_heic():
    heif, file = pillow_heif.from_pillow(Image.fromarray(255 - PICTURE)), io.BytesIO()
    heif.add_from_pillow(Image.fromarray(PICTURE))
    heif.save(file, primary_index=1)
    assert looks_like(read_image(file.getvalue()), PICTURE)


@pytest.mark.parametrize("shape", [(1, 1), (1, 140_000), (3000, 1), (700, 401)])
def test_any_size_is_copied_exactly(shape):
    rgb = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert np.array_equal(read_image(Image.fromarray(rgb)), rgb)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.uint8([[7]]), [7, 7, 7]),
        (np.uint8([[[7]]]), [7, 7, 7]),
        (np.uint8([[[7, 0]]]), [255, 255, 255]),
        (np.uint8([[[1, 2, 3]]])[..., ::-1], [3, 2, 1]),
        (np.uint8([[[255, 0, 0, 128]]]), [255, 127, 127]),
        (np.array([[[0, 257 * 100, 65535]]], ">u2"), [0, 100, 255]),
        (np.array([[True]]), [255, 255, 255]),
        (np.float16([[[0, 0.2, 1]]]), [0, 51, 255]),
    ],
)
def test_arrays(array, expected):
    assert read_image(array).tolist() == [[expected]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), "channels last"),
        (np.zeros(5, np.uint8), "shape"),
        (np.zeros((0, 5, 3), np.uint8), "at least one pixel"),
        (np.zeros((2, 2), np.int64), "int64"),
        (np.full((2, 2), 200.0), "Scale it"),
        (np.full((2, 2), np.nan), "Scale it"),
        (None, "NoneType"),
        (b"", "empty"),
        (b"BMW is a make of car, and this is text.", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (b"\0\0\0\x18ftypisom" + bytes(40), "`video`"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(ImageError, match=message):
        read_image(source)


@pytest.mark.parametrize("format", [*FORMATS, "PDF"])
def test_cut_off_files_are_refused_in_one_line(format, tmp_path, capfd):
    data = encode(np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8), format)
    path = tmp_path / "cut"
    for length in (3, 20, 100, len(data) // 2, len(data) * 9 // 10):
        path.write_bytes(data[:length])
        with pytest.raises(ImageError, match=rf"\ACannot read {re.escape(str(path))}: [^\n]+\Z"):
            read_image(path)
    assert capfd.readouterr().err == ""


def test_a_heic_that_lacks_some_tiles():
    data = encode(np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8), "HEIC", tile_size=64)
    assert read_image(data + b"trailing data").shape == (128, 128, 3)
    with pytest.raises(ImageError, match="it is cut off"):
        read_image(data[: len(data) * 3 // 4])


def test_pixel_limit_is_checked_from_the_header():
    with pytest.raises(ImageError, match="limit of 250 megapixels"):
        read_image(png(pillow_formats.MAX_PIXELS // 1000 + 1, 1000, 8, 2, []))
    assert pillow_formats.MAX_PIXELS > 16320 * 12240


@pytest.mark.parametrize("format", ["JPEG", "PNG", "HEIC"])
def test_phone_formats_are_not_held_to_pillows_limit(format, monkeypatch):
    data = encode(np.zeros((600, 600, 3), np.uint8), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 150_000)
    assert read_image(data).shape == (600, 600, 3)
    assert Image.MAX_IMAGE_PIXELS == 150_000


def test_a_gif_has_the_same_pixel_limit_as_the_rest():
    gif = bytearray(encode(PICTURE, "GIF"))
    gif[6:10] = b"\xff" * 4
    with pytest.raises(ImageError, match="limit of 250 megapixels"):
        read_image(bytes(gif))


def test_a_jpeg_loads_no_other_decoder():
    script = (
        "import sys; from vlm_pipeline.images.reading import read_image; read_image(sys.argv[1]);"
        "print(*{'cv2', 'pillow_heif', 'pypdfium2', 'urllib.request'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, SAMPLES / "rocket.jpg"]).strip() == b""


def test_a_huge_jpeg_is_decoded_at_the_size_that_is_needed(tmp_path):
    Image.new("L", (8000, 6400), 90).save(path := tmp_path / "huge.jpg")
    page = read_page(path)
    assert (page.rgb.shape, page.reduction, page.rgb[0, 0, 0]) == ((3200, 4000, 3), 2, 90)
    assert read_image(path).shape == (6400, 8000, 3)
