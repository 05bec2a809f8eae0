"""Settings as a visitor types them. Each is an option, whose own declaration gives its default and its check."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import declared
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.tasks.caption.options import CaptionOptions
from vlm_pipeline.tasks.read.options import ReadOptions

Typed = Mapping[str, str | bool]  # What each control holds, by its option's name.

OPTIONS = {
    name: each
    for group in (ReadOptions, AttachmentOptions, CaptionOptions, ImageOptions, GenerationOptions)
    for name, each in declared(group).items()
} | {"model": declared(ModelOptions)["model"]}
LABELS = {name: name.replace("_", " ").capitalize() for name in OPTIONS} | {
    "every": "Seconds for each caption",
    "frames": "Video frames",
    "norm": "Normalisation",
    "schema": "Fields",
    "skip_special_token": "Skip special tokens",
    "system": "System prompt",
    "prompt": "Your own prompt",
    "text_layer": "Use a PDF's own text",
}


def as_typed(name: str, value: Any) -> str | bool:
    """Return what a control shows for an option's value."""
    if value is None or isinstance(value, bool):
        return "" if value is None else value
    if name in ("choices", "stop"):
        return "".join(each.replace("\n", "\\n") + "\n" for each in value)
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def keywords_of(typed: Typed) -> dict[str, Any]:
    """Return the options that the controls set. An empty control leaves its option at the default."""
    return {name: _parse(name, text) for name, text in typed.items() if text != "" and text is not None}


def _parse(name: str, text: str | bool) -> Any:
    if isinstance(text, bool):
        return text
    if name == "stop":
        return [line.replace("\\n", "\n") for line in text.splitlines() if line]
    if name in ("prefix", "suffix", "answer_start", "regex"):
        return text
    if not text.strip():
        return OPTIONS[name].default
    if name == "choices":
        return [each.strip() for each in re.split("\n" if "\n" in text else ",", text) if each.strip()]
    # These two may name a file elsewhere, and a visitor must not make the server open one.
    if name == "keywords" and text != "builtin":
        raise InputError("[[keywords]] takes only the built-in list here. Use `vlm caption` for your own.")
    if name == "schema" and not text.strip().startswith(("{", "[")) and re.search(r"[/\\.~]", text):
        raise InputError("[[schema]] takes JSON, or fields such as: name, total float. Paste the schema itself.")
    for kind in (int, float) if OPTIONS[name].type in (int, float) else ():
        with suppress(ValueError):  # Anything else stays text, for the option's own check to refuse.
            return kind(text.replace(",", "."))
    return text.strip()
