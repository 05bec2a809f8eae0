"""Turns a picture into lines and words."""

import math
import re
from collections.abc import Iterable

import cv2
import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.ocr.detection import Corners, Detector
from vlm_pipeline.ocr.page import PageText, PrintedLine, PrintedWord, Quad, as_quad
from vlm_pipeline.ocr.recognition import LINE_HEIGHT, Recogniser, Recognition

DETECTION_PIXELS, GLANCE_PIXELS, MAX_ENLARGEMENT = 1_500_000, 100_000, 1.5
MIN_CONFIDENCE = 0.5
SAMPLE_LINES = 3
MIN_ASPECT = 2  # A shorter box does not show which way its text runs.


class TextReader:
    """Reads the print in pictures. Several threads may use it at once."""

    def __init__(self, detector: Detector, recogniser: Recogniser) -> None:
        self.detector = detector
        self.recogniser = recogniser

    def has_print(self, rgb: Rgb) -> bool:
        """Whether the picture seems to have print, at a small part of the cost of reading it."""
        return bool(self.detector.find(rgb, _scale(rgb, GLANCE_PIXELS)))

    def read(self, rgb: Rgb) -> PageText:
        """The picture's lines and words, whichever way up it is."""
        height, width = rgb.shape[:2]
        boxes = self.detector.find(rgb, _scale(rgb, DETECTION_PIXELS))
        angle = self._angle(rgb, boxes)
        lines, unread = [], []
        for box in boxes:
            corners = _facing(box, angle)
            reading = self.recogniser.read(_strip(rgb, corners))
            if reading.confidence >= MIN_CONFIDENCE:
                lines.append(_line(reading, corners))
            elif _aspect(box) >= MIN_ASPECT:
                unread.append(as_quad(corners))
        return PageText(width, height, tuple(reversed(lines)), angle, tuple(unread))

    def read_lines(self, rgb: Rgb, quads: Iterable[Quad]) -> list[PrintedLine | None]:
        """Read the one line in each of these places, however doubtful it is. None stands where there is nothing."""
        lines: list[PrintedLine | None] = []
        for corners in map(np.float32, quads):
            is_empty = cv2.contourArea(corners) < 1
            reading = None if is_empty else self.recogniser.read(_strip(rgb, corners))
            lines.append(_line(reading, corners) if reading and reading.confidence else None)
        return lines

    def _angle(self, rgb: Rgb, boxes: list[Corners]) -> float:
        long = sorted((box for box in boxes if _aspect(box) >= MIN_ASPECT), key=_aspect, reverse=True)
        if not long:
            return 0.0
        directions, weights = np.array([_direction(box) for box in long]), np.array([_aspect(box) for box in long])
        apart = abs((directions[:, None] - directions + 90) % 180 - 90)
        angle = float(directions[(apart @ weights).argmin()])
        sample = [_strip(rgb, _facing(box, angle)) for box in long[:SAMPLE_LINES]]
        as_it_is = sum(sum(self.recogniser.read(strip).probabilities) for strip in sample)
        turned = sum(sum(self.recogniser.read(strip[::-1, ::-1]).probabilities) for strip in sample)
        return round((angle + 180 * (turned > as_it_is) + 45) % 360 - 45, 2)


def _scale(rgb: Rgb, pixels: int) -> float:
    return min(math.sqrt(pixels / (rgb.shape[0] * rgb.shape[1])), MAX_ENLARGEMENT)


def _aspect(corners: Corners) -> float:
    return math.dist(corners[0], corners[1]) / math.dist(corners[0], corners[3])


def _direction(corners: Corners) -> float:
    x, y = corners[1] - corners[0]
    return math.degrees(math.atan2(y, x))


def _facing(corners: Corners, angle: float) -> Corners:
    """The corners from the top left one on, for text that runs as nearly as may be at `angle`."""
    choices = [np.roll(corners, turn, 0) for turn in ((0, 2) if _aspect(corners) >= MIN_ASPECT else range(4))]
    return min(choices, key=lambda each: abs((_direction(each) - angle + 180) % 360 - 180))


def _strip(rgb: Rgb, corners: Corners) -> Rgb:
    height = max(round(math.dist(corners[0], corners[3])), LINE_HEIGHT)
    width = max(round(height * _aspect(corners)), 1)
    matrix = cv2.getAffineTransform(corners[:3] - 0.5, np.float32([(0, 0), (width, 0), (width, height)]) - 0.5)
    strip = cv2.warpAffine(rgb, matrix, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    size = max(round(width * LINE_HEIGHT / height), 1), LINE_HEIGHT
    return np.asarray(cv2.resize(strip, size, interpolation=cv2.INTER_AREA), np.uint8)


def _line(reading: Recognition, corners: Corners) -> PrintedLine:
    reach = 0.3 / _aspect(corners)
    top, bottom = corners[1] - corners[0], corners[2] - corners[3]
    words = []
    for found in re.finditer(r"\S+", reading.text):
        start, end = max(reading.places[found.start()] - reach, 0), min(reading.places[found.end() - 1] + reach, 1)
        quad = corners[0] + start * top, corners[0] + end * top, corners[3] + end * bottom, corners[3] + start * bottom
        words.append(PrintedWord(found[0], as_quad(quad), min(reading.probabilities[found.start() : found.end()])))
    return PrintedLine(" ".join(word.text for word in words), as_quad(corners), reading.confidence, tuple(words))
