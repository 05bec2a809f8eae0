"""Captions in a table, each of which can be corrected beside its picture."""

from typing import Any, ClassVar

import gradio as gr

from vlm_pipeline.ui.web.tabs.base import View, panel, status, url_of
from vlm_pipeline.ui.web.tabs.runs import DOUBTFUL_ROW, FAILED_ROW, RunTab, styled, table
from vlm_pipeline.ui.web.wording import CUT_SHORT
from vlm_pipeline.ui.web.work.runs import ListedItem
from vlm_pipeline.ui.web.work.tasks import CaptionWork


class CaptionTab(RunTab[CaptionWork]):
    title, kind = "Caption", CaptionWork
    accepts = "Pictures, PDFs and videos"
    invitation = "### Captions for many files\nAdd pictures or videos, correct what the model wrote, and download it."
    examples = ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")
    formats: ClassVar = {"csv": "CSV", "jsonl": "JSONL", "zip": "Text files"}
    sections: ClassVar = {
        "": ("model", "style"),
        "Wording": ("prompt", "prefix", "suffix", "keywords", "system", "choices", "regex", "max_new_tokens"),
        "More settings": ("detail", "pages", "every", "review_below", "temperature", "seed"),
    }
    defaults: ClassVar = {"style": "short"}

    def build_review(self) -> None:
        with gr.Row():
            with gr.Column(scale=3, min_width=320):
                kinds = ["html", "str", "str"]
                self.table = table(
                    ["Picture", "File", "Caption"], ["22%", "26%", "52%"], datatype=kinds, max_height=620
                )
            with gr.Column(scale=2, min_width=260):
                self.picture = gr.Image(show_label=False, interactive=False, buttons=[], height=280)
                self.editor = gr.Textbox(label="Caption", lines=3, interactive=True, elem_id="caption-editor")
                self.notes = panel()
                self.revert = gr.Button("Undo my edit", size="md")
        self.unsaved = [self.label, self.shown, self.editor]
        self.on([self.table.select], self._choose, trigger_mode="always_last")
        self.on([self.editor.blur, self.editor.submit], self.correct, self.unsaved, trigger_mode="multiple")
        self.on([self.revert.click], CaptionWork.revert, [self.label])

    def review(self, work: CaptionWork, items: list[ListedItem], chosen: ListedItem, *rest: str) -> View:
        pictures = {label: work.visitor.folder / file for label, file in work.data.get("pictures", {}).copy().items()}
        rows = []
        for item in items:
            cover = f'<img src="{url_of(pictures[item.label])}" alt="">' if item.label in pictures else ""
            style = FAILED_ROW if "error" in item.row else DOUBTFUL_ROW if _warnings(item) else ""
            rows.append(([cover, item.label, item.row.get("error", item.row.get("caption", "Waiting"))], style))
        row = chosen.row
        facts = f"Confidence {row['confidence']:.2f}." if "confidence" in row else "Edited by you." * chosen.is_edited
        facts += f" Keywords: {', '.join(row['keywords'])}." if row.get("keywords") else ""
        return {
            self.table: styled(self.table, rows),
            self.picture: {"value": pictures.get(chosen.label)},
            self.editor: {"value": row.get("caption", ""), "label": chosen.label, "interactive": chosen.is_done},
            self.shown: {"value": row.get("caption", "")},
            self.notes: status(facts, *_warnings(chosen)),
            self.revert: {"visible": chosen.is_edited},
        }

    def correct(self, work: CaptionWork, *unsaved: Any) -> None:
        """Text that was not touched is not sent back over a newer caption. A browser changes its line breaks."""
        label, shown, text = unsaved
        if text.splitlines() != shown.splitlines():
            work.correct(label, text)

    def _choose(self, work: CaptionWork, event: Any) -> None:
        work.data["chosen"] = event.row_value[1:2]


def _warnings(item: ListedItem) -> list[str]:
    cut = CUT_SHORT.get(item.row.get("finish_reason", ""))
    review = "Its confidence is low." if item.row.get("review") else None
    return [*filter(None, (cut, review)), *item.row.get("notes", ())]
