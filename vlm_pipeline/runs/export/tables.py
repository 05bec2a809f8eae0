"""Rows as a table, which is written when the run ends or is stopped. A format only writes rows and reads cells back."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeGuard

from vlm_pipeline.errors import InputError, notify, template_of
from vlm_pipeline.runs.export.files import keep_copy
from vlm_pipeline.runs.export.json_lines import JsonLinesFile
from vlm_pipeline.runs.export.respelling import DateOrder, as_meant, date_order, may_be_respelt
from vlm_pipeline.runs.export.row_file import RowFile
from vlm_pipeline.runs.export.subtitles import SUBTITLE_SUFFIXES, read_srt, read_vtt, write_srt, write_vtt
from vlm_pipeline.runs.inputs.delimited import Table
from vlm_pipeline.runs.inputs.jsonl import parse_json
from vlm_pipeline.runs.inputs.lists import BLANK, JSON_SUFFIXES, ListFile
from vlm_pipeline.runs.items import Items, file_digest
from vlm_pipeline.runs.rows import cell_text, flat_row
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import RunEntry
from vlm_pipeline.tasks.base import Row

Rows = Callable[[], Iterator[Row]]  # It may be called once for the columns, and again for the values.

ROW_GROUP = 10_000
_MAX_CANDIDATES = 50  # Comparing each row with more would take too long.
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_LEADING_ZEROS = re.compile(r"^0+(?=[0-9])")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


class TableFormat(NamedTuple):
    """`read` yields each row's cells, as text or as values, and raises `InputError` if the file is not such a table.

    An empty row at the end stands for whatever else the file holds that `write` would lose.
    """

    write: Callable[[Rows, BinaryIO], None]
    read: Callable[[Path], Iterator[Row]]


def write_csv(rows: Rows, file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # Without the mark, Excel takes it for a code page.
    writer = csv.writer(text)
    columns = column_types(rows)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows())
    text.detach()


def read_csv(path: Path) -> Iterator[Row]:
    with ListFile(path).open() as source:
        table = Table(source)
        table.find_header(lambda cell: cell in ("path", "output", "error"))
        for line, record in table.records():
            if isinstance(record, InputError):
                raise InputError(f"line {line} does not fit the header, or is not UTF-8")
            yield {_unguarded(name): _unguarded(cell) for name, cell in record.items()}


def write_parquet(rows: Rows, file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = column_types(rows)
    rest = rows()
    schema = pa.schema([(cell_text(name), pa.type_for_alias(kind)) for name, kind in columns.items()])
    with pq.ParquetWriter(file, schema) as writer:
        while group := list(islice(rest, ROW_GROUP)):
            values = [[_typed(row.get(name), kind) for row in group] for name, kind in columns.items()]
            writer.write_table(pa.table(values, schema=schema))


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(ROW_GROUP):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError("it is not a Parquet file") from error


def write_xlsx(rows: Rows, file: BinaryIO) -> None:
    from vlm_pipeline.runs.export.workbook import write_workbook  # openpyxl is slow to import.

    write_workbook(rows, file)


def read_xlsx(path: Path) -> Iterator[Row]:
    from vlm_pipeline.runs.export.workbook import read_workbook

    return read_workbook(path)


TABLE_FORMATS = {
    ".csv": TableFormat(write_csv, read_csv),
    ".parquet": TableFormat(write_parquet, read_parquet),
    ".xlsx": TableFormat(write_xlsx, read_xlsx),
    ".srt": TableFormat(write_srt, read_srt),
    ".vtt": TableFormat(write_vtt, read_vtt),
}


def row_file(path: Path) -> RowFile:
    """Return the exporter for the format that a file's name ends in."""
    suffix = path.suffix.lower()
    if suffix not in (*JSON_SUFFIXES, *TABLE_FORMATS) and not path.with_name(f".{path.name}.vlm").exists():
        endings = ", ".join((".jsonl", *TABLE_FORMATS))
        raise InputError(f"Cannot tell the format of {path} from its name. End [[output_file]] in one of {endings}.")
    if suffix == ".parquet" and find_spec("pyarrow") is None:
        raise InputError("Parquet needs pyarrow. Install this package's `parquet` extra, or write .jsonl or .csv.")
    if suffix in SUBTITLE_SUFFIXES:
        return SubtitleFile(path, row_file)
    kind = TableFile if suffix in TABLE_FORMATS else JsonLinesFile
    return kind(path, row_file)


