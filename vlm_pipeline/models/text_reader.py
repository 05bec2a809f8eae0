"""Loads the text reader from the store, and does without it where it cannot be had."""

import os
from typing import TYPE_CHECKING

from vlm_pipeline.errors import VlmError, notify, template_of
from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.runtime.progress import Progress, silent

if TYPE_CHECKING:
    from vlm_pipeline.ocr.reader import TextReader

SWITCH = "VLM_TEXT_READER"

_reported: set[str] = set()


def is_switched_off() -> bool:
    """Whether the user has asked to go without the reader."""
    return os.environ.get(SWITCH, "").lower() == "off"


def load_text_reader(threads: int | None = None, progress: Progress = silent) -> "TextReader":
    """The text reader, which is downloaded on first use. Raises `VlmError` if it cannot be had."""
    from vlm_pipeline.ocr.loading import open_reader

    return open_reader(stored_reader.fetch(progress), threads)


def find_text_reader(threads: int | None = None, progress: Progress = silent) -> "TextReader | None":
    """The text reader, or None if it is switched off or cannot be had. The process is told why only once."""
    if is_switched_off():
        return None
    try:
        return load_text_reader(threads, progress)
    except VlmError as error:
        cause = template_of(error)
        if cause not in _reported:
            _reported.add(cause)
            notify(f"Going on without the text reader. {cause} {stored_reader.HOW_TO_GET}")
        return None
