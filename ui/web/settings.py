"""The page's options: as it was started, as controls, as typed text, and in messages."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import gradio as gr

from vlm_pipeline.errors import InputError, VlmError, spell, template_of
from vlm_pipeline.models.cards import stored_names
from vlm_pipeline.models.catalogue import CATALOGUE
from vlm_pipeline.models.resolver import display_name
from vlm_pipeline.options.fields import declared
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.options.model import READING_MODEL, SEARCH_MODEL, ModelOptions
from vlm_pipeline.pool import Loader, ModelPool
from vlm_pipeline.runs.rows import cell_text
from vlm_pipeline.storage.paths import vlm_home
from vlm_pipeline.tasks.caption.options import CaptionOptions
from vlm_pipeline.tasks.read.options import ReadOptions

Typed = Mapping[str, str | bool]  # What each control holds, by its option's name.

MAX_LOADED_MODELS = 2
_GROUPS = ReadOptions, AttachmentOptions, CaptionOptions, ImageOptions, GenerationOptions
OPTIONS = {name: each for group in _GROUPS for name, each in declared(group).items()}
OPTIONS["model"] = declared(ModelOptions)["model"]
_LABELS = {name: name.replace("_", " ").capitalize() for name in OPTIONS} | {"schema": "Fields"}
_HINTS = {  # In place of help that speaks of files or flags.
    "model": "",
    "schema": "receipt, invoice, a JSON Schema, or such as: name, total float",
    "keywords": "Add those of vlm's own list that fit each picture.",
    "stop": "Stop at any of these, one on each line. Write a line break as \\n.",
}
CUT_SHORT = {
    "cancelled": "Stopped.",
    "length": "Cut off by the token limit or the context. Raise “Max new tokens” for more.",
    "repetition": "Stopped, because it kept repeating itself.",
}
# Only a command or a program can follow these remedies.
_OTHERS_REMEDIES = re.compile(r",? or raise \[\[max_context_len]]|a pydantic class, |a file, (?=JSON|or fields)")


class Site:
    """What all visitors share: the options that the page was started with, its models and its index."""

    def __init__(self, startup: ModelOptions, flags: dict[str, Any], index: Path | None, load: Loader | None = None):
        self.startup, self.flags, self.index = startup, flags, index
        self.pool = ModelPool(max_models=MAX_LOADED_MODELS, load=load)
        self.is_local = False  # It is served on loopback.
        # A visitor may start a download, but only of a small model.
        small = [alias for alias, listing in CATALOGUE.items() if alias.startswith("smolvlm") and listing.has_run]
        others = [name for name in (*small, *stored_names()) if name not in (READING_MODEL, SEARCH_MODEL)]
        self.models = list(dict.fromkeys([startup.model, *others]))

    def model(self, name: str | None) -> ModelOptions:
        if name is None or name == self.startup.model:
            return self.startup
        if name not in (*self.models, READING_MODEL):
            raise InputError("This page does not offer that model. Choose one from the list.")
        return replace(self.startup.for_another(name), max_context_len=self.startup.max_context_len)


def control(name: str, text: str | bool, models: list[str]) -> Any:
    """Make the control that suits an option's declaration."""
    option = OPTIONS[name]
    hint = _HINTS.get(name, spell(option.metadata["help"], as_control))
    shown: dict[str, Any] = {"value": text, "label": _LABELS[name], "info": hint or None, "interactive": True}
    if name == "model":
        choices = [(display_name(each), each) for each in models]
    elif name == "keywords":
        choices = [("none", ""), ("built-in list", "builtin")]
    elif get_origin(option.type) is Literal:
        choices = [("default", "")] * (text == "") + [(each, each) for each in get_args(option.type)]
    elif option.type is bool:
        return gr.Checkbox(**shown)
    else:
        return gr.Textbox(lines=2 if name in ("system", "choices", "stop") else 1, max_lines=8, **shown)
    return gr.Dropdown(choices, filterable=False, **shown)


def as_typed(name: str, value: Any) -> str | bool:
    """Return what a control shows for an option's value."""
    if value is None or isinstance(value, bool):
        return "" if value is None else value
    if name in ("choices", "stop"):
        return "".join(each.replace("\n", "\\n") + "\n" for each in value)
    return ",".join(map(str, value)) if isinstance(value, tuple) else cell_text(value)


def keywords_of(typed: Typed) -> dict[str, Any]:
    """Return the options that the controls set. An empty control leaves its option at the default."""
    return {name: _parse(name, text) for name, text in typed.items() if text != "" and text is not None}


def _parse(name: str, text: str | bool) -> Any:
    if isinstance(text, bool) or name in ("prefix", "suffix", "answer_start", "regex"):
        return text
    if name == "stop":
        return [line.replace("\\n", "\n") for line in text.splitlines() if line]
    if not text.strip():
        return OPTIONS[name].default
    if name == "choices":
        return [each.strip() for each in re.split("\n" if "\n" in text else ",", text) if each.strip()]
    # These two may name a file elsewhere, and a visitor must not make the server open one.
    if name == "keywords" and text != "builtin":
        raise InputError("[[keywords]] takes only the built-in list here. Use `vlm caption` for your own.")
    if name == "schema" and not text.strip().startswith(("{", "[")) and re.search(r"[/\\.~]", text):
        raise InputError("[[schema]] takes JSON, or fields such as: name, total float. Paste the schema itself.")
    kind: Any = OPTIONS[name].type
    if kind in (int, float):
        with suppress(ValueError):  # Anything else stays text, for the option's own check to refuse.
            return kind(text.replace(",", "."))
    return text.strip()


def as_control(option: str, value: str | None) -> str:
    """An option that the page has no control for was given when it was started."""
    if option in _LABELS:
        return f"“{_LABELS[option]}” {value or ''}".rstrip()
    return f"the server's {option.replace('_', ' ')}"


def explain(message: object) -> str:
    """Word an error or a note with the page's controls in place of flags, and without the server's folders."""
    if isinstance(message, Exception) and not isinstance(message, VlmError):
        logging.getLogger(__name__).error("A request from the page failed", exc_info=message)
        return f"Something went wrong ({type(message).__name__}). The terminal that runs vlm ui has the details."
    text = spell(_OTHERS_REMEDIES.sub("", template_of(message)), as_control)
    return re.sub(rf"{re.escape(str((vlm_home() / 'web').resolve()))}([/\\]\w+){{4}}[/\\]", "", text)
