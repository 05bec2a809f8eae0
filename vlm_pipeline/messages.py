"""What goes into a decoder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from vlm_pipeline.encoders.base import Embeddings, Views
from vlm_pipeline.encoders.normalise import Preset

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image ready for a prompt."""

    views: Views
    norm: Preset
    key: bytes  # digest of the pixels, their shapes and the normalisation
    read_seconds: float = 0.0


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | PromptImage, ...]


@dataclass(frozen=True)
class RawPrompt:
    """Input that skips the chat template: text whose markers are parsed, token ids, or (T, H) embeddings."""

    content: str | tuple[int, ...] | Embeddings


Prompt = Sequence[Message] | RawPrompt
Embed = Callable[[PromptImage], Embeddings]


def images_in(prompt: Prompt) -> Iterator[PromptImage]:
    for message in () if isinstance(prompt, RawPrompt) else prompt:
        yield from (part for part in message.parts if isinstance(part, PromptImage))
