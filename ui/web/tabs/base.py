"""What all tabs share. An event changes the visitor's work, and the page then shows that work again."""

import html
import inspect
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args, get_origin
from urllib.parse import quote

import gradio as gr
from gradio.components import Component

from vlm_pipeline.ui.web.guard import UploadGuard
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.settings import LABELS, OPTIONS, as_typed
from vlm_pipeline.ui.web.visitors import Visitor, Work
from vlm_pipeline.ui.web.wording import explain

W = TypeVar("W", bound=Work)
View = dict[Any, dict[str, Any]]  # The properties of components.

# Without the queue an event's result goes only to the request that has the visitor's cookie.
EVENT: dict[str, Any] = {"queue": False, "api_visibility": "private", "show_progress": "hidden"}

_HINTS = {
    **dict.fromkeys(("model", "style", "text_layer", "system"), ""),
    "detail": "Low is fastest. High reads small print.",
    "schema": "receipt, invoice, a JSON Schema, or such as: name, total float",
    "keywords": "Add those of vlm's own list that fit each picture.",
    "choices": "Answer with one of these: between commas, or one on each line.",
    "stop": "Stop at any of these, one on each line. Write a line break as \\n.",
}
_OPEN = "(url) => { if (url) Object.assign(document.createElement('a'), {href: url, %s}).click() }"


@dataclass
class Site:
    """What the tabs of one page have in common."""

    host: ModelHost
    guard: UploadGuard
    flags: dict[str, Any]  # The options that were given when the page was started.
    is_local: bool  # It is served on loopback.
    changed: Any = None  # A hidden component whose value changes with every action.

    def visitor(self, request: gr.Request) -> Visitor:
        visitor = self.guard.visitor(dict(request.cookies))
        if visitor is None:
            raise gr.Error("This page keeps your work by a cookie. Allow it, and reload.", print_exception=False)
        return visitor


