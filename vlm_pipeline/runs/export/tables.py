"""Rows as CSV or Parquet."""

import csv
import io
import json
from collections.abc import Callable, Container, Iterator
from itertools import islice
from typing import Any, BinaryIO

from vlm_pipeline.tasks.base import Row

Rows = Callable[[], Iterator[Row]]  # called once for the columns, and again for the values

ROW_GROUP = 10_000
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def write_csv(rows: Rows, file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text)
    columns = _columns(rows)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows())
    text.detach()


def write_parquet(rows: Rows, file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = _columns(rows)
    rest = rows()
    schema = pa.schema([(_text(name), pa.type_for_alias(kind)) for name, kind in columns.items()])
    with pq.ParquetWriter(file, schema) as writer:
        while group := list(islice(rest, ROW_GROUP)):
            values = [[_typed(row.get(name), kind) for row in group] for name, kind in columns.items()]
            writer.write_table(pa.table(values, schema=schema))


TABLE_WRITERS = {".csv": write_csv, ".parquet": write_parquet}


def flat_row(row: Row, given: Container[str]) -> Row:
    """Each entry of a result that is an object gets a column. Fields that were `given` in the input stay whole."""
    nested = [
        name for name, value in row.items() if isinstance(value, dict) and (name == "fields" or name not in given)
    ]
    entries = {f"{name}.{key}": value for name in nested for key, value in row[name].items()}
    return {name: value for name, value in row.items() if name not in nested} | entries if nested else row


def _columns(rows: Rows) -> dict[str, str]:
    """Each column's Arrow type, in order of appearance. `error` is always there, and last."""
    kinds: dict[str, set[str]] = {}
    for row in rows():
        for name, value in row.items():
            kinds.setdefault(name, set()).update(() if value is None else (_kind(value),))
    kinds["error"] = kinds.pop("error", set())
    return {name: _common(found) for name, found in kinds.items()}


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
    return _text(value) if kind == "string" and value is not None else value


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode("utf-8", "backslashreplace").decode()


def _inert(value: object) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe as text."""
    if value is None:
        return ""
    is_formula = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r"))
    return f"'{_text(value)}" if is_formula else _text(value)
