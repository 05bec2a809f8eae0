"""The frame of a tab that runs a task over files: files and settings on one side, and the review on the other."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import gradio as gr

from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.ui.web.settings import Typed
from vlm_pipeline.ui.web.tabs.base import Tab, View, panel, status
from vlm_pipeline.ui.web.work.runs import ListedItem, RunWork

R = TypeVar("R", bound=RunWork)

DOUBTFUL_ROW = "background: var(--doubt-fill)"
FAILED_ROW = "background: var(--problem-fill)"
_CONFIRM_CLEAR = "() => confirm('Delete the files of this tab, with their results and your corrections?')"


class RunTab(Tab[R]):
    """`work.data["chosen"]` holds the place that is under review."""

    accepts: str  # The files that it takes, in words.
    invitation: str  # What the empty tab says.
    examples: tuple[str, ...]
    formats: ClassVar[dict[str, str]]  # The label of each download.
    unsaved: Sequence[Any] = ()  # The components that may hold a correction which has not been sent yet.

    @abstractmethod
    def build_review(self) -> None:
        """Make the components that show and correct results."""

    @abstractmethod
    def review(self, work: R, items: list[ListedItem], chosen: ListedItem, *rest: str) -> View:
        """Return what those components show. `rest` is what follows the label in the chosen place."""

    def places(self, items: list[ListedItem]) -> list[list[str]]:
        """Return what can be chosen, in the order shown. Each begins with its item's label."""
        return [[item.label] for item in items]

    def remark(self, items: list[ListedItem]) -> str:
        """Return what the status says beside the counts."""
        return ""

    def correct(self, work: R, *unsaved: Any) -> None:
        """Keep a correction."""

    def build(self) -> None:
        # The item and field that this browser shows, and the text that their editor began with.
        # They stand outside the columns, since showing a column would show them too.
        self.label, self.field, self.shown = (gr.Textbox(visible="hidden") for _ in range(3))
        with gr.Row():
            with gr.Column(scale=1, min_width=260):
                self.files = gr.File(label=self.accepts, file_count="multiple", height=110, elem_classes="drop")
                with gr.Row(elem_classes="actions"):
                    self.start = gr.Button(self.title, variant="primary", elem_classes="wide")
                    self.stop = gr.Button("Stop")
                self.build_settings()
            with gr.Column(scale=4, min_width=320):
                self.status = panel(elem_classes="headline")
                with gr.Column(elem_classes="invitation") as self.empty:
                    gr.Markdown(self.invitation)
                    example = gr.Button("Try an example", variant="primary")
                with gr.Column(visible=False) as self.results:
                    with gr.Row(elem_classes="actions"):
                        downloads = {kind: gr.Button(f"↓ {text}", size="md") for kind, text in self.formats.items()}
                        # A table tells of a click, but not of its arrow keys.
                        previous = gr.Button("Previous", size="md", elem_classes="apart")
                        following, remove = gr.Button("Next", size="md"), gr.Button("Remove this one", size="md")
                        self.put_back = gr.Button("Put back", size="md")
                        clear = gr.Button("Clear", size="md")
                    with gr.Column() as self.reviewed:
                        self.build_review()
        is_sure = gr.Checkbox(visible="hidden")
        self.on([self.files.upload], self._add, [self.files], [self.files], preprocess=False, trigger_mode="multiple")
        self.on([self.start.click], self.kind.start)
        self.on([self.stop.click], self.kind.stop)
        self.on([example.click], self._try_example)
        self.on([remove.click], self.kind.remove, [self.label])
        self.on([previous.click], partial(self._step, -1), is_quiet=True)
        self.on([following.click], partial(self._step, 1), is_quiet=True)
        self.on([self.put_back.click], self.kind.put_back)
        self.on([clear.click], lambda work, yes: work.clear() if yes else None, [is_sure], js=_CONFIRM_CLEAR)
        for kind, button in downloads.items():
            self.offer_file(button, partial(self._download, kind), self.unsaved)

    def view(self, work: R) -> View:
        is_busy, items = work.is_busy, work.listed()
        done, waiting = sum(item.is_done for item in items), sum(item.entry is None for item in items)
        failed, is_stopped = len(items) - done - waiting, waiting and work.data["run"] and not is_busy
        counts = f"{done:,} of {len(items):,} done" + f", {failed:,} failed" * bool(failed) + "."
        if is_busy:
            text = (work.job and work.job.loading) or f"Working. {counts}"
        elif waiting:
            text = f"{counts} “Continue” does the rest." if is_stopped else f"Press “{self.title}” to start."
        else:
            text = f"{counts} {self.remark(items)}" if items else ""
        share = 1 - waiting / len(items) if is_busy and items else None
        label, *rest = self._chosen(work, items)
        chosen, removed = next((item for item in items if item.label == label), None), len(work.data["removed"])
        return (self.review(work, items, chosen, *rest) if chosen else {}) | {
            self.reviewed: {"visible": bool(items)},
            self.status: status(text, self.problem(work), work.job.error if work.job else "", share=share),
            self.start: {"value": "Continue" if is_stopped else self.title, "interactive": not is_busy},
            self.stop: {"interactive": is_busy},
            self.empty: {"visible": not work.data["files"]},
            self.results: {"visible": bool(work.data["files"])},
            self.put_back: {"value": f"Put back {removed}", "visible": bool(removed)},
            self.label: {"value": label},
        }

    def _chosen(self, work: R, items: list[ListedItem]) -> list[str]:
        places = self.places(items) or [[""]]
        return next((place for place in places if place == work.data.get("chosen")), places[0])

    def _step(self, step: int, work: R) -> None:
        items = work.listed()
        places = self.places(items) or [[""]]
        work.data["chosen"] = places[(places.index(self._chosen(work, items)) + step) % len(places)]

    def _add(self, work: R, files: list[dict[str, str]] | None) -> View:
        """Gradio drops characters such as ! from a path, and a text file must be named as its picture is."""
        for file in files or ():
            work.add(file["path"], file.get("orig_name"))
        return {self.files: {"value": None}}

    def _try_example(self, work: R, typed: Typed) -> None:
        for name in self.examples:
            work.add(shutil.copyfile(SAMPLES / name, work.visitor.new_path(name)))
        work.start(typed)

    def _download(self, kind: str, work: R, *unsaved: Any) -> Path:
        self.correct(work, *unsaved)
        name, content = work.export(kind)
        if "download" in work.data:
            work.visitor.discard(work.data["download"])
        file = work.visitor.new_path(name)
        file.write_bytes(content)
        work.data["download"] = work.visitor.stored_name(file)
        return file


def table(headers: list[str], widths: list[str | int], **options: Any) -> gr.Dataframe:
    """Make a table in which a row is chosen. Corrections are typed beside it, where no new result can move them."""
    return gr.Dataframe(
        headers=headers, column_widths=widths, type="array", interactive=False, wrap=True, buttons=[], **options
    )


def styled(component: gr.Dataframe, rows: list[tuple[list[Any], str]]) -> dict[str, Any]:
    """Return a table's properties from its rows, each with its style."""
    styles = [[style] * len(cells) for cells, style in rows]
    data = [cells for cells, _ in rows]
    return {"value": {"headers": component.headers, "data": data, "metadata": {"styling": styles}}}


def page_picture(label: str) -> gr.Image:
    """Make a picture of a page that a tick enlarges in place."""
    with gr.Column(elem_classes="sheet", min_width=280):
        gr.Checkbox(label="Enlarge", container=False, interactive=True, elem_classes="enlarge")
        return gr.Image(label=label, show_label=False, interactive=False, buttons=["fullscreen"], alt_text=label)
