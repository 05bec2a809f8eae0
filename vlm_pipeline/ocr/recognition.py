"""Reads one line of print with PP-OCR's recogniser, and keeps the other characters that each place may hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.images import Rgb
from vlm_pipeline.runtime.sessions import Session, runtime_errors

# In pixels. The published graph insists on the first. The second reads as well, and is quicker where it is allowed.
LINE_HEIGHT, LOW_HEIGHT = 48, 40
FRAME_WIDTH = 8  # The graph gives one frame of probabilities for each step of this many pixels.
PADDING = 8  # Without it, the last character is sometimes misread.
MIN_CHOICE = 0.004  # A less likely character is not kept.
# A space may be spread over several frames and win none of them. It counts from this much in all.
MIN_SPACE = 0.15
# A row of dots reads as nothing at all. Letters that stand this many of their usual steps apart get a space.
WIDE_GAP, MIN_STEPS = 3, 3
# Hesitating among the characters of one group is no doubt about the word, so their probabilities are added up.
_GROUPS = """'‘’`´ "“” -‐–—―−－ ,， :： ;； (（ )） !！ ?？ •·● cC oO sS vV wW xX zZ"""
_ALIKE = {character: group for group in _GROUPS.split() for character in group}
FIRST_WIDE_CHARACTER = "\u2e80"  # From here on, characters are square and take the room of two Latin letters.

Choices = dict[str, float]  # The probability of each character. The empty one stands for none.


@dataclass(frozen=True)
class Slot:
    """A character of a line, or the gap between two."""

    text: str
    choices: Choices
    place: float  # As a share of the line's length.
    is_changed: bool = False  # Its character was chosen, or dropped, against the recogniser's first choice.

    @property
    def probability(self) -> float:
        return min(sum(self.choices.get(each, 0) for each in _ALIKE.get(self.text, [self.text])), 1)


@dataclass(frozen=True)
class Recognition:
    """A line's characters, with each one's probability and its place."""

    slots: Sequence[Slot]

    @cached_property
    def characters(self) -> list[Slot]:
        """The slot of each character of the text."""
        return [slot for slot in self.slots if slot.text]

    @cached_property
    def text(self) -> str:
        return "".join(slot.text for slot in self.slots)

    @cached_property
    def confidence(self) -> float:
        """The mean probability of the characters other than spaces, or 0 if there are none."""
        return fmean([slot.probability for slot in self.slots if slot.text.strip()] or [0])


class Recogniser:
    """The recognition graph and its dictionary."""

    def __init__(self, session: Session, characters: Sequence[str]) -> None:
        self._session = session
        self._input = session.get_inputs()[0].name
        self._classes = ["", *characters, " "]
        self.height = LINE_HEIGHT if session.get_inputs()[0].shape[2] == LINE_HEIGHT else LOW_HEIGHT

    def read(self, strip: Rgb) -> Recognition:
        """Read a level line of the recogniser's `height`, by greedy CTC decoding."""
        probabilities = self.probabilities(strip)
        frames: list[Choices] = [{} for _ in probabilities]
        for at in np.flatnonzero(probabilities >= MIN_CHOICE).tolist():
            frame, number = divmod(at, probabilities.shape[1])
            frames[frame][self._classes[number]] = float(probabilities[frame, number])
        return Recognition(_slots(frames, FRAME_WIDTH / strip.shape[1]))

    def probabilities(self, strip: Rgb) -> NDArray[np.float32]:
        """For each frame, the probability of the blank, of each character and of a space."""
        with runtime_errors("reading print"):
            return np.asarray(self._session.run(None, {self._input: as_planes(strip)})[0][0])


def _slots(frames: list[Choices], frame_share: float) -> list[Slot]:
    """A slot for each run of frames with the same likeliest character. Spaces and blanks run together."""
    runs = [(letter, list(run)) for letter, run in groupby(frames, _likeliest)]
    ends = np.cumsum([len(run) for _, run in runs])
    middles = [float(end) - len(run) / 2 for end, (_, run) in zip(ends, runs, strict=True)]
    steps = np.diff([middle for middle, (letter, _) in zip(middles, runs, strict=True) if letter])
    pitch = float(np.median(steps)) if len(steps) >= MIN_STEPS else math.inf
    slots = []
    for at, (letter, run) in enumerate(runs):
        if letter:
            choices = dict(max(run, key=lambda frame: frame[letter]))
            choices[""] = math.prod(frame.get("", 0) for frame in run)
        else:
            neighbours = {each for each, _ in runs[max(at - 1, 0) : at + 2]}
            choices = _gap_choices(run, neighbours)
            if 0 < at < len(runs) - 1 and middles[at + 1] - middles[at - 1] >= WIDE_GAP * pitch:
                choices |= {" ": 1, "": 0}
            letter = " " if choices.get(" ", 0) >= MIN_SPACE else ""
        slots.append(Slot(letter, choices, min(middles[at] * frame_share, 1)))
    return slots


def _likeliest(frame: Choices) -> str:
    return max(frame, key=frame.__getitem__, default="").strip()


def _gap_choices(frames: list[Choices], neighbours: set[str]) -> Choices:
    """A faint character may be spread over the gap's frames. A neighbour that reaches into them adds nothing."""
    others = sorted(set().union(*frames) - neighbours)
    choices = {other: 1 - math.prod(1 - frame.get(other, 0) for frame in frames) for other in others}
    return {**choices, "": math.prod(1 - probability for probability in choices.values())}


def as_planes(strip: Rgb) -> NDArray[np.float32]:
    """The graph's input, as the publisher makes it: BGR from -1 to 1, with zeros after the line.

    The publisher pads every line to 320 pixels or more, to batch them. That only costs time.
    """
    height, width = strip.shape[:2]
    planes = np.zeros((1, 3, height, width + PADDING + -width % FRAME_WIDTH), np.float32)
    planes[0, :, :, :width] = strip.transpose(2, 0, 1)[::-1] / np.float32(127.5) - 1
    return planes
