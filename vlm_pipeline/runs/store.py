"""What a run keeps between tries, in one SQLite file: each item's result, the user's edit, and what was exported."""

import json
import sqlite3
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from threading import RLock
from time import monotonic
from typing import Any, NamedTuple

from vlm_pipeline.errors import VlmError
from vlm_pipeline.runs.inputs.jsonl import parse_json
from vlm_pipeline.runs.items import batches
from vlm_pipeline.runs.rows import encode_row, with_edit
from vlm_pipeline.runs.settings import RunSettings
from vlm_pipeline.storage.atomic import SYNC_SECONDS, claimed, writing
from vlm_pipeline.storage.formats import check_version
from vlm_pipeline.tasks.base import Row

FORMAT_VERSION = 3  # Versions 1 and 2 were not SQLite files. See migration.py.
FILE_NAME = "run.sqlite"
_BY_ID = "json_each(?) AS wanted CROSS JOIN entries ON entries.id = wanted.value"  # CROSS keeps the order.
_SCHEMA = f"""
BEGIN;
CREATE TABLE settings (id INTEGER PRIMARY KEY, value TEXT NOT NULL UNIQUE);
CREATE TABLE entries (
    id INTEGER PRIMARY KEY,
    key BLOB NOT NULL,  -- a digest of the item's identity, which equal records share
    settings INTEGER,  -- what the result was made with; NULL if there is no result
    stamp INTEGER,  -- of the item's files; NULL if it is not known
    row BLOB NOT NULL,  -- a JSON line: the result as it is presented, or the last failure
    result BLOB,  -- the result before it was presented, if that differs from `row`
    checksum INTEGER,  -- CRC-32 of `row` and `result`
    edit BLOB,  -- the cells that the user changed
    earlier BLOB,  -- the row that the output file may still hold, until it is written again
    overwrite INTEGER  -- the settings of an unfinished overwrite that this entry is part of
);
CREATE TABLE facts (name BLOB PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;  -- what exporters record, as JSON
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class RunEntry(NamedTuple):
    """What a store holds of one item."""

    id: int
    key: bytes
    settings: int | None  # None if the item has no result, as after a failure.
    unedited: bytes
    edit: bytes | None
    earlier: bytes | None

    @property
    def row(self) -> Row:
        """The row with the user's edit in it."""
        row: Row = parse_json(self.unedited)
        return with_edit(row, parse_json(self.edit)) if self.edit else row

    @property
    def line(self) -> bytes:
        """The same row as a JSON line."""
        return encode_row(self.row) if self.edit else self.unedited

    def versions(self) -> list[Row]:
        """Return the row, and after it the earlier one if the output file may still hold that."""
        return [self.row, *([parse_json(self.earlier)] if self.earlier else [])]


def checksum_of(row: bytes, result: bytes | None) -> int:
    return zlib.crc32(row + result if result else row)


