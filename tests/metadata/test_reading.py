import io
import random
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from tests.metadata.photos import CAMERA, box, dng, exif, iptc, jpeg, packet
from vlm_pipeline.metadata.pairs import is_pair
from vlm_pipeline.metadata.reading import meaningful_texts, read_embedded, read_shot
from vlm_pipeline.metadata.xmp import COMMENT, DESCRIPTION, SUBJECT

XMP, EXIF = packet("Größe"), exif()[6:]
JXL = box(b"JXL ", b"\r\n\x87\n") + box(b"ftyp", b"jxl \0\0\0\0jxl ") + box(b"Exif", bytes(4) + EXIF)


def saved(kind, **metadata):
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, kind, exif=exif(), **metadata)
    return file.getvalue()


def png_with_text_after_its_pixels():
    chunk = b"iTXtXML:com.adobe.xmp\0\0\0\0\0" + XMP
    png = saved("PNG")
    return png[:-12] + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + png[-12:]


def jpeg_with_extended_xmp():
    head = b"http://ns.adobe.com/xmp/extension/\0" + b"0" * 32 + len(XMP).to_bytes(4)
    parts = (head + (99).to_bytes(4) + XMP[99:], head + bytes(4) + XMP[:99])
    return jpeg()[:2] + b"".join(b"\xff\xe1" + (len(part) + 2).to_bytes(2) + part for part in parts) + jpeg()[2:]


FILES = {
    "extended.jpg": jpeg_with_extended_xmp(),
    "jpg": jpeg(xmp=XMP + b'<?xpacket end="w"?>\0remains'),
    "utf-16.jpg": jpeg(xmp=XMP.decode().encode("utf-16-be")),
    "png": png_with_text_after_its_pixels(),
    "webp": saved("WebP", xmp=XMP),
    "jxl": JXL + box(b"xml ", XMP),
    "brotli.jxl": JXL + box(b"brob", b"xml " + imagecodecs.brotli_encode(XMP)),
    "dng": dng(XMP),
    "orf": b"IIRO" + dng(XMP)[4:],
    "float.tif": dng(XMP, data=np.zeros((8, 8, 3), np.float32), photometric="rgb", bigtiff=True, byteorder=">"),
    "raf": b"FUJIFILMCCD-RAW".ljust(84) + (92).to_bytes(4) + len(jpeg(xmp=XMP)).to_bytes(4) + jpeg(xmp=XMP),
    "cr3": box(b"ftyp", b"crx \0\0\0\1")
    + box(b"moov", box(b"uuid", bytes.fromhex("85c0b687820f11e08111f4ce462b6a48") + box(b"CMT1", EXIF)))
    + box(b"uuid", bytes.fromhex("be7acfcb97a942e89c71999491e3afac") + XMP),
}


@pytest.fixture
def file(tmp_path):
    def file(data, name="a.jpg"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return file


@pytest.mark.parametrize("kind", FILES)
def test_xmp_and_the_camera_are_found_in_each_format(file, kind):
    found = read_embedded(path := file(FILES[kind]))
    assert (found.xmp.texts(DESCRIPTION), found.is_whole) == (["Größe"], True)
    assert (read_shot(path).camera, read_shot(path).time.year) == (CAMERA.lower(), 2024)


def test_a_drawings_metadata_is_found(file):
    drawing = b'<!DOCTYPE svg><svg xmlns="http://www.w3.org/2000/svg"><metadata>' + XMP + b"</metadata></svg>"
    assert read_embedded(file(drawing)).xmp.texts(DESCRIPTION) == ["Größe"]


def test_damage_is_reported_and_never_raised(file):
    assert not read_embedded(file(jpeg(xmp=XMP[:-30]))).is_whole
    assert not read_embedded(file(FILES["cr3"][:-30])).is_whole
    chance = random.Random(0)
    for data in map(bytearray, list(FILES.values()) * 10):
        for _ in range(4):
            data[chance.randrange(min(len(data), 300))] = chance.randrange(256)
        assert read_embedded(file(data)).xmp.texts(DESCRIPTION) in ([], ["Größe"])


@pytest.mark.parametrize(
    ("declared", "word", "encoding"),
    [
        (b"", "Dänemark", "latin-1"),
        (b"\x1b%G", "Łódź", "utf-8"),
        (b"", "Łódź", "utf-8"),
        (b"\x1b-L", "Кот", "iso8859-5"),
    ],
)
def test_iptc_is_read_in_its_encoding(file, declared, word, encoding):
    block = iptc(*([(1, 90, declared)] if declared else []), (2, 25, word.encode(encoding)))
    assert read_embedded(file(jpeg(block))).xmp.texts(SUBJECT) == [word]


@pytest.mark.parametrize(
    ("comment", "texts"),
    [
        (b"UNICODE\0" + "Oma in Köln".encode("utf-16-be"), ["Oma in Köln"]),
        (b"UNICODE\0" + "Oma in Köln".encode("utf-16-le"), ["Oma in Köln"]),
        (b"ASCII\0\0\0filter: 0; sceneMode: 8;", []),
        (b"ASCII\0\0\0Screenshot", []),
        (bytes(264), []),
    ],
)
def test_a_user_comment_counts_only_if_a_person_wrote_it(file, comment, texts):
    assert meaningful_texts(read_embedded(file(jpeg(exif=exif(comment=comment)))).xmp, COMMENT) == texts


@pytest.mark.parametrize(
    ("shot", "expected"),
    [
        ({}, True),
        ({"time": "2024:09:21 16:30:01"}, True),
        ({"time": "2024:09:21 16:31:00"}, False),
        ({"camera": "Phone 3"}, False),
        ({"camera": None, "time": None}, False),
    ],
)
def test_a_pair_agrees_in_camera_and_time(file, shot, expected):
    assert is_pair(file(jpeg(exif=exif(**shot))), file(dng(), "a.dng")) == expected
