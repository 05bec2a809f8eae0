"""Captioning: a task for each picture or page."""

import json
import os
import re
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from vlm_pipeline.answers import Answer
from vlm_pipeline.batch.inputs.paths import Paths, find_pictures
from vlm_pipeline.batch.runners.local import run_local
from vlm_pipeline.batch.tasks import InputOrder, Row, Task, assessment, failure
from vlm_pipeline.conversation import chat_prompt
from vlm_pipeline.errors import InputError, Notice, VlmError
from vlm_pipeline.images.readers.pillow_formats import MAX_PAGES
from vlm_pipeline.images.reading import Page, choose_pages, count_pages, read_page
from vlm_pipeline.images.sources import is_url, name_of, unreadable
from vlm_pipeline.images.suffixes import DOCUMENT_SUFFIXES, PHOTO_SUFFIXES, split_name
from vlm_pipeline.messages import Message, Prompt
from vlm_pipeline.options.batch import CaptionOptions, Style
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.storage.paths import as_text
from vlm_pipeline.storage.text import as_typed
from vlm_pipeline.strategies.sentences import whole_sentences
from vlm_pipeline.strategies.styles import STYLES, affixed

_PLACEHOLDER = re.compile(r"\{(name|folder)\}")


@dataclass(frozen=True)
class Captioning:
    options: CaptionOptions
    image_options: ImageOptions
    generation: GenerationOptions

    def __post_init__(self) -> None:
        if self.generation.schema is not None and (self.options.prefix or self.options.suffix):
            raise InputError("[[prefix]] and [[suffix]] would break the JSON of [[schema]]. Drop them, or it.")

    def tasks(self, paths: Paths, note: Callable[[str], None]) -> Iterator[Task]:
        """The paths are checked at the call."""
        wanted = self._wanted_pages()
        pictures = find_pictures(paths, note)
        if self.options.pages is not None and not any(map(_may_have_pages, pictures)):
            raise InputError("[[pages]] chooses from PDF and TIFF files, and there are none. Drop it.")
        folder = str(Path.cwd())
        return (task for path in pictures for task in self._tasks_of(path, folder, wanted))

    def tasks_of(self, file: Path) -> list[Task]:
        """Of one picture or document. It is never taken for a pattern or a list, whatever its name."""
        return self._tasks_of(str(file), "", self._wanted_pages())

    def prompt(self, pipeline: Pipeline, task: Task) -> Prompt:
        images = [
            pipeline.prepare(_read(source, task.fields.get("page")), self.image_options) for source in task.images
        ]
        return chat_prompt(self.options.system, (), Message("user", (*images, task.prompt)))

    def result(self, task: Task, answer: Answer) -> Row:
        row: Row
        if self.generation.schema is not None:
            row = {"caption": answer.text, "fields": json.loads(answer.text)}
        else:
            prefix, suffix = as_typed(self.options.prefix), as_typed(self.options.suffix)
            row = {"caption": affixed(self._caption(answer), prefix, suffix, self.style == "tags")}
        if answer.probability is not None:
            row["probability"] = answer.probability
        counts = {name: getattr(answer, name) for name in ("finish_reason", "prompt_tokens", "completion_tokens")}
        return row | counts | assessment(answer, self.options.review_below)

    def identity(self, row: Row) -> object:
        return row.get("path"), row.get("page")

    @property
    def style(self) -> Style | None:
        if self.generation.is_constrained:
            return None
        return self.options.style or (None if self.options.prompt else "short")

    def _wanted_pages(self) -> list[int]:
        return choose_pages(self.options.pages, MAX_PAGES, "the longest document that can be read")

    def _caption(self, answer: Answer) -> str:
        if self.generation.choices:
            return answer.text
        text = answer.text if self.style else whole_sentences(answer.text.strip(), answer.finish_reason != "stop")
        if not any(map(str.isalnum, text)):
            raise VlmError(
                "The model gave an empty caption. Try another [[style]] or [[prompt]], or more [[max_new_tokens]]."
            )
        return text

    def _tasks_of(self, path: str, folder: str, wanted: list[int]) -> list[Task]:
        name, images = as_text(path), (path if is_url(path) else os.path.join(folder, path),)  # noqa: PTH118
        prompt = as_typed(self.options.prompt or "") or STYLES[self.options.style or "short"].prompt
        if "{" in prompt:
            file = Path(as_text(images[0]))
            prompt = _PLACEHOLDER.sub(lambda found: file.stem if found[1] == "name" else file.parent.name, prompt)
        try:
            pages = self._pages_of(path, wanted)
        except InputError as error:
            return [Task({"path": name}, images=images, result=failure(error))]
        return [Task({"path": name, "page": page}, prompt, images) for page in pages] or [
            Task({"path": name}, prompt, images)
        ]

    def _pages_of(self, path: str, wanted: list[int]) -> list[int]:
        """None at all for a plain picture."""
        if not _may_have_pages(path):
            return []
        if os.path.isdir(path):  # noqa: PTH112 (the method raises when permission is denied)
            raise unreadable(name_of(path), "the folder cannot be listed. Check its permissions.")
        count = count_pages(path)
        if count == 1 and Path(path).suffix.lower() != ".pdf":
            return []
        # Documents differ in length, so "the first three" is an error only for one that has none of them.
        present = [page for page in wanted if page <= count]
        return present or choose_pages(self.options.pages, count, name_of(path))


def _read(source: str, number: int | None) -> Page:
    page = read_page(source, number or 1)
    if page.count > 1 and number is None:
        remedy = "Save it under a name that ends in .pdf or .tif, to caption each."
        raise unreadable(name_of(source), f"it has {page.count} pages. {remedy}")
    return page


def _may_have_pages(path: str) -> bool:
    """Opening 50,000 photos to learn that each has one page would delay the start by minutes."""
    suffix = split_name(path)[1]
    return suffix in DOCUMENT_SUFFIXES if is_url(path) else suffix not in PHOTO_SUFFIXES


def caption_rows(pipeline: Pipeline, paths: Paths, keywords: Mapping[str, Any]) -> Generator[Row, None, None]:
    """Rows in input order. The paths and options are checked at the call."""
    work = Captioning(*from_keywords(keywords, CaptionOptions, ImageOptions, GenerationOptions))
    tasks = work.tasks(paths, lambda text: warnings.warn(Notice(text), stacklevel=2))

    def rows() -> Generator[Row, None, None]:
        with closing(run_local(pipeline, work, enumerate(tasks))) as outcomes:
            for outcome in chain.from_iterable(map(InputOrder().add, outcomes)):
                yield outcome.row | ({"notes": list(outcome.notes)} if outcome.notes else {})

    return rows()
