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
from vlm_pipeline.batch.inputs.paths import PHOTO_SUFFIXES, Paths, find_pictures
from vlm_pipeline.batch.runners.local import run_local
from vlm_pipeline.batch.tasks import InputOrder, Row, Task, failure
from vlm_pipeline.batch.workloads.styles import STYLES, finish_caption
from vlm_pipeline.conversation import chat_prompt
from vlm_pipeline.errors import InputError, Notice
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.readers.pillow_formats import MAX_PAGES
from vlm_pipeline.images.reading import choose_pages, count_pages, read_pages
from vlm_pipeline.images.sources import is_url, name_of, unreadable
from vlm_pipeline.messages import Message, Prompt
from vlm_pipeline.options.batch import CaptionOptions
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline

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
        wanted = choose_pages(self.options.pages, MAX_PAGES, "the longest document that can be read")
        pictures = find_pictures(paths, note)
        if self.options.pages is not None and not any(map(_may_have_pages, pictures)):
            raise InputError("[[pages]] chooses from PDF and TIFF files, and there are none. Drop it.")
        return (task for path in pictures for task in self._tasks_of(path, wanted))

    def prompt(self, pipeline: Pipeline, task: Task) -> Prompt:
        images = [
            pipeline.prepare(_read(source, task.fields.get("page")), self.image_options) for source in task.images
        ]
        return chat_prompt(self.options.system, (), Message("user", (*images, task.prompt)))

    def result(self, answer: Answer) -> Row:
        row: Row
        if self.generation.schema is not None:
            row = {"caption": answer.text, "fields": json.loads(answer.text)}
        else:
            row = {
                "caption": self._affixed(
                    answer.text if self.generation.choices else finish_caption(answer, self._style)
                )
            }
        if answer.probability is not None:
            row["probability"] = answer.probability
        return row | {name: getattr(answer, name) for name in ("finish_reason", "prompt_tokens", "completion_tokens")}

    def identity(self, row: Row) -> object:
        return row.get("path"), row.get("page")

    @property
    def _style(self) -> str | None:
        return self.options.style or (None if self.options.prompt else "short")

    def _affixed(self, caption: str) -> str:
        prefix, suffix = self.options.prefix, self.options.suffix
        before = " " if prefix and not prefix[-1].isspace() else ""
        after = " " if suffix and not suffix[0].isspace() and suffix[0] not in ",.;:!?" else ""
        return f"{prefix}{before}{caption}{after}{suffix}"

    def _tasks_of(self, path: str, wanted: list[int]) -> list[Task]:
        file = Path(path).absolute()
        names = {"name": file.stem, "folder": file.parent.name}
        template = self.options.prompt or STYLES[self._style or "short"]
        prompt = _PLACEHOLDER.sub(lambda found: names[found[1]], template)
        images = (path if is_url(path) else str(file),)
        try:
            pages = self._pages_of(path, wanted)
        except InputError as error:
            return [Task({"path": path}, images=images, result=failure(error))]
        return [Task({"path": path, "page": page}, prompt, images) for page in pages] or [
            Task({"path": path}, prompt, images)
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


def _read(source: str, number: int | None) -> Rgb:
    with closing(read_pages(source, str(number or 1))) as pages:
        page = next(pages)
    if page.count > 1 and number is None:
        remedy = "Save it under a name that ends in .pdf or .tif, to caption each."
        raise unreadable(name_of(source), f"it has {page.count} pages. {remedy}")
    return page.rgb


def _may_have_pages(path: str) -> bool:
    """Opening 50,000 photos to learn that each has one page would delay the start by minutes."""
    suffix = Path(path).suffix.lower()
    return suffix in (".pdf", ".tif", ".tiff") if is_url(path) else suffix not in PHOTO_SUFFIXES


def caption_rows(pipeline: Pipeline, paths: Paths, keywords: Mapping[str, Any]) -> Generator[Row, None, None]:
    """Rows in input order. The paths and options are checked at the call."""
    work = Captioning(*from_keywords(keywords, CaptionOptions, ImageOptions, GenerationOptions))
    tasks = work.tasks(paths, lambda text: warnings.warn(Notice(text), stacklevel=2))

    def rows() -> Generator[Row, None, None]:
        with closing(run_local(pipeline, work, enumerate(tasks))) as outcomes:
            for outcome in chain.from_iterable(map(InputOrder().add, outcomes)):
                yield outcome.row | ({"notes": list(outcome.notes)} if outcome.notes else {})

    return rows()
