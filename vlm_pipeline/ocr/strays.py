"""Finds the short numbers of a table that the detector passed over, or took together with those below them."""

import re
from collections.abc import Sequence
from statistics import median

import cv2
import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.ocr.geometry import Ribbon, axes_at

WORKING_HEIGHT = 24  # Of the usual line, in the pixels in which the page is searched.
MARGINS = 6 * WORKING_HEIGHT, 2 * WORKING_HEIGHT  # Beside and above the lines.
MIN_LINES, MAX_PIXELS = 4, 8_000_000
CONTRAST = 24  # In grey levels, between ink and the paper around it.
# These are in heights of the usual line, which has a margin above and below its letters.
MIN_LETTER, MAX_LETTER, LETTER_GAP, MAX_LENGTH, ROW_REACH = 0.35, 0.95, 0.3, 2.5, 0.4
MIN_STACK = 1.7
NUMBER = re.compile(r"[0-9]+(?:[.,][0-9]+)*")


def usual_height(lines: Sequence[Ribbon]) -> float:
    """The height of most of the print."""
    return median([line.height for line in lines] or [0])


def is_stack(ribbon: Ribbon, angle: float, height: float) -> bool:
    """Whether it is narrow, and reaches over several of the rows that run at `angle` and have this height."""
    length, depth = np.ptp(np.array(ribbon.quad()) @ axes_at(angle).T, axis=0)
    return bool(depth > MIN_STACK * height and length < min(depth, MAX_LENGTH * height))


def find_strays(rgb: Rgb, lines: Sequence[Ribbon], angle: float) -> list[Ribbon]:
    """The short runs of ink of a letter's height that stand in a row with one of these lines, and outside them all."""
    if len(lines) < MIN_LINES:
        return []
    scale = WORKING_HEIGHT / usual_height(lines)
    axes = scale * axes_at(angle)
    spines = [line.spine @ axes.T for line in lines]
    corner = np.concatenate(spines).min(0) - MARGINS
    spines = [spine - corner for spine in spines]
    width, height = (np.concatenate(spines).max(0) + MARGINS).astype(int).tolist()
    if width * height > MAX_PIXELS or max(rgb.shape) > np.iinfo(np.int16).max:
        return []
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    page = cv2.warpAffine(grey, np.column_stack([axes, -corner]), (width, height), borderMode=cv2.BORDER_REPLICATE)
    ink = cv2.adaptiveThreshold(page, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, 31, CONTRAST)
    words = cv2.morphologyEx(ink, cv2.MORPH_CLOSE, np.ones((1, round(LETTER_GAP * WORKING_HEIGHT)), np.uint8))
    covered = np.zeros_like(ink)
    for line, spine in zip(lines, spines, strict=True):
        cv2.polylines(covered, [spine.astype(np.int32)], False, (1,), int(np.clip(line.height * scale / 2, 1, 1000)))
    rows = np.array([spine[end, 1] for spine in spines for end in (0, -1)])
    strays = []
    for left, top, across, down, _ in np.asarray(cv2.connectedComponentsWithStats(words)[2][1:]).tolist():
        fits = MIN_LETTER < down / WORKING_HEIGHT < MAX_LETTER and across < MAX_LENGTH * WORKING_HEIGHT
        middle, margin = top + down / 2, 0.3 * down
        is_free = fits and not covered[top : top + down, left : left + across].any()
        if is_free and abs(rows - middle).min() < ROW_REACH * WORKING_HEIGHT:
            spine = np.array([(left - margin, middle), (left + across + margin, middle)]) + corner
            strays.append(Ribbon(spine @ axes / scale**2, 1.5 * down / scale))
    # Leaves or gravel behind the print have more such marks than a table has.
    return strays if len(strays) <= 2 * len(lines) else []
