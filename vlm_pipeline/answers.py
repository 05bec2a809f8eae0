"""What comes out of a decoder."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from threading import Event
from typing import Literal, Self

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


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    finish_reason: FinishReason
    prompt_tokens: int  # image tokens included
    completion_tokens: int
    cached_tokens: int = 0  # prompt tokens that an earlier request had already computed
    timings: Timings = field(default_factory=Timings)
    probability: float | None = None  # of the answer among `choices`
    images: tuple[str, ...] = ()  # how each image was shown to the model
    notes: tuple[str, ...] = ()  # what the user should know, such as an option that could not be applied
    confidence: float | None = None  # from 0 to 1; RKLLM has none
    confidences: dict[str, float] = field(default_factory=dict, hash=False)  # of each of a schema's fields
    probabilities: dict[str, float] = field(default_factory=dict, hash=False)  # of each of `choices`
    logprobs: tuple[TokenLogprob, ...] = ()  # of the text's tokens, if `logprobs` was given
    thinking: str = ""  # a reasoning model's thoughts, which are not part of `text`
    scales: tuple[tuple[float, float], ...] = ()  # for each image, its pixels per pixel of the view: across, and down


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
        """The changed chunks, which closing either stream cancels."""
        return Stream(change(self._chunks), self._cancel)

    def collect(self) -> Answer:
        """Read to the end."""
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