class Tab(ABC, Generic[W]):
    """Makes its components when it is made."""

    title: str
    kind: type[W]
    busy_seconds = 1.0  # Between two looks at running work. Each takes a little from the model.
    # The options that apply, by the heading that they are folded under, and any defaults of the tab's own.
    sections: ClassVar[dict[str, Sequence[str]]] = {}
    defaults: ClassVar[dict[str, str]] = {}

    def __init__(self, site: Site) -> None:
        self.site = site
        self.controls: dict[str, Any] = {}  # The settings, by the name of their option.
        self.is_restored = gr.Checkbox(visible="hidden")  # Until then, what the controls hold must not be kept.
        self.build()
        changes = [control.change for control in self.controls.values()]
        if changes:
            self.on(changes, self._keep_settings, [self.is_restored], is_quiet=True, trigger_mode="always_last")

    @property
    def components(self) -> list[Any]:
        """What `build` has kept as attributes, which `view` and `restored` may change."""
        return [each for each in vars(self).values() if isinstance(each, Component | gr.Row | gr.Column)]

    @abstractmethod
    def build(self) -> None:
        """Make the components and their events."""

    @abstractmethod
    def view(self, work: W) -> View:
        """Return what shows the work."""

    def restored(self, work: W) -> View:
        """Return what the visitor had typed. It is set only when the page loads, so it never meets their typing."""
        kept = work.data.get("settings", {})
        offered = {name: text for name, text in kept.items() if name != "model" or text in self.site.host.names}
        typed = {self.controls[name]: {"value": text} for name, text in offered.items() if name in self.controls}
        return typed | {self.is_restored: {"value": True}}

    def problem(self, work: W) -> str:
        return work.problem or "A file did not arrive. Add it again." * work.visitor.lost_upload

    def on(
        self,
        triggers: Sequence[Any],
        action: Callable[..., View | None],
        inputs: Sequence[Any] = (),
        outputs: Sequence[Any] = (),
        *,
        is_quiet: bool = False,
        **options: Any,
    ) -> Any:
        """Call `action(work, *inputs)`. Its error is shown in the tab until the next action that is not quiet.

        It may also take `event`, `request`, and `typed`, which is the settings as this browser shows them.
        """
        wanted = inspect.signature(action).parameters
        names = list(self.controls) if "typed" in wanted else []

        def handle(request: gr.Request, event: gr.EventData, *values: Any) -> dict[Any, Any]:
            work = self.site.visitor(request).work(self.kind)
            typed = self._inherited() | dict(zip(names, values[len(inputs) :], strict=True))
            known = {"typed": typed, "event": event, "request": request}
            extra = {name: value for name, value in known.items() if name in wanted}
            updates: View = {}
            work.problem = work.problem if is_quiet else ""
            try:
                updates = action(work, *values[: len(inputs)], **extra) or {}
                work.visitor.save()
            except Exception as error:
                work.problem = explain(error)
            return as_updates(updates) | {self.site.changed: secrets.token_hex(4)}

        given = [*inputs, *(self.controls[each] for each in names)]
        handle.__name__ = (
            f"{self.kind.name}_{getattr(action, '__name__', '').lstrip('_')}"  # Gradio names the event so.
        )
        return gr.on(triggers, handle, given, [*outputs, self.site.changed], **EVENT, **options)

    def offer_file(
        self, button: gr.Button, make: Callable[..., Path], inputs: Sequence[Any], opens: bool = False
    ) -> None:
        """Make a file when the button is pressed, so that it is never older than what is on the screen."""
        address = gr.Textbox(visible="hidden")

        def action(work: W, *values: Any) -> View:
            return {address: {"value": f"{url_of(make(work, *values))}?{secrets.token_hex(4)}"}}

        self.on([button.click], action, inputs, [address])
        address.change(None, address, js=_OPEN % ("target: '_blank'" if opens else "download: ''"), **EVENT)

    def build_settings(self) -> None:
        """Make a control for each option. It starts at the page's flag, or else at its default."""
        initial = self.defaults | {"model": self.site.host.default} | self.site.flags
        for heading, names in self.sections.items():
            with gr.Accordion(heading, open=False) if heading else nullcontext():
                for name in (name for name in names if name not in self.controls):
                    self.controls[name] = self._control(name, as_typed(name, initial.get(name, OPTIONS[name].default)))

    def _control(self, name: str, value: str | bool) -> Any:
        option = OPTIONS[name]
        hint = _HINTS.get(name, option.metadata["help"].replace("[[", "").replace("]]", ""))
        shown: dict[str, Any] = {"value": value, "label": LABELS[name], "info": hint or None, "interactive": True}
        if name == "model":  # One that was given as a path is shown by its file name.
            choices = [(Path(each).name if Path(each).is_absolute() else each, each) for each in self.site.host.names]
        elif name == "keywords":
            choices = [("none", ""), ("built-in list", "builtin")]
        elif get_origin(option.type) is Literal:
            choices = [("default", "")] * (value == "") + [(each, each) for each in get_args(option.type)]
        elif option.type is bool:
            return gr.Checkbox(**shown)
        else:
            return gr.Textbox(lines=2 if name in ("system", "choices", "stop") else 1, max_lines=8, **shown)
        return gr.Dropdown(choices, filterable=False, **shown)

    def _inherited(self) -> dict[str, str | bool]:
        """Return the page's flags that the tab has no control for. A schema is for the tabs that have one."""
        hidden = self.site.flags.keys() - {*self.controls, "schema", "extraction", "date_order"}
        return {name: as_typed(name, self.site.flags[name]) for name in hidden}

    def _keep_settings(self, work: W, is_restored: bool, typed: dict[str, Any]) -> None:
        """Only what was changed is kept, so that the rest follows the flags of a later start."""
        if is_restored:
            changed = (name for name, control in self.controls.items() if typed[name] != control.value)
            work.data["settings"] = {name: typed[name] for name in changed}


def as_updates(view: View) -> dict[Any, Any]:
    return {component: gr.update(**properties) for component, properties in view.items()}


def escaped(text: object) -> str:
    """Return text as HTML. Gradio gives "@children" a meaning there."""
    return html.escape(str(text)).replace("@", "&#64;")


def url_of(file: Path) -> str:
    return f"gradio_api/file={quote(file.as_posix())}"


def status(text: str = "", *problems: str, share: float | None = None) -> dict[str, Any]:
    """Return the properties of a line that says how the work stands."""
    bar = "" if share is None else f'<progress value="{share:.3f}" aria-label="Progress"></progress>'
    alerts = "".join(f'<p class="problem" role="alert">{escaped(each)}</p>' for each in problems if each)
    return {"value": f'<p class="status" role="status">{escaped(text)}</p>' * bool(text) + bar + alerts}


def panel(**options: Any) -> gr.HTML:
    """Make a place for HTML that has been escaped."""
    return gr.HTML("", padding=False, **options)
