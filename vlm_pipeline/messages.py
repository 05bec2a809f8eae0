"""What goes into a decoder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from vlm_pipeline.encoders.base import Embeddings, Views
from vlm_pipeline.encoders.normalise import Preset

if TYPE_CHECKING:
    from vlm_pipeline.images.blank import Blank
    from vlm_pipeline.images.reading import Page

ToolFormat = Literal["json", "xml"]  # of a call, between <tool_call> and </tool_call>
Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image ready for a prompt."""

    views: Views
    norm: Preset
    key: bytes  # digest of the pixels, their shapes and the normalisation
    read_seconds: float = 0.0
    scale: tuple[float, float] = (1.0, 1.0)  # its pixels for each of the last view's: across, and down
    notes: tuple[str, ...] = ()  # on how it was changed to be readable
    reread: "Callable[[], Page] | None" = None  # gives the whole page, for its print
    is_glance: bool = False  # low detail was asked for
    blank: "Blank | None" = None  # set if nothing can be seen in it
    is_pdf: bool = False  # its page may have text of its own


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | PromptImage, ...]
    # Both only for a decoder that has a `tool_format`.
    calls: tuple[ToolCall, ...] = ()  # that the assistant made
    tools: tuple[dict[str, Any], ...] = ()  # on offer for the answer to this message, in OpenAI's form


@dataclass(frozen=True)
class RawPrompt:
    """Input that skips the chat template: text whose markers are parsed, token ids, or (T, H) embeddings."""

    content: str | tuple[int, ...] | Embeddings


Prompt = Sequence[Message] | RawPrompt
Embed = Callable[[PromptImage], Embeddings]


def images_in(prompt: Prompt) -> Iterator[PromptImage]:
    for message in () if isinstance(prompt, RawPrompt) else prompt:
        yield from (part for part in message.parts if isinstance(part, PromptImage))
