"""How a run's items stand to its store.

An item is done if the store has a result for it, and its files and the settings that decide results are unchanged.
"""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count

import msgspec

from vlm_pipeline.errors import notify
from vlm_pipeline.runs.inputs.jsonl import parse_json
from vlm_pipeline.runs.items import Items, Outcome, batches, stamp_of
from vlm_pipeline.runs.rows import encode_row
from vlm_pipeline.runs.settings import RunSettings
from vlm_pipeline.runs.store import Store, checksum_of
from vlm_pipeline.tasks.base import Row, Task

_pack = msgspec.msgpack.Encoder(order="sorted").encode
_UNKNOWN = -1
_INSERT = "INSERT INTO entries (key, settings, stamp, row, result, checksum) VALUES (?, ?, ?, ?, ?, ?)"


def key_of(identity: object) -> bytes:
    """Return the digest that an item is stored under. It is part of the store's format."""
    try:
        data = _pack(identity)
    except (UnicodeError, OverflowError):  # Half a surrogate pair, or a huge integer.
        data = json.dumps(identity, sort_keys=True).encode()
    return hashlib.blake2b(data, digest_size=16).digest()


class RunState:
    """Finds what is done, and saves what is new. Exporters get it when they are opened."""

    def __init__(
        self,
        task: Task,
        items: Items,
        store: Store,
        settings: RunSettings,
        identity: Callable[[Row], object],
        overwrite: bool,
    ) -> None:
        self.task, self.items, self.store, self.settings = task, items, store, settings
        self.overwrite = overwrite
        self.settings_id = store.settings_id(settings)
        self.ids = array("q", [0]) * len(items)  # Each item's entry, or 0.
        self.done = bytearray(len(items))
        self.changed_setting: str | None = None  # In words, if some item's result was made with other settings.
        self.is_starting_over = False  # An overwrite is about to discard the results. It waits for its first answer.
        self.keeps_failures = True
        self._identity = identity
        self._presented_otherwise: list[int] = []
        self._had_result = bytearray()  # Of each item, before an overwrite discarded it.
        self._is_carrying_on = False

    def key(self, row: Row) -> bytes:
        return key_of(self._identity(row))

    def plan(self) -> None:
        """Match each item with its entry, and decide whether it is done. Files with no result are not looked at."""
        stored = self.store.all_settings()
        matching = {id for id, before in stored.items() if not before.difference(self.settings)}
        otherwise = {id for id in matching if stored[id].presentation != self.settings.presentation}
        entries, repeats, made_with, stamps, unfinished = self._read_entries(matching)
        found_stamps = array("q")
        for place, item in enumerate(self.items if entries else ()):
            key = key_of(self._identity(item.fields))
            id = self.ids[place] = entries.pop(key, 0)
            if repeats and repeats.get(key):
                entries[key] = repeats[key].pop(0)
            if made_with[id] in matching:
                stamp = stamp_of(item.images)
                if stamps[id] == _UNKNOWN:
                    found_stamps.extend((stamp, id))
                self.done[place] = stamps[id] in (stamp, _UNKNOWN)
                if made_with[id] in otherwise and self.done[place]:
                    self._presented_otherwise.append(place)
            elif made_with[id] and not self.changed_setting:
                self.changed_setting = stored[made_with[id]].difference(self.settings)
        with self.store.transaction() as sql:
            pairs = zip(found_stamps[::2], found_stamps[1::2], strict=True)
            sql.executemany("UPDATE entries SET stamp = ? WHERE id = ?", pairs)
        self._is_carrying_on = bool(unfinished) and not unfinished.isdisjoint(self.ids)
        if self.overwrite:
            self._plan_overwrite()

    def stale_entries(self) -> tuple[list[int], list[int]]:
        """Return the entries that have a result but are not done: those whose files changed, and those of no item."""
        with self.store.transaction() as sql:
            if sql.execute("SELECT count(settings) FROM entries").fetchone()[0] == self.done.count(1):
                return [], []
        claimed = dict(zip(self.ids, self.done, strict=True))
        stale = [id for id, settings in self.store.select("settings") if settings and not claimed.get(id)]
        return [id for id in stale if id in claimed], [id for id in stale if id not in claimed]

    def present_again(self) -> bool:
        """Apply a changed prefix or the like to the results that are done. Returns whether there were any."""
        places = [place for place in self._presented_otherwise if self.done[place]]
        self._presented_otherwise = []
        with self.store.transaction():
            results = self.store.select("stamp, coalesce(result, row)", map(self.ids.__getitem__, places))
            for place, (_, stamp, result) in zip(places, results, strict=True):
                self.save(place, self.items[place].fields, parse_json(result), stamp)
        return bool(places)

    def stored_outcomes(self) -> Iterator[Outcome]:
        """Yield the rows of the items that are done, in input order, each under its path as it is given now."""
        entries = self.store.entries(compress(self.ids, self.done))
        for place, entry in zip(compress(count(), self.done), entries, strict=True):
            yield Outcome(place, entry.row | self.items[place].fields, is_stored=True)

    def save(self, place: int, fields: Row, result: Row, stamp: int | None) -> Row:
        """Store an item's result, or with no stamp a row that is none. Returns its row with the user's edit in it."""
        row = fields | (result if stamp is None else self.task.present(result))
        line = encode_row(row)
        raw = None if row == fields | result else encode_row(result)
        values = (None if stamp is None else self.settings_id, stamp, line, raw, checksum_of(line, raw))
        with self.store.transaction() as sql:
            if id := self.ids[place]:
                columns = "earlier = coalesce(earlier, row), (settings, stamp, row, result, checksum) = (?, ?, ?, ?, ?)"
                self.store.update(columns, [id], *values)
                return next((entry.row for entry in self.store.entries([id]) if entry.edit), row)
            self.ids[place] = sql.execute(_INSERT, (self.key(fields), *values)).lastrowid or 0
        return row

    def adopt(self, rows: Iterable[tuple[bytes, Row, bytes, int | None]], settings_id: int) -> int:
        """Store and count rows that were found outside the store. Each comes with its key, line and any known stamp."""
        presentation = self.store.all_settings()[settings_id].presentation
        affixes = presentation.get("prefix"), presentation.get("suffix")

        def values() -> Iterator[tuple[object, ...]]:
            for key, row, line, stamp in rows:
                raw = encode_row(_without_affixes(row, *affixes)) if any(affixes) else None
                yield key, None if "error" in row else settings_id, stamp, line, raw, checksum_of(line, raw)

        with self.store.transaction() as sql:
            return sum(sql.executemany(_INSERT, batch).rowcount for batch in batches(values()))

    def start_over(self) -> None:
        """Discard the results and edits of this run's items, and mark them so that a stopped overwrite can go on."""
        self.is_starting_over = False
        self._had_result = bytearray(len(self.items))
        with self.store.transaction():
            for place, item in enumerate(self.items):
                if not self.ids[place]:
                    self.save(place, item.fields, {}, None)
            for place, entry in enumerate(self.store.entries(self.ids)):
                self._had_result[place] = entry.settings is not None
                if entry.edit:
                    self.store.update("earlier = ?, edit = NULL", [entry.id], entry.line)
            self.store.update("settings = NULL, overwrite = ?", self.ids, self.settings_id)

    def finish(self) -> None:
        """End an overwrite. Items that had a result and failed stay marked, so that repeating it does only those."""
        if not (self._had_result or self._is_carrying_on):
            return
        results = self.store.select("settings", compress(self.ids, self._had_result))
        unreplaced = {id for id, settings in results if settings is None}
        self.store.update("overwrite = NULL", (id for id in self.ids if id not in unreplaced))
        if unreplaced:
            notify(f"Results that [[overwrite]] has not replaced: {len(unreplaced):,}. Give it again to do only those.")

    def _plan_overwrite(self) -> None:
        if self._is_carrying_on:
            notify("Carrying on with an unfinished [[overwrite]]. What was written since it began is kept.")
        elif self._presented_otherwise and not self.changed_setting:
            self.overwrite = False
            names = " or ".join(f"[[{name}]]" for name in self.task.presentation)
            notify(
                f"Only {names} changed, which needs no model, and edits stay. Give [[overwrite]] again to start over."
            )
        else:
            self.is_starting_over = True
            self.done = bytearray(len(self.items))

    def _read_entries(
        self, matching: set[int]
    ) -> tuple[dict[bytes, int], dict[bytes, list[int]], "array[int]", "array[int]", set[int]]:
        """Return each key's first and further entries, each entry's settings and stamp, and the marked entries."""
        entries: dict[bytes, int] = {}
        repeats: dict[bytes, list[int]] = {}
        unfinished = set()
        with self.store.transaction() as sql:
            (last,) = sql.execute("SELECT coalesce(max(id), 0) FROM entries").fetchone()
            made_with, stamps = array("i", [0]) * (last + 1), array("q", [0]) * (last + 1)
            query = "SELECT id, key, settings, coalesce(stamp, ?), row, result, checksum, overwrite FROM entries"
            for id, key, settings, stamp, row, result, checksum, overwrite in sql.execute(query, (_UNKNOWN,)):
                if entries.setdefault(key, id) != id:
                    repeats.setdefault(key, []).append(id)
                if settings and checksum == checksum_of(row, result):
                    made_with[id], stamps[id] = settings, stamp
                if overwrite in matching:
                    unfinished.add(id)
        return entries, repeats, made_with, stamps, unfinished


def _without_affixes(row: Row, prefix: str | None, suffix: str | None) -> Row:
    """Undo a caption's prefix and suffix, so that others can take their place."""
    caption = row.get("caption")
    if not isinstance(caption, str):
        return row
    if prefix and caption.startswith(prefix.rstrip(", ")):
        caption = caption.removeprefix(prefix.rstrip(", ")).lstrip(", ")
    if suffix and caption.endswith(suffix.lstrip(", ")):
        caption = caption.removesuffix(suffix.lstrip(", ")).rstrip(", ")
    return row | {"caption": caption}
