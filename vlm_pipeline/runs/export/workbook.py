"""Rows as an Excel workbook: typed cells, marked doubts, and a sheet each for items and for sources."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from openpyxl import Workbook, load_workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.comments import Comment
from openpyxl.styles import Alignment, Font, PatternFill
from openpyxl.utils import get_column_letter

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.runs.rows import cell_text
from vlm_pipeline.tasks.base import Row

MAX_ROWS, MAX_CELL_CHARACTERS = 1_048_575, 32_767  # Excel's
RESULTS, SOURCES, CHECK, REMARK = "Results", "Sources", "check", "remark"
_KEY = "vlm columns"  # a hidden sheet that says which of a row's cells each heading and sheet stands for
_SHOWN_ELSEWHERE = ("doubts.", "sources.")
_MAX_EXACT = 10**15  # A spreadsheet rounds a longer number.
_MAX_WIDTH = 48
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_")  # of a control character or an underscore
_DOUBTFUL, _FAILED = PatternFill("solid", fgColor="FFF2A8"), PatternFill("solid", fgColor="F8D0CC")


@dataclass
class _Column:
    """What the values of a column have in common."""

    width: int = 0
    are_dates: bool = True
    are_money: bool = True
    are_texts: bool = True
    are_tables: bool = True
    is_empty: bool = True

    def add(self, value: Any) -> None:
        if value is None:
            return
        self.is_empty = False
        self.are_dates = self.are_dates and _as_date(value) is not None
        self.are_texts = self.are_texts and isinstance(value, str)
        self.are_money = self.are_money and type(value) in (int, float) and round(value, 2) == value
        self.are_tables = self.are_tables and isinstance(value, list) and all(map(_is_flat_object, value))
        self.width = max(self.width, len(cell_text(value)))


@dataclass
class _Layout:
    """The columns of a sheet, from a first pass over its rows."""

    columns: dict[str, _Column] = field(default_factory=lambda: defaultdict(_Column))
    fractional: set[str] = field(default_factory=set)
    count: int = 0

    def add(self, row: Row) -> None:
        self.count += 1
        if self.count > MAX_ROWS:
            raise InputError(f"A sheet holds {MAX_ROWS:,} rows. Give [[output_file]] the ending .csv or .parquet.")
        for name, value in row.items():
            self.columns[name].add(value)
            if isinstance(value, float):
                self.fractional.add(name)

    def number_format(self, name: str) -> str:
        column = self.columns[name]
        if column.is_empty:
            return "General"
        if column.are_dates:
            return "yyyy-mm-dd"
        if column.are_texts:  # Its empty cells too, or 007 typed there would become 7.
            return "@"
        return "#,##0.00" if column.are_money and name in self.fractional and name != "quantity" else "General"


def write_workbook(rows: Callable[[], Iterator[Row]], file: BinaryIO) -> None:
    layout, paths = _Layout(), set()
    for row in rows():
        layout.add(_shown(row))
        paths.add(cell_text(row.get("path")))
    for last in (CHECK, "notes", "error"):
        if last in layout.columns or last == "error":
            layout.columns[last] = layout.columns.pop(last, _Column())
    fields = {name: name.removeprefix("fields.") for name in layout.columns}
    headings = {name: short if short not in layout.columns else name for name, short in fields.items()}
    # An item is tied to its row by the path, so each row needs its own.
    has_keys = "path" in layout.columns and len(paths) == layout.count
    listed = [name for name, each in layout.columns.items() if has_keys and each.are_tables and not each.is_empty]
    titles = _titles([name for name in listed if name.startswith("fields.")])

    book = Workbook(write_only=True)
    for name in titles:
        layout.columns[name] = _Column(are_dates=False, are_texts=False, is_empty=False)
    counted = (_shown(row) | {name: len(row[name]) for name in titles if row.get(name) is not None} for row in rows())
    _add_sheet(book, RESULTS, layout, headings, zip(counted, map(_doubts, rows()), strict=True))
    for name, title in titles.items():
        _add_plain_sheet(book, title, partial(_items, rows, name))
    _add_plain_sheet(book, SOURCES, partial(_sources, rows))
    key = book.create_sheet(_KEY)
    key.sheet_state = "hidden"
    for name, heading in headings.items():
        key.append([_cell(key, each, "@") for each in (heading, name, titles.get(name))])
    book.save(file)


def read_workbook(path: Path) -> Iterator[Row]:
    """The cells of each row under the names that they were written with. A formula counts as its last result."""
    sheets, has_formulas = _sheets_of(path)
    if RESULTS not in sheets or _KEY not in sheets:
        raise InputError(f"it lacks the sheet {RESULTS}, or the hidden one that explains it")
    key: list[list[Any]] = [[*each, None, None][:3] for each in sheets[_KEY] if any(each)]
    names = {heading: name for heading, name, _ in key}
    items: dict[str, dict[Any, list[Row]]] = {name: defaultdict(list) for _, name, title in key if title in sheets}
    for _, name, title in key:
        for item in _records(sheets.get(title, [])):
            items[name][item.pop("path", None)].append(item)
    unclaimed = {path for by_path in items.values() for path in by_path}
    for record in _records(sheets[RESULTS]):
        row = {names.get(heading, heading): value for heading, value in record.items()}
        for _, name, title in key:
            if title and (row.pop(name, None) is not None or row.get("path") in items.get(name, ())) and name in items:
                row[name] = items[name][row.get("path")]
        unclaimed.discard(row.get("path"))
        check = row.pop(CHECK, "") if names.get(CHECK) == CHECK else ""
        if check is None and not row.get("error"):  # Emptying this cell says that the values have been looked at.
            row["doubtful"] = []
        elif check and not any(str(check).startswith(f"{name.removeprefix('fields.')}: ") for name in names.values()):
            row[REMARK] = check
        yield {name: value for name, value in row.items() if not _is_cut(value)}
    tables = {RESULTS, *(title for _, _, title in key)}
    has_own_sheets = any(title not in (*tables, SOURCES, _KEY) for title in sheets)
    if unclaimed or has_own_sheets or has_formulas or any(_has_stray_cells(sheets.get(title, [])) for title in tables):
        yield {}


def _is_cut(value: Any) -> bool:
    return isinstance(value, str) and len(value) >= MAX_CELL_CHARACTERS


def _has_stray_cells(rows: list[list[Any]]) -> bool:
    """Whether a value stands under no heading, or under one that an earlier column has."""
    headed = set(_columns(rows).values())
    return any(value is not None and at not in headed for cells in rows[1:] for at, value in enumerate(cells))


def _shown(row: Row) -> Row:
    """A row's cells in the first sheet."""
    cells = {name: value for name, value in row.items() if not name.startswith(_SHOWN_ELSEWHERE)}
    if isinstance(cells.get("doubtful"), list):
        del cells["doubtful"]
        reasons = (f"{name.removeprefix('fields.')}: {reason}" for name, reason in _doubts(row).items())
        cells[CHECK] = " ".join(reasons) or None
    return cells


