"""Pages as text: read by the run of `vlm read`, and shown beside their pictures."""

from itertools import groupby
from pathlib import Path
from typing import ClassVar

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.model import READING_MODEL
from vlm_pipeline.runs.inputs.pages import file_items
from vlm_pipeline.tasks.base import Item
from vlm_pipeline.tasks.read.options import ReadOptions
from vlm_pipeline.tasks.read.task import Reading
from vlm_pipeline.tasks.read.transcript import SUFFIXES, Transcript, page_html, page_of
from vlm_pipeline.ui.web.tabs.captions import archive
from vlm_pipeline.ui.web.tabs.runs import Card, RunPlan, RunTab
from vlm_pipeline.ui.web.uploads import Upload, pages_of


class ReadingTab(RunTab):
    name, title, command = "reading", "Read pages", "vlm read"
    values: ClassVar = {"text_source": "layer"}
    cover_pixels = 1400

    def make_plan(self) -> RunPlan:
        task = Reading(ReadOptions(text_layer=self.typed["text_source"] == "layer"))
        return RunPlan(READING_MODEL, task, self.typed["pages"].strip() or None)

    def items_of(self, plan: RunPlan, upload: Upload) -> list[Item]:
        return file_items(upload.path, pages_of(upload.path, plan.pages))

    def html_of(self, card: Card) -> str:
        return page_html(page_of(card.row))

    def download(self, kind: str) -> tuple[str, bytes]:
        """One document's file, or an archive of several."""
        if kind not in SUFFIXES or not any("blocks" in card.row for card in self.cards):
            raise InputError("There is nothing to download.")
        files = []
        for upload, cards in groupby(self.cards, lambda card: card.upload):
            rows = [card.row or {"page": card.page or 1, "error": "It has not been read yet."} for card in cards]
            files.append((Path(upload.name).stem + SUFFIXES[kind], getattr(Transcript.of(upload.name, rows), kind)))
        return (files[0][0], files[0][1].encode(errors="replace")) if len(files) == 1 else ("pages.zip", archive(files))
