"""What all tabs share. An event changes the visitor's work, and the page then shows that work again."""

import html
import inspect
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr
from gradio.components import Component

from vlm_pipeline.ui.web.pictures import url_of
from vlm_pipeline.ui.web.settings import OPTIONS, Site, Typed, as_typed, control, explain
from vlm_pipeline.ui.web.visitors import Visitor, Work

View = dict[Any, Any]  # A value or an update for each component.

# Without the queue an event's result goes only to the request that has the visitor's cookie.
EVENT: dict[str, Any] = {"queue": False, "api_visibility": "private", "show_progress": "hidden"}
# Such an action leaves the tab's error on show, and of several in a row only the last matters.
QUIET: dict[str, Any] = {"is_quiet": True, "trigger_mode": "always_last"}
_FOLLOW = "(url) => { if (url) Object.assign(document.createElement('a'), {href: url, %s}).click() }"


@contextmanager
def visiting(request: gr.Request) -> Iterator[Visitor]:
    """Give an event its visitor. One visitor's events take turns."""
    visitor: Visitor | None = request.state.visitor
    if visitor is None:
        raise gr.Error("This page keeps your work by a cookie. Allow it, and reload.", None, print_exception=False)
    with visitor.lock:
        yield visitor


class Tab(ABC):
    """One tab's components and actions, which all visitors share. Each action is given the visitor's `Work`."""

    title: str
    busy_seconds = 1.0  # Between two looks at running work. Each takes a little from the model.
    # The options that apply, by the heading that they are folded under, and any defaults of the tab's own.
    sections: ClassVar[dict[str, Sequence[str]]] = {}
    defaults: ClassVar[dict[str, str]] = {}

    def __init__(self, site: Site, changed: gr.Textbox) -> None:
        """`changed` is empty until the page has been restored, and then gets a new value with every action."""
        self.site, self.changed = site, changed
        self.controls: dict[str, Any] = {}  # The settings, by the name of their option.
        self.build()
        if self.controls:
            self.on([each.change for each in self.controls.values()], self.keep_settings, [changed], **QUIET)

    @property
    def components(self) -> list[Any]:
        """What `view` and `restore` may change."""
        own = (each for each in vars(self).values() if isinstance(each, Component | gr.Row | gr.Column))
        return [each for each in own if each is not self.changed]

    @abstractmethod
    def build(self) -> None:
        """Make the components and their events."""

    @abstractmethod
    def view(self, work: Work) -> View:
        """Return what shows the work."""

    def restore(self, work: Work) -> View:
        """Return what the visitor had typed. It is set only when the page loads, so it never meets their typing."""
        kept = work.data["settings"]
        offered = {name: text for name, text in kept.items() if name != "model" or text in self.site.models}
        return {self.controls[name]: text for name, text in offered.items() if name in self.controls}

    def keep_settings(self, work: Work, is_restored: str, typed: Typed) -> None:
        """Only what was changed is kept, so that the rest follows the flags of a later start."""
        if is_restored:
            work.data["settings"] = {name: typed[name] for name in self.controls if typed[name] != self.initial(name)}

    def initial(self, name: str) -> str | bool:
        given = {"model": self.site.startup.model} | self.defaults | self.site.flags
        return as_typed(name, given.get(name, OPTIONS[name].default))

    def build_settings(self) -> None:
        for heading, names in self.sections.items():
            with gr.Accordion(heading, open=False) if heading else nullcontext():
                for name in (name for name in names if name not in self.controls):
                    self.controls[name] = control(name, self.initial(name), self.site.models)

    def on(
        self,
        triggers: Sequence[Any],
        action: Callable[..., View | None],
        inputs: Sequence[Any] = (),
        outputs: Sequence[Any] = (),
        is_quiet: bool = False,
        **options: Any,
    ) -> None:
        """Call `action(work, *inputs)`. Its error is shown in the tab until the next action that is not quiet.

        It may also take `event`, `request`, and `typed`, which is the settings as this browser shows them.
        """
        wanted = inspect.signature(action).parameters
        controls = self.controls if "typed" in wanted else {}
        # The page's flags hold even without a control. A schema is only for the tabs that have one.
        flags = {name: self.initial(name) for name in self.site.flags.keys() - {"schema", "extraction", "date_order"}}

        def handle(request: gr.Request, event: gr.EventData, *values: Any) -> View:
            typed = flags | dict(zip(controls, values[len(inputs) :], strict=True))
            known = {"typed": typed, "event": event, "request": request}
            extra = {name: value for name, value in known.items() if name in wanted}
            updates = {self.changed: secrets.token_hex(4)}
            with visiting(request) as visitor:
                work = visitor.work(self.title)
                work.problem = work.problem if is_quiet else ""
                try:
                    updates |= action(work, *values[: len(inputs)], **extra) or {}
                    visitor.save()
                except Exception as error:
                    work.problem = explain(error)
            return updates

        gr.on(triggers, handle, [*inputs, *controls.values()], [*outputs, self.changed], **EVENT, **options)

    def offer_file(self, button: gr.Button, make: Callable[..., Path], inputs: Sequence[Any], link: str) -> None:
        """Make a file when the button is pressed, so that it is never older than what is on the screen."""
        address = gr.Textbox(visible="hidden")
        self.on([button.click], lambda work, *values: {address: url_of(make(work, *values))}, inputs, [address])
        address.change(None, address, js=_FOLLOW % link, **EVENT)


def lines(kind: str, *texts: object) -> str:
    """Return a paragraph of this class for each text that is not empty. Gradio gives "@children" a meaning in HTML."""
    role = ' role="alert"' if kind == "problem" else ""
    escaped = (html.escape(str(text)).replace("@", "&#64;") for text in texts if text)
    return "".join(f'<p class="{kind}" dir="auto"{role}>{text}</p>' for text in escaped)


def status(work: Work, text: str = "") -> str:
    """Return HTML that says how the work stands."""
    uploads = dict.fromkeys(work.uploads.copy().values())
    return f'<div role="status">{lines("headline", text)}</div>{lines("problem", work.problem, *uploads)}'


def panel(value: str = "", **options: Any) -> gr.HTML:
    """Make a place for HTML that has been escaped."""
    return gr.HTML(value, elem_classes="own", **options)


def invitation(text: str) -> tuple[gr.Column, gr.Button]:
    """Make what an empty tab shows, and the button that runs its example."""
    with gr.Column(visible=False, elem_classes="invitation") as column:
        gr.Markdown(text)
        return column, gr.Button("Try an example", variant="primary")
