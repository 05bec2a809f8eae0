"""Level rectangles on a page."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]  # An affine map, as 2 rows of 3.
Point = tuple[float, float]
Quad = tuple[Point, Point, Point, Point]  # Clockwise from the top left, as the reader of its text sees it.


class Box(NamedTuple):
    """A rectangle, measured from the top left of its page."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, boxes: Iterable["Box"]) -> "Box":
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    @classmethod
    def around_points(cls, points: Iterable[Point]) -> "Box":
        xs, ys = zip(*points, strict=True)
        return cls(min(xs), min(ys), max(xs), max(ys))

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def x(self) -> float:
        """The centre's distance from the left."""
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        """The centre's distance from the top."""
        return (self.top + self.bottom) / 2

    @property
    def corners(self) -> Quad:
        return (self.left, self.top), (self.right, self.top), (self.right, self.bottom), (self.left, self.bottom)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of a picture that it covers, and at least one of each."""
        left, top, right, bottom = (max(round(side), 0) for side in self)
        return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))

    def grown(self, by: float) -> "Box":
        return Box(self.left - by, self.top - by, self.right + by, self.bottom + by)

    def within(self, other: "Box") -> "Box":
        """This box, cut off at the other's edges."""
        left, right = (min(max(side, other.left), other.right) for side in (self.left, self.right))
        top, bottom = (min(max(side, other.top), other.bottom) for side in (self.top, self.bottom))
        return Box(left, top, right, bottom)

    def holds(self, other: "Box") -> bool:
        """Whether the other's centre lies in this box."""
        return self.left <= other.x <= self.right and self.top <= other.y <= self.bottom

    def shares_columns(self, other: "Box") -> bool:
        return self.left < other.right and other.left < self.right

    def overlaps(self, other: "Box") -> bool:
        return self.shares_columns(other) and self.top < other.bottom and other.top < self.bottom

    def part(self, shares: "Box") -> "Box":
        """A part of this box. `shares` counts from 0 to 1 within it."""
        starts, sizes = (self.left, self.top) * 2, (self.width, self.height) * 2
        return Box(*(start + share * size for start, share, size in zip(starts, shares, sizes, strict=True)))

    def moved(self, matrix: Matrix) -> "Box":
        """The smallest box around this one, after an affine map."""
        return Box.around_points(moved_points(self.corners, matrix))


def moved_points(points: Iterable[Point], matrix: Matrix) -> list[Point]:
    """The points after an affine map."""
    (a, b, c), (d, e, f) = matrix.tolist()
    return [(a * x + b * y + c, d * x + e * y + f) for x, y in points]
