"""A JSONL output. Rows are added as they finish, and put in input order at the end."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from xxhash import xxh3_128

from vlm_pipeline.runs.export.row_file import RowFile
from vlm_pipeline.runs.items import Outcome
from vlm_pipeline.runs.rows import clean_line, encode_row, flat_row, parse_row
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import RunEntry
from vlm_pipeline.storage.atomic import appending
from vlm_pipeline.tasks.base import Row


class JsonLinesFile(RowFile):
    """At every moment the file holds each item at most once. A row that is deleted from it is done again."""

    holds_results = True
    _lines: int | None = None  # How many lines the file has, if each is a result exactly as it is stored.
    _digest: xxh3_128 | None = None

    @contextmanager
    def open(self, state: RunState) -> Iterator[None]:
        self._appending = ExitStack()
        with super().open(state), self._appending:  # Windows replaces no file that is open.
            yield

    def begin(self, is_unchanged: bool) -> None:
        if not is_unchanged or self._lines != self.current.count(1):
            self.rewrite()
        self._open_for_appending()
        with self.path.open("rb") as file:
            self._digest = hashlib.file_digest(file, xxh3_128)

    def write(self, outcome: Outcome) -> None:
        assert self._digest
        super().write(outcome)
        with suppress(OSError):
            if self.path.stat().st_ino != self._inode:  # Many editors save by putting a new file in its place.
                self._open_for_appending()
        line = encode_row(outcome.row)
        self._append(line)
        self._digest.update(line)

    def expected_digest(self) -> str | None:
        return self._digest.hexdigest() if self._digest else super().expected_digest()

    def dump(self, ids: Sequence[int], file: BinaryIO) -> None:
        file.writelines(self.store.lines(ids))

    def read_edits(self, state: RunState, is_start: bool) -> None:
        """Lines are compared with the store by their hashes, so only those that differ are parsed."""
        store = self.store
        if not self.path.exists():
            store.remove([id for id, _ in store.select("settings")] if is_start else ())
            return
        with self.path.open("rb") as file, store.transaction() as sql:
            digest = hashlib.file_digest(file, xxh3_128).hexdigest()
            file.seek(0)
            lines = Counter(map(hash, file))
            self._lines, self.foreign_lines = lines.total(), []
            unseen: dict[bytes, list[RunEntry]] = {}
            plain = "SELECT id, row, settings NOT NULL AND edit IS NULL AND earlier IS NULL FROM entries"
            others = [id for id, line, is_plain in sql.execute(plain) if not (is_plain and _take(lines, line))]
            for entry in store.entries(others):
                if _take(lines, entry.line):
                    if entry.earlier:
                        store.update("earlier = NULL", [entry.id])
                    if entry.settings is None:
                        self._lines = None
                else:
                    unseen.setdefault(entry.key, []).append(entry)
            file.seek(0)
            new = (line for line in file if _take(lines, line)) if lines else ()
            if state.adopt(self._new_rows(state, new, unseen, is_start), store.fact("settings")):
                store.record("has_adopted", True)
            missing = [entry.id for entries in unseen.values() for entry in entries if not entry.edit]
            store.update("settings = NULL", missing if is_start else ())
            store.record("digest", digest)

    def _open_for_appending(self) -> None:
        self._appending.close()
        self._append = self._appending.enter_context(appending(self.path))
        self._inode = self.path.stat().st_ino

    def _new_rows(
        self, state: RunState, lines: Iterable[bytes], unseen: dict[bytes, list[RunEntry]], is_start: bool
    ) -> Iterator[tuple[bytes, Row, bytes, None]]:
        """Record the edits in lines that the store lacks, and yield the rows that it has no entry for."""
        for line in lines:
            row = parse_row(line)
            key = state.key(row) if row else b""
            if row and unseen.get(key):
                self._record_edit(unseen[key].pop(0), row)
            elif row and "error" not in row and is_start:
                yield key, row, clean_line(line), None
                if line.endswith(b"}\n"):
                    continue
            elif line.strip() and not (row and "error" in row) and (row or not _is_torn(line)):
                self.foreign_lines.append(clean_line(line))
            self._lines = None

    def _record_edit(self, entry: RunEntry, row: Row) -> None:
        found = flat_row(row)
        versions = [flat_row(each) for each in entry.versions()]
        cells = {name: found.get(name) for name in found | versions[0]}
        self.store.reconcile(entry, cells, versions, lambda cell, stored: cell == stored)


def _take(lines: Counter[int], line: bytes) -> bool:
    """Count off one copy of a line, if there is one left."""
    left = lines.pop(hash(line), 0)
    if left > 1:
        lines[hash(line)] = left - 1
    return left > 0


def _is_torn(line: bytes) -> bool:
    """Whether a kill cut the line short. A power cut can also leave zeros where the end of a file should be."""
    return line.startswith((b"{", b"\0")) and not line.endswith(b"\n")
