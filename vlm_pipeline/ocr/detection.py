"""Finds the lines of print in a picture, with PP-OCR's detector (Differentiable Binarization).

The detector marks each line's core: the line, shrunk on every side by a margin that depends on its shape.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from threading import Lock

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.ocr.geometry import Points, Ribbon, axes_at
from vlm_pipeline.runtime.sessions import Session, runtime_errors

# The publisher's settings. Its pictures are BGR, and the means apply in that order.
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
PIXEL_THRESHOLD, LINE_THRESHOLD, UNCLIP_RATIO = 0.2, 0.45, 1.4
STRIDE = 32
MIN_THICKNESS = 2

# The detector's memory grows with its input, so a large picture is searched in overlapping tiles.
TILE_PIXELS, TILE_OVERLAP = 600_000, 64
SAME_LINE = 0.6  # In heights, between the middles of two lines. Even tight print leaves more.

MIN_LINE_ASPECT = 3  # A shorter core does not show which way its text runs.
BEND_STEP = 4  # A spine follows bends that are longer than this many thicknesses.
MIN_BEND = 0.25  # In thicknesses. Less than this comes from tall letters, and not from the paper.


@dataclass(frozen=True, eq=False)
class Core:
    """The detector's mark for one line: the centres of its pixels, as places in the picture."""

    points: Points
    pixel: float  # The size in the picture of one of the detector's pixels.

    @cached_property
    def _rectangle(self) -> tuple[float, float, float]:
        _, (length, thickness), angle = cv2.minAreaRect(self.points.astype(np.float32))
        if length < thickness:
            length, thickness, angle = thickness, length, angle + 90
        return length + self.pixel, thickness + self.pixel, (angle + 90) % 180 - 90

    @property
    def length(self) -> float:
        return self._rectangle[0]

    @property
    def thickness(self) -> float:
        """The mean thickness, which a bend does not change."""
        return len(self.points) * self.pixel**2 / self.length

    @property
    def direction(self) -> float:
        """Of the longer side, in degrees clockwise from level, from -90 to 90."""
        return self._rectangle[2]

    @property
    def is_long(self) -> bool:
        """Whether its shape shows which way its text runs."""
        return self.length >= MIN_LINE_ASPECT * self._rectangle[1]

    def ribbon(self, direction: float) -> Ribbon:
        """The whole line, for text that runs in about this direction."""
        axes = axes_at(direction)
        along, across = axes @ self.points.T
        start, end = along.min(), along.max()
        places, middles = np.array([start, end]), np.full(2, (across.min() + across.max()) / 2)
        thickness = np.ptp(across)
        steps = int((end - start) / (BEND_STEP * self.thickness))
        if steps >= 3:
            knots, centres = _centre_line(along, across, steps)
            if np.ptp(centres) > MIN_BEND * self.thickness:
                places, middles = knots, centres
                low, high = np.percentile(across - np.interp(along, knots, centres), (0.5, 99.5))
                thickness, middles = high - low, middles + (low + high) / 2
        length, thickness = max(end - start, self.pixel), max(thickness, self.pixel)
        margin = UNCLIP_RATIO * length * thickness / (2 * (length + thickness))
        places[[0, -1]] += (-margin, margin)
        return Ribbon(np.column_stack([places, middles]) @ axes, thickness + 2 * margin)


