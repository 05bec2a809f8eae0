"""Brings a search index up to date with its folders."""

import math
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TypedDict, cast

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.metadata.reading import sidecar_names, words_of
from vlm_pipeline.models.text_reader import can_have_text_reader
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool
from vlm_pipeline.runs.executors.dispatch import Dispatcher
from vlm_pipeline.runs.export.base import Exporter
from vlm_pipeline.runs.inputs.jsonl import json_records
from vlm_pipeline.runs.inputs.lists import ListFile
from vlm_pipeline.runs.inputs.pages import file_items
from vlm_pipeline.runs.inputs.paths import Paths, find_pictures
from vlm_pipeline.runs.items import Outcome, batches, file_digest, stamp_of
from vlm_pipeline.runs.options import RunnerOptions
from vlm_pipeline.runs.run import Run
from vlm_pipeline.storage.atomic import claimed
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import as_path, as_text, expand_home, state_folder
from vlm_pipeline.tasks.base import Item, Row
from vlm_pipeline.tasks.options import SceneOptions
from vlm_pipeline.tasks.search.index_file import IndexFile, PrintState
from vlm_pipeline.tasks.search.task import PRINT_ONLY, Indexing
from vlm_pipeline.tasks.search.words import as_stored

_VECTOR_COLUMNS = "page, start, end, print_state, step, codes"


class IndexCounts(TypedDict, total=False):
    """What an update did, as numbers of files."""

    indexed: int
    read: int  # gained their printed words, and were not encoded again
    failed: int
    unchanged: int
    moved: int
    removed: int
    unreachable: int  # kept, though their drive or folder is away


