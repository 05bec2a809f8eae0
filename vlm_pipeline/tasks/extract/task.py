"""Extraction as the task of a run: a row for each file."""

from dataclasses import dataclass

import numpy as np

from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.base import Item, Requests, Task, TaskResult
from vlm_pipeline.tasks.extract.extraction import extract_file, form_of
from vlm_pipeline.tasks.extract.options import ExtractOptions


@dataclass(frozen=True)
class Extracting(Task):
    options: ExtractOptions
    image_options: ImageOptions

    command = "extract"

    def __post_init__(self) -> None:
        form_of(self.options)  # A schema that cannot be followed is refused before a model is loaded.

    def check(self, models: Models, item: Item) -> None:
        models.pipeline.prepare(np.zeros((1, 1, 3), np.uint8), self.image_options)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        found = extract_file(requests.models, item.images[0], self.options, self.image_options, requests)
        return TaskResult(found.as_row(), found.notes)
