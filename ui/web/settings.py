"""The settings panel. Its controls are made from the options' own declarations, and start as the flags say."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import gradio as gr
from gradio.components import Component

from vlm_pipeline.errors import InputError, as_flag, spell
from vlm_pipeline.options.fields import declared, from_keywords
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_FRAMES, ImageOptions

_GROUPS = (ImageOptions, GenerationOptions)
_FIELDS = declared(ImageOptions) | declared(GenerationOptions)
_TYPES = {name: each.type for name, each in _FIELDS.items()}
_LABELS = {name: name.replace("_", " ").capitalize() for name in (*_FIELDS, "pages")} | {
    "frames": "Video frames",
    "norm": "Normalisation",
    "schema": "JSON schema",
    "skip_special_token": "Skip special tokens",
}
_ANSWER_SHAPE = ("schema", "choices", "max_new_tokens", "stop")
_AS_TRAINED = "as trained"


@dataclass(frozen=True, kw_only=True)
class PageSettings:
    model: str
    image_options: ImageOptions = ImageOptions()
    generation: GenerationOptions = GenerationOptions()
    system: str | None = None
    pages: str | None = None
    frames: int = DEFAULT_FRAMES


class SettingsPanel:
    def __init__(self, initial: PageSettings, models: list[str]) -> None:
        self._initial = vars(initial.image_options) | vars(initial.generation)
        self._controls: dict[str, Component] = {}
        # A model that was given as a path is shown by its file name.
        choices = [(Path(name).name if Path(name).is_absolute() else name, name) for name in models]
        self.model = gr.Dropdown(choices, value=initial.model, label="Model", filterable=False)
        self._controls["model"] = self.model
        self._controls["detail"] = gr.Radio(
            list(get_args(_TYPES["detail"])),
            value=initial.image_options.detail,
            label="Detail",
            info="Low is fastest. High reads small print.",
        )
        with gr.Accordion("Documents and video", open=False):
            self._controls["pages"] = gr.Textbox(
                initial.pages, label="Pages", info="Of a PDF or TIFF, such as 1-3,5.", placeholder="all", max_lines=1
            )
            self._controls["frames"] = gr.Number(
                initial.frames, label=_LABELS["frames"], info="Taken at even steps.", precision=0
            )
        with gr.Accordion("Prompt and answer format", open=False):
            self._controls["system"] = gr.Textbox(initial.system, label="System prompt", lines=2)
            self._add(*_ANSWER_SHAPE)
        for title, group in (("Image preparation", ImageOptions), ("Sampling", GenerationOptions)):
            with gr.Accordion(title, open=False):
                self._add(*(each.name for each in fields(group) if each.name not in self._controls))

    @property
    def controls(self) -> set[Any]:
        return set(self._controls.values())

    def read(self, values: Mapping[Component, Any]) -> PageSettings:
        given = {name: values[control] for name, control in self._controls.items()}
        image_options, generation = from_keywords({name: _parse(name, given[name]) for name in _FIELDS}, *_GROUPS)
        return PageSettings(
            model=given["model"],
            image_options=image_options,
            generation=generation,
            system=_text(given["system"]),
            pages=_text(given["pages"]),
            frames=DEFAULT_FRAMES if given["frames"] is None else given["frames"],
        )

    def _add(self, *names: str) -> None:
        self._controls |= {name: _control(name, self._initial[name]) for name in names}


def as_control(option: str, value: str | None) -> str:
    """An option that the page has no control for was given to `vlm ui`."""
    return f"“{_LABELS[option]}” {value or ''}".rstrip() if option in _LABELS else as_flag(option, value)


def _control(name: str, value: Any) -> Component:
    kind, option = _TYPES[name], _FIELDS[name]
    shown: dict[str, Any] = {"label": _LABELS[name], "info": spell(option.metadata["help"], as_control)}
    if name == "schema":
        shown["info"] = "A JSON Schema, or fields such as: name, total float"
        return gr.Textbox("" if value is None else json.dumps(value, ensure_ascii=False), lines=2, **shown)
    if get_origin(kind) is Literal:
        return gr.Dropdown([_AS_TRAINED, *get_args(kind)], value=value or _AS_TRAINED, filterable=False, **shown)
    if kind is bool:
        return gr.Checkbox(value, **shown)
    if option.default == ():
        shown["info"] = shown["info"].removesuffix(" Repeatable.") + " Press Enter after each."
        return gr.Dropdown(list(value), value=list(value), multiselect=True, allow_custom_value=True, **shown)
    if option.default is None:  # a number box would round a long seed
        parts = () if value is None else value if isinstance(value, tuple) else (value,)
        return gr.Textbox(",".join(map(str, parts)), placeholder=option.metadata["metavar"], max_lines=1, **shown)
    return gr.Number(value, step=1 if kind is int else 0.05, **shown)


def _parse(name: str, value: Any) -> Any:
    value = _text(value) if isinstance(value, str) else value
    if value is None or (value == _AS_TRAINED and get_origin(_TYPES[name]) is Literal):
        return _FIELDS[name].default
    if name == "schema":
        # Fields never hold these characters, and any other text that does would be opened as a file.
        if not value.startswith(("{", "[")) and re.search(r"[/\\.]", value):
            raise InputError(
                "The schema box takes JSON, or fields such as: name, total float. Paste the schema itself."
            )
    elif _TYPES[name] is int and isinstance(value, str):
        with suppress(ValueError):  # the option's own check words the error
            return int(value)
    return value


def _text(value: str | None) -> str | None:
    return (value or "").strip() or None