class Store:
    """The store in `folder`, which is made if need be. One process has it open at a time; its threads may share it.

    Args:
        folder: Where the file and its lock are kept.
        output: What to call the store when another process has it open.
    """

    def __init__(self, folder: Path, output: Path | None = None) -> None:
        self.folder, self.path = folder, folder / FILE_NAME
        self.was_damaged = False  # If so, the file was renamed and this store is empty.
        self._lock = RLock()
        self._synced = monotonic()
        with ExitStack() as stack:
            stack.enter_context(claimed(folder, output or folder))
            with self._errors():
                self._connect()
            self._claim = stack.pop_all()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Make several changes whole or not at all. A transaction inside another is part of it."""
        with self._lock, self._errors():
            if self._sql.in_transaction:
                yield self._sql
                return
            with self._sql:
                self._sql.execute("BEGIN")
                yield self._sql
            if monotonic() - self._synced > SYNC_SECONDS:
                self._sql.execute("PRAGMA wal_checkpoint")  # This is what puts commits on the device.
                self._synced = monotonic()

    def entries(self, ids: Iterable[int] | None = None) -> Iterator[RunEntry]:
        """Yield these entries in the order given, or else all in the order in which they were first saved."""
        return map(RunEntry._make, self.select("entries.key, settings, row, edit, earlier", ids))

    def lines(self, ids: Iterable[int]) -> Iterator[bytes]:
        """Yield the `line` of each of these entries, many joined together, which is much quicker than `entries`."""
        query = f"SELECT CASE WHEN edit IS NULL THEN row END FROM {_BY_ID}"
        for batch in batches(ids):
            with self.transaction() as sql:
                lines = [line for (line,) in sql.execute(query, (str(batch),))]
            yield b"".join(lines if all(lines) else (entry.line for entry in self.entries(batch)))

    def select(self, columns: str, ids: Iterable[int] | None = None) -> Iterator[tuple[Any, ...]]:
        """Yield each entry's id and these columns. The store may be changed meanwhile."""
        if ids is None:
            with self.transaction() as sql:
                ids = array("q", (id for (id,) in sql.execute("SELECT id FROM entries")))
        query = f"SELECT entries.id, {columns} FROM {_BY_ID}"
        for batch in batches(ids):
            with self.transaction() as sql:
                rows = sql.execute(query, (str(batch),)).fetchall()
            yield from rows

    def update(self, assignments: str, ids: Iterable[int], *values: object) -> None:
        """Make the same SQL assignments in each of these entries."""
        with self.transaction() as sql:
            sql.executemany(f"UPDATE entries SET {assignments} WHERE id = ?", ((*values, id) for id in ids))

    def edit(self, id: int, cells: Row) -> None:
        """Record the user's values for cells such as `caption` or `fields.total`. They outlast every later result."""
        with self.transaction():
            for entry in self.entries([id]):
                edit = parse_json(entry.edit or b"{}") | cells
                unedited = parse_json(entry.unedited)
                changes = {
                    name: value for name, value in edit.items() if with_edit(unedited, {name: value}) != unedited
                }
                self.update("edit = ?", [id], encode_row(changes) if changes else None)

    def reconcile(self, entry: RunEntry, cells: Row, versions: list[Row], is_same: Callable[[Any, Any], bool]) -> None:
        """Record as the user's those cells of an output file that none of the entry's flat `versions` has."""
        differing = {name: cell for name, cell in cells.items() if not is_same(cell, versions[0].get(name))}
        edits = {name: cell for name, cell in differing.items() if not is_same(cell, versions[-1].get(name))}
        if edits:
            self.edit(entry.id, edits)
        if entry.earlier and edits == differing:
            self.update("earlier = NULL", [entry.id])

    def revert(self, id: int) -> None:
        """Drop the user's edit of an entry."""
        self.update("edit = NULL", [id])

    def remove(self, ids: Iterable[int]) -> None:
        """Delete entries with their edits. A later run does their items again."""
        with self.transaction() as sql:
            sql.executemany("DELETE FROM entries WHERE id = ?", ((id,) for id in ids))

    def all_settings(self) -> dict[int, RunSettings]:
        with self.transaction() as sql:
            return {id: RunSettings(*json.loads(value)) for id, value in sql.execute("SELECT id, value FROM settings")}

    def settings_id(self, settings: RunSettings) -> int:
        with self.transaction() as sql:
            value = json.dumps(settings)
            sql.execute("INSERT OR IGNORE INTO settings (value) VALUES (?)", (value,))
            return int(sql.execute("SELECT id FROM settings WHERE value = ?", (value,)).fetchone()[0])

    def fact(self, name: str) -> Any:
        """Return what an exporter recorded under this name, or None."""
        with self.transaction() as sql:
            found = sql.execute("SELECT value FROM facts WHERE name = ?", (_encoded(name),)).fetchone()
            return found and json.loads(found[0])

    def record(self, name: str, value: object) -> None:
        with self.transaction() as sql:
            sql.execute("REPLACE INTO facts VALUES (?, ?)", (_encoded(name), json.dumps(value)))

    def copy_from(self, other: "Store") -> None:
        """Replace all that this store holds by what another holds."""
        with self._lock, self._errors():
            other._sql.backup(self._sql)

    def close(self) -> None:
        with self._lock, self._claim:
            self._sql.close()

    def _connect(self) -> None:
        try:
            self._sql = _open_checked(self.path)
        except sqlite3.OperationalError:
            raise
        except (sqlite3.DatabaseError, UnicodeError):
            with writing(self.path):
                self.path.replace(self.path.with_suffix(".damaged"))
                self.path.with_name(f"{FILE_NAME}-wal").unlink(missing_ok=True)
            self.was_damaged = True
            self._sql = _open_checked(self.path)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise VlmError(
                f"Cannot use {self.path}: {error}. Free some space or check its permissions, then run the same "
                "command again. If the file is damaged, delete it."
            ) from error


def _open_checked(path: Path) -> sqlite3.Connection:
    with ExitStack() as stack:
        sql = stack.enter_context(closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)))
        # With an exclusive lock the log needs no shared memory, which network drives lack.
        sql.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        version = sql.execute("PRAGMA user_version").fetchone()[0]
        check_version(path, version, FORMAT_VERSION)
        if sql.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError
        if not version:
            sql.executescript(_SCHEMA)
        stack.pop_all()
    return sql


def _encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass")
