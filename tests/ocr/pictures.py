"""Pictures of print, drawn with the font that Pillow carries."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vlm_pipeline.images.reading import Page
from vlm_pipeline.text_layer.building import text_layer_of

LINES = ["Invoice 20481 of March", "Harbour Supply Company", "Total due: 782.15"]


def drawn(lines=LINES, size=(400, 160), font_size=24, corner=(24, 24), ink="black", paper="white"):
    image = Image.new("RGB", size, paper)
    for row, line in enumerate(lines):
        place = corner[0], corner[1] + row * 1.6 * font_size
        ImageDraw.Draw(image).text(place, line, ink, ImageFont.load_default(font_size))
    return image


def pixels(image):
    return np.asarray(image)


def texts(page):
    return [line.text for line in page.lines]


def rows_read(reader, image):
    return text_layer_of(Page(pixels(image), 1, 1), reader).text.splitlines()
