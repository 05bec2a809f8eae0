"""Indexing: a vector for each picture or page."""

from dataclasses import dataclass

from vlm_pipeline.errors import ModelError
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import SEARCH_MODEL
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.runs.inputs.pages import read_item
from vlm_pipeline.tasks.base import Item, Requests, Row, TaskResult
from vlm_pipeline.tasks.search.index_file import quantised
from vlm_pipeline.tasks.search.queries import ENOUGH_PIXELS


@dataclass(frozen=True)
class Indexing:
    def check(self, pipeline: Pipeline, item: Item) -> None:
        if not pipeline.is_for_search:
            raise ModelError(
                f"{pipeline.name} is not a search model. Use {SEARCH_MODEL}, or another SigLIP2 checkpoint."
            )

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        pipeline = requests.pipeline
        image = requests.read(lambda: pipeline.prepare(read_item(item, ENOUGH_PIXELS), ImageOptions()))
        return TaskResult({"vector": quantised(pipeline.vector([image])[0])})

    def identity(self, row: Row) -> object:
        return row.get("path"), row.get("page")
