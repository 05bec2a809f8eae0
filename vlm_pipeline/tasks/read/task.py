"""Reading: the blocks of each page."""

from dataclasses import dataclass
from threading import BoundedSemaphore

from vlm_pipeline.pool import Models
from vlm_pipeline.runtime.sessions import return_free_memory
from vlm_pipeline.tasks.base import Item, Requests, Task, TaskResult, read_item
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.page import PageImage
from vlm_pipeline.tasks.read.page_model import check_model
from vlm_pipeline.tasks.read.page_reader import PageReader

# Each holds its pixels and a long KV cache. More would hardly be faster.
_PAGES_AT_ONCE = BoundedSemaphore(6)


@dataclass(frozen=True)
class Reading(Task):
    """Reads each page."""

    command = "read"
    listing = ("pages",)
    needs_model = False

    options: ReadOptions

    def check(self, models: Models, item: Item) -> None:
        check_model(models.pipeline, self.options.prompt)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        with _PAGES_AT_ONCE:
            page = requests.read(lambda: PageImage(read_item(item, with_text=True), self.options.text_layer))
            return_free_memory()  # each thread would keep what it took for a page
            reader = PageReader(page, requests.pipeline, requests.collect, self.options.prompt)
            row = reader.read(item.fields.get("page", 1))
        return_free_memory()
        return TaskResult(row, tuple(row["notes"]), problems=tuple(row["problems"]))
