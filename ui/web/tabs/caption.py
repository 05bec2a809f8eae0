"""Captions in a table, each of which can be corrected beside its picture."""

from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import ClassVar

import gradio as gr

from vlm_pipeline.errors import VlmError
from vlm_pipeline.runs.export.sidecars import sidecar_of
from vlm_pipeline.runs.export.subtitles import subrip
from vlm_pipeline.tasks.base import ASSESSMENTS, Row
from vlm_pipeline.tasks.caption.task import Captioning
from vlm_pipeline.ui.web import pictures
from vlm_pipeline.ui.web.settings import CUT_SHORT
from vlm_pipeline.ui.web.tabs.base import View
from vlm_pipeline.ui.web.tabs.runs import Listed, RunTab, as_table, as_zip
from vlm_pipeline.ui.web.visitors import Work


class CaptionTab(RunTab):
    title, task = "Caption", Captioning
    accepts = "Pictures, PDFs and videos"
    welcome = "### Captions for many files\nAdd pictures or videos, correct what the model wrote, and download it."
    examples = ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")
    formats: ClassVar = {"csv": "CSV", "jsonl": "JSONL", "zip": "Text files"}
    columns: ClassVar = {"File": "26%", "Picture": "22%", "Caption": "52%"}
    sections: ClassVar = {
        "": ("model", "style"),
        "Wording": ("prompt", "prefix", "suffix", "keywords", "system", "choices", "regex", "max_new_tokens"),
        "More settings": ("detail", "pages", "every", "review_below", "temperature", "seed"),
    }

    def on_result(self, file: Path, row: Row) -> None:
        with suppress(VlmError):
            pictures.save(pictures.picture_of(file, row), pictures.thumbnail_path(file, row))

    def doubt(self, item: Listed, field: str) -> str:
        review = "Its confidence is low." if item.row.get("review") else ""
        return CUT_SHORT.get(item.row.get("finish_reason", ""), review)

    def cells(self, work: Work, item: Listed, field: str) -> list[str]:
        path = pictures.thumbnail_path(item.file, item.row)
        picture = f'<img src="{pictures.url_of(path)}" alt="">' if path.exists() else ""
        return [picture, item.state or item.row["caption"]]

    def review(self, item: Listed, field: str) -> View:
        row, caption = item.row, item.row.get("caption", "")
        facts = f"Confidence {row['confidence']:.2f}. " if "confidence" in row else ""
        facts += "Edited by you. Empty it to get the model's back. " * item.is_edited
        facts += f"Keywords: {', '.join(row['keywords'])}. " if row.get("keywords") else ""
        label = f"{item.label}. {facts}{self.doubt(item, field)}"
        return {
            self.picture: pictures.sheet(item.file, row, [], is_doubtful=False),
            self.editor: gr.update(value=caption, label=label, interactive=item.is_done),
            self.shown: caption,
        }

    def listed(self, work: Work) -> list[Listed]:
        """What the model made of its own caption does not apply to an edited one."""
        items = super().listed(work)
        for item in (item for item in items if item.is_edited):
            item.row["edited"] = True
            for name in (*ASSESSMENTS, "finish_reason"):
                item.row.pop(name, None)
        return items

    def edit(self, work: Work, item: Listed, field: str, text: str) -> None:
        if text.strip():
            work.store.edit(item.entry, {"caption": text})
        else:
            work.store.revert(item.entry)

    def export(self, items: list[Listed], kind: str) -> tuple[str, bytes]:
        if kind != "zip":
            return f"captions.{kind}", as_table(items, kind)
        groups = groupby((item.row for item in items if item.is_done), lambda row: (row["path"], sidecar_of(row).name))
        texts = ((name, subrip(rows) if name.endswith(".srt") else next(rows)["caption"]) for (_, name), rows in groups)
        return "captions.zip", as_zip((name, text.encode(errors="replace")) for name, text in texts)