def _doubts(row: Row) -> dict[str, str]:
    names = row["doubtful"] if isinstance(row.get("doubtful"), list) else []
    return {f"fields.{name}": str(row.get(f"doubts.{name}") or "Check it.") for name in names}


def _items(rows: Callable[[], Iterator[Row]], name: str) -> Iterator[tuple[Row, dict[str, str]]]:
    for row in rows():
        reason = _doubts(row).get(name)
        for item in row.get(name) or ():
            yield {"path": row["path"]} | item, {"path": reason} if reason else {}


def _sources(rows: Callable[[], Iterator[Row]]) -> Iterator[tuple[Row, dict[str, str]]]:
    for row in rows():
        for name, source in row.items():
            if name.startswith("sources.") and isinstance(source, dict):
                place = {"page": source.get("page"), "printed": source.get("text"), "box": source.get("box")}
                yield {"path": row.get("path"), "field": name.removeprefix("sources.")} | place, {}


def _titles(names: list[str]) -> dict[str, str]:
    """Excel limits the length and the characters of a sheet's title, and ignores its case."""
    titles: dict[str, str] = {}
    for number, name in enumerate(names, 1):
        title = re.sub(r"[\W_]+", " ", name.removeprefix("fields.")).strip().capitalize()[:28]
        is_taken = not title or title in (RESULTS, SOURCES, _KEY.capitalize(), "History", *titles.values())
        titles[name] = f"{title} {number}" if is_taken else title
    return titles


def _add_plain_sheet(book: Any, title: str, rows: Callable[[], Iterator[tuple[Row, dict[str, str]]]]) -> None:
    layout = _Layout()
    for row, _ in rows():
        layout.add(row)
    if layout.count:
        _add_sheet(book, title, layout, {name: name for name in layout.columns}, rows())


