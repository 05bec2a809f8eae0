"""Rows as JSON lines and as the cells of a table, and edits to them."""

import json
from collections.abc import Container

from vlm_pipeline.images.scenes import clock_time
from vlm_pipeline.runs.inputs.jsonl import parse_json
from vlm_pipeline.tasks.base import Row

_ENCODER = json.JSONEncoder(ensure_ascii=False)


def encode_row(row: Row) -> bytes:
    """Return a row's line. Half a surrogate pair, as in a misencoded file name, becomes its JSON escape."""
    return _ENCODER.encode(row).encode("utf-8", "backslashreplace") + b"\n"


def parse_row(line: bytes) -> Row | None:
    """Return the row that a line holds, or None if it holds something else."""
    try:
        row = parse_json(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def clean_line(line: bytes) -> bytes:
    """Return a line without a byte-order mark, and with a plain line end."""
    return line.removeprefix(b"\xef\xbb\xbf").rstrip() + b"\n"


def flat_row(row: Row, given: Container[str] = ()) -> Row:
    """Give each entry of an object its own cell, such as `fields.total`. Fields `given` in the input stay whole."""
    nested = [name for name in row if isinstance(row[name], dict) and (name == "fields" or name not in given)]
    entries = {f"{name}.{key}": value for name in nested for key, value in row[name].items()}
    return {name: value for name, value in row.items() if name not in nested} | entries if nested else row


def cell_text(value: object) -> str:
    """Return text as it is, and any other value as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode("utf-8", "backslashreplace").decode()


def with_edit(row: Row, edit: Row) -> Row:
    """Return the row with the edit's cells in place of its own. None removes a cell, or makes a nested one null.

    A field that has been corrected is no longer doubtful.
    """
    row = dict(row)
    for name, value in edit.items():
        outer, dot, inner = name.partition(".")
        if dot and name not in row and isinstance(row.get(outer), dict):
            if outer == "fields" and inner in (row.get("doubts") or ()) and row[outer].get(inner) != value:
                row["doubtful"] = [each for each in row.get("doubtful", ()) if each != inner]
                row["doubts"] = {field: reason for field, reason in row["doubts"].items() if field != inner}
            row[outer] = row[outer] | {inner: value}
        elif value is None:
            row.pop(name, None)
        else:
            row[name] = value
    return row


def place_of(row: Row) -> str:
    """Return what follows a file's name to tell its rows apart, such as ", page 2" or ", 0:05 to 0:12"."""
    if isinstance(row.get("start"), float) and isinstance(row.get("end"), float):
        start, end = clock_time(row["start"]), clock_time(row["end"])
        return (
            f", from {start}" if row["start"] == row["end"] else f", {start} to {end}"
        )  # What was cut off has no end.
    return f", page {row['page']}" if "page" in row else ""
