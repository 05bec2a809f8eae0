"""What a task is: it turns one item into one result. Listing items and keeping results belong to runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, cast, get_type_hints

import numpy as np

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.errors import Notice, template_of
from vlm_pipeline.images.readers.video import read_frame
from vlm_pipeline.images.reading import ENOUGH_PIXELS, ImageSource, Page, read_page
from vlm_pipeline.images.sources import FileSource, name_of, unreadable
from vlm_pipeline.messages import Prompt
from vlm_pipeline.options.fields import Options
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.ask import stream_answer

Row = dict[str, Any]
T = TypeVar("T")

ASSESSMENTS = ("confidence", "confidences", "probabilities", "review", "logprobs", "thinking")

_DIGITS = 6


class Item(NamedTuple):
    """One thing to do: a picture, a page, a scene, a whole file or a record."""

    fields: Row  # Its row begins with these, such as `path` and `page`.
    prompt: str = ""
    images: tuple[ImageSource, ...] = ()  # Absolute paths, URLs, or images in memory.
    result: Row | None = None  # Set if it is known without the model, as for a file that cannot be opened.


class TaskResult(NamedTuple):
    """What a task makes of an item."""

    row: Row  # The item's row ends with these fields.
    notes: tuple[str, ...] = ()  # The run adds them to the row.
    is_cut: bool = False  # The answer was stopped by a limit, or for repeating itself.
    problems: tuple[str, ...] = ()  # Why the row, though worth keeping, lacks something.


class Requests(Protocol):
    """What a task may ask of the executor that runs it."""

    models: Models

    @property
    def pipeline(self) -> Pipeline:
        """The model that writes answers, which is loaded when it is first asked for."""
        return self.models.pipeline

    def read(self, reading: Callable[[], T]) -> T:
        """Do this on one of a few threads, so that few images are in memory at full size."""

    def collect(self, stream: Stream) -> Answer:
        """Read a stream to its end. It is cancelled if the run stops."""


class Task(ABC):
    """What is done to each item. A subclass is a frozen dataclass of option groups, so that it can go to workers."""

    command: ClassVar[str]  # The `vlm` command that runs it. Stores record it, so it never changes.
    presentation: ClassVar[tuple[str, ...]] = ()  # The options that `present` applies. Changing them runs no model.
    listing: ClassVar[tuple[str, ...]] = ()  # The options that only choose which items there are.
    needs_model: ClassVar[bool] = True  # If not, the default model is not downloaded until an item asks for it.

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Make a task whose option groups each take their own from these keywords."""
        groups = (hint for hint in get_type_hints(cls).values() if isinstance(hint, type) and issubclass(hint, Options))
        return cls(*(group.of(keywords) for group in groups))

    def check(self, models: Models, item: Item) -> None:  # noqa: B027
        """Raise if the model cannot follow an option, so that the run ends here and does not fail every item."""

    @abstractmethod
    def perform(self, item: Item, requests: Requests) -> TaskResult:
        """Do one item. It is called on many threads at once."""

    def present(self, result: Row) -> Row:
        """Return a result as it is exported."""
        return result

    def identity(self, row: Row) -> object:
        """Return what a row shares with its item's `fields`, as a JSON value. Stores know the item by it."""
        place = row.get("path"), row.get("page")
        return (*place, row["start"]) if "start" in row else place

    def option_groups(self) -> list[Options]:
        return [each for each in vars(self).values() if isinstance(each, Options)]

    def settings(self) -> Row:
        """Return the options that decide results or their presentation, by name."""
        options = {name: value for group in self.option_groups() for name, value in group.as_keywords().items()}
        return {name: value for name, value in options.items() if name not in self.listing}


def read_item(item: Item, enough_pixels: int = ENOUGH_PIXELS, with_text: bool = False) -> Page:
    """Decode the picture, page or frame that an item stands for."""
    if "time" in item.fields:
        return Page(read_frame(cast(FileSource, item.images[0]), item.fields["time"]), 1, 1)
    page = read_page(item.images[0], item.fields.get("page", 1), enough_pixels, with_text)
    if page.count > 1 and "page" not in item.fields:
        remedy = "Save it under a name that ends in .pdf or .tif, to have each done."
        raise unreadable(name_of(item.images[0]), f"it has {page.count} pages. {remedy}")
    return page


def check_options(
    models: Models, item: Item, images: ImageOptions, prompt: Prompt, generation: GenerationOptions
) -> None:
    """Raise if the model cannot follow the options. Nothing is computed."""
    if item.images:
        models.pipeline.prepare(np.zeros((1, 1, 3), np.uint8), images)
    stream_answer(models, prompt, generation).close()


def assessment(answer: Answer, review_below: float | None) -> Row:
    """Return what a row says of its answer beside the text: those of `ASSESSMENTS` that apply."""
    row: Row = {} if answer.confidence is None else {"confidence": round(answer.confidence, _DIGITS)}
    for name, shares in (("confidences", answer.confidences), ("probabilities", answer.probabilities)):
        row |= {name: {key: round(share, _DIGITS) for key, share in shares.items()}} if shares else {}
    if review_below is not None:
        row["review"] = row.get("confidence", 0) < review_below
    if answer.logprobs:
        row["logprobs"] = [asdict(each) for each in answer.logprobs]
    return row | ({"thinking": answer.thinking} if answer.thinking else {})


def grounding(answer: Answer) -> Row:
    """Return what a row says of a schema's fields: which to look at and why, and where each is printed."""
    return {"doubtful": list(answer.doubtful), "doubts": answer.doubts, "sources": answer.sources}


def failure(error: object) -> Row:
    """Return the result of an item that failed."""
    return {"error": Notice(" ".join(template_of(error).split()))}
