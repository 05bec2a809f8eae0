"""The shape of a line of print, straight or bent, and its pixels laid out level."""

import math
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Quad

Points = NDArray[np.float64]  # (count, 2), as x and y


@dataclass(frozen=True, eq=False)
class Ribbon:
    """A band of even height around a line of print. Its spine runs along the middle, in the direction of reading."""

    spine: Points
    height: float

    @classmethod
    def from_quad(cls, quad: Quad) -> "Ribbon":
        """The straight ribbon that fills a quadrilateral."""
        top_left, top_right, bottom_right, bottom_left = np.array(quad, np.float64)
        height = (math.dist(top_left, bottom_left) + math.dist(top_right, bottom_right)) / 2
        return cls(np.array([top_left + bottom_left, top_right + bottom_right]) / 2, height)

    @property
    def length(self) -> float:
        return float(self._distances()[-1])

    @property
    def aspect(self) -> float:
        """The length in heights."""
        return self.length / self.height

    @property
    def direction(self) -> float:
        """Degrees clockwise from level, from the start to the end."""
        x, y = self.spine[-1] - self.spine[0]
        return math.degrees(math.atan2(y, x))

    def reversed(self) -> "Ribbon":
        """The same place, read upside down."""
        return Ribbon(self.spine[::-1], self.height)

    def holds(self, other: "Ribbon") -> bool:
        """Whether the other's middle lies within this one's corners."""
        return cv2.pointPolygonTest(np.array(self.quad(), np.float32), other.spine.mean(0).tolist(), False) >= 0

    def quad(self, start: float = 0, end: float = 1) -> Quad:
        """The corners of the part between two shares of the length, to a tenth of a pixel."""
        (first, last), (first_down, last_down) = self._frame(np.array([start, end]))
        corners = [first - first_down / 2, last - last_down / 2, last + last_down / 2, first + first_down / 2]
        return cast(Quad, tuple(map(tuple, np.round(corners, 1).tolist())))

    def cut(self, rgb: Rgb, width: int, height: int) -> Rgb:
        """The picture's pixels under the ribbon, straightened and resized."""
        # Large print is sampled finely and then averaged, since sampling alone would skip its thin strokes.
        fineness = min(math.ceil(self.height / height - 0.25), 4) or 1
        middles, downs = self._frame((np.arange(width * fineness) + 0.5) / (width * fineness))
        offsets = (np.arange(height * fineness) + 0.5) / (height * fineness) - 0.5
        places = middles.astype(np.float32) + offsets.astype(np.float32)[:, None, None] * downs.astype(np.float32)
        # OpenCV samples only from pictures of under 32,767 pixels a side, so it is given just this part.
        edges, size = places[[0, -1]].reshape(-1, 2), np.array(rgb.shape[1::-1])
        left, top = corner = np.clip(edges.min(0).astype(int) - 2, 0, size - 1)
        right, bottom = np.clip(edges.max(0).astype(int) + 3, corner + 1, size)
        places -= (corner + 0.5).astype(np.float32)
        part = np.ascontiguousarray(rgb[top:bottom, left:right])
        strip = cv2.remap(part, places, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        return np.asarray(cv2.resize(strip, (width, height), interpolation=cv2.INTER_AREA), np.uint8)

    def _distances(self) -> NDArray[np.float64]:
        return np.concatenate([[0], np.cumsum(np.hypot(*np.diff(self.spine, axis=0).T))])

    def _frame(self, shares: NDArray[np.float64]) -> tuple[Points, Points]:
        """At each share of the length, the spine's point and the step from the top edge to the bottom one."""
        distances = self._distances()
        along = np.gradient(self.spine, axis=0)
        downs = along[:, ::-1] * (-1, 1) * self.height / np.hypot(*along.T)[:, None]
        columns = [np.interp(shares * distances[-1], distances, column) for column in (*self.spine.T, *downs.T)]
        return np.column_stack(columns[:2]), np.column_stack(columns[2:])


def axes_at(angle: float) -> NDArray[np.float64]:
    """The unit steps along and down a line that is turned clockwise by this many degrees."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    return np.array([[cos, sin], [-sin, cos]])


def turn_between(first: float, second: float, period: float = 360) -> float:
    """The smallest turn in degrees between two directions that repeat with this period."""
    return abs((first - second + period / 2) % period - period / 2)
