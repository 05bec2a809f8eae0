"""What the text reader returns: a picture's lines and words, with their places and confidences."""

import math
from dataclasses import dataclass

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
        xs, ys = zip(*self.quad, strict=True)
        return min(xs), min(ys), max(xs), max(ys)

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
        axes = axes_at(self.angle)
        middles = {line: np.mean(line.quad, axis=0) @ axes.T for line in self.lines}
        rows: list[list[PrintedLine]] = []
        for line in sorted(self.lines, key=lambda line: middles[line][1]):
            if rows and middles[line][1] - middles[rows[-1][0]][1] < min(line.height, rows[-1][0].height) / 2:
                rows[-1].append(line)
            else:
                rows.append([line])
        return "\n".join(" ".join(each.text for each in sorted(row, key=lambda line: middles[line][0])) for row in rows)


def axes_at(angle: float) -> NDArray[np.float64]:
    """The unit steps along and down a line that is turned clockwise by this many degrees."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    return np.array([[cos, sin], [-sin, cos]])


def as_quad(corners: ArrayLike) -> Quad:
    """A 4x2 array as plain numbers, to a tenth of a pixel."""
    first, second, third, fourth = ((x, y) for x, y in np.round(np.asarray(corners, np.float64), 1).tolist())
    return first, second, third, fourth
