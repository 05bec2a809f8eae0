"""Fields in a table with the doubtful ones first, beside the place where the chosen one is printed."""

from typing import Any, ClassVar, NamedTuple

import gradio as gr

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
        self.unsaved = [self.label, self.field, self.shown, self.editor]
        # Choosing another row must not hide why a correction was refused.
        self.on([self.table.select], self._choose, is_quiet=True, trigger_mode="always_last")
        self.on([self.editor.focus], self._stay, [self.label, self.field], is_quiet=True)
        self.on([self.editor.blur], self.correct, self.unsaved, trigger_mode="multiple")
        self.on([self.editor.submit], self._keep, [self.label, self.field, self.editor])

    def places(self, items: list[ListedItem]) -> list[list[str]]:
        return [[cell.item.label, cell.field] for cell in _cells(items)]

    def remark(self, items: list[ListedItem]) -> str:
        doubtful = sum(len(item.row.get("doubts", ())) for item in items)
        return (
            f"Values to check: {doubtful:,}."
            if doubtful
            else "No value is in doubt." * any(each.is_done for each in items)
        )

    def review(self, work: ExtractWork, items: list[ListedItem], chosen: ListedItem, *rest: str) -> View:
        cell = _Cell(chosen, *rest)
        text = "" if cell.value is None else cell_text(cell.value)
        if isinstance(cell.value, list):
            text = text.replace('}, {"', '},\n{"')  # An item on each line.
        source = chosen.row.get("sources", {}).get(cell.field, {})
        page, colour = source.get("page", 1), pictures.DOUBTFUL if cell.doubt else pictures.SURE
        marks = [(part["box"], colour) for part in source.get("parts", [source]) if part.get("page") == page]
        place = f"Printed on page {page}." if source else "It has no place in the print."
        label = f"{cell.field} of {chosen.label}. {cell.doubt or place}" if cell.field else chosen.label
        return {
            self.table: styled(self.table, [_table_row(work, each) for each in _cells(items)]),
            self.picture: {"value": pictures.marked(chosen.file, page, marks)},
            self.close_up: {"value": pictures.marked(chosen.file, page, marks, source["box"]) if source else None},
            self.editor: {"value": text, "label": label, "interactive": bool(cell.field)},
            self.shown: {"value": text},
            self.field: {"value": cell.field},
            self.notes: status(" ".join(chosen.row.get("notes", ()))),
        }

    def correct(self, work: ExtractWork, *unsaved: Any) -> None:
        label, field, shown, text = unsaved
        if text.splitlines() != shown.splitlines():
            work.correct(label, field, text)

    def _stay(self, work: ExtractWork, label: str, field: str) -> None:
        """Until something is chosen the first row is shown, and a new result could take its place."""
        work.data.setdefault("chosen", [label, field])

    def _keep(self, work: ExtractWork, label: str, field: str, text: str) -> None:
        """Go on to the next doubtful value, if there is one."""
        work.correct(label, field, text)
        doubtful = ([cell.item.label, cell.field] for cell in _cells(work.listed()) if cell.doubt)
        work.data["chosen"] = next(doubtful, [label, field])

    def _choose(self, work: ExtractWork, event: Any) -> None:
        work.data["chosen"] = event.row_value[:2]


def _cells(items: list[ListedItem]) -> list[_Cell]:
    cells = [_Cell(item, field) for item in items for field in (item.row["fields"] if item.is_done else [""])]
    return sorted(cells, key=lambda cell: (not cell.doubt, "error" not in cell.item.row))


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
