"""A JSONL file that rows are added to as they finish, and that is put in input order at the end."""

import hashlib
import json
import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from time import monotonic

from vlm_pipeline.batch.tasks import Outcome, Row, Task, Workload, encode_row
from vlm_pipeline.storage.atomic import replacing, writing

SYNC_SECONDS = 1.0  # the most that a power cut loses; a kill loses no finished row
_MISSING = -1


@dataclass
class ResumeScan:
    """How the lines of a file stand to the tasks of a run. A line is known by its offset."""

    offsets: "array[int]" = field(default_factory=lambda: array("q"))  # of each task's finished row
    strays: list[int] = field(default_factory=list)  # finished rows that no task claims, and foreign lines
    stamps: list[str] = field(default_factory=list)
    failed: int = 0
    is_clean: bool = True  # no failed rows and no torn end, so that rows can be added straight away

    @property
    def finished(self) -> int:
        return len(self.offsets) - self.offsets.count(_MISSING)


def scan_rows(path: Path | None, work: Workload, tasks: Iterable[Task], old_stamps: Iterable[str]) -> ResumeScan:
    """Rows are matched by what they say of their item, so a caption that was corrected in the file is kept."""
    found, unchanged = ResumeScan(), set(old_stamps)
    lines = _finished_lines(path, work, found) if path and path.exists() else {}
    for task in tasks:
        key = _key(work, task.fields)
        if task.images:
            found.stamps.append(_stamp(key, task.images))
        is_current = not task.images or found.stamps[-1] in unchanged
        found.offsets.append(lines[key].pop() if is_current and lines.get(key) else _MISSING)
    found.strays += (offset for offsets in lines.values() for offset in offsets)
    return found


def _finished_lines(path: Path, work: Workload, found: ResumeScan) -> dict[bytes, list[int]]:
    lines: dict[bytes, list[int]] = {}
    offset = 0
    with path.open("rb") as file:
        for line in file:
            row = _parse(line)
            is_finished = _is_finished(row)
            if row is not None and is_finished:
                lines.setdefault(_key(work, row), []).append(offset)
            elif row is not None:
                found.failed += 1
            elif line.strip() and not _is_torn(line):
                found.strays.append(offset)
            found.is_clean = found.is_clean and is_finished and line.endswith(b"\n")
            offset += len(line)
    for offsets in lines.values():
        offsets.reverse()  # equal records take their rows from the end of the list, first row first
    return lines


def has_answers(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return any(map(_is_finished, map(_parse, file)))


def _is_finished(row: Row | None) -> bool:
    return row is not None and "error" not in row


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    return None


def _is_torn(line: bytes) -> bool:
    """A power cut can leave zeros where the end of a file should be."""
    return line.startswith((b"{", b"\0")) and not line.endswith((b"}\n", b"}\r\n"))


def _key(work: Workload, row: Row) -> bytes:
    return hashlib.blake2b(json.dumps(work.identity(row), sort_keys=True).encode(), digest_size=16).digest()


def _stamp(key: bytes, images: Iterable[str]) -> str:
    digest = hashlib.blake2b(key, digest_size=8)
    for image in images:
        with suppress(OSError, ValueError):  # a URL, or a missing file
            status = Path(image).stat()
            digest.update(f"{status.st_size},{status.st_mtime_ns};".encode())
    return digest.hexdigest()


class Journal:
    """At every moment the file holds each item at most once."""

    def __init__(self, path: Path, found: ResumeScan) -> None:
        """Keeps the finished rows of `found`, and nothing else."""
        self._path = path
        self._offsets = found.offsets
        self._synced = monotonic()
        if not found.finished:
            with writing(path):
                path.write_bytes(b"")
        elif found.strays or not found.is_clean:
            self._rewrite()
        with writing(path):
            self._file = path.open("ab", buffering=0)

    def has(self, place: int) -> bool:
        return self._offsets[place] != _MISSING

    def add(self, outcome: Outcome) -> None:
        with writing(self._path):
            offset, rest = self._file.tell(), memoryview(encode_row(outcome.row))
            while rest:
                rest = rest[self._file.write(rest) :]
            self._offsets[outcome.place] = offset
            if monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = monotonic()

    def places(self) -> Iterator[int]:
        return filter(self.has, range(len(self._offsets)))

    def rows(self) -> Iterator[Row]:
        """In input order."""
        return map(json.loads, read_lines(self._path, self._present()))

    def close(self) -> None:
        with writing(self._path), self._file:
            os.fsync(self._file.fileno())

    def sort(self) -> None:
        """Call it after `close`."""
        if any(first > second for first, second in pairwise(self._present())):
            self._rewrite()

    def _present(self) -> Iterator[int]:
        return (offset for offset in self._offsets if offset != _MISSING)

    def _rewrite(self) -> None:
        moved = array("q", self._offsets)
        with replacing(self._path) as draft:
            for place, line in zip(self.places(), read_lines(self._path, self._present()), strict=True):
                moved[place] = draft.tell()
                draft.write(line)
        self._offsets = moved


def read_lines(path: Path, offsets: Iterable[int]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            yield file.readline().removeprefix(b"\xef\xbb\xbf").rstrip() + b"\n"
