"""Each page beside its text, with the doubtful words marked on both."""

from typing import ClassVar

import gradio as gr

from vlm_pipeline.tasks.read.transcript import page_html, page_of
from vlm_pipeline.ui.web import pictures
from vlm_pipeline.ui.web.tabs.base import View, panel, status
from vlm_pipeline.ui.web.tabs.runs import RunTab, page_picture
from vlm_pipeline.ui.web.work.runs import ListedItem
from vlm_pipeline.ui.web.work.tasks import ReadWork


class ReadTab(RunTab[ReadWork]):
    title, kind = "Read", ReadWork
    accepts = "Scans, photos of pages and PDFs"
    invitation = "### Pages to text\nEach page stands beside its text, and doubtful words are marked on both."
    examples = ("invoice.pdf", "receipt.png")
    formats: ClassVar = {"markdown": "Markdown", "html": "HTML", "json": "JSON"}
    sections: ClassVar = {"": ("pages", "text_layer")}

    def build_review(self) -> None:
        self.pages = gr.Dropdown(label="Page", container=False, interactive=True, allow_custom_value=True)
        self.notes = panel()
        with gr.Row():
            self.picture = page_picture("The page")
            with gr.Column(min_width=280):
                self.text = panel(elem_id="page-text")
        self.on([self.pages.input], lambda work, label: work.data.update(chosen=[label]), [self.pages])

    def remark(self, items: list[ListedItem]) -> str:
        doubtful = sum(len(_doubtful_boxes(item)) for item in items)
        return f"Words to check: {doubtful:,}." if doubtful else ""

    def review(self, work: ReadWork, items: list[ListedItem], chosen: ListedItem, *rest: str) -> View:
        marks = [(box, pictures.DOUBTFUL) for box in _doubtful_boxes(chosen)]
        text = page_html(page_of(chosen.row)) if chosen.entry else "<p>This page has not been read yet.</p>"
        return {
            self.pages: {"choices": [(item.label + _state(item), item.label) for item in items], "value": chosen.label},
            self.picture: {"value": pictures.marked(chosen.file, chosen.row.get("page", 1), marks)},
            self.text: {"value": text.replace("@", "&#64;")},
            self.notes: status(" ".join(chosen.row.get("notes", ()))),
        }


def _doubtful_boxes(item: ListedItem) -> list[list[float]]:
    return [word["box"] for block in item.row.get("blocks", ()) for word in block["doubtful"]]


def _state(item: ListedItem) -> str:
    if not item.is_done:
        return " (failed)" if item.entry else " (waiting)"
    doubtful = len(_doubtful_boxes(item))
    return " (not read whole)" if item.row.get("problems") else f" ({doubtful} to check)" * bool(doubtful)
