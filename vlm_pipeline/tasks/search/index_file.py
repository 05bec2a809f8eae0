"""The search index: one SQLite file, which may be read while it is written."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import IntEnum
from pathlib import Path
from threading import RLock

import numpy as np

from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.models.resolver import absolute_name
from vlm_pipeline.options.model import SEARCH_MODEL, ModelOptions
from vlm_pipeline.storage.formats import check_version
from vlm_pipeline.storage.paths import expand_home, vlm_home
from vlm_pipeline.tasks.search.words import as_stored

FORMAT_VERSION = 2
_APPLICATION = int.from_bytes(b"vlmi")
_TOKENIZER = "tokenize = 'porter unicode61 remove_diacritics 2'"
_FILES_BY_CONTENT = "CREATE INDEX IF NOT EXISTS files_by_content ON files (size, digest);"
_VECTORS = f"""
CREATE TABLE vectors (  -- a row for each picture, page or moment
    id INTEGER PRIMARY KEY,
    file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
    page INTEGER NOT NULL,  -- 0 for a plain picture or a video
    start REAL,  -- of a moment of a video, in seconds
    end REAL,
    print_state INTEGER NOT NULL,  -- 0: not looked at; 1: waits for the text reader; 2: read
    step REAL NOT NULL,
    codes BLOB NOT NULL  -- signed bytes; times `step`, they have unit length
);
CREATE UNIQUE INDEX vectors_by_place ON vectors (file, page, ifnull(start, -1));
CREATE INDEX vectors_unread ON vectors (file) WHERE print_state < 2;
CREATE VIRTUAL TABLE print USING fts5(text, {_TOKENIZER});  -- by vector
CREATE TRIGGER print_follows_vectors AFTER DELETE ON vectors BEGIN DELETE FROM print WHERE rowid = old.id; END;
"""
_SCHEMA = f"""
BEGIN;
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE files (
    id INTEGER PRIMARY KEY,
    path BLOB NOT NULL UNIQUE,  -- absolute, in the file system's bytes
    mount BLOB NOT NULL,  -- where its drive was mounted
    size INTEGER NOT NULL,
    time INTEGER NOT NULL,  -- of its last change, in ns
    digest TEXT,  -- XXH3-128 of its bytes; NULL until every page is done
    error TEXT,
    words_stamp INTEGER  -- of the sidecars that its words came from
);
{_FILES_BY_CONTENT}
CREATE VIRTUAL TABLE words USING fts5(own, given, {_TOKENIZER});  -- captions and keywords, by file
CREATE TRIGGER words_follow_files AFTER DELETE ON files BEGIN DELETE FROM words WHERE rowid = old.id; END;
{_VECTORS}
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# It is one transaction, so a kill leaves format 1. A page may be a PDF's, whose text can be had without the reader.
_FROM_FORMAT_1 = f"""
BEGIN IMMEDIATE;
ALTER TABLE vectors RENAME TO old_vectors;
{_VECTORS}
INSERT INTO vectors (file, page, print_state, step, codes) SELECT file, page, page = 0, step, codes FROM old_vectors;
DROP TABLE old_vectors;
UPDATE words SET own = as_stored(own), given = as_stored(given);
DROP INDEX IF EXISTS files_by_size;
{_FILES_BY_CONTENT}
PRAGMA user_version = 2;
COMMIT;
"""


class PrintState(IntEnum):
    """How much of the print on a picture or page is in the index."""

    UNSEEN = 0
    NEEDS_READER = 1  # A PDF's own text is in, and the rest is not.
    READ = 2


def index_path(named: str | os.PathLike[str] | None) -> Path:
    """Return the file that the user named, or else that of `vlm index`."""
    return expand_home(named) if named else vlm_home() / "index.sqlite"


def quantised(vector: Embeddings) -> tuple[float, bytes]:
    codes = np.rint(vector * (127 / (np.abs(vector).max() or 1)))
    return 1 / float(np.linalg.norm(codes) or 1), codes.astype(np.int8).tobytes()


class IndexFile:
    """Safe to share between threads."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.path, self._lock = path, RLock()
        if not create and not path.is_file():
            raise InputError(
                f"There is no index at {path}. Make one with `vlm index FOLDER`, or name it with [[index]]."
            )
        with self._errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            # A reader needs files beside the index. Where it cannot make them and no writer has, nothing is changing.
            is_frozen = not create and not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
            address = f"{path.absolute().as_uri()}?immutable=1" if is_frozen else path
            self._connection = sqlite3.connect(address, timeout=60, check_same_thread=False, uri=is_frozen)
            try:
                self._check(create)
            except BaseException:
                self.close()
                raise

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._errors(), self._connection:
            self._connection.execute("BEGIN")
            yield self._connection

    @property
    def settings(self) -> dict[str, str]:
        """`model` is a name to load it by, and `weights` tells it from any other."""
        with self.transaction() as sql:
            return dict(sql.execute("SELECT name, value FROM settings"))

    def model_options(self, placement: ModelOptions, named: str | None = None) -> ModelOptions:
        """Return the options of the search model that is named, or else of the index's own."""
        return placement.for_search(absolute_name(named or self.settings.get("model", SEARCH_MODEL)))

    def check_weights(self, weights: str) -> None:
        """Refuse a model whose vectors cannot be compared with those that the index holds."""
        made_with = self.settings.get("weights", weights)
        with self.transaction() as sql:
            if made_with != weights and sql.execute("SELECT 1 FROM vectors").fetchone():
                raise InputError(
                    f"{self.path} was made with {made_with}, and this is {weights}. "
                    "Use that model, or another [[index]]."
                )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _check(self, create: bool) -> None:
        sql = self._connection
        if create and not sql.execute("SELECT 1 FROM sqlite_master").fetchone():
            sql.execute("PRAGMA journal_mode = WAL")
            sql.executescript(_SCHEMA)
        if sql.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise InputError(f"{self.path} is not an index of vlm's. Name another file with [[index]].")
        check_version(self.path, self._version(), FORMAT_VERSION)
        if self._version() == 1:
            self._migrate(in_place=create)
        self._connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL")

    def _version(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    def _migrate(self, *, in_place: bool) -> None:
        """Bring format 1 up to date. If the file cannot be written, a search does so on a temporary copy."""
        if not in_place and not (os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)):
            with closing(self._connection) as original:
                self._connection = sqlite3.connect("", check_same_thread=False)
                original.backup(self._connection)
        self._connection.create_function("as_stored", 1, lambda text: text and as_stored(text))
        try:
            self._connection.executescript(_FROM_FORMAT_1)
        except sqlite3.OperationalError:
            self._connection.rollback()
            if self._version() == 1:  # Otherwise another process was quicker, and the new tables exist.
                raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise VlmError(
                f"Cannot use the index {self.path}: {error}. Check its permissions and the free space."
            ) from error
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self.path} is damaged or is no index ({error}). Name another file with [[index]]."
            ) from error
