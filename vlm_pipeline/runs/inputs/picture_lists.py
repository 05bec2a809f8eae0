"""The pictures that a list names."""

import os
import unicodedata
from collections.abc import Iterable, Iterator

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.images.suffixes import DOCUMENT_SUFFIXES, PHOTO_SUFFIXES
from vlm_pipeline.runs.inputs.delimited import Table
from vlm_pipeline.runs.inputs.jsonl import Record, json_records
from vlm_pipeline.runs.inputs.lists import JSON_SUFFIXES, TABLE_SUFFIXES, ListFile
from vlm_pipeline.storage.paths import as_path

LIST_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")  # the last is Excel's name for TSV
_PICTURE_SUFFIXES = tuple(PHOTO_SUFFIXES | DOCUMENT_SUFFIXES)
_KEYS = ("path", "image", "images", "imagepath", "filepath", "sourcefile", "file", "filename", "imageurl", "url")


def is_picture_name(text: object) -> bool:
    return isinstance(text, str) and text.lower().endswith(_PICTURE_SUFFIXES)


def locate(entry: str, folder: str) -> str:
    """The file that an entry names, in a list that is in `folder`. That is empty, or ends with a separator."""
    if is_url(entry):
        return entry
    if entry.startswith(("~/", "~\\")):
        entry = os.path.expanduser(entry)  # noqa: PTH111
    is_absolute = entry[0] == "/" or (os.name == "nt" and os.path.isabs(entry))  # noqa: PTH117
    folder = "" if is_absolute else folder
    if entry.isascii() and "\\" not in entry:
        return folder + entry
    # It may have been written on Windows, or with accents as macOS stores them, or in this locale's encoding.
    slashed = entry.replace("\\", "/")
    spellings = (entry, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    paths = dict.fromkeys(folder + name for each in spellings for name in (as_path(each), each))
    return next(filter(os.path.lexists, paths), folder + as_path(slashed))


def listed_pictures(file: ListFile) -> list[str]:
    """Its other columns are not used."""
    folder = os.path.join(os.path.dirname(file.path), "")  # noqa: PTH118, PTH120 ("." would show in every row)
    with file.open() as source:
        if source.is_json:
            entries = _entries(json_records(source), None, file)
        else:
            table = Table(source)
            has_header = table.find_header(lambda cell: _plain(cell) in _KEYS)
            column = None if has_header else table.find_column(lambda cell: is_picture_name(cell) or is_url(cell))
            entries = _entries(table.records() if has_header or column else (), column, file)
        return [locate(entry.removeprefix("./"), folder) for entry in entries]


def _entries(records: Iterable[Record], key: str | None, file: ListFile) -> Iterator[str]:
    empty = []
    for line, record in records:
        if isinstance(record, InputError):
            raise InputError(f"Cannot use the list {file.path}. {record.template}")
        value = record.get(key := key or _picture_key(record) or "")
        entries = [] if value in (None, "") else value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str) and entry.strip() for entry in entries):
            raise InputError(f"Line {line} of {file.path} has no path in its field {key!r}. Give a path or a URL.")
        if not entries:
            empty.append(line)
        yield from (entry.strip() for entry in entries)
    if not key:
        raise InputError(f"{file.path} lists no pictures. Give it a column or field named path.")
    if empty:
        notify(
            f"Passed over records of {file.path} that name no picture: {len(empty):,}, the first at line {empty[0]}."
        )


def _picture_key(record: dict[str, object]) -> str | None:
    """A field whose value is named as a picture comes first, and then one that has a usual name."""
    ranks = {name: _KEYS.index(_plain(name)) for name, value in record.items() if value and _plain(name) in _KEYS}
    usual = sorted(ranks, key=ranks.__getitem__)
    return next((name for name in (*usual, *record) if is_picture_name(record[name])), usual[0] if usual else None)


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace(" ", "").replace("-", "")
