"""The reader with its real weights, on small drawn pictures."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import vlm_pipeline as vp
from tests.ocr.pictures import LINES, drawn, pixels, rows_read, texts
from vlm_pipeline.ocr import detection
from vlm_pipeline.ocr.reader import TextReader


@pytest.fixture
def reader(loaded_text_reader):
    return loaded_text_reader


def test_each_word_has_its_place_and_a_confidence(reader):
    page = reader.read(pixels(drawn()))
    assert (texts(page), page.unread, page.unknown_script) == (LINES, (), False)
    amount = page.lines[-1].words[-1]
    font = ImageFont.load_default(24)
    left, top, right, bottom = amount.box
    assert (left, right) == pytest.approx([24 + font.getlength(each) for each in ("Total due: ", LINES[2])], abs=6)
    assert top < 108 < 124 < bottom
    assert amount.text == "782.15"
    assert 0.9 < amount.confidence <= 1


@pytest.mark.parametrize("angle", [90, 180, 270, 12, 171])
def test_a_turned_page_reads_as_an_upright_one(reader, angle):
    turned = pixels(drawn().rotate(-angle, Image.Resampling.BICUBIC, expand=True, fillcolor="white"))
    page = reader.read(turned)
    assert page.angle == pytest.approx(angle, abs=1.5)
    assert sorted(texts(page)) == sorted(LINES)
    assert reader.read_lines(turned, [page.lines[0].quad])[0].text == page.lines[0].text


def test_a_margin_note_and_a_line_upside_down_are_read_beside_the_rest(reader):
    image = drawn(size=(460, 240))
    image.paste(drawn(["Received today"], (200, 44), corner=(8, 6)).rotate(90, expand=True), (400, 20))
    image.paste(drawn(["Keep this copy"], (200, 44), corner=(8, 6)).rotate(180), (24, 170))
    page = reader.read(pixels(image))
    assert set(texts(page)) == {*LINES, "Received today", "Keep this copy"}
    assert page.angle == pytest.approx(0, abs=1)


def test_lone_digits_do_not_turn_the_page(reader):
    assert rows_read(reader, drawn(["1        7        1", "8        1        4"], (240, 120))) == ["1 7 1", "8 1 4"]


@pytest.mark.parametrize("fault", ["missed", "stacked"])
def test_a_column_of_short_numbers_is_read_whatever_the_detector_makes_of_it(reader, monkeypatch, fault):
    rows = ["1 Honey toast", "2 Cheese bun", "1 Toffee tart", "12 Green tea", "7 Soya milk"]
    image = drawn([row.partition(" ")[2] for row in rows], (320, 240), corner=(120, 24))
    image.paste(drawn([row.split()[0] for row in rows], (80, 240)))
    cores = reader.detector.find(pixels(image), 1)
    words = [core for core in cores if core.points[:, 0].min() > 100]
    stack = detection.Core(np.mgrid[26:44, 36:196].reshape(2, -1).T.astype(float), 1)
    monkeypatch.setattr("vlm_pipeline.ocr.reader.find_cores", lambda *_: words + [stack] * (fault == "stacked"))
    assert rows_read(reader, image) == rows


def test_bent_lines_in_a_shadow_are_followed(reader):
    lines = ["The harbour was closed until the end of the winter", "and no ship could bring coal to the island town"]
    flat = pixels(drawn(lines, (520, 130), font_size=20, corner=(24, 36)))
    xs, ys = np.meshgrid(np.arange(520, dtype="f"), np.arange(130, dtype="f"))
    bent = cv2.remap(flat, xs, ys + 16 * np.sin(xs / 90), cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    shaded = (bent * np.linspace(0.3, 1, 520)[:, None]).astype(np.uint8)
    assert sorted(line.text for line in reader.read(shaded).lines) == sorted(lines)


def test_a_tall_screenshot_loses_no_line_at_the_seams_of_its_tiles(reader, monkeypatch):
    monkeypatch.setattr(detection, "TILE_PIXELS", 100_000)
    lines = [f"Row {number}" for number in range(20, 50)]
    page = reader.read(pixels(drawn(lines, (110, 900), font_size=18, corner=(8, 8), ink="white", paper="navy")))
    assert texts(page) == lines


def test_a_headline_across_a_seam_is_read_once(reader):
    lines = ["Summer Sale", "Open daily 9", "Half price"]
    assert [line.text for line in reader.read(pixels(drawn(lines, (1500, 1100), font_size=220))).lines] == lines


def test_print_far_down_a_picture_that_is_too_long_for_opencv_is_read(reader):
    page = reader.read(pixels(drawn(["The very end"], (200, 40_000), corner=(20, 39_900))))
    assert texts(page) == ["The very end"]
    assert page.lines[0].box.top == pytest.approx(39_900, abs=10)


def foreign(text, size=(400, 160)):
    """Rows of loops that hang from a bar, as in Devanagari, above a line of real text."""
    image, random = Image.new("RGB", size, "white"), np.random.default_rng(0)
    pen = ImageDraw.Draw(image)
    for top in range(24, size[1] - 50, 36):
        pen.line((24, top, 370, top), "black", 2)
        for left in range(24, 360, 16):
            pen.line((left + 12, top, left + 12, top + 18), "black", 2)
            pen.arc((left, top + 5, left + 12, top + 16), *random.integers(0, 360, 2).tolist(), "black", 2)
    pen.text((24, size[1] - 36), text, "black", ImageFont.load_default(22))
    return pixels(image)


def test_an_unknown_script_is_reported_and_only_its_numbers_are_given(reader):
    page = reader.read(foreign("1500"))
    assert (page.unknown_script, texts(page), len(page.unread)) == (True, ["1500"], 3)


def test_a_row_of_dots_is_no_unread_print(reader):
    page = reader.read(pixels(drawn([f"{name} {'. ' * 22} 12" for name in ("Preface", "Index", "Notes")])))
    assert (page.unknown_script, page.unread) == (False, ())


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 2), (64, 64)])
def test_a_picture_with_no_room_for_print_has_none(reader, shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    for rgb in (noise, np.zeros_like(noise)):
        assert (reader.read(rgb).lines, reader.has_print(rgb)) == ((), False)


def test_a_glance_tells_print_from_photos(reader, samples):
    expected = {"receipt.png": True, "chart.png": True, "chelsea.png": False, "coffee.png": False, "rocket.jpg": False}
    assert {name: reader.has_print(vp.read_image(samples / name)) for name in expected} == expected
    sign = Image.open(samples / "coffee.png").convert("RGB")
    sign.paste(drawn(["Open daily"], (170, 44), corner=(10, 6)), (30, 20))
    assert reader.has_print(pixels(sign))


def test_one_small_line_on_a_large_screen_is_print(reader):
    assert reader.has_print(pixels(drawn(["Error 4012: disk not found"], (1920, 1080), 14, corner=(900, 500))))


def test_given_places_are_read_in_order_and_empty_ones_give_none(reader):
    def quad(top, bottom):
        return (20, top), (380, top), (380, bottom), (20, bottom)

    found = reader.read_lines(pixels(drawn()), [quad(98, 132), quad(136, 158), quad(5, 5), quad(22, 56)])
    assert [line and line.text for line in found] == [LINES[2], None, None, LINES[0]]


def test_threads_change_nothing(reader):
    threaded = TextReader(reader.detector, reader.recogniser, threads=3)
    assert threaded.read(pixels(drawn())) == reader.read(pixels(drawn()))
