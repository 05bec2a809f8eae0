"""Each page beside its text, with the doubtful words marked on both."""

from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

from vlm_pipeline.options.model import READING_MODEL
from vlm_pipeline.tasks.read.task import Reading
from vlm_pipeline.tasks.read.transcript import SUFFIXES, Transcript, page_html, page_of
from vlm_pipeline.ui.web.pictures import sheet
from vlm_pipeline.ui.web.tabs.base import View, lines, panel
from vlm_pipeline.ui.web.tabs.runs import Listed, RunTab, as_zip
from vlm_pipeline.ui.web.visitors import Work


class ReadTab(RunTab):
    title, task = "Read", Reading
    accepts = "Scans, photos of pages and PDFs"
    welcome = "### Pages to text\nEach page stands beside its text, and doubtful words are marked on both."
    examples = ("invoice.pdf", "receipt.png")
    formats: ClassVar = {"markdown": "Markdown", "html": "HTML", "json": "JSON"}
    sections: ClassVar = {"": ("pages", "text_layer")}
    columns: ClassVar = {"Page": "60%", "State": "40%"}
    defaults: ClassVar = {"model": READING_MODEL}

    def build_details(self) -> None:
        self.text = panel(elem_id="page-text")

    def doubt(self, item: Listed, field: str) -> str:
        count = len(_doubtful_boxes(item))
        return "Not read whole" if item.row.get("problems") else f"Doubtful words: {count:,}" * bool(count)

    def cells(self, work: Work, item: Listed, field: str) -> list[str]:
        return [item.state or self.doubt(item, field) or "Read"]

    def review(self, item: Listed, field: str) -> View:
        text = page_html(page_of(item.row)).replace("@", "&#64;") if item.is_done else lines("note", item.state)
        picture = sheet(item.file, item.row, _doubtful_boxes(item), is_doubtful=True)
        return {self.picture: picture, self.text: lines("note", item.label) + text}

    def export(self, items: list[Listed], kind: Any) -> tuple[str, bytes]:
        """A document that is not finished says which pages it lacks."""
        rows = (item.row if item.entry else item.row | {"error": "It has not been read yet."} for item in items)
        texts = [
            (Path(name).stem + SUFFIXES[kind], getattr(Transcript.of(name, pages), kind).encode(errors="replace"))
            for name, pages in groupby(rows, lambda row: row["path"])
        ]
        return texts[0] if len(texts) == 1 else ("text.zip", as_zip(texts))


def _doubtful_boxes(item: Listed) -> list[list[float]]:
    return [word["box"] for block in item.row.get("blocks", ()) for word in block["doubtful"]]
