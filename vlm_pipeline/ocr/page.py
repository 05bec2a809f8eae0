"""What the text reader returns: a picture's lines and words, with their places and confidences."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

Point = tuple[float, float]
# The corners as the reader of the text sees them: top left, top right, bottom right and bottom left.
Quad = tuple[Point, Point, Point, Point]
Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Span:
    """Some text, its place in the picture's pixels, and a confidence from 0 to 1."""

    text: str
    quad: Quad
    confidence: float

    @property
    def box(self) -> Box:
        """The smallest level rectangle around the text."""
        return box_around(self.quad)

    @property
    def height(self) -> float:
        """The size across the text, however it is turned. It includes a margin above and below the letters."""
        top_left, top_right, bottom_right, bottom_left = self.quad
        return (math.dist(top_left, bottom_left) + math.dist(top_right, bottom_right)) / 2


@dataclass(frozen=True)
class PrintedWord(Span):
    """The characters between two spaces. Its confidence is that of the least sure of them."""


@dataclass(frozen=True)
class PrintedLine(Span):
    """Words that stand in a row with no wide gap. Its confidence is the mean of its characters'."""

    words: tuple[PrintedWord, ...]


@dataclass(frozen=True)
class PageText:
    """All the print in one picture."""

    width: int
    height: int
    lines: tuple[PrintedLine, ...] = ()
    angle: float = 0.0  # Degrees by which the print is turned clockwise.
    unread: tuple[Quad, ...] = ()  # Places that look like print, but could not be read.
    unknown_script: bool = False  # Much of the print is in a script that the reader lacks, and lies in `unread`.

    @property
    def text(self) -> str:
        """The lines in rows from top to bottom. Columns are not told apart."""
        return "\n".join(" ".join(line.text for line in row) for row in _rows(self.upright().lines))

    def upright_matrix(self) -> NDArray[np.float64]:
        """The 2x3 affine map from this picture's pixels to those of `upright()`."""
        cos, sin = math.cos(math.radians(self.angle)), math.sin(math.radians(self.angle))
        rotation = np.array([[cos, sin], [-sin, cos]])
        return np.column_stack([rotation, -(self._corners() @ rotation.T).min(0)])

    def upright(self) -> "PageText":
        """The same lines in the same order, as they lie once the picture is turned so that its print is level."""
        if not self.angle:
            return self
        matrix = self.upright_matrix()

        def turned(points: ArrayLike) -> Quad:
            return as_quad(np.asarray(points) @ matrix[:, :2].T + matrix[:, 2])

        lines = tuple(
            replace(line, quad=turned(line.quad), words=tuple(replace(w, quad=turned(w.quad)) for w in line.words))
            for line in self.lines
        )
        _, _, width, height = box_around(turned(self._corners()))
        unread = tuple(map(turned, self.unread))
        return replace(self, width=round(width), height=round(height), lines=lines, angle=0.0, unread=unread)

    def _corners(self) -> NDArray[np.float64]:
        return np.array([(0, 0), (self.width, 0), (self.width, self.height), (0, self.height)], np.float64)


def as_quad(corners: ArrayLike) -> Quad:
    """A 4x2 array as plain numbers, to a tenth of a pixel."""
    first, second, third, fourth = ((x, y) for x, y in np.round(np.asarray(corners, np.float64), 1).tolist())
    return first, second, third, fourth


def box_around(points: Iterable[Point]) -> Box:
    """The smallest level rectangle that holds the points."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _rows(lines: Iterable[PrintedLine]) -> list[list[PrintedLine]]:
    def middle(line: PrintedLine) -> float:
        return (line.box[1] + line.box[3]) / 2

    rows: list[list[PrintedLine]] = []
    for line in sorted(lines, key=middle):
        if rows and middle(line) - middle(rows[-1][0]) < min(line.height, rows[-1][0].height) / 2:
            rows[-1].append(line)
        else:
            rows.append([line])
    return [sorted(row, key=lambda line: line.box[0]) for row in rows]