def _add_sheet(
    book: Any, title: str, layout: _Layout, headings: dict[str, str], rows: Iterable[tuple[Row, dict[str, str]]]
) -> None:
    """Each row comes with the reason for each of its doubtful cells."""
    sheet = book.create_sheet(title)
    sheet.freeze_panes = "B2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(headings))}{layout.count + 1}"
    for number, (name, heading) in enumerate(headings.items(), 1):
        width = max(layout.columns[name].width + 3, len(heading) + 5)
        sheet.column_dimensions[get_column_letter(number)].width = min(width, _MAX_WIDTH)
    top = [_cell(sheet, heading, "@") for heading in headings.values()]
    for cell in top:
        cell.font = Font(bold=True)
    sheet.append(top)
    formats = {name: layout.number_format(name) for name in headings}
    for row, doubts in rows:
        cells = {name: _cell(sheet, row.get(name), formats[name]) for name in headings}
        for name in doubts.keys() & cells.keys():
            cells[name].fill = _DOUBTFUL
            cells[name].comment = Comment(_storable(doubts[name]), "vlm", height=90, width=280)
        if row.get("error") and title == RESULTS:
            cells["error"].fill = next(iter(cells.values())).fill = _FAILED
        sheet.append(list(cells.values()))


def _cell(sheet: Any, value: Any, number_format: str) -> Any:
    if number_format == "yyyy-mm-dd":
        value = _as_date(value)
    if value is None or isinstance(value, date) or (isinstance(value, int | float) and abs(value) < _MAX_EXACT):
        cell = WriteOnlyCell(sheet, value)
        cell.number_format = number_format
        return cell
    cell = WriteOnlyCell(sheet, _storable(cell_text(value)))
    cell.data_type = "s"  # or text that begins with = would be a formula
    cell.number_format = "@"  # so that 007 stays 007 when it is typed again
    cell.alignment = Alignment(horizontal="left")
    return cell


def _storable(text: str) -> str:
    text = re.sub(r"_(?=x[0-9A-Fa-f]{4}_)", "_x005F_", text)  # Excel would take scan_x1080_a for an escape.
    text = ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(text) > MAX_CELL_CHARACTERS:
        notify(f"A text of {len(text):,} characters is cut short in the workbook. A .jsonl file would hold it whole.")
    return text[:MAX_CELL_CHARACTERS]


def _as_date(value: Any) -> date | None:
    if isinstance(value, str) and re.fullmatch(r"(?:19|2\d)\d\d-\d\d-\d\d", value):  # Excel has no date before 1900.
        with suppress(ValueError):
            return date.fromisoformat(value)
    return None


def _is_flat_object(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and "path" not in value
        and not any(isinstance(each, list | dict) for each in value.values())
    )


def _sheets_of(path: Path) -> tuple[dict[str, list[list[Any]]], bool]:
    """Return each sheet's values, and whether any came from a formula."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # of features that openpyxl drops
            results, formulas = (load_workbook(file, read_only=True, data_only=each) for each in (True, False))
            for sheet in (*results.worksheets, *formulas.worksheets):
                sheet.reset_dimensions()  # Some programs record a size that is too small.
            sheets: dict[str, list[list[Any]]] = {title: [] for title in results.sheetnames}
            sheets |= {sheet.title: [list(map(_plain, row)) for row in sheet.values] for sheet in results.worksheets}
            cells = (cell for sheet in formulas.worksheets for row in sheet.rows for cell in row)
            # LibreOffice saves each truth value as a formula.
            return sheets, any(cell.data_type == "f" and cell.value not in ("=TRUE()", "=FALSE()") for cell in cells)
    except Exception as error:  # A damaged file can make the zip and XML parsers raise almost anything.
        raise InputError("it is not a workbook") from error


def _plain(value: Any) -> Any:
    """A cell's value as JSON has it."""
    if isinstance(value, datetime):
        return (value.date() if value.time() == time() else value).isoformat()
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value) or None
    return value if value is None or isinstance(value, int | float) else str(value)


def _columns(rows: list[list[Any]]) -> dict[str, int]:
    """Return the place of each heading's first column."""
    columns: dict[str, int] = {}
    for at, heading in enumerate(rows[0] if rows else ()):
        if heading is not None:
            columns.setdefault(str(heading), at)
    return columns


def _records(rows: list[list[Any]]) -> Iterator[Row]:
    columns = _columns(rows)
    for cells in rows[1:]:
        if any(each is not None for each in cells):
            yield {heading: cells[at] if at < len(cells) else None for heading, at in columns.items()}
