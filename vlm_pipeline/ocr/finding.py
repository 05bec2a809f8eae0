"""Chooses the size at which a picture is searched for print, and which way each of its lines runs."""

import math

import cv2
import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.ocr.detection import MIN_LINE_ASPECT, STRIDE, Core, Detector
from vlm_pipeline.ocr.geometry import Points, Ribbon, turn_between

FIRST_PIXELS, MAX_PIXELS = 1_000_000, 6_000_000  # For each page's worth of a picture.
MAX_PAGE_ASPECT = 2.5  # A longer picture, such as a screenshot of a whole web page, counts as several pages.
MAX_TOTAL_PIXELS = 40_000_000  # It bounds the memory. A screenshot of 1,000 by 100,000 pixels is still legible.
FIRST_ENLARGEMENT, MAX_ENLARGEMENT = 1.5, 2.0
# The thickness of the smaller lines' cores, in the detector's pixels. Below the first, lines merge or break up.
MIN_CORE, GOOD_CORE = 5.3, 7.5
SMALL_SHARE = 0.25
MIN_GAIN = 1.25  # A second search that is not this much larger finds little more.
MARGIN = 32  # In the detector's pixels.
MIN_STEP = 8  # In grey levels, between nearby rows. Even faint print has larger steps.
BLANK_SHARE = 0.8
MAX_FAN = 35  # Degrees by which the lines of one photographed page may differ.


def scale_for(rgb: Rgb, pixels: float) -> float:
    """The scale at which each page's worth of the picture has this many pixels."""
    short, long = sorted(rgb.shape[:2])
    by_page = math.sqrt(pixels / (short * min(long, MAX_PAGE_ASPECT * short)))
    in_all = min(math.sqrt(MAX_TOTAL_PIXELS / (short * long)), MAX_TOTAL_PIXELS / (STRIDE * long))
    return min(by_page, in_all)


def find_cores(detector: Detector, rgb: Rgb) -> list[Core]:
    """The picture's lines. If they prove small, the part that has them is searched again, larger."""

    def search(part: tuple[slice, slice], scale: float) -> list[Core]:
        corner = np.array([part[1].start, part[0].start])
        return [Core(core.points + corner, core.pixel) for core in detector.find(rgb[part], scale)]

    scale = min(scale_for(rgb, FIRST_PIXELS), FIRST_ENLARGEMENT)
    marks = _marked_places(rgb)
    cores = search(_around(marks, MARGIN / scale), scale) if len(marks) else []
    if not cores:
        return cores
    thinnest = float(np.quantile([core.thickness / core.pixel for core in cores], SMALL_SHARE))
    if thinnest >= MIN_CORE:
        return cores
    # The wider margin holds lines that were too small to be found at all.
    part = _around(np.concatenate([core.points for core in cores]), 3 * MARGIN / scale)
    larger = min(scale * GOOD_CORE / thinnest, scale_for(rgb[part], MAX_PIXELS), MAX_ENLARGEMENT)
    return search(part, larger) if larger >= MIN_GAIN * scale else cores


def is_mostly_blank(rgb: Rgb) -> bool:
    """Whether nearly all of the picture is flat, as paper and screens are. Even a clear sky has some grain."""
    step = max(min(rgb.shape[:2]) // 64, 1)
    sample = rgb[::step, ::step].astype(np.int16)
    return len(sample) > 1 and bool(np.mean((sample[1:] == sample[:-1]).all(axis=2)) >= BLANK_SHARE)


def _marked_places(rgb: Rgb) -> Points:
    """The corners of the box outside which the picture is blank, or none if all of it is."""
    step = math.ceil(math.sqrt(rgb.shape[0] * rgb.shape[1] / MAX_TOTAL_PIXELS))
    picture = np.ascontiguousarray(rgb[::step, ::step])
    if len(picture) < 3:
        return np.empty((0, 2))
    steps = cv2.absdiff(picture[2:], picture[:-2]).reshape(len(picture) - 2, -1)
    rows, columns = np.flatnonzero(steps.max(1) >= MIN_STEP), np.flatnonzero(steps.max(0) >= MIN_STEP) // 3
    return step * np.array([(columns[0], rows[0]), (columns[-1], rows[-1] + 2)]) if len(rows) else np.empty((0, 2))


def _around(points: Points, margin: float) -> tuple[slice, slice]:
    left, top = np.maximum(points.min(0) - margin, 0).astype(int).tolist()
    right, bottom = np.ceil(points.max(0) + margin).astype(int).tolist()
    return slice(top, bottom), slice(left, right)


def main_direction(cores: list[Core]) -> float:
    """The direction of most of the print, in degrees from -45 to 135. It may be upside down."""
    letter = _letter_length(cores)
    long = [core for core in cores if core.is_long and core.length >= letter]
    if not long:
        return 0.0
    directions, lengths = np.array([(core.direction, core.length) for core in long]).T
    # The direction that is nearest to all the others is a median, which a stamp or a margin note does not move.
    candidates = directions[np.argsort(-lengths)[:200]]
    apart = abs((candidates[:, None] - directions + 90) % 180 - 90)
    return float((candidates[(apart @ lengths).argmin()] + 45) % 180 - 45)


def _letter_length(cores: list[Core]) -> float:
    """A core shorter than this may be a lone 1, which looks like a line that runs across the others."""
    return MIN_LINE_ASPECT * float(np.median([core.thickness for core in cores] or [0]))


def runs_along(core: Core, angle: float) -> bool:
    """Whether this is a long line that lies as the page's print does."""
    return core.is_long and turn_between(core.direction, angle, 180) <= MAX_FAN


def ways_to_read(cores: list[Core], angle: float) -> list[list[Ribbon]]:
    """For each core on a page whose print runs at `angle`, the ways in which it may be read, the likeliest first."""
    guides = [core for core in cores if runs_along(core, angle)]
    middles = np.array([core.points.mean(0) for core in guides]).reshape(-1, 2)
    letter = _letter_length(guides or cores)

    def facing(direction: float) -> float:
        return direction if turn_between(direction, angle) <= 90 else direction + 180

    def local_direction(core: Core) -> float:
        """A short word runs as the long lines near it do."""
        nearest = np.argsort(np.hypot(*(middles - core.points.mean(0)).T))[:3]
        turns = [(guides[index].direction - angle + 90) % 180 - 90 for index in nearest]
        return angle + float(np.median(turns or [0]))

    ways = []
    for core in cores:
        if runs_along(core, angle):
            ways.append([core.ribbon(facing(core.direction))])
        elif core.is_long:
            ribbon = core.ribbon(facing(core.direction))
            ways.append([ribbon, ribbon.reversed()])
            if core.length < letter:
                ways[-1].insert(0, core.ribbon(local_direction(core)))
        else:
            ways.append([core.ribbon(local_direction(core))])
    return ways
