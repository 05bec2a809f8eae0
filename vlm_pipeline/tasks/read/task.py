"""Reading: the blocks of each page."""

from dataclasses import dataclass
from functools import partial
from threading import BoundedSemaphore

from vlm_pipeline.images.reading import ImageSource, choose_pages, count_pages, read_page
from vlm_pipeline.images.sources import name_of
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors.local import rows_in_order
from vlm_pipeline.runs.inputs.pages import read_item
from vlm_pipeline.runtime.sessions import return_free_memory
from vlm_pipeline.tasks.base import Item, Requests, Row, TaskResult
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.page import PageImage
from vlm_pipeline.tasks.read.page_model import check_model
from vlm_pipeline.tasks.read.page_reader import PageReader
from vlm_pipeline.tasks.read.transcript import Transcript

# Each holds its pixels and a long KV cache. More would hardly be faster.
_PAGES_AT_ONCE = BoundedSemaphore(6)


@dataclass(frozen=True)
class Reading:
    options: ReadOptions
    source: ImageSource | None = None  # of the tasks that name no file

    def check(self, models: Models, item: Item) -> None:
        check_model(models.pipeline, self.options.prompt)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        with _PAGES_AT_ONCE:
            page = requests.read(partial(self._open, item))
            return_free_memory()  # each thread would keep what it took for a page
            reader = PageReader(page, requests.pipeline, requests.collect, self.options.prompt)
            row = reader.read(item.fields.get("page", 1))
        return_free_memory()
        return TaskResult(row, tuple(row["notes"]), problems=tuple(row["problems"]))

    def identity(self, row: Row) -> object:
        return row.get("path"), row.get("page")

    def items(self) -> list[Item]:
        """Of `source`, which fails here if it cannot be opened."""
        assert self.source is not None
        name = name_of(self.source)
        return [Item({"page": page}) for page in choose_pages(self.options.pages, count_pages(self.source), name)]

    def _open(self, item: Item) -> PageImage:
        page = (
            read_item(item, with_text=True)
            if self.source is None
            else read_page(self.source, item.fields["page"], with_text=True)
        )
        return PageImage(page, self.options.text_layer)


def transcribe(models: Models, source: ImageSource, options: ReadOptions) -> Transcript:
    task = Reading(options, source)
    return Transcript.of(name_of(source), rows_in_order(models, task, task.items()))
