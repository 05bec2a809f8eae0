"""A keyword list that a spreadsheet saved, with a keyword in each row."""

import csv
import re
from collections.abc import Iterator

from vlm_pipeline.errors import InputError

Keyword = tuple[str, ...]  # from its top category down

_HEADERS = ("keyword", "keywords", "tags")
_SPREADSHEET_HEADERS = (
    "tag",
    "label",
    "labels",
    "term",
    "word",
    "name",
    "class",
)  # in a typed list, these are keywords
_CATEGORY_HEADERS = ("group", "parent", "category", "subcategory")  # from the top down
_MAX_TITLE_ROWS = 10


def table_keywords(lines: list[str], source: str) -> list[Keyword] | None:
    """None if the lines are not a table."""
    is_spreadsheet = source.lower().endswith((".csv", ".tsv"))
    rows = _rows(lines)
    headers = _HEADERS + _SPREADSHEET_HEADERS if is_spreadsheet and len(rows) > 1 else _HEADERS
    # A single typed line is a list, whatever words are in it.
    for place, row in enumerate((rows if is_spreadsheet else rows[:-1])[:_MAX_TITLE_ROWS]):
        names = [cell.lower() for cell in row]
        is_first = place == 0 or sum(map(bool, row)) > sum(map(bool, rows[0]))
        for header in headers:
            if header in names and (is_first or header in _HEADERS[:2]) and (is_spreadsheet or len(row) > 1):
                return list(_under_header(names, header, rows[place + 1 :]))
    return _without_header(rows, source, is_spreadsheet)


def _rows(lines: list[str]) -> list[list[str]]:
    lines = [line + "\n" for line in lines if not re.fullmatch("sep=.", line)]
    delimiter = max(",;\t", key=lambda each: sum(each in line.strip() for line in lines))
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error:  # a typed list need not close its quotation marks
        return []
    return [row for row in rows if any(row)]


def _under_header(names: list[str], header: str, rows: list[list[str]]) -> Iterator[Keyword]:
    """Other columns than the keyword's and its categories' are notes."""
    has_total = len(names) > 1 and rows and rows[-1][0].lower() == "total"
    for row in rows[:-1] if has_total else rows:
        cells = dict(zip(names, row, strict=False))
        if cells.get(header, "").lower() not in ("", header):
            categories = [cells.get(name, "") for name in _CATEGORY_HEADERS]
            words = re.split("[,;]", cells[header]) if header.endswith("s") else [cells[header]]
            yield from ((*categories, word) for word in words if word.strip())


def _without_header(rows: list[list[str]], source: str, is_spreadsheet: bool) -> list[Keyword] | None:
    """Columns of numbers are left out. A first column that repeats itself holds categories."""
    if len(rows) < 2 or len({len(row) for row in rows}) > 1 or len(rows[0]) < 2 or not all(row[0] for row in rows):
        return None
    columns = [cells for cells in zip(*rows, strict=True) if not all(re.fullmatch(r"[\d.,]*", each) for each in cells)]
    has_categories = len(columns) > 1 and len(set(columns[0])) < len(rows)
    if len(columns) == 1 or (has_categories and not _repeats(columns[-1]) and not columns[-1][-1].isdigit()):
        return list(zip(*columns, strict=True))
    if is_spreadsheet or any(map(_repeats, columns)):
        raise InputError(
            f'{source} has {len(rows[0])} columns, beginning "{", ".join(rows[0])[:60]}". Write "keyword" above the '
            'one with the keywords, and "category" above their categories, or keep one keyword on each line.'
        )
    return None


def _repeats(column: tuple[str, ...]) -> bool:
    filled = list(filter(None, column))
    return len(set(filled)) < 0.8 * len(filled)
