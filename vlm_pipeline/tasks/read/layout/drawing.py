"""What is drawn on a page beside its words: rules, the edges of coloured fields, and pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.text_layer.layer import Word

WORKING_SIZE = 16  # The page is searched at no more than this many pixels for each font size.
RULE_CONTRAST, PICTURE_CONTRAST = 12, 40  # In grey levels.
ACROSS, DOWN = 2.5, 1.3  # The shortest rules, in font sizes.
MIN_PICTURE = 4  # Font sizes along its shorter side.


@dataclass(frozen=True)
class Drawing:
    """A page's horizontal and vertical rules, and the places that are full of other shapes."""

    across: list[Box]
    down: list[Box]
    shapes: list[Box]


def find_drawing(rgb: Rgb, words: Sequence[Word], size: float) -> Drawing:
    """Search the upright picture of a page, whose usual font size is `size`."""
    scale = min(WORKING_SIZE / size, 1)
    shape = max(round(rgb.shape[1] * scale), 1), max(round(rgb.shape[0] * scale), 1)
    grey = np.asarray(cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), shape, interpolation=cv2.INTER_AREA), np.uint8)
    free = np.ones(grey.shape, np.uint8)
    for word in words:
        free[Box(*(side * scale for side in word.box.grown(0.08 * word.size))).slices] = 0
    em = size * scale
    across = _rules(grey, free, ACROSS * em, 0.5 * em)
    down = _rules(grey.T, free.T, DOWN * em, 1.2 * em).T
    edges = np.asarray(cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, _kernel(3, 3))) > PICTURE_CONTRAST
    is_explained = np.asarray(cv2.dilate(across | down | (1 - free), _kernel(5, 5))) > 0
    rest = np.asarray(edges & ~is_explained, np.uint8)
    # Specks and stray letters are too sparse to count.
    dense = np.asarray(cv2.blur(rest * np.uint8(255), (_odd(2 * em),) * 2)) > 18
    return Drawing(
        across=[box for box in _patches(across, scale) if box.height < 0.6 * size + 0.04 * box.width],
        down=[box for box in _patches(down, scale) if box.width < 0.6 * size + 0.04 * box.height],
        shapes=_merged(
            [box for box in _patches(dense, scale) if min(box.width, box.height) > MIN_PICTURE * size], size
        ),
    )


def _rules(grey: Rgb, free: Rgb, length: float, gap: float) -> Rgb:
    """A mask of the horizontal edges that are this long, bridged across gaps."""
    smooth = cv2.blur(np.ascontiguousarray(grey), (5, 1))
    edges = np.asarray(
        np.asarray(cv2.morphologyEx(smooth, cv2.MORPH_GRADIENT, _kernel(3, 1))) > RULE_CONTRAST, np.uint8
    )
    long = cv2.morphologyEx(edges & np.ascontiguousarray(free), cv2.MORPH_OPEN, _kernel(1, length))
    return np.asarray(cv2.morphologyEx(long, cv2.MORPH_CLOSE, _kernel(3, gap)), np.uint8)


def _merged(boxes: list[Box], reach: float) -> list[Box]:
    """The parts of one picture, such as a pie's slices, as one."""
    merged: list[Box] = []
    for box in boxes:
        near = [each for each in merged if each.grown(reach).overlaps(box.grown(reach / 2))]
        merged = [*(each for each in merged if each not in near), Box.around([box, *near])]
    return merged


def _odd(length: float) -> int:
    return round(length) | 1


def _kernel(height: float, width: float) -> Rgb:
    return np.ones((_odd(height), _odd(width)), np.uint8)


def _patches(mask: np.typing.NDArray[np.generic], scale: float) -> list[Box]:
    stats = np.asarray(cv2.connectedComponentsWithStats(np.ascontiguousarray(mask, np.uint8))[2])[1:, :4] / scale
    return [Box(left, top, left + width, top + height) for left, top, width, height in stats.tolist()]
