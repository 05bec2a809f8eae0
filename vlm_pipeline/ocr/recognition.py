"""Reads one line of print, with PP-OCR's recogniser and greedy CTC decoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.runtime.sessions import Session, runtime_errors

# In pixels. The published graph insists on the first. The second reads as well, and is quicker where it is allowed.
LINE_HEIGHT, LOW_HEIGHT = 48, 40
FRAME_WIDTH = 8  # The graph gives one frame of probabilities for each step of this many pixels.
PADDING = 8  # Without it, the last character is sometimes misread.
BLANK = 0
# A space or a decimal point may be spread over several frames and win none of them. It counts from this much in all.
MIN_SPACE, MIN_POINT = 0.15, 0.15
# A row of dots reads as nothing at all. Letters that stand this many of their usual steps apart get a space.
WIDE_GAP, MIN_STEPS = 3, 3
# Hesitating among the characters of one group is no doubt about the word, so their probabilities are added up.
ALIKE = """'‘’`´ "“” -‐–—―−－ ,， :： ;； (（ )） !！ ?？ •·● cC oO sS vV wW xX zZ"""


@dataclass(frozen=True)
class Recognition:
    """A line's characters, with each one's probability and its place as a share of the line's length."""

    text: str
    probabilities: list[float]
    places: list[float]

    @property
    def letter_probabilities(self) -> list[float]:
        """Those of the characters other than spaces."""
        return [each for character, each in zip(self.text, self.probabilities, strict=True) if not character.isspace()]

    @property
    def confidence(self) -> float:
        """The mean probability of the characters other than spaces, or 0 if there are none."""
        letters = self.letter_probabilities
        return sum(letters) / len(letters) if letters else 0.0


class Recogniser:
    """The recognition graph and its dictionary."""

    def __init__(self, session: Session, characters: Sequence[str]) -> None:
        self._session = session
        self._input = session.get_inputs()[0].name
        self._classes = ["", *characters, " "]
        numbers = {character: number for number, character in enumerate(self._classes)}
        self._point = numbers["."]
        groups = ([numbers[each] for each in group if each in numbers] for group in ALIKE.split())
        self._alike = {number: group for group in groups for number in group}
        self.height = LINE_HEIGHT if session.get_inputs()[0].shape[2] == LINE_HEIGHT else LOW_HEIGHT

    def read(self, strip: Rgb) -> Recognition:
        """Read a level line of the recogniser's `height`."""
        frames = self.probabilities(strip)
        best = frames.argmax(1)
        space = len(self._classes) - 1
        best[best == space] = BLANK
        runs = list(pairwise([*np.flatnonzero(np.diff(best, prepend=-1)), len(best)]))
        letters = ["", *(self._classes[best[start]] for start, _ in runs), ""]
        middles = [(start + end) / 2 for start, end in runs]
        steps = np.diff([middle for middle, letter in zip(middles, letters[1:], strict=False) if letter])
        pitch = float(np.median(steps)) if len(steps) >= MIN_STEPS else math.inf
        text, probabilities, places = "", [], []
        for index, (start, end) in enumerate(runs):
            before, character, after = letters[index : index + 3]
            probability = min(frames[start:end, self._alike.get(best[start], [best[start]])].sum(1).max(), 1)
            if best[start] == BLANK:
                as_space, as_point = 1 - np.prod(1 - frames[start:end, [space, self._point]], axis=0)
                gap = (middles[index + 1] - middles[index - 1]) / pitch if before and after else 0
                is_space = as_space >= MIN_SPACE or gap >= WIDE_GAP
                if is_space and as_point >= MIN_POINT and before.isdigit() and after.isdigit():
                    character, probability = ".", as_point
                elif is_space:
                    character, probability = " ", as_space
                else:
                    continue
            text += character
            probabilities.append(float(probability))
            places.append(min(float(start + end) / 2 * FRAME_WIDTH / strip.shape[1], 1))
        return Recognition(text, probabilities, places)

    def probabilities(self, strip: Rgb) -> NDArray[np.float32]:
        """For each frame, the probability of the blank, of each character and of a space."""
        with runtime_errors("reading print"):
            return np.asarray(self._session.run(None, {self._input: as_planes(strip)})[0][0])


def as_planes(strip: Rgb) -> NDArray[np.float32]:
    """The graph's input, as the publisher makes it: BGR from -1 to 1, with zeros after the line.

    The publisher pads every line to 320 pixels or more, to batch them. That only costs time.
    """
    height, width = strip.shape[:2]
    planes = np.zeros((1, 3, height, width + PADDING + -width % FRAME_WIDTH), np.float32)
    planes[0, :, :, :width] = strip.transpose(2, 0, 1)[::-1] / np.float32(127.5) - 1
    return planes
