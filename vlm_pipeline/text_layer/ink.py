"""Where a picture has marks that stand in rows as letters do. It is cheap, and needs no model."""

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box

EDGE = 1800  # Pixels along the page as it is searched.
NEIGHBOURHOOD, CONTRAST = 41, 20  # Ink is this much darker than the paper around it, whatever the lighting.
MIN_MARK, MAX_MARK = 6, 90  # Heights in those pixels. Less is a speck, a dot or a rule.
MIN_LINE_MARKS, MIN_SKEW_MARKS = 4, 100
MAX_SKEW = 12  # Degrees.

Boxes = NDArray[np.float64]


class Ink:
    """The marks of a picture, which are its connected patches of a letter's size. Boxes are in its pixels."""

    def __init__(self, rgb: Rgb) -> None:
        height, width = rgb.shape[:2]
        self.page = Box(0, 0, width, height)
        self._scale = min(EDGE / max(height, width) * max(1, max(height, width) / min(height, width) / 2), 2)
        size = max(round(self._scale * width), 1), max(round(self._scale * height), 1)
        grey = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_LINEAR)
        dark, middle, light = np.quantile(np.asarray(grey)[::4, ::4], (0.002, 0.5, 0.998))
        if middle < 128 and light - middle > 2 * (middle - dark):
            grey = cv2.bitwise_not(grey)
        mask = cv2.adaptiveThreshold(
            grey, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, NEIGHBOURHOOD, CONTRAST
        )
        left, top, wide, tall, area = np.asarray(cv2.connectedComponentsWithStats(mask)[2][1:], float).T
        boxes = np.stack([left, top, left + wide, top + tall], axis=1) / self._scale
        is_mark = (tall >= MIN_MARK) & (tall <= MAX_MARK) & (wide <= 8 * tall) & (area >= 2 * MIN_MARK)
        self.marks: Boxes = boxes[is_mark]

    def content(self) -> Box:
        """All the marks, with a small margin."""
        return _around(self.marks).grown(3 * self.print_height(self.page)).within(self.page)

    def print_height(self, box: Box) -> float:
        """About the height of the small letters of the smaller print there."""
        marks = self.marks[_within(self.marks, box)]
        return float(np.quantile(marks[:, 3] - marks[:, 1], 0.3)) if len(marks) else 2 * MIN_MARK / self._scale

    def count_in(self, box: Box) -> int:
        return int(_within(self.marks, box).sum())

    def print_outside(self, covered: list[Box]) -> list[Box]:
        """The paragraphs of print that none of these boxes holds."""
        marks = self.marks
        for box in covered:
            marks = marks[~_within(marks, box)]
        lines = [row for row in self._groups(marks, 0.8, -0.3) if _is_line(row)]
        return list(map(_around, self._groups(np.concatenate(lines), 1.5, 1.2))) if lines else []

    def skew(self) -> float:
        """The degrees by which its lines are turned clockwise, so that the marks' feet share the fewest rows."""
        if len(self.marks) < MIN_SKEW_MARKS:
            return 0
        angles = np.linspace(-MAX_SKEW, MAX_SKEW, 8 * MAX_SKEW + 1)
        x, y = (self.marks[:, 0] + self.marks[:, 2]) / 2, self.marks[:, 3]
        step = self.print_height(self.page) / 3
        rows = ((y * np.cos(each) - x * np.sin(each)) / step for each in np.radians(angles))
        order = np.array([np.square(np.bincount((each - each.min()).astype(int))).sum() for each in rows])
        return float(angles[order.argmax()]) if order.max() > 2 * order[len(order) // 2] else 0

    def gap_near(self, row: float, reach: float) -> float:
        """The row within reach that cuts the fewest marks."""
        rows = np.linspace(row - reach, row + reach, 200)[:, None]
        return float(rows[((self.marks[:, 1] - 2 < rows) & (rows < self.marks[:, 3] + 2)).sum(axis=1).argmin(), 0])

    def _groups(self, marks: Boxes, across: float, down: float) -> list[Boxes]:
        """The marks that touch once each has grown by these shares of its height."""
        if not len(marks):
            return []
        height, width = (round(side * self._scale) + 1 for side in (self.page.height, self.page.width))
        canvas = np.zeros((height, width), np.uint8)
        growth = (marks[:, 3] - marks[:, 1])[:, None] * [-across, -down, across, down]
        for box in ((marks + growth) * self._scale).tolist():
            canvas[Box(*box).slices] = 1
        x, y = ((marks[:, :2] + marks[:, 2:]) / 2 * self._scale).astype(int).T
        labels = np.asarray(cv2.connectedComponents(canvas)[1])[y, x]
        return [marks[labels == label] for label in np.unique(labels)]


def _around(boxes: Boxes) -> Box:
    return Box(*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist())


def _within(boxes: Boxes, box: Box) -> NDArray[np.bool_]:
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
    return np.asarray((x >= box.left) & (x <= box.right) & (y >= box.top) & (y <= box.bottom))


def _is_line(marks: Boxes) -> bool:
    if len(marks) < MIN_LINE_MARKS:
        return False
    height, box = float(np.median(marks[:, 3] - marks[:, 1])), _around(marks)
    return box.height < 2.6 * height + 0.1 * box.width and box.width > 2 * height
