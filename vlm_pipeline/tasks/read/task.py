"""Reading: the blocks of each page."""

from dataclasses import dataclass
from threading import BoundedSemaphore

from vlm_pipeline.options.model import READING_MODEL
from vlm_pipeline.pool import Models
from vlm_pipeline.runtime.sessions import return_free_memory
from vlm_pipeline.tasks.base import Item, Requests, Task, TaskResult, read_item
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.page_model import check_model
from vlm_pipeline.tasks.read.page_reader import PageReader

# Each holds its pixels and perhaps a long KV cache. More would hardly be faster.
_PAGES_AT_ONCE = BoundedSemaphore(4)
# Finding a page's words takes the most memory, and keeps the cores busy by itself.
_LAYERS_AT_ONCE = BoundedSemaphore(2)


@dataclass(frozen=True)
class Reading(Task):
    """Reads each page."""

    command = "read"
    listing = ("pages",)
    needs_model = False

    options: ReadOptions

    def check(self, models: Models, item: Item) -> None:
        # The usual model is loaded only when a page needs it.
        if self.options.prompt is not None or models.options.model != READING_MODEL:
            check_model(models.pipeline, self.options.prompt)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        with _PAGES_AT_ONCE:
            with _LAYERS_AT_ONCE:
                reader = PageReader(requests.read(lambda: read_item(item, with_text=True)), requests, self.options)
                return_free_memory()  # Each thread would keep what it took for a page.
            page = reader.read(item.fields.get("page", 1))
        return_free_memory()
        row = {name: value for name, value in page.items() if name != "page"}
        return TaskResult(row, tuple(page["notes"]), problems=tuple(page["problems"]))
