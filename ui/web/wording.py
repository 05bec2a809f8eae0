"""Messages in the page's terms: with its controls in place of flags, and without the server's folders."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from vlm_pipeline.errors import VlmError, spell
from vlm_pipeline.storage.paths import vlm_home
from vlm_pipeline.ui.web.settings import LABELS

CUT_SHORT = {
    "cancelled": "Stopped.",
    "length": "Cut off by the token limit or the context. Raise “Max new tokens” for more.",
    "repetition": "Stopped, because it kept repeating itself.",
}
# Remedies that only a command or a program can follow.
_REWORDED = {" or raise [[max_context_len]]": "", "a pydantic class, a file, ": "", "a file, JSON, or": "JSON, or"}


def as_control(option: str, value: str | None) -> str:
    """An option that the page has no control for was given when it was started."""
    if option in LABELS:
        return f"“{LABELS[option]}” {value or ''}".rstrip()
    return f"the server's {option.replace('_', ' ')}"


def for_page(message: object) -> str:
    text = str(getattr(message, "template", message))
    for remedy, instead in _REWORDED.items():
        text = text.replace(f",{remedy}", instead).replace(remedy, instead)
    root = re.escape(str((vlm_home() / "web").resolve()))
    return re.sub(rf"{root}[/\\](visitors[/\\]\w+[/\\]files[/\\])?[\w-]+[/\\]", "", spell(text, as_control))


def explain(error: Exception) -> str:
    if isinstance(error, VlmError):
        return for_page(error)
    logging.getLogger(__name__).error("A request from the page failed", exc_info=error)
    return f"Something went wrong ({type(error).__name__}). The terminal that runs vlm ui has the details."


def label_of(row: Mapping[str, Any]) -> str:
    """Name a row or a hit by its file, and its page or time. Rows are known by this, so times have their tenths."""
    if "start" in row:
        return f"{row['path']}, {_clock(row['start'])}–{_clock(row['end'])}"
    return f"{row['path']}, page {row['page']}" if "page" in row else str(row["path"])


def _clock(seconds: float) -> str:
    return f"{seconds // 60:.0f}:{seconds % 60:04.1f}"
