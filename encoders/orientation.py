"""Which way up a scan is, told by how much its marks look like Latin letters and digits in each quarter turn."""

import string
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from vlm_pipeline.images import Rgb

EDGE, CELL = 1600, 12  # pixels: of the page as it is searched, and of a mark as it is compared
LETTERS = sorted(set(string.ascii_letters + string.digits) - set("ijlI"))
MIN_MARKS, MAX_MARKS = 30, 600
MIN_LIKENESS = 0.7
MIN_LEAD = 0.03  # of a mark's best turn over its next, for it to vote
MIN_SHARE, MIN_RATIO = 0.5, 2.5  # of the votes: the winner's, and over those for leaving it as it is


def quarter_turns(rgb: Rgb) -> int:
    """Anticlockwise, to set it upright. 0 for a photo, and whenever in doubt."""
    if not _is_paper(rgb) or len(marks := _marks(rgb)) < MIN_MARKS:
        return 0
    likeness = np.stack(
        [(np.rot90(marks, turn, (1, 2)).reshape(len(marks), -1) @ letter_shapes().T).max(1) for turn in range(4)], 1
    )
    second, best = np.sort(likeness)[:, -2:].T
    votes = np.bincount(likeness.argmax(1)[(best > MIN_LIKENESS) & (best - second > MIN_LEAD)], minlength=4)
    winner = int(votes.argmax())
    is_clear = votes[winner] >= max(MIN_MARKS / 2, len(marks) / 8, MIN_SHARE * votes.sum(), MIN_RATIO * votes[0])
    return winner if is_clear else 0


def _is_paper(rgb: Rgb) -> bool:
    step = max(rgb.shape[:2]) // 64 or 1
    darkest, lightest = (sample := rgb[::step, ::step]).min(2), sample.max(2)
    return bool(np.mean((darkest > 130) & (lightest - darkest < 60)) > 0.5)


def _marks(rgb: Rgb) -> NDArray[np.float32]:
    import cv2  # slow to import, and photos do without

    scale = min(EDGE / max(rgb.shape[:2]), 2)
    size = max(round(scale * rgb.shape[1]), 1), max(round(scale * rgb.shape[0]), 1)
    grey = cv2.resize(
        cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    )
    ink = cv2.adaptiveThreshold(grey, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, 41, 24)
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(ink)
    short, long = np.sort(boxes[:, 2:4]).T
    chosen = np.flatnonzero((long >= 8) & (long <= 120) & (3 * short > long))
    cells = []
    for label in chosen[:: len(chosen) // MAX_MARKS + 1]:
        left, top, width, height, _ = boxes[label]
        cells.append(shape_of(labels[top : top + height, left : left + width] == label))
    return np.array(cells, np.float32).reshape(-1, CELL, CELL)


def shape_of(mark: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Stretched to a square, so that narrow type looks like wide, and scaled for correlation."""
    cell = np.asarray(Image.fromarray(mark.astype(np.float32)).resize((CELL, CELL), Image.Resampling.BILINEAR))
    centred = cell - cell.mean()
    return np.asarray(centred / (np.linalg.norm(centred) or 1), np.float32)


@cache
def letter_shapes() -> NDArray[np.float32]:
    """A plain and a bold row for each of `LETTERS`."""
    cells, font = [], ImageFont.load_default(48)
    for letter in LETTERS:
        for boldness in (0, 2):
            ImageDraw.Draw(image := Image.new("L", (80, 80))).text((8, 4), letter, 255, font, stroke_width=boldness)
            cells.append(shape_of(np.asarray(image.crop(image.getbbox())) > 127).ravel())
    return np.array(cells)
