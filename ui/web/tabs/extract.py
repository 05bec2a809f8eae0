"""Fields in a table with the doubtful ones first, beside the place where the chosen one is printed."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr
from jsonschema import Draft202012Validator as Validator
from referencing import Registry

from vlm_pipeline.errors import InputError
from vlm_pipeline.runs.rows import cell_text
from vlm_pipeline.tasks.base import Item
from vlm_pipeline.tasks.extract.options import ExtractOptions
from vlm_pipeline.tasks.extract.task import Extracting
from vlm_pipeline.ui.web.pictures import sheet
from vlm_pipeline.ui.web.settings import keywords_of
from vlm_pipeline.ui.web.tabs.base import View, panel
from vlm_pipeline.ui.web.tabs.runs import (
    Listed,
    Place,
    RunTab,
    as_table,
)
from vlm_pipeline.ui.web.visitors import Work


class ExtractTab(RunTab):
    """A work's `data` also has the values that the visitor has typed or `confirmed`, by file and field."""

    title, task = "Extract", Extracting
    accepts = "Receipts, invoices and forms"
    welcome = "### Documents to a workbook\nEach value is shown where it is printed, and the doubtful ones come first."
    examples = ("receipt.png", "invoice.pdf")
    formats: ClassVar = {"xlsx": "Workbook", "csv": "CSV", "jsonl": "JSONL"}
    columns: ClassVar = {"File": "23%", "Field": "19%", "Value": "40%", "State": "18%"}
    defaults: ClassVar = {"schema": "receipt"}
    sections: ClassVar = {"": ("model", "schema"), "More settings": ("date_order", "pages", "detail")}

    def items_of(self, file: Path, keywords: dict[str, Any]) -> list[Item]:
        return [Item({}, images=(str(file),))]

    def build_details(self) -> None:
        self.close_up = panel(elem_id="close-up")
        super().build_details()

    def places(self, items: list[Listed]) -> list[Place]:
        places = [(item, field) for item in items for field in item.row.get("fields") or [""]]
        return sorted(places, key=lambda place: (not self.doubt(*place), "error" not in place[0].row))

    def doubt(self, item: Listed, field: str) -> str:
        return str(item.row.get("doubts", {}).get(field, ""))

    def cells(self, work: Work, item: Listed, field: str) -> list[str]:
        if not field:
            return ["", item.state, ""]
        state = "Check" if self.doubt(item, field) else "✓ By you" * _is_confirmed(work, item, field)
        return [field, _brief(item.row["fields"][field]), state]

    def review(self, item: Listed, field: str) -> View:
        value, source = item.row.get("fields", {}).get(field), item.row.get("sources", {}).get(field, {})
        text = "" if value is None else cell_text(value)
        if isinstance(value, list):
            text = text.replace('}, {"', '},\n{"')  # An item on each line.
        page, doubt = source.get("page", 1), self.doubt(item, field)
        boxes = [part["box"] for part in source.get("parts", [source]) if part.get("page") == page]
        picture = sheet(item.file, source, boxes, bool(doubt))
        where = f"Printed on page {page}." if source else "It has no place in the print."
        label = f"{field} of {item.label}. {doubt or where}" if field else item.label
        return {
            self.picture: picture,
            self.close_up: picture if boxes else '<div class="frame"></div>',  # The table stays under the pointer.
            self.editor: gr.update(value=text, label=label, interactive=bool(field)),
            self.shown: text,
        }

    def listed(self, work: Work) -> list[Listed]:
        items = super().listed(work)
        for item in (item for item in items if item.is_done):
            doubts = {name: why for name, why in item.row["doubts"].items() if not _is_confirmed(work, item, name)}
            item.row.update(doubts=doubts, doubtful=list(doubts))
        return items

    def edit(self, work: Work, item: Listed, field: str, text: str) -> None:
        if field in item.row["fields"]:
            value = typed_value(ExtractOptions.of(keywords_of(work.data["run"]["typed"])).schema, field, text.strip())
            work.store.edit(item.entry, {f"fields.{field}": value})
            work.data["confirmed"].setdefault(item.label, {})[field] = value

    def export(self, items: list[Listed], kind: str) -> tuple[str, bytes]:
        return f"fields.{kind}", as_table(items, kind)


def typed_value(schema: dict[str, Any], field: str, text: str) -> Any:
    """Return the text, or else the JSON value that it spells, if the field's schema accepts that."""
    # Without an empty registry, a visitor's $ref would be downloaded.
    whole = Validator(schema, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)
    is_valid = whole.evolve(schema=schema.get("properties", {}).get(field, {})).is_valid
    if not text or is_valid(text):
        return text or None
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_constant=str)
        if value is None or is_valid(value):
            return value
    remedy = "Write a number as 1234.50, a date as 2024-03-14, and a list as JSON."
    raise InputError(f"“{field}” cannot be {text[:80]!r}. {remedy}")


def _is_confirmed(work: Work, item: Listed, field: str) -> bool:
    """A later run may have given the field another value."""
    return (field, item.row["fields"].get(field)) in work.data["confirmed"].get(item.label, {}).items()


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_brief, value))
    if isinstance(value, dict):
        return " ".join(_brief(each) for each in value.values() if each is not None)
    return "–" if value is None else cell_text(value)
