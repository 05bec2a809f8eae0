"""A page's words and lines, with where each stands, who read it and how sure that is."""

import math
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from statistics import fmean, median
from typing import Literal, TypeVar

import cv2
import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box, Matrix

T = TypeVar("T")
Origin = Literal["pdf", "reader", "model"]

DOUBTFUL_BELOW = 0.8
WIDE_GAP = 0.85  # The font sizes between two words at which a line ends.
TICKED, UNTICKED = "☒", "☐"


@dataclass(frozen=True, eq=False)
class Word:
    """The characters between two spaces."""

    text: str
    box: Box
    confidence: float = 1.0
    origin: Origin = "pdf"
    size: float = 1.0  # The font's, in pixels.
    baseline: float = 0.0
    font: str = ""  # Its name in lower case, which only a PDF gives.
    is_bold: bool = False
    is_struck: bool = False

    @property
    def is_doubtful(self) -> bool:
        return self.confidence < DOUBTFUL_BELOW

    @property
    def middle(self) -> float:
        """The height of the middle of its letters, whichever of them rise or descend."""
        return self.baseline - 0.3 * self.size


@dataclass(frozen=True, eq=False)
class Line:
    """Words that stand in a row with no wide gap, in the order in which they are read."""

    words: tuple[Word, ...]

    @cached_property
    def text(self) -> str:
        """The words that are not struck out."""
        return " ".join(word.text for word in self.words if not word.is_struck)

    @cached_property
    def box(self) -> Box:
        return Box.around(word.box for word in self.words)

    @cached_property
    def size(self) -> float:
        return median(word.size for word in self.words for _ in word.text)

    @cached_property
    def middle(self) -> float:
        return median(word.middle for word in self.words)

    @property
    def confidence(self) -> float:
        return fmean(word.confidence for word in self.words)


@dataclass(frozen=True)
class Levelling:
    """How a page's picture is turned so that its print is level."""

    picture: Box
    angle: float = 0.0  # Degrees by which the print is turned clockwise in the picture.

    @cached_property
    def matrix(self) -> Matrix:
        """The map from the picture's pixels to those of the level page."""
        cos, sin = (round(each(math.radians(self.angle)), 12) for each in (math.cos, math.sin))
        turned = self.picture.moved(np.array([[cos, sin, 0], [-sin, cos, 0]]))
        return np.array([[cos, sin, -turned.left], [-sin, cos, -turned.top]])

    @cached_property
    def page(self) -> Box:
        turned = self.picture.moved(self.matrix)
        return Box(0, 0, round(turned.width), round(turned.height))

    def upright(self, pixels: Rgb) -> Rgb:
        """The page's picture, turned so that the boxes fit it."""
        if not self.angle % 90:
            return np.ascontiguousarray(np.rot90(pixels, round(self.angle / 90)))
        size = round(self.page.width), round(self.page.height)
        paper = np.atleast_1d(np.median(pixels[::16, ::16], axis=(0, 1))).tolist()
        return np.asarray(cv2.warpAffine(pixels, self.matrix, size, borderValue=paper), np.uint8)

    def to_picture(self, box: Box) -> Box:
        """Where a box lies in the page's picture as it was given."""
        return box.moved(np.asarray(cv2.invertAffineTransform(self.matrix), np.float64)).within(self.picture)


