"""Reads the line under a ribbon, and finds the parts of it that the recogniser passed over."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.ocr.geometry import Ribbon
from vlm_pipeline.ocr.page import PrintedLine, PrintedWord
from vlm_pipeline.ocr.recognition import FIRST_WIDE_CHARACTER, LINE_HEIGHT, LOW_HEIGHT, Recogniser, Recognition

HEADROOM = {LINE_HEIGHT: 1.2, LOW_HEIGHT: 1.1}  # By a strip's height: how much more it shows than its ribbon covers.
NATURAL_SCALE = 40  # A strip's pixels for each ribbon height of length, unless it is stretched.
MAX_WIDTH = 16_000  # Of a strip. No line of print is longer, and the recogniser's memory grows with it.
# The width of a Latin letter in a strip, in pixels. The time goes with the width, and letters are lost below 12.
MIN_PITCH, GOOD_PITCH = 11.5, 14
MIN_STRETCH, MAX_STRETCH = 0.7, 1.3
MIN_PITCH_LETTERS = 6
SHORT_LINE = 5  # In heights. Such a line is often an amount, and costs little, so it is never squeezed.
SURE, PASSABLE = 0.9, 0.8  # Of a line's confidence.

# The recogniser gives blanks for letters that it lacks, with full confidence. They show as ink without characters.
MIN_SKIPPED = 1.5  # In line heights.
MIN_STROKES = 1.2  # Upright strokes in each line height of length. Print has about 3, and rules and dots none.


@dataclass(frozen=True, eq=False)
class Attempt:
    """What one way of reading a line gave."""

    ribbon: Ribbon
    recognition: Recognition
    stretch: float
    skipped: tuple[tuple[float, float], ...]  # Stretches with print but no characters, as shares of the length.

    @property
    def confidence(self) -> float:
        return self.recognition.confidence

    @property
    def skipped_share(self) -> float:
        return sum(end - start for start, end in self.skipped)

    @property
    def merit(self) -> float:
        """From 0 to 1, for comparing ways to read the same line."""
        return self.confidence * (1 - self.skipped_share)

    @property
    def best_stretch(self) -> float | None:
        """The stretch that would give its letters `GOOD_PITCH`. None if it has too few to tell."""
        letters = sum(2 if each >= FIRST_WIDE_CHARACTER else 1 for each in " ".join(self.recognition.text.split()))
        if letters < MIN_PITCH_LETTERS:
            return None
        return float(np.clip(GOOD_PITCH * letters / _natural_width(self.ribbon), MIN_STRETCH, MAX_STRETCH))

    def line(self) -> PrintedLine:
        """The line with its words. There must be some."""
        reach = 0.3 / self.ribbon.aspect  # A character's place is its middle.
        words = []
        written = (slot for slot in self.recognition.slots if slot.text or slot.is_changed)
        for _, run in groupby(written, lambda slot: slot.text.isspace()):
            slots = list(run)
            text = "".join(slot.text for slot in slots).strip()
            if text:
                quad = self.ribbon.quad(max(slots[0].place - reach, 0), min(slots[-1].place + reach, 1))
                words.append(PrintedWord(text, quad, min(slot.probability for slot in slots)))
        return PrintedLine(" ".join(word.text for word in words), self.ribbon.quad(), self.confidence, tuple(words))


def read_line(recogniser: Recogniser, rgb: Rgb, ribbon: Ribbon, stretch: float = 1) -> Attempt:
    """Read a line at `stretch` times its natural width, and again more widely if its letters prove crowded."""
    stretch = max(stretch, 1) if ribbon.aspect < SHORT_LINE else stretch
    attempt = _attempt(recogniser, rgb, ribbon, stretch)
    wider = attempt.best_stretch or 1
    is_crowded = wider * MIN_PITCH > stretch * GOOD_PITCH
    # Crowding drops letters, and so hides itself. It shows as doubt.
    may_be_crowded = stretch < 1 and 0.5 < attempt.confidence < PASSABLE
    if not (is_crowded or may_be_crowded):
        return attempt
    second = _attempt(recogniser, rgb, ribbon, max(wider, min(1.25 * stretch, MAX_STRETCH)))
    return second if is_crowded or second.merit > attempt.merit else attempt


def _natural_width(ribbon: Ribbon) -> float:
    return NATURAL_SCALE * ribbon.aspect


def _attempt(recogniser: Recogniser, rgb: Rgb, ribbon: Ribbon, stretch: float) -> Attempt:
    width = int(np.clip(round(_natural_width(ribbon) * stretch), 1, MAX_WIDTH))
    strip = replace(ribbon, height=ribbon.height * HEADROOM[recogniser.height]).cut(rgb, width, recogniser.height)
    recognition = recogniser.read(strip)
    return Attempt(ribbon, recognition, stretch, _skipped(strip, recognition, ribbon.aspect))


def _skipped(strip: Rgb, recognition: Recognition, aspect: float) -> tuple[tuple[float, float], ...]:
    places = [slot.place for slot in recognition.slots if slot.text.strip()]
    reach = 0.5 / aspect  # Half of the widest character.
    gaps = [(before + reach, after - reach) for before, after in pairwise([-reach, *places, 1 + reach])]
    gaps = [(start, end) for start, end in gaps if (end - start) * aspect >= MIN_SKIPPED]
    if not gaps:
        return ()
    middle = strip[len(strip) * 3 // 8 : len(strip) * 5 // 8].mean(axis=2)
    contrast = np.ptp(np.percentile(middle, (2, 98)))
    # A stroke is a step down and up again in most of the middle rows. Dots and dashes cross only a few of them.
    steps = np.abs(np.diff(middle, axis=1)) / (2 * max(contrast, 32))

    def strokes(start: float, end: float) -> float:
        part = steps[:, round(start * strip.shape[1]) : round(end * strip.shape[1])]
        return float(np.quantile(part.sum(axis=1), 0.3))

    return tuple((start, end) for start, end in gaps if strokes(start, end) >= MIN_STROKES * (end - start) * aspect)
