"""Where a page has print, and how large it is, from its pixels alone."""

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.tasks.read.blocks import Box

EDGE = 1800  # pixels along the page as it is searched
NEIGHBOURHOOD, CONTRAST = 41, 20  # ink is this much darker than the paper around it, whatever the lighting
MIN_MARK, MAX_MARK = 6, 90  # heights in those pixels. Less is a speck, a dot or a rule
MIN_LINE_MARKS, MIN_TILT_MARKS = 4, 100
MAX_TILT = 12  # degrees


class Ink:
    """A mark is a connected patch of a letter's size. Boxes are in the pixels of `rgb`."""

    def __init__(self, rgb: Rgb) -> None:
        height, width = rgb.shape[:2]
        self._scale = scale = min(EDGE / max(height, width) * max(1, max(height, width) / min(height, width) / 2), 2)
        size = max(round(scale * width), 1), max(round(scale * height), 1)
        method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        grey = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size, interpolation=method)
        grey = cv2.bitwise_not(grey) if _is_light_on_dark(np.asarray(grey)) else grey
        mask = cv2.adaptiveThreshold(
            grey, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, NEIGHBOURHOOD, CONTRAST
        )
        left, top, wide, tall, area = np.asarray(cv2.connectedComponentsWithStats(mask)[2][1:], float).T
        boxes = np.stack([left, top, left + wide, top + tall], axis=1) / scale
        is_mark = (tall >= MIN_MARK) & (tall <= MAX_MARK) & (wide <= 8 * tall) & (area >= 2 * MIN_MARK)
        self.patches: NDArray[np.float64] = boxes[is_mark | (np.maximum(wide, tall) > 4 * MIN_MARK)]
        self.marks: NDArray[np.float64] = boxes[is_mark]
        self._grey = grey
        self.page = Box(0, 0, width, height)
        self.print_height = self.print_height_in(self.page)

    @property
    def is_blank(self) -> bool:
        return not len(self.patches)

    def content(self) -> Box:
        """All the ink, with a small margin."""
        if self.is_blank:
            return self.page
        return self.padded(_around(self.patches), 3)

    def padded(self, box: Box, letters: float) -> Box:
        left, top, right, bottom = box.grown(letters * self.print_height)
        return Box(max(left, 0), max(top, 0), min(right, self.page.right), min(bottom, self.page.bottom))

    def print_height_in(self, box: Box) -> float:
        """About that of the small letters of its smaller print."""
        marks = self.marks[_within(self.marks, box)]
        return float(np.quantile(marks[:, 3] - marks[:, 1], 0.3)) if len(marks) else 2 * MIN_MARK / self._scale

    def count_in(self, box: Box) -> int:
        return int(_within(self.marks, box).sum())

    def touches(self, box: Box) -> bool:
        left, top, right, bottom = self.patches.T
        return bool(np.any((left < box.right) & (right > box.left) & (top < box.bottom) & (bottom > box.top)))

    def text_outside(self, covered: list[Box]) -> list[Box]:
        """Paragraphs of marks that stand in rows as letters do, and that none of these boxes holds."""
        marks = self.marks
        for box in covered:
            marks = marks[~_within(marks, box)]
        lines = [row for row in self._groups(marks, 0.8, -0.3) if _is_line(row)]
        paragraphs = self._groups(np.concatenate(lines), 1.5, 1.2) if lines else []
        return list(map(_around, paragraphs))

    def tilt(self) -> float:
        """Anticlockwise degrees that would set its lines level, so that the marks' feet share the fewest rows."""
        if len(self.marks) < MIN_TILT_MARKS:
            return 0
        angles = np.linspace(-MAX_TILT, MAX_TILT, 8 * MAX_TILT + 1)
        x, y = (self.marks[:, 0] + self.marks[:, 2]) / 2, self.marks[:, 3]
        rows = ((y * np.cos(each) - x * np.sin(each)) / (self.print_height / 3) for each in np.radians(angles))
        order = np.array([np.square(np.bincount((each - each.min()).astype(int))).sum() for each in rows])
        return float(angles[order.argmax()]) if order.max() > 2 * order[len(order) // 2] else 0

    def figures(self) -> list[Box]:
        """The patches, with those that overlap or nearly touch as one."""
        return list(map(_around, self._groups(self.patches, 0.02, 0.02)))

    def is_plain(self, box: Box) -> bool:
        pixels = np.asarray(self._grey)[Box(*np.multiply(box, self._scale)).slices]
        return not pixels.size or int(np.ptp(pixels)) < CONTRAST

    def gap_near(self, row: float, reach: float) -> float:
        """The row within reach that cuts the fewest marks."""
        rows = np.linspace(row - reach, row + reach, 200)[:, None]
        return float(rows[((self.marks[:, 1] - 2 < rows) & (rows < self.marks[:, 3] + 2)).sum(axis=1).argmin(), 0])

    def _groups(self, marks: NDArray[np.float64], across: float, down: float) -> list[NDArray[np.float64]]:
        """Marks that touch once each has grown by these shares of its height."""
        if not len(marks):
            return []
        canvas = np.zeros(
            (round(self.page.bottom * self._scale) + 1, round(self.page.right * self._scale) + 1), np.uint8
        )
        growth = (marks[:, 3] - marks[:, 1])[:, None] * [-across, -down, across, down]
        for box in (marks + growth) * self._scale:
            canvas[Box(*box).slices] = 1
        x, y = ((marks[:, :2] + marks[:, 2:]) / 2 * self._scale).astype(int).T
        labels = np.asarray(cv2.connectedComponents(canvas)[1])[y, x]
        return [marks[labels == label] for label in np.unique(labels)]


def _around(boxes: NDArray[np.float64]) -> Box:
    return Box(*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0))


def _within(boxes: NDArray[np.float64], box: Box) -> NDArray[np.bool_]:
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
    return np.asarray((x >= box.left) & (x <= box.right) & (y >= box.top) & (y <= box.bottom))


def _is_line(marks: NDArray[np.float64]) -> bool:
    height, extent = np.median(marks[:, 3] - marks[:, 1]), marks[:, 2:].max(axis=0) - marks[:, :2].min(axis=0)
    return len(marks) >= MIN_LINE_MARKS and bool(extent[1] < 2.6 * height + 0.04 * extent[0] and extent[0] > 2 * height)


def _is_light_on_dark(grey: NDArray[np.uint8]) -> bool:
    dark, middle, light = np.quantile(grey[::4, ::4], (0.002, 0.5, 0.998))
    return bool(middle < 128 and light - middle > 2 * (middle - dark))
