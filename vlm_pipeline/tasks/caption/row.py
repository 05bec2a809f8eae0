"""The result of captioning, as Python callers see it."""

from typing import Any, Required

from typing_extensions import TypedDict

from vlm_pipeline.answers import FieldSource, FinishReason


class CaptionRow(TypedDict, total=False):
    """One picture, page or scene. It has `error`, or else `caption` with the fields that its options ask for."""

    path: Required[str]
    page: int  # of a PDF or a multi-page TIFF, from 1
    start: float  # of a video's scene, in seconds, as are the next two
    end: float
    time: float  # of the frame that the model saw
    caption: str
    error: str
    notes: list[str]
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    confidence: float
    review: bool  # with `review_below`
    keywords: list[str]
    keyword_paths: list[str]  # if the list of keywords has a hierarchy
    fields: Any  # with `schema`
    doubtful: list[str]  # with `schema`, as are the next three
    doubts: dict[str, str]
    sources: dict[str, FieldSource]
    confidences: dict[str, float]
    probabilities: dict[str, float]  # with `choices`
    logprobs: list[dict[str, Any]]
    thinking: str
