"""Tick boxes and bullets that are drawn or printed, as words. The reader passes over most of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.text_layer.layer import TICKED, UNTICKED, Line, Word, in_reading_order

MIN_SIDE, MAX_SIDE = 0.55, 1.8  # In font sizes.
MIN_EDGE = 0.9  # The share of each side that is drawn.
EMPTY, MARKED, FILLED = 0.02, 0.1, 0.85  # Shares of the inside that have ink. A filled square is a bullet or a key.
REACH = 2.5  # The font sizes between a box and its label.
_READ_AS = "□☐☑☒口回区図✓✔√"  # What the reader makes of one.


def with_signs(lines: Sequence[Line], rgb: Rgb) -> list[Line]:
    """Add each tick box and bullet in the picture to the line that it belongs to."""
    if not lines:
        return []
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    ink = np.asarray(
        cv2.adaptiveThreshold(grey, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, 41, 25), np.uint8
    )
    patches = np.asarray(cv2.connectedComponentsWithStats(ink)[2][1:], np.int32)
    return _with_bullets(_with_tick_boxes(lines, ink, patches), patches)


def _with_bullets(lines: list[Line], patches: NDArray[np.int32]) -> list[Line]:
    """A dot before a line may be dirt, so there must be two of a kind under each other."""
    left, top, width, height, area = patches.T
    is_dot = (area > 0.7 * width * height) & (abs(width - height) <= 1 + width / 8)
    dots = {}
    for line in lines:
        is_before = (line.box.left - 3 * line.size < left) & (left + width < line.box.left)
        fits = is_before & (abs(top + height / 2 - line.middle) < 0.25 * line.size) & (height > 0.15 * line.size)
        if fits.sum() == 1 and (is_dot & (height < 0.6 * line.size))[fits].all():
            x, y, across, down, _ = patches[fits][0].tolist()
            box = Box(x, y, x + across, y + down)
            if not any(other.box.overlaps(box) for other in lines):
                dots[line] = box
    read_bullets = [line.words[0].box for line in lines if line.words[0].text in ("•", "·", "●", "■", "▪")]
    result = []
    for line in lines:
        dot, first = dots.get(line), line.words[0]
        has_twin = dot and (
            sum(abs(dot.x - each.x) < line.size and abs(dot.width - each.width) < 2 for each in dots.values()) > 1
            or any(abs(dot.x - each.x) < line.size for each in read_bullets)
        )
        bullet = [Word("•", dot, 1, first.origin, line.size, first.baseline)] if dot and has_twin else []
        result.append(Line((*bullet, *line.words)) if bullet else line)
    return result


def _with_tick_boxes(lines: Sequence[Line], ink: Rgb, patches: NDArray[np.int32]) -> list[Line]:
    result = list(lines)
    for box, inked in _squares(ink, patches[:, :4], median(line.size for line in lines)):
        beside = [at for at, line in enumerate(result) if _distance(line, box) < REACH * line.size]
        covered = [word for at in beside for word in result[at].words if word.box.within(box).width > 0.4 * box.width]
        if not beside or any(not _is_misread_box(word, box) for word in covered):
            continue
        at = min(beside, key=lambda at: (result[at].box.right < box.x, _distance(result[at], box)))
        line = result[at]
        confidence = 0.5 if EMPTY < inked < MARKED else 0.95
        text = TICKED if inked > (EMPTY + MARKED) / 2 else UNTICKED
        tick = Word(text, box, confidence, line.words[0].origin, line.size, line.words[0].baseline)
        for other in beside:
            kept = [_without_box(word, box) if word in covered else word for word in result[other].words]
            words = [word for word in kept if word.text] + [tick] * (other == at)
            result[other] = Line(in_reading_order(words))
        result = [line for line in result if line.words]
    return result


def _distance(line: Line, box: Box) -> float:
    if not box.top < line.middle < box.bottom:
        return float("inf")
    return max(line.box.left - box.right, box.left - line.box.right, 0)


def _is_misread_box(word: Word, box: Box) -> bool:
    is_first = word.box.left > box.left - box.width / 2 and word.text[0] in _READ_AS
    return word.origin == "reader" and is_first and not any("\u3400" <= each <= "\u9fff" for each in word.text[1:2])


def _without_box(word: Word, box: Box) -> Word:
    return replace(word, text=word.text[1:], box=word.box._replace(left=min(box.right + 1, word.box.right)))


def _squares(ink: Rgb, stats: NDArray[np.int32], size: float) -> Iterator[tuple[Box, float]]:
    """Each square outline of about a letter's size, with the share of its inside that has ink."""
    short, long = np.sort(stats[:, 2:]).T
    least = max(MIN_SIDE * size, 8)
    for left, top, width, height in stats[(short >= least) & (long < 1.6 * MAX_SIDE * size)].tolist():
        # A tick may leave its box, so the box is found by its straight sides.
        patch = ink[top : top + height, left : left + width]
        rows, columns = (np.flatnonzero(patch.sum(axis) >= max(least, 0.6 * min(width, height))) for axis in (1, 0))
        if len(rows) < 2 or len(columns) < 2:
            continue
        box = Box(left + int(columns[0]), top + int(rows[0]), left + int(columns[-1]) + 1, top + int(rows[-1]) + 1)
        shorter, longer = sorted((box.width, box.height))
        if shorter < least or longer > min(MAX_SIDE * size, 1.25 * shorter):
            continue
        patch, edge = ink[box.slices], max(round(shorter / 6), 2)
        sides = (each[:edge].any(axis=0).mean() for each in (patch, patch[::-1], patch.T, patch.T[::-1]))
        inked = float(patch[edge + 1 : -edge - 1, edge + 1 : -edge - 1].mean())
        if min(sides) >= MIN_EDGE and inked < FILLED and patch.mean() < 0.7:
            yield box, inked
