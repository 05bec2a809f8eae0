"""Fields in a table with the doubtful ones first, beside the place where the chosen one is printed."""

from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import gradio as gr

from vlm_pipeline.errors import VlmError
from vlm_pipeline.runs.rows import cell_text
from vlm_pipeline.ui.web import pictures
from vlm_pipeline.ui.web.tabs.base import View, panel, status
from vlm_pipeline.ui.web.tabs.runs import DOUBTFUL_ROW, FAILED_ROW, RunTab, page_picture, styled, table
from vlm_pipeline.ui.web.work.runs import ListedItem
from vlm_pipeline.ui.web.work.tasks import ExtractWork


class _Cell(NamedTuple):
    item: ListedItem
    field: str  # It is empty for a file that has no result.

    @property
    def doubt(self) -> str:
        return str(self.item.row.get("doubts", {}).get(self.field, ""))

    @property
    def value(self) -> Any:
        return self.item.row["fields"][self.field] if self.field else None


class ExtractTab(RunTab[ExtractWork]):
    title, kind = "Extract", ExtractWork
    accepts = "Receipts, invoices and forms"
    invitation = (
        "### Documents to a workbook\nEach value is shown where it is printed, and the doubtful ones come first."
    )
    examples = ("receipt.png", "invoice.pdf")
    defaults: ClassVar = {"schema": "receipt"}
    formats: ClassVar = {"xlsx": "Workbook", "csv": "CSV", "jsonl": "JSONL"}
    sections: ClassVar = {"": ("model", "schema"), "More settings": ("date_order", "pages", "detail")}

    def build_review(self) -> None:
        with gr.Row():
            with gr.Column(scale=5, min_width=320):
                # It keeps its height when it is empty, so that the table does not move under the pointer.
                self.close_up = gr.Image(show_label=False, interactive=False, buttons=[], height=120)
                self.editor = gr.Textbox(
                    label="Value", max_lines=4, interactive=True, submit_btn="Keep", elem_id="field-editor"
                )
                self.table = table(["File", "Field", "Value", "State"], ["23%", "19%", "40%", "18%"], max_height=380)
                self.notes = panel()
            with gr.Column(scale=4, min_width=280):
                self.picture = page_picture("The document")
        self.field, self.shown = gr.Textbox(visible="hidden"), gr.Textbox(visible="hidden")
        self.unsaved = [self.label, self.field, self.shown, self.editor]
        self.on([self.table.select], self._choose, trigger_mode="always_last")
        self.on([self.editor.blur], self.correct, self.unsaved, is_quiet=True, trigger_mode="multiple")
        self.on([self.editor.submit], self._keep, [self.label, self.field, self.editor])

    def chosen(self, work: ExtractWork, items: list[ListedItem]) -> ListedItem | None:
        cell = _chosen_cell(work, _cells(items))
        return cell.item if cell else None

    def remark(self, items: list[ListedItem]) -> str:
        doubtful = sum(len(item.row.get("doubts", ())) for item in items)
        return (
            f"Values to check: {doubtful:,}."
            if doubtful
            else "No value is in doubt." * any(each.is_done for each in items)
        )

    def review(self, work: ExtractWork, items: list[ListedItem]) -> View:
        cells = _cells(items)
        cell = _chosen_cell(work, cells)
        text = "" if cell is None or cell.value is None else cell_text(cell.value)
        text = (
            text.replace('}, {"', '},\n{"') if cell and isinstance(cell.value, list) else text
        )  # An item on each line.
        page, close_up = _pictures(cell) if cell else (None, None)
        source = cell.item.row.get("sources", {}).get(cell.field) if cell else None
        place = f"Printed on page {source['page']}." if source else "It has no place in the print."
        label = f"{cell.field} of {cell.item.label}. {cell.doubt or place}" if cell and cell.field else "Value"
        return {
            self.table: styled(self.table, [_table_row(work, each) for each in cells]),
            self.picture: {"value": page},
            self.close_up: {"value": close_up},
            self.editor: {"value": text, "label": label, "interactive": bool(cell and cell.field)},
            self.shown: {"value": text},
            self.field: {"value": cell.field if cell else ""},
            self.notes: status(" ".join(cell.item.row.get("notes", ())) if cell else ""),
        }

    def correct(self, work: ExtractWork, *unsaved: Any) -> None:
        label, field, shown, text = unsaved
        if text.splitlines() != shown.splitlines():
            work.data |= {"chosen": label, "field": field} if "chosen" not in work.data else {}
            work.correct(label, field, text)

    def _keep(self, work: ExtractWork, label: str, field: str, text: str) -> None:
        """Go on to the next doubtful value, if there is one."""
        work.correct(label, field, text)
        following = next((cell for cell in _cells(work.listed()) if cell.doubt), None)
        work.data["chosen"], work.data["field"] = (
            (following.item.label, following.field) if following else (label, field)
        )

    def _choose(self, work: ExtractWork, event: Any) -> None:
        work.data["chosen"], work.data["field"] = event.row_value[:2]


def _cells(items: list[ListedItem]) -> list[_Cell]:
    cells = [_Cell(item, field) for item in items for field in (item.row["fields"] if item.is_done else [""])]
    return sorted(cells, key=lambda cell: (not cell.doubt, "error" not in cell.item.row))


def _chosen_cell(work: ExtractWork, cells: list[_Cell]) -> _Cell | None:
    wanted = work.data.get("chosen"), work.data.get("field")
    return next((cell for cell in cells if (cell.item.label, cell.field) == wanted), cells[0] if cells else None)


def _table_row(work: ExtractWork, cell: _Cell) -> tuple[list[str], str]:
    item = cell.item
    if not item.is_done:
        error = item.row.get("error", "")
        return [item.label, "", error, "Failed" if error else "Waiting"], FAILED_ROW if error else ""
    state = "Check" if cell.doubt else "✓ By you" if cell.field in work.checked(item) else ""
    return [item.label, cell.field, _brief(cell.value), state], DOUBTFUL_ROW if cell.doubt else ""


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_brief, value))
    if isinstance(value, dict):
        return " ".join(_brief(each) for each in value.values() if each is not None)
    return "–" if value is None else cell_text(value)


def _pictures(cell: _Cell) -> tuple[str | None, str | None]:
    """Return the page with the value's place marked, and that place close up."""
    source = cell.item.row.get("sources", {}).get(cell.field)
    with suppress(VlmError):  # The table says why the file cannot be read.
        if not source:
            return str(pictures.marked(cell.item.file, 1, [])), None
        parts = [part for part in source.get("parts", [source]) if part["page"] == source["page"]]
        marks = [(part["box"], pictures.DOUBTFUL if cell.doubt else pictures.SURE) for part in parts]
        page = pictures.marked(cell.item.file, source["page"], marks)
        return str(page), str(pictures.marked(cell.item.file, source["page"], marks, source["box"]))
    return None, None