def update_index(
    path: Path,
    paths: Paths,
    follow: Callable[[Run], None],
    placement: ModelOptions,
    model: str | None = None,
    pool: ModelPool | None = None,
    *,
    runner: RunnerOptions | None = None,
    captions: Sequence[str | os.PathLike[str]] = (),
    prune: bool = False,
    videos: bool = False,
) -> IndexCounts:
    """Do what `Index.update` documents. `follow` iterates over the run, if there is anything to embed."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if link := next(filter(is_url, given), None):
        raise InputError(f"{link} is a URL, and an index holds files. Download it first.")
    claim = claimed(state_folder("runs") / digest(str(path.resolve())), path)
    with claim, closing(IndexFile(path, create=True)) as file:
        options = file.model_options(placement, model)
        executor = Dispatcher(options, runner or RunnerOptions(), pool)
        update = _IndexUpdate(file)
        roots = [_absolute(expand_home(each)) for each in given]
        # A folder that the index knows may be empty or away without being a mistake.
        pictures = find_pictures(
            [each for each, root in zip(given, roots, strict=True) if os.path.lexists(root) or not update.knows(root)],
            may_be_empty=any(map(update.knows, roots)),
            videos=videos,
        )
        update.set_model(options.model, str(executor.settings(Indexing()).values["model"]))
        pictures = list(dict.fromkeys(map(_absolute, pictures)))
        items = update.plan(pictures)
        for root in roots:
            update.remove_missing(root, prune)
        update.read_words(pictures, map(expand_home, captions))
        if items:
            follow(Run(Indexing(), items, executor, [update]))
        return cast(IndexCounts, dict(+update.counts))


class _IndexUpdate(Exporter):
    def __init__(self, file: IndexFile) -> None:
        self.counts: Counter[str] = Counter()
        self._file = file
        self._left: Counter[str] = Counter()  # pages, by path
        self._digests: dict[str, str | None] = {}  # of the files in flight
        self._has_reader = cache(can_have_text_reader)
        self._mount_of = lru_cache(256)(_mount_point)

    def knows(self, root: str) -> bool:
        with self._file.transaction() as sql:
            return _under(sql, root).fetchone() is not None

    def set_model(self, model: str, weights: str) -> None:
        self._file.check_weights(weights)
        with self._file.transaction() as sql:
            sql.executemany("REPLACE INTO settings VALUES (?, ?)", (("model", model), ("weights", weights)))

    def plan(self, pictures: Iterable[str]) -> list[Item]:
        """A file that only moved, or was copied or touched, takes its vectors and its print along."""
        items = []
        for group in batches(pictures):
            with self._file.transaction() as sql:
                items += [item for path in group for item in self._items_of(sql, path)]
        return items

    def remove_missing(self, root: str, prune: bool) -> None:
        with self._file.transaction() as sql:
            missing = [row for row in _under(sql, root) if not os.path.lexists(row[1])]
            is_reachable = lru_cache(None)(partial(_is_reachable, root=os.fsencode(root)))
            places = ((id, os.path.dirname(path), mount) for id, path, mount in missing)  # noqa: PTH120
            gone = [(id,) for id, folder, mount in places if prune or is_reachable(folder, mount)]
            sql.executemany("DELETE FROM files WHERE id = ?", gone)
        self.counts += Counter(removed=len(gone), unreachable=len(missing) - len(gone))

    def read_words(self, pictures: Iterable[str], captions: Iterable[Path]) -> None:
        for group in batches(pictures):
            with self._file.transaction() as sql:
                for path in group:
                    known = sql.execute(
                        "SELECT id, words_stamp FROM files WHERE path = ?", (os.fsencode(path),)
                    ).fetchone()
                    if known and known[1] != (stamp := stamp_of((path, *sidecar_names(path)))):
                        _set_words(sql, known[0], "own", words_of(path))
                        sql.execute("UPDATE files SET words_stamp = ? WHERE id = ?", (stamp, known[0]))
        for listing in captions:
            self._read_captions(listing)

    def known_result(self, item: Item) -> Row | None:
        """Digest a file before it is read, so that a later change never passes for what was embedded."""
        path = as_path(item.fields["path"])
        if path not in self._digests and PRINT_ONLY not in item.fields:
            self._digests[path] = file_digest(path)
        return None

    def write(self, outcome: Outcome) -> None:
        row, path = outcome.row, as_path(outcome.row["path"])
        self._left[path] -= 1
        with self._file.transaction() as sql:
            if not (
                known := sql.execute("SELECT id, error FROM files WHERE path = ?", (os.fsencode(path),)).fetchone()
            ):
                self.counts["failed"] += 1
                return
            if PRINT_ONLY in row:
                # A file that fails is not tried again until it changes.
                _set_print(sql, row[PRINT_ONLY], row.get("print"), row.get("print_state", PrintState.READ))
                self.counts["failed" if "error" in row else "read"] += not self._left[path]
                return
            if "vector" in row:
                place = row.get("page", 0), row.get("start"), row.get("end")
                _add_vector(sql, known[0], (*place, row["print_state"], *row["vector"]), as_stored(row["print"]))
            error, is_done = row.get("error") or known[1], not self._left[path]
            content = (self._digests.pop(path, None) or file_digest(path)) if is_done else None
            sql.execute(
                "UPDATE files SET error = ?, digest = ? WHERE id = ?", (error and _storable(error), content, known[0])
            )
        self.counts["failed" if error else "indexed"] += is_done

    def _items_of(self, sql: sqlite3.Connection, path: str) -> list[Item]:
        name = os.fsencode(path)
        with suppress(OSError):  # then its task fails, and says why
            status = os.stat(path)  # noqa: PTH116
            known = sql.execute("SELECT size, time, digest, id FROM files WHERE path = ?", (name,)).fetchone()
            if known and known[:2] == (status.st_size, status.st_mtime_ns) and known[2]:
                return self._unread_items(sql, path, known[3], "unchanged")
            indexed = "SELECT id FROM files WHERE size = ? AND digest NOT NULL AND error IS NULL"
            content = file_digest(path) if sql.execute(indexed, (status.st_size,)).fetchone() else None
            (same,) = sql.execute(f"{indexed} AND digest = ?", (status.st_size, content)).fetchone() or (None,)
            vectors = sql.execute(
                f"SELECT {_VECTOR_COLUMNS}, text FROM vectors LEFT JOIN print ON print.rowid = id WHERE file = ?",
                (same,),
            ).fetchall()
            (given,) = sql.execute("SELECT given FROM words WHERE rowid = ?", (same,)).fetchone() or (None,)
            mount = os.fsencode(self._mount_of(os.path.dirname(path)))  # noqa: PTH120
            (id,) = sql.execute(
                "INSERT INTO files (path, mount, size, time, digest) VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (path) "
                "DO UPDATE SET mount = ?2, size = ?3, time = ?4, digest = ?5, error = NULL RETURNING id",
                (name, mount, status.st_size, status.st_mtime_ns, content if vectors else None),
            ).fetchone()
            sql.execute("DELETE FROM vectors WHERE file = ?", (id,))
            if given or (known and same != id and known[:2] != (status.st_size, status.st_mtime_ns)):
                _set_words(sql, id, "given", given or "")  # Empty, as against NULL, marks a picture that was replaced.
            if vectors:
                for *columns, text in vectors:
                    _add_vector(sql, id, columns, text)
                return self._unread_items(sql, path, id, "unchanged" if known else "moved")
        return self._all_items(path)

    def _all_items(self, path: str) -> list[Item]:
        items = file_items(path, scenes=SceneOptions())
        self._left[path] = len(items)
        return items

    def _unread_items(self, sql: sqlite3.Connection, path: str, file: int, otherwise: str) -> list[Item]:
        """The items of an embedded file whose print can now be read. A file with none counts as `otherwise`."""
        moments = "SELECT 1 FROM vectors WHERE file = ? AND print_state < 2 AND start NOT NULL"
        if sql.execute(moments, (file,)).fetchone() and self._has_reader():
            # The index does not record which frame stood for a scene, so a video is done again.
            sql.execute("DELETE FROM vectors WHERE file = ?", (file,))
            sql.execute("UPDATE files SET digest = NULL WHERE id = ?", (file,))
            return self._all_items(path)
        query = "SELECT id, page, print_state FROM vectors WHERE file = ? AND print_state < 2 AND start IS NULL"
        items = [
            Item({"path": as_text(path), PRINT_ONLY: id} | ({"page": page} if page else {}), images=(path,))
            for id, page, state in sql.execute(query, (file,)).fetchall()
            if state == PrintState.UNSEEN or self._has_reader()
        ]
        if items:
            self._left[path] = len(items)
        else:
            self.counts[otherwise] += 1
        return items

    def _read_captions(self, listing: Path) -> None:
        texts: dict[str, list[str]] = {}
        scenes = 0
        with ListFile(listing).open() as source:
            for _, row in json_records(source):
                if isinstance(row, InputError):
                    raise InputError(f"Cannot use {listing}. {row.template}")
                if "start" in row:  # Captions count for a whole file, so each would match all of a video's scenes.
                    scenes += 1
                    continue
                keywords = row.get("keywords")
                said = [row.get("caption"), *(keywords if isinstance(keywords, list) else ())]
                texts.setdefault(str(row.get("path")), []).extend(each for each in said if isinstance(each, str))
        matched = outdated = 0
        written = listing.stat().st_mtime_ns if listing.is_file() else math.inf
        with self._file.transaction() as sql:
            for path, lines in texts.items():
                # Its paths start from where it was made, which is usually here or beside it.
                names = [os.fsencode(_absolute(Path(folder, as_path(path)))) for folder in (".", listing.parent)]
                query = "SELECT id, time, given FROM files LEFT JOIN words ON words.rowid = id WHERE path IN (?, ?)"
                for id, changed, given in sql.execute(query, names).fetchmany(1):
                    matched += 1
                    if given == "" and changed > written:
                        outdated += 1
                    elif lines:
                        _set_words(sql, id, "given", "\n".join(lines))
        if scenes:
            notify(f"Captions of scenes in {listing} are left out, as scenes are found by their pictures: {scenes:,}.")
        if outdated:
            notify(f"Captions in {listing} that are left out, as their pictures were replaced since: {outdated:,}.")
        if matched < len(texts):
            notify(f"Pictures in {listing} that are not in the index: {len(texts) - matched:,} of {len(texts):,}.")


def _absolute(path: str | Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (links stay, as the user knows them)


def _under(sql: sqlite3.Connection, root: str) -> sqlite3.Cursor:
    prefix = os.fsencode(os.path.join(root, ""))  # noqa: PTH118
    bounds = os.fsencode(root), prefix, prefix[:-1] + bytes([prefix[-1] + 1])
    return sql.execute("SELECT id, path, mount FROM files WHERE path = ? OR (path > ? AND path < ?)", bounds)


def _mount_point(folder: str) -> str:
    place = Path(folder).resolve()
    return str(next(each for each in (place, *place.parents) if os.path.ismount(each)))


def _is_reachable(folder: bytes, mount: bytes, root: bytes) -> bool:
    """Whether a missing file was deleted. An unplugged drive leaves no folder at its place, or an empty one."""
    while not os.path.lexists(folder) and len(folder) > len(root):
        folder = os.path.dirname(folder)  # noqa: PTH120
    with suppress(OSError), closing(os.scandir(folder)) as entries:
        return os.path.ismount(mount) and any(entries)
    return False


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _set_words(sql: sqlite3.Connection, file: int, column: str, text: str) -> None:
    if not sql.execute(f"UPDATE words SET {column} = ? WHERE rowid = ?", (as_stored(text), file)).rowcount and text:
        sql.execute(f"INSERT INTO words (rowid, {column}) VALUES (?, ?)", (file, as_stored(text)))


def _add_vector(sql: sqlite3.Connection, file: int, columns: Sequence[object], stored_print: str | None) -> None:
    added = sql.execute(f"INSERT INTO vectors (file, {_VECTOR_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)", (file, *columns))
    if stored_print:
        sql.execute("INSERT INTO print (rowid, text) VALUES (?, ?)", (added.lastrowid, stored_print))


def _set_print(sql: sqlite3.Connection, vector: int, text: str | None, state: PrintState) -> None:
    if sql.execute("UPDATE vectors SET print_state = ? WHERE id = ?", (state, vector)).rowcount and text:
        sql.execute("REPLACE INTO print (rowid, text) VALUES (?, ?)", (vector, as_stored(text)))
