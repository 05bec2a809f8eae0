"""What an encoder takes and gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.images import Rgb
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.devices import CPU

Embeddings = NDArray[np.float32]  # (tokens, width), or (tokens, k * width) with deepstack features


@dataclass(frozen=True, kw_only=True)
class Views:
    """One image, cut and resized as the model will see it."""

    pixels: tuple[Rgb, ...]  # encoded one by one; their rows are joined in this order
    layout: tuple[str | int, ...]  # marker text, and counts of embedding rows, in prompt order
    placeholder: str  # what the chat template writes for an image; `layout` replaces it
    tiles: tuple[int, int] = (0, 0)  # rows and columns; the first rows * columns views are the tiles
    token_grid: tuple[int, int] | None = None  # rows and columns of tokens, for M-RoPE

    @property
    def tokens(self) -> int:
        return sum(part for part in self.layout if isinstance(part, int))

    def __str__(self) -> str:
        rows, columns = self.tiles
        height, width = self.pixels[-1].shape[:2]
        shape = f"{columns}x{rows} tiles and an overview" if rows else f"one {width}x{height} view"
        return f"{shape}, {self.tokens} tokens"


class ImageProcessor(Protocol):
    """How a model family resizes and tiles images."""

    prefers_questions: ClassVar[bool] = False  # its models answer a question for each field better than they write JSON
    page_prompt: ClassVar[str] = ""  # for a page's text, where the general one does not serve

    @property
    def norm(self) -> Preset: ...

    def view(self, rgb: Rgb, options: ImageOptions) -> Views: ...


class Encoder(Protocol):
    provider: str = CPU  # ONNX Runtime's name for where it runs

    def encode(self, rgb: Rgb, norm: Preset) -> Embeddings:
        """Encode one view. Safe to call from several threads."""

    def encode_all(self, views: Sequence[Rgb], norm: Preset, cancel: Event) -> Iterator[Embeddings]:
        """Each view's rows, in order. Ends early once `cancel` is set."""
        return (self.encode(view, norm) for view in views if not cancel.is_set())

    def close(self) -> None: ...