@dataclass(frozen=True, eq=False)
class TextLayer:
    """All that is printed on a page. Its boxes are in the pixels of the page once that is upright and level."""

    frame: Levelling
    lines: tuple[Line, ...] = ()
    stamps: tuple[Line, ...] = ()  # Watermarks, and other lines that do not lie level.
    unread: tuple[Box, ...] = ()  # Print that nobody could read.
    unknown_script: bool = False  # Much of the print is in a script that the reader lacks.
    lacks_reader: bool = False  # There is print that only the reader could give, and no reader.
    unit: Literal["pt", "px"] = "px"
    scale: float = 1.0  # Units for each of the picture's pixels.

    @property
    def width(self) -> float:
        return self.frame.page.width

    @property
    def height(self) -> float:
        return self.frame.page.height

    @property
    def words(self) -> list[Word]:
        return [word for line in (*self.lines, *self.stamps) for word in line.words]

    @property
    def text(self) -> str:
        """The rows from top to bottom. Columns are not told apart."""
        return "\n".join(" ".join(line.text for line in row) for row in self.rows())

    def rows(self) -> list[list[Line]]:
        """The lines that stand side by side, from top to bottom, without stamps and struck-out words."""
        kept = (tuple(word for word in line.words if not word.is_struck) for line in self.lines)
        return rows_of(Line(words) for words in kept if words)

    def to_page(self, box: Box) -> list[float]:
        """Where a box lies in the file's own units, on the page as a viewer shows it."""
        return [round(side * self.scale, 1) for side in self.frame.to_picture(box)]


def grouped(items: Iterable[T], joins: Callable[[list[T], T], object]) -> list[list[T]]:
    """Split a sequence into groups. Each item either `joins` the latest group, or begins the next."""
    groups: list[list[T]] = []
    for item in items:
        if groups and joins(groups[-1], item):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def rows_of(lines: Iterable[Line]) -> list[list[Line]]:
    """Group lines into rows from top to bottom, each from left to right."""
    rows = grouped(sorted(lines, key=lambda line: line.middle), _is_in_row)
    return [sorted(row, key=lambda line: line.box.left) for row in rows]


def _is_in_row(row: list[Line], line: Line) -> bool:
    """The nearest words decide, since a row on a bent page rises and falls."""
    box = line.box
    under = (other.box for other in row if box.shares_columns(other.box))
    if any(box.within(other).width > 0.5 * min(box.width, other.width) for other in under):
        return False
    neighbour = min(row, key=lambda other: abs(other.box.left + other.box.right - box.left - box.right))
    own = min(line.words, key=lambda word: abs(word.box.x - neighbour.box.x))
    other = min(neighbour.words, key=lambda word: abs(word.box.x - line.box.x))
    return abs(own.middle - other.middle) < 0.55 * max(line.size, neighbour.size)


def split_at_gaps(words: Iterable[Word]) -> list[Line]:
    """Make lines of the words of one row, which are given from left to right."""

    def is_near(group: list[Word], word: Word) -> bool:
        return word.box.left - group[-1].box.right < WIDE_GAP * max(word.size, group[-1].size)

    return [Line(in_reading_order(group)) for group in grouped(words, is_near)]


def direction_of(text: str) -> int:
    """1 if most of its letters run from left to right, -1 if from right to left, and 0 if it has none."""
    if text.isascii():
        return int(any(map(str.isalpha, text)))
    classes = list(map(unicodedata.bidirectional, text))
    rightwards, leftwards = classes.count("L"), classes.count("R") + classes.count("AL")
    return -1 if leftwards > rightwards else int(rightwards > 0)


def in_reading_order(words: Iterable[Word]) -> tuple[Word, ...]:
    """Put the words of one row in the order of their scripts, so that Arabic and Hebrew run from the right."""
    ordered = sorted(words, key=lambda word: word.box.x)
    main = direction_of("".join(word.text for word in ordered)) or 1
    ordered = ordered[::main]
    directions = [direction_of(word.text) for word in ordered]
    lettered = [at for at, direction in enumerate(directions) if direction]
    # Numbers and signs between two words of the other script belong to their run.
    for before, after in pairwise(lettered):
        if directions[before] == directions[after]:
            directions[before:after] = [directions[before]] * (after - before)
    runs = groupby(zip(directions, ordered, strict=True), lambda pair: pair[0] == -main)
    return tuple(word for is_other, run in runs for _, word in list(run)[:: -1 if is_other else 1])
