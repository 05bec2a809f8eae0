"""What the tools return. The SDK publishes these as their output schemas."""

from typing import Any, NotRequired, Required

from typing_extensions import TypedDict

from vlm_pipeline.answers import FieldSource, FinishReason
from vlm_pipeline.tasks.caption.row import CaptionRow


class AskResult(TypedDict):
    """An answer. It was cut short unless `finish_reason` is "stop". With a schema, `doubts` says what to check."""

    text: str
    finish_reason: FinishReason
    confidence: float | None
    notes: list[str]
    probabilities: NotRequired[dict[str, float]]
    fields: NotRequired[Any]
    doubtful: NotRequired[list[str]]
    doubts: NotRequired[dict[str, str]]
    sources: NotRequired[dict[str, FieldSource]]


class CaptionResult(TypedDict):
    """A row for each picture or page."""

    rows: list[CaptionRow]
    notes: list[str]


class ExtractRow(TypedDict, total=False):
    """One file's `error`, or its fields. `doubts` says which to check and why, and `sources` where each is printed."""

    path: Required[str]
    error: str
    fields: dict[str, Any]
    doubtful: list[str]
    doubts: dict[str, str]
    sources: dict[str, FieldSource]
    notes: list[str]


class ExtractResult(TypedDict):
    """A row for each file."""

    rows: list[ExtractRow]
    notes: list[str]


class DoubtfulWord(TypedDict):
    """A word that may be misread. Its box is left, top, right and bottom: in points for a PDF, or else in pixels."""

    text: str
    page: int
    box: list[float]
    confidence: float


class ReadResult(TypedDict):
    """A document's text, with [?] after each doubtful word. `problems` says what is missing from it."""

    markdown: str
    pages: list[int]
    doubtful: list[DoubtfulWord]
    problems: list[str]
    notes: list[str]
