"""Reads one line of print, with PP-OCR's recogniser and greedy CTC decoding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.runtime.sessions import Session, runtime_errors

LINE_HEIGHT = 48
MIN_WIDTH = 32


@dataclass(frozen=True)
class Recognition:
    """A line's characters, with each one's probability and its place as a share of the line's length."""

    text: str
    probabilities: list[float]
    places: list[float]

    @property
    def confidence(self) -> float:
        return float(np.mean(self.probabilities)) if self.text.strip() else 0.0


class Recogniser:
    """The recognition graph and its dictionary."""

    def __init__(self, session: Session, characters: Sequence[str]) -> None:
        self._session = session
        self._input = session.get_inputs()[0].name
        self._classes = ["", *characters, " "]

    def read(self, strip: Rgb) -> Recognition:
        """Read a level line that is `LINE_HEIGHT` pixels high."""
        width = strip.shape[1]
        planes = np.zeros((1, 3, LINE_HEIGHT, max(width, MIN_WIDTH)), np.float32)
        planes[0, :, :, :width] = strip[:, :, ::-1].transpose(2, 0, 1) / np.float32(127.5) - 1
        with runtime_errors("reading print"):
            frames = self._session.run(None, {self._input: planes})[0][0]
        best = frames.argmax(1)
        kept = np.flatnonzero((best != 0) & (np.diff(best, prepend=0) != 0))
        places = np.minimum((kept + 0.5) * planes.shape[3] / len(frames) / width, 1)
        return Recognition(
            "".join(self._classes[i] for i in best[kept]), frames[kept, best[kept]].tolist(), places.tolist()
        )
