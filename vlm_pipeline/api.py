"""The Python interface. Keywords are the command line's flags, with underscores."""

import os
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast, overload

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.conversation import Conversation
from vlm_pipeline.errors import notify
from vlm_pipeline.images.sources import name_of
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.keywords import AskKeywords, CaptionKeywords, ExtractKeywords, LoadKeywords
from vlm_pipeline.options.model import DEFAULT_MODEL, ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.prompts import Sources
from vlm_pipeline.tasks.caption.options import CaptionOptions
from vlm_pipeline.tasks.caption.row import CaptionRow
from vlm_pipeline.tasks.extract.options import ExtractOptions
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.transcript import Transcript

if TYPE_CHECKING:
    from pydantic import BaseModel

    from vlm_pipeline.images.reading import ImageSource
    from vlm_pipeline.runs.inputs.pages import Inputs
    from vlm_pipeline.tasks.base import Item, Task
    from vlm_pipeline.tasks.extract.extraction import Extraction

Filled = TypeVar("Filled", bound="BaseModel")


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Unpack[LoadKeywords]) -> "Model":
    """Load a model. A first use downloads and converts it.

    Args:
        model: An alias such as "smolvlm-256m", a hub id, a checkpoint folder, or a .gguf or .rkllm file.
        **options: Where and how it runs, such as `threads`, `device`, `quant` and `max_context_len`.
            `vlm_pipeline.options.keywords.LoadKeywords` explains each one.

    Returns:
        The model. Close it, or use it in a `with` block, to free its memory.

    Raises:
        ModelError: The model is unknown, damaged or unsupported.
    """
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
        """Ask a question, and wait for the whole answer.

        Args:
            prompt: The question.
            images: One image or several: paths, URLs, bytes, PIL images or arrays. A PDF gives each of its pages.
            system: A system prompt.
            **options: Such as `schema`, `choices`, `detail`, `pages`, `video`, `max_new_tokens` and `temperature`.
                `vlm_pipeline.options.keywords.AskKeywords` explains each one.

        Raises:
            ImageError: An image cannot be read.
            ContextOverflowError: The question and its images leave no room for an answer.
        """
        return self.chat(system).ask(prompt, images, **options)

    def stream(
        self, prompt: str, images: Sources = (), *, system: str | None = None, **options: Unpack[AskKeywords]
    ) -> Stream:
        """Ask a question, and return its answer piece by piece. A bad request fails at this call.

        Args:
            prompt: The question.
            images: One image or several, as for `ask`.
            system: A system prompt.
            **options: The keywords of `ask`.

        Returns:
            An iterator of chunks, the last of which carries the whole answer. Close it to cancel.
        """
        return self.chat(system).stream(prompt, images, **options)

    def chat(self, system: str | None = None) -> Conversation:
        """Begin a conversation, in which each question follows those before it.

        Args:
            system: A system prompt.
        """
        return Conversation(self.models, system)

    def caption(self, paths: "Inputs", **options: Unpack[CaptionKeywords]) -> Generator[CaptionRow, None, None]:
        """Caption many pictures or videos, several at a time.

        Args:
            paths: Files, folders, globs and lists of pictures, or bytes, arrays and PIL images. The `path` of an
                image in memory is like "<image 0>", with its place among the inputs.
            **options: Such as `style`, `prompt`, `prefix`, `keywords` and `every`, and those of `ask`.
                `vlm_pipeline.options.keywords.CaptionKeywords` explains each one.

        Returns:
            A row for each picture, page or scene, in input order, with `caption` or `error`. Close it to cancel.
        """
        from vlm_pipeline.runs.inputs.pages import page_items
        from vlm_pipeline.tasks.caption.task import Captioning

        task = Captioning(*from_keywords(options, CaptionOptions, ImageOptions, GenerationOptions))
        items = page_items(paths, task.options.pages, task.options)
        return cast("Generator[CaptionRow, None, None]", self._rows(task, items))

    @overload
    def extract(self, source: "ImageSource", schema: type[Filled], **options: Unpack[ExtractKeywords]) -> Filled: ...

    @overload
    def extract(
        self, source: "ImageSource", schema: str | os.PathLike[str] | dict[str, Any], **options: Unpack[ExtractKeywords]
    ) -> "Extraction": ...

    def extract(self, source: "ImageSource", schema: Any, **options: Unpack[ExtractKeywords]) -> Any:
        """Find a schema's fields in one file or image, as `vlm extract` does.

        Args:
            source: Whatever `read_image` takes. All pages of a PDF count as one document.
            schema: "receipt", "invoice", the short form, a JSON Schema or its file, or a pydantic class.
            **options: `pages`, `date_order`, `prompt`, and how the model is shown the image.

        Returns:
            An `Extraction` with `fields`, `doubtful`, `doubts` and `sources`. For a pydantic class, an instance of
            that class, with a logged warning for each doubt; pass its `model_json_schema()` to get an `Extraction`.

        Raises:
            WrongDocumentError: The file is not the kind of document that the schema describes.
        """
        from vlm_pipeline.tasks.extract.extraction import extract_file

        settings, image_options = from_keywords({"schema": schema, **options}, ExtractOptions, ImageOptions)
        extraction = extract_file(self.models, source, settings, image_options)
        if not isinstance(schema, type):
            return extraction
        for name, reason in extraction.doubts.items():
            notify(f"Check {name}. {reason}")
        return extraction.as_instance(schema)

    def read(
        self,
        source: "ImageSource",
        *,
        pages: str | int | None = None,
        text_layer: bool = True,
        prompt: str | None = None,
    ) -> Transcript:
        """Turn a scan, a photographed page or a PDF into text. Load "granite-docling" for this.

        Args:
            source: A path, URL, bytes, PIL image or array.
            pages: The pages to read, such as 2 or "1-3,5". By default all are read.
            text_layer: Whether to use a PDF's own text, where it matches the page.
            prompt: What to ask a model that writes Markdown, in place of vlm's own words.

        Returns:
            The transcript. Its `problems` say which pages were not read whole.
        """
        from vlm_pipeline.runs.inputs.pages import source_items
        from vlm_pipeline.tasks.read.task import Reading

        (options,) = from_keywords({"pages": pages, "text_layer": text_layer, "prompt": prompt}, ReadOptions)
        return Transcript.of(name_of(source), self._rows(Reading(options), source_items(source, options.pages)))

    def close(self) -> None:
        """Free this model, and any others that were loaded for its work."""
        self.models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _rows(self, task: "Task", items: "Iterable[Item]") -> Generator[dict[str, Any], None, None]:
        from vlm_pipeline.runs.executors.local import LocalExecutor
        from vlm_pipeline.runs.run import Run

        return Run(task, items, LocalExecutor(self.models)).rows()
