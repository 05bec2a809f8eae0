"""Indexing: a vector for each picture or page, and the words that are printed on it."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from vlm_pipeline.images.reading import Page
from vlm_pipeline.messages import PromptImage
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.base import Item, Requests, Row, Task, TaskResult, read_item
from vlm_pipeline.tasks.search.index_file import PrintState, quantised
from vlm_pipeline.tasks.search.queries import ENOUGH_PIXELS

if TYPE_CHECKING:
    from vlm_pipeline.ocr.reader import TextReader
    from vlm_pipeline.text_layer.layer import Line

PRINT_ONLY = "print_only"  # The field that marks an item whose vector the index already has.
READING_PIXELS = 3_000_000
_HYPHENS = ("-", "\u2010", "\xad")


@dataclass(frozen=True)
class Indexing(Task):
    """Embeds each picture or page, and reads its print."""

    command = "index"

    def check(self, models: Models, item: Item) -> None:
        if PRINT_ONLY not in item.fields:
            models.embedder(models.options.model)

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        models = requests.models
        reader = models.text_reader
        embedder = None if PRINT_ONLY in item.fields else models.embedder(models.options.model)

        def look() -> tuple[PromptImage | None, Row]:
            page = read_item(item, ENOUGH_PIXELS, with_text=True)
            return embedder.prepare(page) if embedder else None, _print_on(page, item, reader)

        image, row = requests.read(look)
        if embedder and image:
            row["vector"] = quantised(embedder.embed_image(image))
        return TaskResult(row)


def _print_on(page: Page, item: Item, reader: "TextReader | None") -> Row:
    """The `print` of a page, and its `print_state`. A photo gets only a glance, at the size that was decoded anyway."""
    if not page.text:
        if not reader:
            return {"print": "", "print_state": PrintState.NEEDS_READER}
        if not reader.has_print(page.rgb):
            return {"print": "", "print_state": PrintState.READ}
        if page.reduction > 1:
            page = read_item(item, READING_PIXELS)
    # These load OpenCV, which a search does without.
    from vlm_pipeline.text_layer.building import text_layer_of
    from vlm_pipeline.text_layer.layer import rows_of

    layer = text_layer_of(page, reader)
    lines = [line for row in rows_of(layer.lines) for line in row]
    parts = [*(line.text for line in (*lines, *layer.stamps)), *_rejoined_words(lines)]
    state = PrintState.NEEDS_READER if layer.lacks_reader else PrintState.READ
    return {"print": unicodedata.normalize("NFKC", "\n".join(parts)), "print_state": state}


def _rejoined_words(lines: list["Line"]) -> Iterator[str]:
    """A hyphen at the end of a line may or may not belong to the word, so both forms are indexed."""
    for index, line in enumerate(lines):
        if line.text.endswith(_HYPHENS):
            below = (
                each for each in lines[index + 1 :] if each.box.left < line.box.right and each.box.right > line.box.left
            )
            yield from (line.words[-1].text[:-1] + each.words[0].text for each in islice(below, 1))
