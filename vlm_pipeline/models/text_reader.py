"""Loads the text reader from the store, and does without it where it cannot be had."""

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from vlm_pipeline.errors import VlmError, notify, template_of
from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.runtime.progress import Progress, silent

if TYPE_CHECKING:
    from vlm_pipeline.ocr.reader import TextReader

T = TypeVar("T")
SWITCH = "VLM_TEXT_READER"


def is_switched_off() -> bool:
    """Whether the user has asked to go without the reader."""
    return os.environ.get(SWITCH, "").lower() == "off"


def load_text_reader(threads: int | None = None, progress: Progress = silent) -> "TextReader":
    """The text reader, which is downloaded on first use. Raises `VlmError` if it cannot be had."""
    folder = stored_reader.fetch(progress)
    from vlm_pipeline.ocr.loading import open_reader  # It is slow to import, so it waits for the files.

    return open_reader(folder, threads)


def find_text_reader(threads: int | None = None, progress: Progress = silent) -> "TextReader | None":
    """The text reader, or None if it is switched off or cannot be had. The user is told why only once."""
    return _if_possible(lambda: load_text_reader(threads, progress))


def can_have_text_reader() -> bool:
    """Whether the reader is in the store, or could be downloaded just now. It is not loaded."""
    return _if_possible(lambda: stored_reader.fetch(silent)) is not None


def _if_possible(get: Callable[[], T]) -> T | None:
    if is_switched_off():
        return None
    try:
        return get()
    except VlmError as error:
        _tell_once(template_of(error))
        return None


@cache
def _tell_once(cause: str) -> None:
    notify(f"Going on without the text reader. {cause}")
