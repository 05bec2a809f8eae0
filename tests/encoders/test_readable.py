"""Scans that are turned, and screenshots that are very tall."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import vlm_pipeline as vp
from vlm_pipeline.encoders.orientation import quarter_turns
from vlm_pipeline.encoders.strips import in_strips


@pytest.mark.parametrize("turns", range(4))
def test_a_scan_is_set_upright(samples, turns):
    assert quarter_turns(np.ascontiguousarray(np.rot90(vp.read_image(samples / "receipt.png"), -turns))) == turns


def test_pictures_are_left_alone(samples):
    assert [quarter_turns(vp.read_image(path)) for path in samples.glob("*.??g")] == [0] * 7


def test_strips_keep_every_line_whole():
    tall = np.full((12_000, 540, 3), 255, np.uint8)
    for top in range(10, 11_980, 40):
        tall[top : top + 20, 20 + top % 7 : 500] = 0
    sheet, count = in_strips(tall)
    assert count == 5 and 0.7 < sheet.shape[0] / sheet.shape[1] < 1.3
    assert (sheet == 0).sum() == (tall == 0).sum()


@pytest.mark.full
def test_real_answers(model, samples):
    turned = model.ask("What is the total?", [np.rot90(vp.read_image(samples / "receipt.png"), 2)])
    assert "26.75" in turned.text and "180 degrees" in turned.notes[0]
    draw = ImageDraw.Draw(tall := Image.new("RGB", (540, 12_000), "white"))
    for top, word in ((60, "APPLE"), (6000, "RIVER"), (11_880, "STONE")):
        draw.text((120, top), word, "black", font_size=64)
    read = model.ask("What does the text say?", [tall])
    assert all(word in read.text.upper() for word in ("APPLE", "RIVER", "STONE")) and "tall" in read.notes[0]
