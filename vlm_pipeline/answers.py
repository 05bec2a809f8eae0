"""What comes out of a decoder."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Literal, NotRequired, Self

from typing_extensions import TypedDict

from vlm_pipeline.errors import VlmError

FinishReason = Literal["stop", "length", "repetition", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Seconds spent in each stage. Under load, a stage includes its wait for the processor."""

    read: float = 0.0
    encode: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0


@dataclass(frozen=True)
class TokenLogprob:
    """The natural logarithm of a token's probability among those allowed, before penalties and temperature."""

    token: str  # part of a character is shown as U+FFFD; `utf8` is exact
    logprob: float
    utf8: tuple[int, ...]
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at this place


class FieldSource(TypedDict):
    """Where a field's value is printed."""

    page: int  # from 1
    box: list[float]  # left, top, right and bottom: in points for a PDF, and in pixels for a picture
    text: str  # as it is printed
    parts: NotRequired[list["FieldSource"]]  # of each item in a list, or member of an object


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A model's whole answer, with how it came about.

    Attributes:
        text: The answer.
        finish_reason: "stop" if the model ended it, and otherwise "length", "repetition" or "cancelled".
        prompt_tokens: The length of the prompt, image tokens included.
        completion_tokens: The length of the answer.
        cached_tokens: The prompt tokens that an earlier request had already computed.
        timings: The seconds that each stage took.
        parsed: With `schema`, the answer as Python values, or as an instance if the schema is a pydantic class.
        images: How each image was shown to the model, such as "2x2 tiles and an overview, 320 tokens".
        notes: What the user should know, such as an option that could not be applied.
        confidence: From 0 to 1. With `choices`, it is the answer's share among them. RKLLM gives None.
        confidences: With `schema`, the confidence of each field.
        probabilities: With `choices`, the share of each one.
        logprobs: With `logprobs`, the log-probability of each token of the text.
        thinking: A reasoning model's thoughts, which are not part of `text`.
        scales: For each image, its pixels for each pixel of the model's view: across, and down.
        doubtful: With `schema`, the fields that someone should look at.
        doubts: The reason for each of those.
        sources: With `schema`, where each field was found in the print.
    """

    text: str
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    timings: Timings = field(default_factory=Timings)
    parsed: Any = field(default=None, hash=False)
    images: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    confidence: float | None = None
    confidences: dict[str, float] = field(default_factory=dict, hash=False)
    probabilities: dict[str, float] = field(default_factory=dict, hash=False)
    logprobs: tuple[TokenLogprob, ...] = ()
    thinking: str = ""
    scales: tuple[tuple[float, float], ...] = ()
    doubtful: tuple[str, ...] = ()
    doubts: dict[str, str] = field(default_factory=dict, hash=False)
    sources: dict[str, FieldSource] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Chunk:
    """New text, in whole characters. The last chunk of a stream also carries the whole answer."""

    text: str
    answer: Answer | None = None
    thinking: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()


Chunks = Generator[Chunk, None, None]


class Stream:
    """An iterator of chunks. Any thread may close it, which cancels the work behind it."""

    def __init__(self, chunks: Chunks, cancel: Event) -> None:
        self.answer: Answer | None = None  # set with the last chunk
        self._chunks = chunks
        self._cancel = cancel

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        chunk = next(self._chunks)
        self.answer = chunk.answer
        return chunk

    def close(self) -> None:
        """Cancel without waiting. A reader gets a last chunk whose finish reason is `cancelled`."""
        self._cancel.set()

    def through(self, change: Callable[[Chunks], Chunks]) -> "Stream":
        """Return a stream of changed chunks. Closing either stream cancels both.

        Args:
            change: A generator function that takes chunks and yields chunks.
        """
        return Stream(change(self._chunks), self._cancel)

    def collect(self) -> Answer:
        """Read the stream to its end, and return the whole answer."""
        with self:
            for _ in self:
                pass
        if self.answer is None:
            raise VlmError("This stream ended in an error and has no answer. Ask again.")
        return self.answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
