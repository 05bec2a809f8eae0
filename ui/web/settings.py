"""The settings form. Its controls are made from the options' own declarations, and start as the flags say."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import declared, from_keywords
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_FRAMES, ImageOptions

_FIELDS = {
    name: each
    for name, each in (declared(ImageOptions) | declared(GenerationOptions)).items()
    if name not in ("logprobs", "draft")
}
LABELS = {
    name: name.replace("_", " ").capitalize() for name in (*_FIELDS, "model", "pages", "style", "prefix", "suffix")
}
LABELS |= {
    "frames": "Video frames",
    "norm": "Normalisation",
    "schema": "JSON schema",
    "skip_special_token": "Skip special tokens",
    "system": "System prompt",
    "prompt": "Your own prompt",
    "review_below": "Review below",
}
_HINTS = {
    "model": "",
    "detail": "Low is fastest. High reads small print.",
    "pages": "Of a PDF or TIFF, such as 1-3,5. Empty is all.",
    "frames": "Taken at even steps.",
    "system": "",
    "schema": "A JSON Schema, or fields such as: name, day date, total float",
    "choices": "Answer with one of these: between commas, or one on each line.",
    "stop": "Stop at any of these, one on each line. Write a line break as \\n.",
}
_ANSWER = (
    "system",
    "schema",
    "extraction",
    "date_order",
    "choices",
    "regex",
    "answer_start",
    "max_new_tokens",
    "stop",
    "enable_thinking",
)


@dataclass(frozen=True, kw_only=True)
class PageSettings:
    model: str
    image_options: ImageOptions = ImageOptions()
    generation: GenerationOptions = GenerationOptions()
    system: str | None = None
    pages: str | None = None
    frames: int = DEFAULT_FRAMES


@dataclass(frozen=True)
class Control:
    name: str
    label: str
    hint: str
    kind: Literal["line", "lines", "list", "switch"] = "line"
    choices: Mapping[str, str] = field(default_factory=dict)  # what is shown, by value


class SettingsForm:
    """Every control holds text."""

    def __init__(self, initial: PageSettings, models: list[str]) -> None:
        self._flags = vars(initial.image_options) | vars(initial.generation) | vars(initial)
        self._models = models
        sections = {
            "": ("model", "detail"),
            "Documents and video": ("pages", "frames"),
            "Prompt and answer format": _ANSWER,
        }
        placed = {name for names in sections.values() for name in names}
        for title, group in (("Image preparation", ImageOptions), ("Sampling", GenerationOptions)):
            sections[title] = tuple(name for name in declared(group) if name in _FIELDS.keys() - placed)
        self.sections = {title: list(map(self._control, names)) for title, names in sections.items()}
        self.initial = {name: _as_text(name, self._flags[name]) for names in sections.values() for name in names}

    def read(self, typed: Mapping[str, str]) -> PageSettings:
        given = {
            name: self._flags[name] if typed[name] == text else _parse(name, typed[name])
            for name, text in self.initial.items()
        }
        image_options, generation = from_keywords(
            {name: given.pop(name) for name in _FIELDS}, ImageOptions, GenerationOptions
        )
        return PageSettings(image_options=image_options, generation=generation, **given)

    def _control(self, name: str) -> Control:
        shown = name, LABELS[name], _HINTS[name] if name in _HINTS else _FIELDS[name].metadata["help"]
        kind = _FIELDS[name].type if name in _FIELDS else str
        if name == "model":  # one that was given as a path is shown by its file name
            return Control(
                *shown, "list", {each: Path(each).name if Path(each).is_absolute() else each for each in self._models}
            )
        if get_origin(kind) is Literal:
            unset = {"": "default"} if _FIELDS[name].default is None else {}
            return Control(*shown, "list", unset | {each: each for each in get_args(kind)})
        return Control(
            *shown, "switch" if kind is bool else "lines" if name in ("system", "schema", "choices", "stop") else "line"
        )


def number(text: str) -> int | float | str | None:
    """Anything else stays text, for the option's own check to refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text.replace(",", "."))
    return text.strip() or None


def _as_text(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "on" if value else ""
    if name in ("choices", "stop"):
        return "".join(each.replace("\n", "\\n") + "\n" for each in value)
    if name == "schema":
        return json.dumps(value, ensure_ascii=False)
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _parse(name: str, text: str) -> Any:
    if name not in _FIELDS:
        return (number(text) if text.strip() else DEFAULT_FRAMES) if name == "frames" else text.strip() or None
    if (kind := _FIELDS[name].type) is bool:
        return bool(text)
    if not text.strip():
        return _FIELDS[name].default
    if name == "stop":
        return [line.replace("\\n", "\n") for line in text.splitlines() if line]
    if name == "choices":
        return [
            each.strip() for each in (text.splitlines() if "\n" in text.strip() else text.split(",")) if each.strip()
        ]
    # Fields never hold these characters, and any other text that does would be opened as a file.
    if name == "schema" and not text.strip().startswith(("{", "[")) and re.search(r"[/\\.]", text):
        raise InputError("[[schema]] takes JSON, or fields such as: name, total float. Paste the schema itself.")
    return number(text) if kind in (int, float) else text.strip()
