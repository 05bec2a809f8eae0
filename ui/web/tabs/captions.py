"""Captions: made by the run of `vlm caption`, edited, then downloaded."""

import io
import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import ClassVar
from zipfile import ZIP_DEFLATED, ZipFile

from vlm_pipeline.runs.export.sidecars import sidecar_of
from vlm_pipeline.runs.inputs.pages import file_items
from vlm_pipeline.runs.rows import encode_row
from vlm_pipeline.tasks.base import ASSESSMENTS, Item, Row
from vlm_pipeline.tasks.caption.options import CaptionOptions
from vlm_pipeline.tasks.caption.task import Captioning
from vlm_pipeline.ui.web.settings import number
from vlm_pipeline.ui.web.tabs.runs import Card, RunPlan, RunTab
from vlm_pipeline.ui.web.uploads import Upload, pages_of


class CaptionTab(RunTab):
    name, title, command = "captions", "Caption many", "vlm caption"
    values: ClassVar = {"style": "short", "prompt": "", "prefix": "", "suffix": "", "review_below": ""}

    def make_plan(self) -> RunPlan:
        settings, typed = self.settings(), self.typed
        asked = {"prompt": typed["prompt"].strip()} if typed["prompt"].strip() else {"style": typed["style"]}
        others = {"prefix": typed["prefix"], "suffix": typed["suffix"], "review_below": number(typed["review_below"])}
        options = CaptionOptions.of(asked | others | {"system": settings.system})
        return RunPlan(settings.model, Captioning(options, settings.image_options, settings.generation), settings.pages)

    def items_of(self, plan: RunPlan, upload: Upload) -> list[Item]:
        return file_items(upload.path, pages_of(upload.path, plan.pages))

    def on_edit(self, key: str, text: str) -> None:
        for card in self.cards:
            if card.key == key and "caption" in card.row:
                # A browser gives back every line break as "\n".
                card.edit = None if text.splitlines() == card.row["caption"].splitlines() else text

    def on_revert(self, key: str) -> None:
        for card in self.cards:
            card.edit = None if card.key == key else card.edit

    def row_of(self, card: Card) -> Row:
        """With its edit, to which the model's confidence does not apply."""
        if card.edit is None:
            return card.row
        row = {name: value for name, value in card.row.items() if name not in (*ASSESSMENTS, "fields")}
        row |= {"caption": card.edit, "edited": True}
        if "fields" in card.row:
            with suppress(ValueError, RecursionError):
                return row | {"fields": json.loads(card.edit)}
            row["error"] = "This edit is not valid JSON, so its row has no fields. Correct it, or press “Undo edit”."
        return row

    def download(self, kind: str) -> tuple[str, bytes]:
        rows = [self.row_of(card) for card in self.cards if card.row]
        if kind == "jsonl":
            return "captions.jsonl", b"".join(map(encode_row, rows))
        return "captions.zip", archive((sidecar_of(row).name, row["caption"]) for row in rows if "caption" in row)


def archive(files: Iterable[tuple[str, str]]) -> bytes:
    uses: Counter[str] = Counter()
    with ZipFile(data := io.BytesIO(), "w", ZIP_DEFLATED) as zipped:
        for name, text in files:
            uses[name.lower()] += 1
            # a.jpg and a.png would share a.txt, so the later ones go in numbered folders.
            zipped.writestr(
                f"{count}/{name}" if (count := uses[name.lower()]) > 1 else name, text.encode(errors="replace")
            )
    return data.getvalue()
