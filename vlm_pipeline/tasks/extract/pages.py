"""Reads the print of a request's pictures, at almost no cost for a photo that has none."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from threading import Event
from weakref import WeakKeyDictionary

from vlm_pipeline.encoders.detail import MIN_TEXT
from vlm_pipeline.encoders.text_lines import find_lines
from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.images.reading import Page
from vlm_pipeline.messages import Message, PromptImage, images_in
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.extract.document import PrintedDocument
from vlm_pipeline.text_layer.building import text_layer_of
from vlm_pipeline.text_layer.layer import Levelling, TextLayer

_BLANK = TextLayer(Levelling(Box(0, 0, 1, 1)))

# A chat asks about one picture many times.
_layers: WeakKeyDictionary[PromptImage, tuple[int, TextLayer]] = WeakKeyDictionary()


def layer_of(page: Page, models: Models, expects_print: bool) -> TextLayer:
    """The reader is loaded only if the page seems to have print, or if print is expected of it."""
    if page.text and page.text.glyphs:
        layer = text_layer_of(page, None)
        return text_layer_of(page, models.text_reader) if layer.lacks_reader and models.text_reader else layer
    has_lines = sum(line.length for line in find_lines(page.rgb)) >= MIN_TEXT
    reader = models.text_reader if has_lines or expects_print else None
    if has_lines or (reader and reader.has_print(page.rgb)):
        return text_layer_of(page, reader)
    return _BLANK


def print_in(messages: Sequence[Message], models: Models, cancel: Event, expects_print: bool) -> PrintedDocument:
    """Of the last message that has pictures. Several files' pages are numbered through."""
    images = next(filter(None, (list(images_in([message])) for message in reversed(messages))), [])
    pages = []
    for image in images:
        if cancel.is_set():
            raise CancelledError
        known = _layers.get(image) or _read(image, models, expects_print)
        if known[1].lines:
            _layers[image] = known
        pages.append(known)
    if len({number for number, _ in pages}) < len(pages):
        pages = [(number, layer) for number, (_, layer) in enumerate(pages, 1)]
    return PrintedDocument(pages)


def _read(image: PromptImage, models: Models, expects_print: bool) -> tuple[int, TextLayer]:
    try:
        page = image.reread() if image.reread else None
    except ImageError:  # the file has gone since it was shown to the model
        page = None
    if page is None:
        return 1, replace(_BLANK, lacks_reader=True)
    return page.number, layer_of(page, models, expects_print)