class TableFile(RowFile):
    """A row is known by its cells that came from the input. Any other cell that differs from the store is an edit."""

    def dump(self, ids: Sequence[int], file: BinaryIO) -> None:
        given = _given(self.state)
        self._format.write(lambda: (flat_row(entry.row, given) for entry in self.store.entries(ids)), file)

    def read_edits(self, state: RunState, is_start: bool) -> None:
        digest = file_digest(self.path)
        if digest in (None, self.store.fact("digest")):
            return
        with self.store.transaction():
            try:
                strangers = self._record_edits(_given(state))
            except InputError as error:
                if not state.overwrite:
                    raise InputError(
                        f"Cannot read your edits in {self.path}: {error.template}. Save it again in its format "
                        "(for CSV, as UTF-8), or delete it. The results are safe, and the same command goes on."
                    ) from error
                strangers = 1
            # The copy holds what a new table lacks, such as colours.
            copy = keep_copy(self.path, self.path.parent if strangers else self.store.folder)
            if strangers:
                notify(f"{self.path} has rows, sheets or formulas that a new table will lack. A copy is in {copy}.")
            self.store.record("digest", digest)
            self.store.record("content", None)

    @property
    def _format(self) -> TableFormat:
        return TABLE_FORMATS[self.files[0].suffix.lower()]

    def _record_edits(self, given: set[str]) -> int:
        """Returns how many of the file's rows match no entry."""
        is_untyped = self._format.read is read_csv
        order = self._date_order(given) if is_untyped else None
        strangers = 0
        for entry, cells in self._matched_rows(given):
            if entry is None:
                strangers += 1
                continue
            versions = [flat_row(each, given) for each in entry.versions()]
            values = {}
            for name in (name for name in cells if name not in given):
                cell = cells[name]
                for version in reversed(versions) if is_untyped else ():
                    cell = as_meant(cell, version.get(name), order) if isinstance(cell, str) else cell
                values[name] = _value(cell, versions[0].get(name))
            self.store.reconcile(entry, values, versions, _is_same)
        return strangers

    def _date_order(self, given: set[str]) -> DateOrder | None:
        rows = ((flat_row(entry.row, given), cells) for entry, cells in self._matched_rows(given) if entry)
        order, is_sure = date_order((cell, row.get(name)) for row, cells in rows for name, cell in cells.items())
        if not is_sure:
            notify(
                f"The dates in {self.path} are read with the {order} first. "
                "If you swapped a day and a month, type that date again with the month's name."
            )
        return order

    def _matched_rows(self, given: set[str]) -> Iterator[tuple[RunEntry | None, Row]]:
        """Yield each row of the file with its entry. A file with no rows gives one that has none."""
        ids: dict[tuple[object, ...], list[int]] = {}
        by_words: dict[tuple[object, ...], list[int]] = {}
        names: list[str] | None = None
        for cells in self._format.read(self.path):
            if names is None:
                names = [name for name in cells if name in given]
                for entry in self.store.entries() if names else ():
                    ids.setdefault(_label(flat_row(entry.row, given), names), []).append(entry.id)
            label = _label(cells, names)
            if label not in ids and self._format.read is read_csv:
                for entry in self.store.entries() if names and not by_words else ():
                    by_words.setdefault(_words(flat_row(entry.row, given), names), []).append(entry.id)
                label = self._respelt_label(cells, names, by_words.get(_words(cells, names), [])) or label
            matches = ids.get(label)
            yield next(self.store.entries([matches.pop(0)])) if matches else None, cells
        if names is None:
            yield None, {}

    def _respelt_label(self, cells: Row, names: list[str], candidates: list[int]) -> tuple[object, ...] | None:
        """Return the label of the only candidate that these cells can stand for."""
        labels = {
            _label(entry.row, names)
            for entry in self.store.entries(candidates if len(candidates) <= _MAX_CANDIDATES else ())
            if all(_may_stand_for(cells.get(name, ""), entry.row.get(name)) for name in names)
        }
        return labels.pop() if len(labels) == 1 else None


