"""Indexing: a vector for each picture or page."""

from dataclasses import dataclass

from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.base import Item, Requests, Task, TaskResult, read_item
from vlm_pipeline.tasks.search.index_file import quantised
from vlm_pipeline.tasks.search.queries import ENOUGH_PIXELS


@dataclass(frozen=True)
class Indexing(Task):
    """Embeds each picture or page."""

    command = "index"

    def check(self, models: Models, item: Item) -> None:
        models.embedder(models.options.model)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        embedder = requests.models.embedder(requests.models.options.model)
        image = requests.read(lambda: embedder.prepare(read_item(item, ENOUGH_PIXELS)))
        return TaskResult({"vector": quantised(embedder.embed_image(image))})
