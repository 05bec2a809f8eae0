"""What comes out of a decoder."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "repetition", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Seconds spent in each stage. Under load, a stage includes its wait for the processor."""

    read: float = 0.0
    encode: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0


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


@dataclass(frozen=True)
class Chunk:
    """New text, in whole characters. The last chunk of a stream also carries the whole answer."""

    text: str
    answer: Answer | None = None
