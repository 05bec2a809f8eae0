"""A very tall screenshot or receipt as strips side by side. Shrunk whole, none of its text could be read."""

import math
from itertools import pairwise

import numpy as np

from vlm_pipeline.images import Rgb

MIN_ASPECT, MIN_HEIGHT = 4.5, 2048
MAX_GAP = 0.15  # of the width; a longer stretch of empty rows is shortened to this
GUTTER = 16


def in_strips(rgb: Rgb) -> tuple[Rgb, int]:
    """And how many strips it became; 0 if it is left as it is. They are cut between lines, to be read from the left."""
    height, width = rgb.shape[:2]
    if height < max(MIN_HEIGHT, MIN_ASPECT * width) or width < 64:
        return rgb, 0
    green = rgb[:, :, 1].astype(np.int16)
    activity = (np.abs(np.diff(green, axis=0, prepend=green[:1])) > 24).sum(axis=1)
    gap = max(round(MAX_GAP * width), 1)
    is_kept = np.convolve(activity > 0, np.ones(gap), "same") > 0
    if not is_kept.any():
        return rgb, 0
    rgb, activity = rgb[is_kept], activity[is_kept]
    count = max(round(math.sqrt(len(rgb) / width)), 1) if len(rgb) > MIN_HEIGHT else 1
    reach, busy = len(rgb) // count // 10, np.convolve(activity, np.ones(9), "same")
    evenly = (len(rgb) * strip // count - reach for strip in range(1, count))
    cuts = [0, *(start + int(busy[start : start + 2 * reach].argmin()) for start in evenly), len(rgb)]
    sheet = np.full((max(np.diff(cuts)), count * (width + GUTTER) - GUTTER, 3), 128, np.uint8)
    for strip, (top, bottom) in enumerate(pairwise(cuts)):
        left = strip * (width + GUTTER)
        sheet[:, left : left + width] = np.median(rgb[bottom - 1], axis=0)
        sheet[: bottom - top, left : left + width] = rgb[top:bottom]
    return sheet, count
