"""A spreadsheet saves a CSV file in its own spellings. These follow Excel's rules; no spreadsheet is run."""

import csv
from pathlib import Path

import pytest

from tests.runs.commands import read_rows, write_records
from tests.runs.export.test_workbook import EXTRACT, bill
from vlm_pipeline.runs.export.respelling import as_meant, date_order


@pytest.mark.parametrize(
    ("stored", "cell"),
    [
        *(("2024-03-14", cell) for cell in ("3/14/2024", "03/14/24", "14.03.2024", "2024/3/14", "14-Mar-24")),
        ("2024-03-14 09:05:30", "3/14/2024 9:05"),
        ("14:30", "02:30:00 PM"),
        ("03/04/24", "3/4/2024"),
        ("14 March 2024", "14-Mar-24"),
        ("1-2", "2-Jan"),
        (12.5, "12. Mai"),
        ("00123", "123"),
        ("12.50", "12.5"),
        ("4006381333931", "4.00638E+12"),
        ("+4915112345678", "4,91511E+12"),
        ("4111111111111111", "4111111111111110"),
        (0.123456789012, "0.123456789"),
        (1234.5, "£1,234.50"),
        (1234.5, "1.234,50 €"),
        (True, "WAHR"),
        ("true", "TRUE"),
    ],
)
def test_another_spelling_is_the_stored_value(stored, cell):
    assert as_meant(cell, stored, "month") == stored


@pytest.mark.parametrize(
    ("stored", "cell", "meant"),
    [
        ("2024-04-03", "3/4/2024", "2024-03-04"),
        ("2024-04-03", "4-Mar-24", "2024-03-04"),
        ("2024-04-03", "unknown", "unknown"),
        (True, "FAUX", False),
        *((stored, cell, cell) for stored, cell in [(31.52, "31.5"), ("1,250", "1.250"), ("123", "00123")]),
        *((stored, cell, cell) for stored, cell in [("14:30", "2:30"), ("4006381333931", "4006381333932")]),
        *((stored, cell, cell) for stored, cell in [(1250.0, "12,50"), (12.5, "1.25"), (125.0, "125,000")]),
    ],
)
def test_a_correction_is_not_taken_for_a_spelling(stored, cell, meant):
    assert as_meant(cell, stored, "month") == meant


def test_the_order_of_dates_comes_from_the_whole_file():
    swapped = ("3/4/2024", "2024-04-03")
    assert date_order([swapped, ("3/14/2024", "2024-03-14")]) == ("month", True)
    assert date_order([swapped]) == ("day", False)


def save_with(path, spellings):
    rows = list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))
    with Path(path).open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([spellings.get(cell, cell) for cell in row] for row in rows)


def test_saving_keeps_the_doubts_and_a_swapped_date_is_a_correction(vlm):
    for name, date in {"a.pdf": "14 March 2024", "b.pdf": "3 April 2024", "c.pdf": "05/06/2024"}.items():
        bill(name, "39.00", date)
    vlm(*EXTRACT, "before.jsonl")
    vlm(*EXTRACT, "out.csv")
    spellings = {"2024-03-14": "3/14/2024", "2024-06-05": "6/5/2024", "2024-05-06": "5/6/2024", "39.0": "39"}
    save_with("out.csv", spellings | {"2024-04-03": "3/4/2024"})
    vlm(*EXTRACT, "out.jsonl")
    expected = read_rows("before.jsonl")
    expected[1]["fields"]["date"] = "2024-03-04"
    assert read_rows("out.jsonl") == expected


def test_a_row_is_known_though_its_own_cells_are_respelt(vlm):
    records = [{"id": f"400638133393{n}", "day": f"2024-03-1{n}", "query": "a"} for n in (4, 5)]
    write_records("in.jsonl", records)
    batch = ("batch", "--input-file", "in.jsonl", "-o")
    vlm(*batch, "out.csv")
    Path("out.csv").write_text("id,day,query,output\n4.00638E+12,15/03/2024,a,Mine\n")
    vlm(*batch, "out.jsonl")
    assert [row["output"] == "Mine" for row in read_rows("out.jsonl")] == [False, True]
