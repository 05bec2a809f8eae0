"""What the text reader returns: a picture's lines and words, with their places and confidences."""

from dataclasses import dataclass

from vlm_pipeline.images.boxes import Box, Quad


@dataclass(frozen=True)
class Span:
    """Some text, its place in the picture's pixels, and a confidence from 0 to 1."""

    text: str
    quad: Quad
    confidence: float

    @property
    def box(self) -> Box:
        """The smallest level rectangle around the text."""
        return Box.around_points(self.quad)


@dataclass(frozen=True)
class PrintedWord(Span):
    """The characters between two spaces. Its confidence is that of the least sure of them."""


@dataclass(frozen=True)
class PrintedLine(Span):
    """Words that stand in a row with no wide gap. Its confidence is the mean of its characters'."""

    words: tuple[PrintedWord, ...]


@dataclass(frozen=True)
class PageText:
    """All the print in one picture."""

    lines: tuple[PrintedLine, ...] = ()
    angle: float = 0.0  # Degrees by which the print is turned clockwise.
    unread: tuple[Quad, ...] = ()  # Places that look like print, but could not be read.
    unknown_script: bool = False  # Much of the print is in a script that the reader lacks, and lies in `unread`.
