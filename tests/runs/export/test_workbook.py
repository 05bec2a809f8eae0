import csv
import json
from datetime import datetime
from pathlib import Path

import pytest
from openpyxl import load_workbook
from PIL import Image

from tests.tasks.extract.printed import typed_pdf
from vlm_pipeline.runs.export.workbook import read_workbook, write_workbook

EXTRACT = ("extract", "bills", "--schema", "receipt", "-o")


def bill(name, total, date="14 March 2024"):
    Path("bills").mkdir(exist_ok=True)
    first = f"Seaview Supplies Ltd\nDate: {date}\nRope  2  x  12.00   24.00"
    Path("bills", name).write_bytes(typed_pdf(first, f"Paint                6.00\nTotal           GBP {total}"))


def table(sheet):
    headings, *rows = sheet.iter_rows()
    return [{heading.value: cell for heading, cell in zip(headings, row, strict=True)} for row in rows]


def test_a_workbook_is_typed_and_marked_and_keeps_corrections(vlm):
    bill("a.pdf", "30.00")
    bill("b.pdf", "39.00")
    Image.new("RGB", (8, 8)).save("bills/dog.png")
    vlm(*EXTRACT, "out.xlsx", status=1)
    book = load_workbook("out.xlsx")
    assert [each.title for each in book if each.sheet_state == "visible"] == ["Results", "Items", "Sources"]
    good, odd, dog = table(book["Results"])
    assert (good["date"].value, good["total"].value, good["items"].value) == (datetime(2024, 3, 14), 30, 2)
    assert good["total"].number_format == "#,##0.00" and not good["items"].comment
    assert "add up to 30.00" in odd["items"].comment.text and odd["items"].fill.fgColor.rgb.endswith("FFF2A8")
    assert "items: " in odd["check"].value and "no receipt" in dog["error"].value
    assert [each["amount"].value for each in table(book["Items"])] == [24, 6, 24, 6]

    odd["total"].value, odd["date"].value, good["check"].value = 31.5, datetime(2024, 4, 3), None
    table(book["Items"])[3]["amount"].value = 7.5
    book["Results"].cell(1, book["Results"].max_column + 1, "account")
    book["Results"].cell(2, book["Results"].max_column, "007")
    book.save("out.xlsx")
    bill("c.pdf", "30.00")
    vlm(*EXTRACT, "out.xlsx", status=1)
    book = load_workbook("out.xlsx")
    good, odd, new, _ = table(book["Results"])
    assert (odd["total"].value, odd["date"].value, new["total"].value) == (31.5, datetime(2024, 4, 3), 30)
    assert not (odd["items"].comment or odd["total"].comment or good["check"].value) and good["account"].value == "007"
    assert [each["amount"].value for each in table(book["Items"])] == [24, 6, 24, 7.5, 24, 6]


def test_sorting_and_rearranging_a_workbook_changes_no_result(vlm):
    bill("a.pdf", "30.00")
    bill("b.pdf", "39.00")
    vlm(*EXTRACT, "before.jsonl")
    vlm(*EXTRACT, "out.xlsx")
    book = load_workbook("out.xlsx")
    for sheet in (book["Results"], book["Items"]):
        headings, *rows = sheet.values
        sheet.delete_rows(1, sheet.max_row)
        for row in [(*headings, "mine"), *((*each, None) for each in reversed(rows))]:
            sheet.append(row[::-1])
    book["vlm columns"].cell(99, 1).number_format = "@"  # Other programs pad a sheet with empty rows.
    book.save("out.xlsx")
    vlm(*EXTRACT, "out.jsonl")
    assert Path("out.jsonl").read_text() == Path("before.jsonl").read_text()
    vlm(*EXTRACT, "out.xlsx")
    assert not list(Path().glob("out.old*"))


@pytest.mark.parametrize(
    "addition",
    [
        lambda book: book.create_sheet("VAT return").append(["mine"]),
        lambda book: book["Results"].cell(2, 30, "under no heading"),
        lambda book: book["Items"].append([None, "An item with no path"]),
        lambda book: (book["Results"].cell(1, 30, "net"), book["Results"].cell(2, 30, "=D2/1.2")),
    ],
    ids=["sheet", "cell", "item", "formula"],
)
def test_what_a_new_workbook_would_lack_is_kept_in_sight(vlm, addition):
    bill("a.pdf", "30.00")
    vlm(*EXTRACT, "out.xlsx")
    book = load_workbook("out.xlsx")
    addition(book)
    book.save("out.xlsx")
    saved = Path("out.xlsx").read_bytes()
    assert "out.old1.xlsx" in vlm(*EXTRACT, "out.xlsx").stderr
    assert Path("out.old1.xlsx").read_bytes() == saved


def test_words_typed_over_a_doubt_are_kept(vlm):
    bill("a.pdf", "39.00")
    vlm(*EXTRACT, "out.xlsx")
    book = load_workbook("out.xlsx")
    table(book["Results"])[0]["check"].value = "Ask the shop"
    book.save("out.xlsx")
    vlm(*EXTRACT, "out.xlsx")
    (row,) = table(load_workbook("out.xlsx")["Results"])
    assert row["remark"].value == "Ask the shop" and row["items"].comment


def test_accepting_a_row_hides_no_doubt_of_a_file_that_replaces_it(vlm):
    bill("a.pdf", "39.00")
    vlm(*EXTRACT, "out.xlsx")
    book = load_workbook("out.xlsx")
    table(book["Results"])[0]["check"].value = None
    book.save("out.xlsx")
    vlm(*EXTRACT, "out.xlsx")
    assert not table(load_workbook("out.xlsx")["Results"])[0]["check"].value
    bill("a.pdf", "139.00")
    vlm(*EXTRACT, "out.xlsx")
    assert "items: " in table(load_workbook("out.xlsx")["Results"])[0]["check"].value


def test_a_file_of_several_pages_is_one_row_in_every_format(vlm):
    bill("a.pdf", "30.00")
    vlm(*EXTRACT, "out.jsonl")
    assert vlm(*EXTRACT, "out.csv").asked == 0
    row = json.loads(Path("out.jsonl").read_text())
    assert (row["fields"]["total"], row["sources"]["total"]["page"], "items" in row["doubtful"]) == (30, 2, False)
    (cells,) = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert cells["fields.total"] == "30.0"


def test_a_damaged_workbook_is_not_overwritten(vlm):
    bill("a.pdf", "30.00")
    vlm(*EXTRACT, "out.xlsx")
    Path("out.xlsx").write_bytes(b"PK")
    assert "not a workbook" in vlm(*EXTRACT, "out.xlsx", status=2).stderr
    assert Path("out.xlsx").read_bytes() == b"PK"


@pytest.mark.parametrize(
    "value",
    ["=1+1", "#N/A", "007", "a\x07b\nc", "2024-03-14", "2024-13-45", "a_x1080_b", "合計", 1.005, -3, True, None],
)
def test_a_value_comes_back_as_it_was_written(value, tmp_path):
    row = {"path": "=a.png", "fields.path": value, "fields.lines": [{"text": value, "count": 1}], "error": None}
    with (tmp_path / "a.xlsx").open("wb") as file:
        write_workbook(lambda: iter([row]), file)
    assert list(read_workbook(tmp_path / "a.xlsx")) == [row]
    cells = [cell for sheet in load_workbook(tmp_path / "a.xlsx") for cells in sheet.iter_rows() for cell in cells]
    assert not {cell.data_type for cell in cells} & {"f", "e"}
