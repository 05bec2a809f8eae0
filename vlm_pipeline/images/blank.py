"""Finds frames in which nothing can be seen. A model finds objects in them all the same."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.colour_names import BLACK_BELOW, colour_name

# Brightness is in levels from 0 to 255.
MAX_SHADING = 28  # from one part of a frame to another, as a lens or a scanner's lamp gives
MAX_MARK = 9  # Anything that stands out more from its surroundings can be seen.
MAX_GRAIN = 3  # The deviation among cells. More is a texture, and no sensor's noise.
GRAIN_REACH = 5.5  # Noise does not stand out by this many deviations.
CELLS = 256  # along the longer side. A word of small print on a page still darkens one.
CELLS_PER_PATCH = 8
OVERLAY_SHARE = 0.12  # of the height, at the top and the bottom, where cameras print the time

_MAX_SAMPLED_RANGE = 128


class Blank(NamedTuple):
    """A frame with nothing in it."""

    colour: str  # a common name, such as "black" or "blue"
    is_dark: bool = False  # It is black for lack of light, with a sensor's noise.
    has_overlay: bool = False  # It has a line of text at its top or bottom, such as a camera's clock.


def find_blank(rgb: Rgb) -> Blank | None:
    """Describe a frame that is of one colour but for noise and shading. Any other gives None, most of them at once."""
    height, width = rgb.shape[:2]
    margin = int(OVERLAY_SHARE * height)
    sample = rgb[margin : height - margin : max(height // 24, 1), :: max(width // 24, 1)]
    if np.ptp(sample, axis=(0, 1)).max() > _MAX_SAMPLED_RANGE:
        return None
    colour = sample.mean(axis=(0, 1))
    is_black = bool(colour.max() < BLACK_BELOW)
    if _is_plain(rgb):
        return Blank(colour_name(colour), is_dark=is_black and bool(np.ptp(sample, axis=(0, 1)).any()))
    if is_black and _is_plain(rgb[margin : height - margin]) and _has_only_text(rgb, margin):
        return Blank("black", is_dark=True, has_overlay=True)
    return None


def _is_plain(rgb: Rgb) -> bool:
    cells = Image.fromarray(rgb).reduce(max(max(rgb.shape[:2]) // CELLS, 2))
    patches = cells.reduce(CELLS_PER_PATCH)
    if np.ptp(np.asarray(patches), axis=(0, 1)).max() > MAX_SHADING:
        return False
    surroundings = patches.resize(cells.size, Image.Resampling.BILINEAR)
    marks = np.asarray(cells, np.float32) - np.asarray(surroundings)
    grain = float(marks.std())
    return grain <= MAX_GRAIN and float(np.abs(marks).max()) <= max(MAX_MARK, GRAIN_REACH * grain)


def _has_only_text(rgb: Rgb, margin: int) -> bool:
    """Whether what is lit in the margins is a row of like marks, and not a moon or a town's lights."""
    bands = [band.max(axis=2) > 4 * BLACK_BELOW for band in (rgb[:margin], rgb[len(rgb) - margin :])]
    lit = [band for band in bands if band.any()]
    return bool(lit) and all(map(_is_line_of_text, lit))


def _is_line_of_text(is_lit: NDArray[np.bool_]) -> bool:
    rows = np.flatnonzero(is_lit.any(axis=1))
    line = is_lit[rows[0] : rows[-1] + 1]
    starts = np.flatnonzero(np.diff(line.any(axis=0).astype(np.int8), prepend=0) == 1)
    heights = np.logical_or.reduceat(line, starts, axis=1).sum(axis=0)
    return len(starts) >= 4 and len(line) >= 6 and bool(np.median(heights) > 0.6 * len(line))
