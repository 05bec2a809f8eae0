"""Find lines of text by their look, in any script, without reading them.

A line is a band of strokes, all darker or all lighter than a plain ground that shows above and below it.
Fur, leaves and gravel have strokes but no such ground; wires, joints and edges have the ground but no strokes.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from vlm_pipeline.images import Rgb

# The search starts at no more than this longer side, and halves the image until it fits in one view.
FINEST_EDGE, COARSEST_EDGE = 2048, 512
# Only the longest bands of each level and polarity are examined, which bounds the time on busy images.
MAX_BANDS = 400

# In pixels of a level, so that they serve text of every size.
MIN_HEIGHT, MAX_HEIGHT = 4, 20
NEIGHBOURHOOD = 15
LETTER_GAP = 7
RULE_LENGTH = 41
MARGIN = 3

# In grey levels: ink against the mean of its neighbourhood, and the darkest ink against the ground.
INK_STEP = 12
MIN_CONTRAST = 36

MAX_TILT_DEGREES = 25
MIN_LENGTH = 2
MIN_FILL = 0.5
# The ground's variation, as a share of the contrast.
MAX_ROUGHNESS = 0.2
# Strokes crossed in each height of length. Print has about 1.5, and less once it is tiny or blurred.
MIN_STROKES_ON_FLAT, MIN_STROKES_ON_ROUGH = 0.6, 1.2
MIN_STROKES_IN_ALL = 3
# Change down a band over change along it. Railings have less than text, and streaks have more.
MIN_CROSS_CHANGE, MAX_CROSS_CHANGE = 0.25, 1.6


class LineSize(NamedTuple):
    """A word, or several that stand close."""

    height: float  # as a share of the image's longer side
    length: float  # in heights; a Latin letter is about 0.7


class _Band(NamedTuple):
    centre: tuple[float, float]
    height: float
    length: float  # in heights
    tilt: float  # in degrees


def find_lines(rgb: Rgb) -> list[LineSize]:
    lines: list[LineSize] = []
    for level, grey in enumerate(_levels(rgb)):
        min_height = MAX_HEIGHT / 2 if level else MIN_HEIGHT  # anything lower was seen at the level before
        for page in (grey, cv2.bitwise_not(grey)):
            bands = heapq.nlargest(MAX_BANDS, _bands(_words(page), min_height), key=lambda band: band.length)
            texts = (band for band in bands if _is_text(_strip(page, band)))
            lines += (LineSize(band.height / max(grey.shape), band.length) for band in texts)
    return lines


def _levels(rgb: Rgb) -> Iterator[MatLike]:
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    while min(grey.shape) > MIN_HEIGHT:
        edge = max(grey.shape)
        if edge <= FINEST_EDGE:
            yield grey
        if edge <= COARSEST_EDGE:
            return
        # Up to a halving, linear interpolation skips no pixel, and is much faster than averaging areas.
        scale = FINEST_EDGE / edge if FINEST_EDGE < edge < 2 * FINEST_EDGE else 0.5
        grey = cv2.resize(grey, (round(grey.shape[1] * scale), round(grey.shape[0] * scale)))


def _words(page: MatLike) -> MatLike:
    """A mask of dark marks, with neighbours in a row run together."""
    darkness = cv2.subtract(cv2.blur(page, (NEIGHBOURHOOD, NEIGHBOURHOOD)), page)
    mask = cv2.threshold(darkness, INK_STEP, 1, cv2.THRESH_BINARY)[1]
    # Table borders and ruled paper would join all that they touch.
    across, down = (_morph(mask, cv2.MORPH_OPEN, rule) for rule in ((1, RULE_LENGTH), (RULE_LENGTH, 1)))
    joined = _morph(cv2.subtract(mask, cv2.max(across, down)), cv2.MORPH_CLOSE, (1, LETTER_GAP))
    # Thin tails would join one line to the next.
    return _morph(joined, cv2.MORPH_OPEN, (3, 3))


def _morph(mask: MatLike, operation: int, shape: tuple[int, int]) -> MatLike:
    return cv2.morphologyEx(mask, operation, np.ones(shape, np.uint8))


def _bands(mask: MatLike, min_height: float) -> Iterator[_Band]:
    """The shapes in a mask that are long, low, nearly level and solid."""
    for outline in cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        area = -cv2.contourArea(outline, oriented=True)  # negative for holes
        if area < MIN_FILL * MIN_LENGTH * (min_height - 1) ** 2:
            continue
        (x, y), (width, height), tilt = cv2.minAreaRect(outline)
        if width < height:
            width, height, tilt = height, width, tilt + 90
        # An outline runs through the centres of its pixels, so the shape is one larger.
        if min_height <= height + 1 <= MAX_HEIGHT and area >= MIN_FILL * width * height:
            band = _Band((x, y), height + 1, (width + 1) / (height + 1), (tilt + 90) % 180 - 90)
            if band.length >= MIN_LENGTH and abs(band.tilt) <= MAX_TILT_DEGREES:
                yield band


def _strip(page: MatLike, band: _Band) -> MatLike:
    """The band's pixels, turned level, with a margin above and below."""
    size = (round(band.length * band.height), round(band.height) + 2 * MARGIN)
    matrix = cv2.getRotationMatrix2D(band.centre, band.tilt, 1)
    matrix[:, 2] += (np.array(size) - 1) / 2 - band.centre
    return cv2.warpAffine(page, matrix, size, borderMode=cv2.BORDER_REPLICATE)


def _is_text(strip: MatLike) -> bool:
    core = strip[MARGIN:-MARGIN]
    # The margin's inner row holds the blur of the letters, and its darkest pixels their tails.
    above, below = (_percentiles(rows, 20, 50, 90) for rows in (strip[: MARGIN - 1], strip[1 - MARGIN :]))
    contrast = min(above[1], below[1]) - _percentiles(core, 5)[0]
    variation = max(above[2], below[2]) - min(above[0], below[0])
    if contrast < MIN_CONTRAST or variation > MAX_ROUGHNESS * contrast:
        return False
    along = cv2.norm(core[:, 1:], core[:, :-1], cv2.NORM_L1)
    down = cv2.norm(core[1:], core[:-1], cv2.NORM_L1)
    height, width = core.shape
    strokes = along / height / (2 * contrast)
    density = np.interp(variation / contrast, (0, MAX_ROUGHNESS), (MIN_STROKES_ON_FLAT, MIN_STROKES_ON_ROUGH))
    enough = max(float(density) * width / height, MIN_STROKES_IN_ALL)
    return bool(strokes >= enough and MIN_CROSS_CHANGE <= down / along <= MAX_CROSS_CHANGE)


def _percentiles(pixels: MatLike, *percents: int) -> list[int]:
    """On so few pixels, `np.percentile` takes ten times as long."""
    ordered = np.sort(pixels, axis=None, kind="stable")
    return [int(ordered[ordered.size * percent // 100]) for percent in percents]
