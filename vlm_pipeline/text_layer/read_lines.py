"""The reader's lines, measured against their ink for what a PDF would state: size, baseline, weight and gaps."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box, Matrix, Point, moved_points
from vlm_pipeline.text_layer.bending import sag
from vlm_pipeline.text_layer.layer import Line, Word, split_at_gaps

if TYPE_CHECKING:
    from vlm_pipeline.ocr.page import PrintedLine

STRIP = 64  # The height in pixels at which a line is measured.
LEVEL_DEGREES = 25  # The lines of a photographed page fan out.
BOLD_STROKE = 1.25  # Times the page's usual stroke.
MIN_STRUCK_SIZE = 14  # Pixels. The letters of smaller print run together as if they were struck out.
_WIDE = re.compile("[\u3040-\u9fff]")
_TALL = re.compile(r"[^\W_acegmnopqrsuvwxyz]")


class _Measured(NamedTuple):
    words: list[Word]
    stroke: float  # Its thickness as a share of the font's size.
    is_level: bool
    ends: list[Point]  # Of its middle line.


def read_lines(found: Iterable["PrintedLine"], rgb: Rgb, matrix: Matrix) -> tuple[list[Line], list[Line]]:
    """The level lines and the others that were found in `rgb`, moved by `matrix`."""
    grey = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8)
    measured = [_measure(line, grey, matrix) for line in found if line.words]
    usual = np.median([each.stroke for each in measured for _ in each.words] or [0])
    level = [
        np.array(each.ends) for each in measured if each.is_level and len(each.words[0].text) + len(each.words) > 5
    ]
    starts, ends = np.array(level).reshape(-1, 2, 2).transpose(1, 0, 2)
    sags = iter(sag(starts, ends, [(word.box.x, word.baseline) for each in measured for word in each.words]))
    lines, stamps = [], []
    for words, stroke, is_level, _ in measured:
        is_bold = bool(stroke > BOLD_STROKE * usual)
        weighed = [replace(word, is_bold=is_bold, baseline=word.baseline - next(sags)) for word in words]
        if is_level:
            lines += split_at_gaps(weighed)
        else:
            stamps.append(Line(tuple(weighed)))
    return lines, stamps


def _measure(line: "PrintedLine", grey: Rgb, matrix: Matrix) -> _Measured:
    corners = np.array(line.quad, np.float32)
    scale = max(math.dist(corners[0], corners[3]), 1) / STRIP
    width = max(round(math.dist(corners[0], corners[1]) / scale), 1)
    to_picture = cv2.getAffineTransform(np.array([(0, 0), (width, 0), (0, STRIP)], np.float32), corners[[0, 1, 3]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    strip = cv2.warpAffine(grey, to_picture, (width, STRIP), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    dark = _ink(np.asarray(strip, np.uint8))
    ink, letters = _letters(dark)
    top, baseline, size = _metrics(letters, line.text)
    to_page = matrix @ np.vstack([to_picture, (0, 0, 1)])
    to_strip = np.asarray(cv2.invertAffineTransform(to_picture), np.float64)
    spans = [sorted((np.array(word.quad[:2]) @ to_strip[0, :2] + to_strip[0, 2]).tolist()) for word in line.words]
    words = []
    for word, (left, right) in zip(line.words, _snapped(spans, np.asarray(ink.any(axis=0))), strict=True):
        box = Box(left, top, right, baseline + 0.15 * size).moved(to_page)
        foot = Box(left, baseline, right, baseline).moved(to_page).y
        is_struck = size * scale >= MIN_STRUCK_SIZE and _is_struck(dark, word.text, left, right, baseline, size)
        words.append(Word(word.text, box, word.confidence, "reader", size * scale, foot, is_struck=is_struck))
    outline = np.count_nonzero(np.diff(ink, axis=0)) + np.count_nonzero(np.diff(ink, axis=1))
    is_level = abs(math.degrees(math.atan2(to_page[1, 0], to_page[0, 0]))) < LEVEL_DEGREES
    ends = moved_points([(0, STRIP / 2), (width, STRIP / 2)], to_page)
    return _Measured(words, 2 * int(ink.sum()) / max(int(outline), 1) / size, is_level, ends)


def _ink(strip: Rgb) -> Rgb:
    _, dark = cv2.threshold(strip, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)
    return np.asarray(1 - dark if dark[[0, 1, -2, -1]].mean() > 0.5 and dark.mean() > 0.5 else dark, np.uint8)


def _is_struck(dark: Rgb, text: str, left: float, right: float, baseline: float, size: float) -> bool:
    """Whether one thin stroke runs through the whole word. One that also leaves the line at both ends is a rule."""
    if sum(letter.isalnum() and letter < "\u0250" for letter in text) < 3:
        return False
    rows, columns = Box(left + 0.1 * size, baseline - 0.6 * size, right - 0.1 * size, baseline - 0.08 * size).slices
    band = dark[rows, columns]
    if len(band) < 8 or not band.size:
        return False
    shares = band.mean(axis=1)
    full = np.flatnonzero(band.all(axis=1))
    if not len(full) or full[0] < 3 or full[-1] > len(band) - 4:
        return False
    is_thin = max(shares[full[0] - 3], shares[full[-1] + 3]) < 0.75 and len(full) < 0.2 * size
    return bool(is_thin and not dark[rows][full][:, [0, -1]].any(axis=0).all())


def _letters(dark: Rgb) -> tuple[NDArray[np.bool_], NDArray[np.int32]]:
    """The ink of a line without rules and the edges of its neighbours, and the top and bottom of each letter."""
    ink = dark - np.asarray(cv2.morphologyEx(dark, cv2.MORPH_OPEN, np.ones((1, 2 * STRIP + 1), np.uint8)), np.uint8)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(ink)
    top, height = np.asarray(stats)[:, 1], np.asarray(stats)[:, 3]
    is_own = (top < 0.8 * STRIP) & (top + height > 0.2 * STRIP) & (height < STRIP)
    is_own[0] = False
    is_letter = is_own & (height > STRIP / 5)
    return is_own[np.asarray(labels)], np.stack([top, top + height], axis=1)[is_letter]


def _metrics(letters: NDArray[np.int32], text: str) -> tuple[float, float, float]:
    """The top of the letters, their baseline and the font's size, in the strip's pixels."""
    if not len(letters):
        return 0.2 * STRIP, 0.75 * STRIP, 0.7 * STRIP
    top = float(np.quantile(letters[:, 0], 0.1))
    if len(_WIDE.findall(text)) > len(text) / 3:
        bottom = float(np.quantile(letters[:, 1], 0.9))
        return top, bottom - 0.1 * (bottom - top), (bottom - top) / 0.92
    baseline = float(np.quantile(letters[:, 1], 0.4))
    return top, baseline, max((baseline - top) / (0.7 if _TALL.search(text) else 0.5), 0.35 * STRIP)


def _snapped(spans: list[list[float]], has_ink: NDArray[np.bool_]) -> list[tuple[float, float]]:
    """The reader knows only roughly where its words end, so move their ends to the widest gaps nearby."""
    inked = np.flatnonzero(has_ink)
    if not len(inked):
        return [(left, right) for left, right in spans]
    breaks = np.flatnonzero(np.diff(inked) > 1)
    starts, ends = inked[breaks] + 1, inked[breaks + 1]
    edges = [max(float(inked[0]), spans[0][0] - STRIP / 3)]
    for (left, before), (after, right) in pairwise(spans):
        near = (ends > max(before - STRIP / 3, left)) & (starts < min(after + STRIP / 3, right)) & (starts > edges[-1])
        widest = int(np.argmax((ends - starts) * near)) if near.any() else None
        edges += [before, after] if widest is None else [float(starts[widest]), float(ends[widest])]
    edges.append(min(float(inked[-1] + 1), spans[-1][1] + STRIP / 3))
    return [(left, max(right, left + 1)) for left, right in zip(edges[::2], edges[1::2], strict=True)]
