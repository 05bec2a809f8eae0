"""Takes up a run whose state has format version 1."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vlm_pipeline.runs.export.journal import key_of, parse_row
from vlm_pipeline.runs.export.stamps import StampLog, stamp_of
from vlm_pipeline.runs.inputs.system_folders import system_folder_in
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.paths import as_path
from vlm_pipeline.tasks.base import Item, Row, Task, encode_row


def adopt_version_1(journal: Path, task: Task, items: Iterable[Item], old: list[str], stamps: StampLog) -> None:
    """It kept every item's stamp in the state, and spelt a file's name as the locale of the time did."""
    unchanged, respelt = set(old), {}
    for item in (item for item in items if item.images):
        found = next((row for row in _spellings(item.fields) if _old_stamp(task, row, item.images) in unchanged), None)
        stamp = stamp_of(item.images)
        stamps.adopt(key_of(task, item.fields), stamp ^ 1 if found is None else stamp)
        if found not in (None, item.fields):
            respelt[key_of(task, found)] = item.fields["path"]
    if respelt and journal.exists():
        with replacing(journal) as draft, journal.open("rb") as file:
            for line in file:
                path = respelt.get(key_of(task, row)) if (row := parse_row(line)) else None
                draft.write(encode_row(row | {"path": path}) if row and path else line)


def count_system_files(lines: Iterable[bytes]) -> int:
    """Version 1 also took thumbnails and deleted files. That they are gone is no sign of another input."""
    paths = ((parse_row(line) or {}).get("path") for line in lines)
    return sum(isinstance(path, str) and system_folder_in(path) is not None for path in paths)


def _spellings(fields: Row) -> list[Row]:
    if not isinstance(path := fields.get("path"), str) or path.isascii():
        return [fields]
    names = [path, as_path(path)]
    with suppress(UnicodeError):
        data = path.encode("utf-8", "surrogateescape")
        names += [data.decode(encoding, "surrogateescape") for encoding in ("ascii", "latin-1")]
    return [fields | {"path": name} for name in names]


def _old_stamp(task: Task, fields: Row, images: Iterable[str]) -> str:
    identity = fields if isinstance(now := task.identity(fields), dict) else now  # of a record, every field counted
    key = hashlib.blake2b(json.dumps(identity, sort_keys=True).encode(), digest_size=16).digest()
    digest = hashlib.blake2b(key, digest_size=8)
    for image in images:
        with suppress(OSError, ValueError):
            status = os.stat(image)  # noqa: PTH116
            digest.update(f"{status.st_size},{status.st_mtime_ns};".encode())
    return digest.hexdigest()