def _centre_line(along: Points, across: Points, steps: int) -> tuple[Points, Points]:
    """Evenly spaced places from one end to the other, and the smoothed middle of the points at each."""
    knots = np.linspace(along.min(), along.max(), steps + 1)
    degree = min(steps // 3 + 1, 6)
    sample = slice(None, None, len(along) // 1000 * 2 + 1)
    return knots, np.polynomial.Polynomial.fit(along[sample], across[sample], degree)(knots)


class Detector:
    """The detection graph, with what comes before and after it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._input = session.get_inputs()[0].name
        self._lock = Lock()  # One run uses every thread already, and a second would double the memory.

    def find(self, rgb: Rgb, scale: float) -> list[Core]:
        """The cores of the picture's lines, searched for at about `scale` times its size."""
        height, width = rgb.shape[:2]
        columns, rows = (max(round(side * scale / STRIDE), 1) * STRIDE for side in (width, height))
        resized = _resized(rgb, columns, rows)
        probabilities = np.empty((rows, columns), np.float32)
        tile_width = columns if columns * min(rows, 512) <= TILE_PIXELS else math.isqrt(TILE_PIXELS)
        for (down, kept_down), (across, kept_across) in product(
            _spans(rows, TILE_PIXELS // tile_width), _spans(columns, tile_width)
        ):
            tile = self.probabilities(resized[down, across])
            probabilities[down, across][kept_down, kept_across] = tile[kept_down, kept_across]
        pixel = np.array([width / columns, height / rows])
        return _rejoined([Core((points + 0.5) * pixel, math.sqrt(pixel.prod())) for points in _marks(probabilities)])

    def probabilities(self, rgb: Rgb) -> NDArray[np.float32]:
        """For each pixel, how likely it is to lie in the core of a line. The sides are multiples of `STRIDE`."""
        planes = np.ascontiguousarray(rgb.transpose(2, 0, 1)[::-1], np.float32)
        planes -= 255 * MEAN[:, None, None]
        planes /= 255 * DEVIATION[:, None, None]
        with self._lock, runtime_errors("looking for print"):
            return np.asarray(self._session.run(None, {self._input: planes[None]})[0][0, 0])


def _rejoined(cores: list[Core]) -> list[Core]:
    """A headline that is taller than the tiles' overlap gets a core from each tile that sees a part of it."""

    def are_one(first: Core, second: Core) -> bool:
        one, other = first.ribbon(first.direction), second.ribbon(first.direction)
        return math.dist(one.spine.mean(0), other.spine.mean(0)) < SAME_LINE * (one.height + other.height) / 2

    small = [core for core in cores if core.thickness < TILE_OVERLAP / 4 * core.pixel]
    large: list[Core] = []
    for core in (each for each in cores if each.thickness >= TILE_OVERLAP / 4 * each.pixel):
        twin = next((index for index, each in enumerate(large) if are_one(each, core)), None)
        if twin is None:
            large.append(core)
        else:
            large[twin] = Core(np.concatenate([large[twin].points, core.points]), core.pixel)
    return sorted([*small, *large], key=lambda core: core.points[0, 1])


def _resized(rgb: Rgb, width: int, height: int) -> Rgb:
    """Up to a halving, linear interpolation skips no pixel, and is much faster than averaging areas."""
    picture: cv2.typing.MatLike = np.ascontiguousarray(rgb)
    while picture.shape[1] > 2 * width and picture.shape[0] > 2 * height:
        picture = cv2.resize(picture, (picture.shape[1] // 2, picture.shape[0] // 2))
    return np.asarray(cv2.resize(picture, (width, height)), np.uint8)


def _spans(size: int, longest: int) -> Iterator[tuple[slice, slice]]:
    """Equal overlapping parts of a side. With each comes the part of it that lies outside the earlier one's half."""
    count = 1 if size <= longest else math.ceil((size - TILE_OVERLAP) / (longest - TILE_OVERLAP - STRIDE))
    span = math.ceil(((size - TILE_OVERLAP) / count + TILE_OVERLAP) / STRIDE) * STRIDE
    for index in range(count):
        start = min(index * (span - TILE_OVERLAP), size - span)
        yield slice(start, start + span), slice(TILE_OVERLAP // 2 if index else 0, None)


def _marks(probabilities: NDArray[np.float32]) -> Iterator[Points]:
    """The pixels of each connected mark that the detector is sure enough of."""
    mask = (probabilities > PIXEL_THRESHOLD).view(np.uint8)
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(mask)
    for label, (left, top, width, height, _) in enumerate(boxes[1:], 1):
        if min(width, height) > MIN_THICKNESS:
            ys, xs = np.nonzero(labels[top : top + height, left : left + width] == label)
            if probabilities[ys + top, xs + left].mean() >= LINE_THRESHOLD:
                yield np.column_stack([xs + left, ys + top]).astype(np.float64)
