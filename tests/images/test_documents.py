import io
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from tests.images.pictures import PICTURE, encode, linear_profile, looks_like
from vlm_pipeline.errors import ImageError, InputError
from vlm_pipeline.images import isolation
from vlm_pipeline.images.readers import pdf, pillow_formats
from vlm_pipeline.images.reading import count_pages, read_image, read_pages


def document(format, **options):
    """Five pages, each with 40 times its number for a grey."""
    first, *rest = (Image.new("L", (40, 2), 40 * number) for number in range(1, 6))
    return encode(first, format, save_all=True, append_images=rest, **options)


def tiff_of(*pages):
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, options in pages:
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    return file.getvalue()


def pdf_of(catalog=b"", page=b"", objects=b"", trailer=b""):
    return (
        b"%%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R%b>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 20]%b>>endobj\n"
        b"%b\ntrailer<</Root 1 0 R%b>>\n%%%%EOF" % (catalog, page, objects, trailer)
    )


@pytest.mark.parametrize("format", ["PDF", "TIFF"])
@pytest.mark.parametrize(
    ("pages", "numbers"),
    [(None, [1, 2, 3, 4, 5]), ("1-3,5", [1, 2, 3, 5]), ("4-", [4, 5]), (" 3, 1 - 3", [3, 1, 2])],
)
def test_chosen_pages(format, pages, numbers):
    seen = [(page.number, page.count, round(page.rgb.mean() / 40)) for page in read_pages(document(format), pages)]
    assert seen == [(number, 5, number) for number in numbers]
    assert count_pages(document(format)) == 5


@pytest.mark.parametrize("pages", ["", "0", "3-2", "a", "1,,2", "-2", "6", "6-", "1,2-999999999"])
def test_bad_choice_fails_before_any_page(pages):
    with pytest.raises(InputError, match="`pages`"):
        next(read_pages(document("TIFF"), pages))


@pytest.mark.parametrize("source", [PICTURE, Image.fromarray(PICTURE), encode(PICTURE, "PNG")], ids=type)
def test_an_image_is_one_page(source):
    (page,) = read_pages(source)
    assert (page.number, page.count, count_pages(source)) == (1, 1, 1)
    assert np.array_equal(page.rgb, PICTURE)


def test_read_image_takes_a_pdf_of_one_page_only():
    rgb = read_image(encode(PICTURE, "PDF"))
    assert rgb.shape == (pdf.LONG_EDGE // 2, pdf.LONG_EDGE, 3)
    assert looks_like(rgb[16::32, 16::32], PICTURE)
    with pytest.raises(ImageError, match=r"5 pages.*vlm ask"):
        read_image(document("PDF"))


@pytest.mark.posix
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    Thread(target=pipe.write_bytes, args=(document("PDF"),), daemon=True).start()
    assert len(list(read_pages(pipe))) == 5


def test_rotated_pdf_page():
    assert read_image(pdf_of(page=b"/Rotate 90")).shape == (2048, 205, 3)


def test_filled_form_field_shows():
    field = b"4 0 obj<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(Ada)/F 4/Rect[0 0 200 20]/DA(/Helv 12 Tf 0 g)>>endobj"
    form = pdf_of(b"/AcroForm<</Fields[4 0 R]/NeedAppearances true>>", b"/Annots[4 0 R]", field)
    rgb = read_image(form)
    assert rgb.min() < 50
    assert rgb[100, 1500].tolist() == [255] * 3


def test_a_pdf_cut_inside_its_last_revision_is_not_read_as_the_one_before():
    first = encode(PICTURE, "PDF")
    file = io.BytesIO(first)
    Image.fromarray(PICTURE).save(file, "PDF", append=True)
    assert count_pages(file.getvalue() + bytes(2000)) == 2
    with pytest.raises(ImageError, match="cut off"):
        count_pages(file.getvalue()[: len(first) + 500])


def test_encrypted_pdf():
    lock = b"4 0 obj<</Filter/Standard/V 1/R 2/P -4/O(%b)/U(%b)>>endobj" % (b"o" * 32, b"u" * 32)
    with pytest.raises(ImageError, match="encrypted"):
        count_pages(pdf_of(objects=lock, trailer=b"/Encrypt 4 0 R/ID[(a)(a)]"))


def test_pdfs_from_many_threads():
    data = document("PDF")
    with ThreadPoolExecutor(4) as pool:
        greys = pool.map(lambda _: [round(page.rgb.mean() / 40) for page in read_pages(data)], range(8))
    assert list(greys) == [[1, 2, 3, 4, 5]] * 8


@pytest.mark.parametrize("format", ["PDF", "TIFF"])
def test_page_limit(format, monkeypatch):
    monkeypatch.setattr(pillow_formats, "MAX_PAGES", 4)
    monkeypatch.setattr(isolation, "is_worker", lambda: True)  # so that it is read here, where the limit is low
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    with pytest.raises(ImageError, match="limit of 4 pages"):
        count_pages(document(format))


def test_tiff_thumbnails_are_not_pages():
    thumbnail = Image.new("RGB", (2, 2)), {"tiffinfo": {254: 1}}
    (page,) = read_pages(tiff_of(thumbnail, (Image.fromarray(PICTURE), {}), thumbnail))
    assert np.array_equal(page.rgb, PICTURE)


def test_each_tiff_page_has_its_own_profile():
    grey = Image.new("L", (2, 2), 128)
    data = tiff_of((grey, {"icc_profile": linear_profile("GRAY")}), (grey, {}))
    assert [page.rgb[0, 0, 0] for page in read_pages(data)] == [188, 128]


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_cut_off_tiff_never_just_loses_pages(compression, capfd):
    data = document("TIFF", compression=compression)
    for length in range(8, len(data) - 16, 5):
        with pytest.raises(ImageError, match="cut off"):
            count_pages(data[:length])
    assert capfd.readouterr().err == ""