class SubtitleFile(TableFile):
    """A table of one video's scenes, with a cue for each row."""

    def check(self, items: Items, protected: Sequence[Path]) -> None:
        super().check(items, protected)
        first = items[0]
        if first.result and len(items) == 1:
            raise InputError(template_of(first.result["error"]))
        if any(("time" not in item.fields and not item.result) or item.images != first.images for item in items):
            raise InputError(
                f"{self.files[0]} can hold the captions of one video, and nothing else. "
                "Write .jsonl or .csv, or use [[sidecar]] for an .srt beside each video."
            )


def column_types(rows: Rows) -> dict[str, str]:
    """Return each column's Arrow type, in order of appearance. `error` is always there, and last."""
    kinds: dict[str, set[str]] = {}
    for row in rows():
        for name, value in row.items():
            kinds.setdefault(name, set()).update(() if value is None else (_kind(value),))
    kinds["error"] = kinds.pop("error", set())
    return {name: _common(found) for name, found in kinds.items()}


def _given(state: RunState) -> set[str]:
    return {name for item in state.items for name in item.fields}


def _label(cells: Row, names: list[str]) -> tuple[object, ...]:
    """Return what a row is known by, in a form that outlasts a spreadsheet's habit of turning 007 into 7."""
    values = (_value(_LEADING_ZEROS.sub("", _plain(cells.get(name))), None) for name in names)
    return tuple(value if isinstance(value, int | float) else _plain(value) for value in values)


def _words(cells: Row, names: list[str]) -> tuple[object, ...]:
    """Return the part of a label that no spreadsheet respells."""
    texts = (_plain(cells.get(name)) for name in names)
    return tuple(None if may_be_respelt(text) else text for text in texts)


def _may_stand_for(cell: str, stored: object) -> bool:
    return any(_is_same(as_meant(cell, stored, order), stored) for order in ("day", "month"))


def _value(cell: object, stored: object) -> object:
    """Return what a cell stands for. Text is read as a number, truth value or list, unless text was stored."""
    if cell is None or isinstance(cell, int | float | list | dict):
        return cell
    text = str(cell)
    if not text or isinstance(stored, str):
        return text or None
    has_decimal_comma = isinstance(stored, int | float) and not _THOUSANDS.fullmatch(text)
    for spelling in (text, text.lower(), text.replace(",", ".") if has_decimal_comma else ""):
        with suppress(ValueError, RecursionError):
            value = parse_json(spelling)
            return text if isinstance(value, str) else value
    return text


def _is_same(value: object, stored: object) -> bool:
    if isinstance(value, int | float) and isinstance(stored, int | float):
        return math.isclose(value, stored, rel_tol=1e-14) or _plain(value) == _plain(stored)
    if _is_table(value) and _is_table(stored):
        return _filled_rows(value) == _filled_rows(stored)
    return value == stored or _plain(value) == _plain(stored)


def _is_table(value: object) -> TypeGuard[list[Row]]:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _filled_rows(table: list[Row]) -> Counter[frozenset[tuple[str, str]]]:
    """Return what is left of a sheet of items however it is sorted, and whatever empty columns it gains."""
    rows = (
        {name: f"{cell:.14g}" if type(cell) in (int, float) else _plain(cell) for name, cell in row.items()}
        for row in table
    )
    return Counter(frozenset((name, text) for name, text in row.items() if text) for row in rows)


def _plain(value: object) -> str:
    """Return a cell's text without what saving it may change: line ends, blanks around it and the formula guard."""
    return "" if value is None else "\n".join(_unguarded(cell_text(value)).strip(BLANK).splitlines())


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int64" if abs(value) <= 2**53 else "string"
    return "double" if isinstance(value, float) else "string"


def _common(kinds: set[str]) -> str:
    if kinds == {"int64", "double"}:
        return "double"
    return next(iter(kinds)) if len(kinds) == 1 else "string"


def _typed(value: Any, kind: str) -> Any:
    return cell_text(value) if kind == "string" and value is not None else value


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(_FORMULA_STARTS) or text[:1] in ("\t", "\r")


def _inert(value: object) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe as text."""
    if value is None:
        return ""
    return f"'{cell_text(value)}" if isinstance(value, str) and _is_formula(value) else cell_text(value)


def _unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and (_is_formula(text[1:]) or text[1:2] == "\n") else text
