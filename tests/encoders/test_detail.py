import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from vlm_pipeline.encoders import detail, text_lines
from vlm_pipeline.encoders.detail import ONE_VIEW, needed_edge
from vlm_pipeline.images.reading import read_image

SENTENCE = "Please quote invoice 20871 with every payment and report damaged goods before Friday"


def page(size, type_size, paper="white", ink="black", rows=None):
    image, font = Image.new("RGB", size, paper), ImageFont.load_default(type_size)
    draw, rng = ImageDraw.Draw(image), np.random.default_rng(0)
    for y in range(type_size, size[1] - 2 * type_size, 2 * type_size)[:rows]:
        draw.text((type_size, y), " ".join(rng.choice(SENTENCE.split(), size[0] // type_size // 4)), ink, font)
    return image


def with_sign(image, type_size):
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(type_size)
    x, y = image.width // 2, image.height // 3
    draw.rectangle((x - 4 * type_size, y - type_size, x + 4 * type_size, y + type_size), "#17603a")
    draw.text((x, y), "Linden Road", "white", font, "mm")
    return image


def texture(across, down):
    noise = np.random.default_rng(0).standard_normal((1536, 2048), np.float32)
    grain = cv2.GaussianBlur(noise, (0, 0), sigmaX=across, sigmaY=down)
    return Image.fromarray((128 + 50 * grain / grain.std()).clip(0, 255).astype(np.uint8)).convert("RGB")


def edge(image):
    return needed_edge(np.asarray(image))


@pytest.mark.parametrize("name", ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"])
@pytest.mark.parametrize("scale", [1, 7])
def test_a_photo_is_one_view_at_any_size(samples, name, scale):
    assert needed_edge(cv2.resize(read_image(samples / name), None, fx=scale, fy=scale)) == ONE_VIEW


@pytest.mark.parametrize("grain", [(0.1, 0.1), (2, 2), (5, 5), (1, 6), (8, 1.5)])
def test_texture_is_not_text(grain):
    assert edge(texture(*grain)) == ONE_VIEW


def test_bricks_are_not_text():
    wall = Image.new("RGB", (2048, 1536), "#d0ccc4")
    for row, y in enumerate(range(0, wall.height, 16)):
        for x in range(-24 * (row % 2), wall.width, 48):
            ImageDraw.Draw(wall).rectangle((x, y, x + 44, y + 12), "#8a3b28")
    assert edge(wall) == ONE_VIEW


@pytest.mark.parametrize("name", ["chart.png", "receipt.png"])
def test_the_drawn_samples_get_tiles(samples, name):
    assert ONE_VIEW < needed_edge(read_image(samples / name)) <= 1024


@pytest.mark.parametrize(("paper", "ink"), [("white", "black"), ("#1e1f24", "#d8dadf"), ("#f0f0f0", "#b0b0b0")])
def test_a_screenshot_of_small_text_keeps_its_resolution(paper, ink):
    assert edge(page((1920, 1080), 14, paper, ink)) == 1920


def test_a_spreadsheets_borders_do_not_hide_its_text():
    sheet, font = Image.new("RGB", (1280, 720), "white"), ImageFont.load_default(13)
    draw = ImageDraw.Draw(sheet)
    for x, y in np.ndindex(26, 36):
        draw.rectangle((48 * x, 20 * y, 48 * x + 48, 20 * y + 20), outline="black")
        draw.text((48 * x + 4, 20 * y + 3), str(20871 + 613 * x + 97 * y), "black", font)
    assert edge(sheet) == 1280


@pytest.mark.parametrize("degrees", [-15, 4, 15])
def test_a_tilted_page_needs_about_as_much_as_a_level_one(degrees):
    level = page((1400, 2000), 36)
    tilted = level.rotate(degrees, Image.Resampling.BICUBIC, fillcolor="#654321")
    assert edge(level) > 1024
    assert edge(tilted) == pytest.approx(edge(level), rel=0.25)


def test_smaller_type_needs_more_up_to_the_limit():
    edges = [edge(page((3000, 2000), size, rows=4)) for size in (160, 60, 36, 14)]
    assert ONE_VIEW == edges[0] < edges[1] < edges[2] < edges[3] == detail.MAX_EDGE


def test_crowded_text_needs_more_than_a_few_lines_of_it():
    assert edge(page((1024, 1024), 28)) > 1.3 * edge(page((1024, 1024), 28, rows=3))


def test_a_small_document_is_enlarged_only_so_far():
    assert edge(page((800, 600), 10)) == detail.MAX_ENLARGED_EDGE


def test_a_sign_among_texture_gets_what_its_letters_need():
    large, small, tiny = (edge(with_sign(texture(2, 2), size)) for size in (90, 32, 16))
    assert ONE_VIEW == large < small < tiny == detail.MAX_SIGN_EDGE


def test_a_sign_does_not_enlarge_a_small_photo():
    rgb = np.asarray(with_sign(Image.new("RGB", (640, 480), "skyblue"), 13))
    assert text_lines.find_lines(rgb)
    assert needed_edge(rgb) == ONE_VIEW


def test_a_sign_too_small_for_any_tiling_is_left():
    rgb = np.asarray(with_sign(Image.new("RGB", (2048, 1536), "skyblue"), 9))
    assert text_lines.find_lines(rgb)
    assert needed_edge(rgb) == ONE_VIEW


def test_the_bands_examined_are_limited(monkeypatch):
    examined = []
    monkeypatch.setattr(text_lines, "MAX_BANDS", 5)
    monkeypatch.setattr(text_lines, "_is_text", examined.append)
    text_lines.find_lines(np.asarray(page((2048, 2048), 12)))
    levels, polarities = 3, 2
    assert text_lines.MAX_BANDS <= len(examined) <= levels * polarities * text_lines.MAX_BANDS


@pytest.mark.parametrize("shape", [(1, 1), (1, 20000), (20000, 1), (5, 5), (5, 20000), (20000, 9), (60, 4097)])
def test_any_shape_is_accepted(shape):
    assert needed_edge(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)) == ONE_VIEW


def test_a_view_of_an_array_gives_the_same_as_a_copy(samples):
    view = read_image(samples / "receipt.png")[10:, 10:, ::-1]
    assert needed_edge(view) == needed_edge(view.copy()) > ONE_VIEW


def test_importing_does_not_load_opencv():
    code = "import sys, vlm_pipeline.encoders.detail; sys.exit('cv2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
