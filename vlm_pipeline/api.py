"""The Python interface. Keywords are the command line's flags, with underscores."""

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Self, Unpack

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.conversation import Conversation
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.options.keywords import AskKeywords, CaptionKeywords, LoadKeywords
from vlm_pipeline.options.model import DEFAULT_MODEL, ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import Sources
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.transcript import Transcript

if TYPE_CHECKING:
    from vlm_pipeline.images.reading import ImageSource
    from vlm_pipeline.runs.inputs.paths import Paths


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Unpack[LoadKeywords]) -> "Model":
    """Load an alias, hub id, folder, .gguf or .rkllm file. A first use downloads and converts it."""
    (settings,) = from_keywords({"model": model, **options}, ModelOptions)
    return Model(Models(settings))


class Model:
    """Made by `load`. Safe to share between threads: concurrent questions are decoded together."""

    def __init__(self, models: Models | Pipeline) -> None:
        # These two are internal, and not covered by the compatibility promise.
        self.models = models if isinstance(models, Models) else Models.of(models)
        self.pipeline = self.models.pipeline

    def ask(
        self, prompt: str, images: Sources = (), *, system: str | None = None, **options: Unpack[AskKeywords]
    ) -> Answer:
        return self.chat(system).ask(prompt, images, **options)

    def stream(
        self, prompt: str, images: Sources = (), *, system: str | None = None, **options: Unpack[AskKeywords]
    ) -> Stream:
        """Answer piece by piece. A bad request fails at this call; close the stream to cancel."""
        return self.chat(system).stream(prompt, images, **options)

    def chat(self, system: str | None = None) -> Conversation:
        return Conversation(self.models, system)

    def caption(self, paths: "Paths", **options: Unpack[CaptionKeywords]) -> Generator[dict[str, Any], None, None]:
        """The rows of `vlm caption` for files, folders and globs, in input order. Close it to cancel."""
        from vlm_pipeline.tasks.caption.task import caption_rows

        return caption_rows(self.models, paths, options)

    def read(
        self,
        source: "ImageSource",
        *,
        pages: str | int | None = None,
        text_layer: bool = True,
        prompt: str | None = None,
    ) -> Transcript:
        """What `vlm read` makes of one file or image. Load "granite-docling" for it, and look at `problems`."""
        from vlm_pipeline.tasks.read.task import transcribe

        (options,) = from_keywords({"pages": pages, "text_layer": text_layer, "prompt": prompt}, ReadOptions)
        return transcribe(self.models, source, options)

    def close(self) -> None:
        self.models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
