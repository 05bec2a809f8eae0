"""A JSONL file that rows are added to as they finish, and that is put in input order at the end."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress, count, pairwise
from pathlib import Path

import msgspec

from vlm_pipeline.runs.export.stamps import StampLog
from vlm_pipeline.runs.inputs.jsonl import parse_json
from vlm_pipeline.storage.atomic import appending, replacing, writing
from vlm_pipeline.tasks.base import Outcome, Row, Spool, Task, encode_row

_MISSING = -1
_pack = msgspec.msgpack.Encoder(order="sorted").encode


@dataclass
class ResumeScan:
    """How the lines of a file stand to the tasks of a run. A line is known by its offset."""

    offsets: "array[int]"  # of each task's finished row
    strays: list[int] = field(default_factory=list)  # finished rows that no task claims, and foreign lines
    failed: int = 0
    is_clean: bool = True  # no failed rows and no torn end, so that rows can be added straight away

    @property
    def finished(self) -> int:
        return len(self.offsets) - self.offsets.count(_MISSING)


def no_rows(items: Spool) -> ResumeScan:
    return ResumeScan(array("q", [_MISSING]) * len(items))


def scan_rows(path: Path, task: Task, items: Spool, stamps: StampLog) -> ResumeScan:
    """Rows are matched by what they say of their item, so a caption that was corrected in the file is kept."""
    found = no_rows(items)
    lines, repeats = _finished_lines(path, task, found) if path.exists() else ({}, {})
    for place, item in enumerate(items):
        if not lines:
            break
        key = key_of(task, item.fields)
        if key in lines and (not item.images or stamps.is_current(key, item.images)):
            found.offsets[place] = lines.pop(key)
            if repeats.get(key):
                lines[key] = repeats[key].pop()
    found.strays += [*lines.values(), *(offset for offsets in repeats.values() for offset in offsets)]
    return found


def _finished_lines(path: Path, task: Task, found: ResumeScan) -> tuple[dict[bytes, int], dict[bytes, list[int]]]:
    """Each item's first row, and the further rows of equal records, last first."""
    lines: dict[bytes, int] = {}
    repeats: dict[bytes, list[int]] = {}
    offset, line = 0, b"\n"
    with path.open("rb") as file:
        for line in file:
            if (row := parse_row(line)) is None or "error" in row:
                found.is_clean = False
                found.failed += row is not None
                if row is None and line.strip() and not _is_torn(line):
                    found.strays.append(offset)
            elif lines.setdefault(key := key_of(task, row), offset) != offset:
                repeats.setdefault(key, []).append(offset)
            offset += len(line)
    found.is_clean &= line.endswith(b"\n")
    for offsets in repeats.values():
        offsets.reverse()
    return lines, repeats


def has_answers(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return any(row is not None and "error" not in row for row in map(parse_row, file))


def parse_row(line: bytes) -> Row | None:
    try:
        row = parse_json(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _is_torn(line: bytes) -> bool:
    """A power cut can leave zeros where the end of a file should be."""
    return line.startswith((b"{", b"\0")) and not line.endswith((b"}\n", b"}\r\n"))


def key_of(task: Task, row: Row) -> bytes:
    """Stamps are stored under this, so it is part of the state's format."""
    identity = task.identity(row)
    try:
        data = _pack(identity)
    except (UnicodeError, OverflowError):  # half a surrogate pair, or a huge integer
        data = json.dumps(identity, sort_keys=True).encode()
    return hashlib.blake2b(data, digest_size=16).digest()


class Journal:
    """At every moment the file holds each item at most once."""

    def __init__(self, path: Path, found: ResumeScan) -> None:
        """Keeps the finished rows of `found`, and nothing else."""
        self._path = path
        self._offsets = found.offsets
        if not found.finished:
            with writing(path):
                path.write_bytes(b"")
        elif found.strays or not found.is_clean:
            self._rewrite()

    @contextmanager
    def open(self) -> Iterator[None]:
        with appending(self._path) as self._append:
            yield

    def has(self, place: int) -> bool:
        return self._offsets[place] != _MISSING

    def add(self, outcome: Outcome) -> None:
        self._offsets[outcome.place] = self._append(encode_row(outcome.row))

    def places(self) -> Iterator[int]:
        return compress(count(), map(_MISSING.__ne__, self._offsets))

    def rows(self) -> Iterator[Row]:
        """In input order."""
        return map(parse_json, read_lines(self._path, self._present()))

    def sort(self) -> None:
        """Call it when the file is not open."""
        if any(first > second for first, second in pairwise(self._present())):
            self._rewrite()

    def _present(self) -> Iterator[int]:
        return filter(_MISSING.__ne__, self._offsets)

    def _rewrite(self) -> None:
        moved, offset = array("q", self._offsets), 0
        with replacing(self._path) as draft:
            for place, line in zip(self.places(), read_lines(self._path, self._present()), strict=True):
                moved[place] = offset
                offset += draft.write(line)
        self._offsets = moved


def read_lines(path: Path, offsets: Iterable[int]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            yield file.readline().removeprefix(b"\xef\xbb\xbf").rstrip() + b"\n"
