"""An output file with a row for each item. It is written from the store, after the user's edits are read from it."""

import glob
import os
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, compress
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from vlm_pipeline.errors import InputError, VlmError, notify
from vlm_pipeline.runs.export.base import Exporter
from vlm_pipeline.runs.export.files import keep_copy, unused_name
from vlm_pipeline.runs.inputs.jsonl import parse_json
from vlm_pipeline.runs.inputs.system_folders import system_folder_in
from vlm_pipeline.runs.items import Items, Outcome, file_digest
from vlm_pipeline.runs.migration import STATE, adopt_rows
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import FILE_NAME, Store
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.paths import same_file

_REMEDY = "Choose another [[output_file]], or add [[overwrite]] to start again."
_LIMITS = ("max_new_tokens", "max_context_len")


class _EditedMeanwhileError(Exception):
    """The file was saved while its replacement was being drafted."""


class RowFile(Exporter):
    """Its store is in a hidden folder beside it, and records these facts.

    - `settings`: those of the last run that wrote the file.
    - `digest` and `content`: digests of the file as it was last seen, and of the rows that it was written from.
    - `has_adopted`: some rows did not come through the store, so a person may have written them.
    """

    has_store, wants_stored_rows = True, False
    holds_results = False  # Whether the releases before the store kept a run's results in the file alone.

    def __init__(self, path: Path, exporter_for: Callable[[Path], "RowFile"]) -> None:
        """`exporter_for` gives the exporter of the same output in another format."""
        self.files, self.path = (path,), path.resolve()
        self.foreign_lines: list[bytes] = []
        self._folder = self.path.with_name(f".{self.path.name}.vlm")
        self._exporter_for = exporter_for
        self._has_new_rows = False

    @abstractmethod
    def read_edits(self, state: RunState, is_start: bool) -> None:
        """Record in the store how the file differs from what was written to it."""

    @abstractmethod
    def dump(self, ids: Sequence[int], file: BinaryIO) -> None:
        """Write the whole file, from these entries."""

    def begin(self, is_unchanged: bool) -> None:
        """Get ready for new rows. `is_unchanged` if the rows that are done are as the last run left them."""

    def check(self, items: Items, protected: Sequence[Path]) -> None:
        file, is_own = self.files[0], os.path.lexists(self._folder / STATE)
        images = () if is_own else (str(image) for item in items for image in item.images)
        if file.exists() and not file.is_file():
            raise InputError(f"{file} is not a regular file. Name one, or leave out [[output_file]] to print the rows.")
        if file.exists() and any(same_file(file, each) for each in chain(map(str, protected), images)):
            raise InputError(f"{file} is an input of this run. Choose another [[output_file]].")

    def open_store(self) -> Store:
        return Store(self._folder, self.path)

    def restore(self, state: RunState) -> None:
        self.state = state
        adopt_rows(state, self.path if self.holds_results else self._folder / "rows.jsonl")
        if self.store.fact("settings"):
            self.read_edits(state, is_start=True)
            self._accept_raised_limits()
        elif self.path.exists() and self.path.stat().st_size:
            if not state.overwrite:
                raise InputError(f"{self.path} exists, and there is no record of a run that wrote it. {_REMEDY}")
            self.store.record("has_adopted", True)
        elif not state.overwrite:
            self._borrow_results()

    @contextmanager
    def open(self, state: RunState) -> Iterator[None]:
        self.current = bytearray(state.done)  # The items whose rows belong in the file.
        if not state.is_starting_over:
            self._resume(state)
        try:
            yield
        except BaseException:
            if any(self.current):
                with suppress(VlmError):
                    self.rewrite()
            raise
        self.rewrite()

    def before_overwrite(self, is_fruitless: bool) -> None:
        state, store = self.state, self.store
        if store.fact("settings"):
            self.read_edits(state, is_start=False)
        is_precious = any(entry.edit or (is_fruitless and entry.settings) for entry in store.entries())
        if (is_precious or self.foreign_lines or store.fact("has_adopted")) and self.path.exists():
            notify(f"A copy of the earlier rows, with any edits, is in {keep_copy(self.path, self.path.parent)}.")
        self.foreign_lines = []
        claimed = set(state.ids)
        store.remove([id for id, _ in store.select("settings") if id not in claimed])
        store.record("has_adopted", False)
        store.record("digest", file_digest(self.path))
        store.record("settings", state.settings_id)
        self.begin(is_unchanged=False)

    def write(self, outcome: Outcome) -> None:
        self.current[outcome.place] = self._has_new_rows = True

    def rewrite(self) -> None:
        """Write the file from the store, unless that would change nothing."""
        ids = array("q", compress(self.state.ids, self.current))
        while True:
            seen = file_digest(self.path)
            if seen != self.expected_digest():
                self.read_edits(self.state, is_start=False)
            self._set_aside([])
            if seen and not self._has_new_rows and self._content(ids) == (self.store.fact("content") or seen):
                return
            with suppress(_EditedMeanwhileError):
                with replacing(self.path) as draft:
                    self.dump(ids, draft)
                    draft.flush()
                    written = file_digest(draft.name)
                    if file_digest(self.path) != seen:
                        raise _EditedMeanwhileError
                break
        with self.store.transaction() as sql:
            sql.execute("UPDATE entries SET earlier = NULL WHERE earlier NOT NULL")
            self.store.record("digest", written)
            self.store.record("content", None if self.holds_results else self._content(ids))

    def expected_digest(self) -> str | None:
        """Return the digest that the file has if nobody else has written to it."""
        found: str | None = self.store.fact("digest")
        return found

    def _content(self, ids: Sequence[int]) -> str:
        """Return a digest of these entries' lines."""
        content = xxh3_128()
        for lines in self.store.lines(ids):
            content.update(lines)
        return content.hexdigest()

    def _resume(self, state: RunState) -> None:
        if state.changed_setting:
            raise InputError(
                f"{self.path} was written with {state.changed_setting}. Change it back to resume. {_REMEDY}"
            )
        outdated, gone = state.stale_entries()
        # Release 6674eaa also took thumbnails and deleted files. That they are gone is no sign of another input.
        paths = (str(entry.row.get("path")) for entry in self.store.entries(gone))
        strangers = len(self.foreign_lines) + sum(system_folder_in(path) is None for path in paths)
        known = state.done.count(1) + len(outdated)
        if strangers > known:
            raise InputError(
                f"{strangers:,} of the {strangers + known:,} rows in {self.path} are for "
                f"items that are not in this input. Give the same input to resume. {_REMEDY}"
            )
        self._set_aside(outdated + gone)
        for entry in self.store.entries(outdated):
            if entry.edit:  # Whoever accepted the old values has not seen the new ones.
                self.store.edit(entry.id, {"doubtful": parse_json(entry.unedited).get("doubtful")})
        edited = sum(bool(entry.edit) for entry in self.store.entries(outdated))
        if edited:
            notify(f"Edits that stay in their rows, though their files have changed: {edited:,}. Check them.")
        self.store.record("settings", state.settings_id)
        self.begin(is_unchanged=not state.present_again())

    def _set_aside(self, ids: list[int]) -> None:
        """Move these entries' rows, and lines that are no row of this run, to a file of their own."""
        if ids or self.foreign_lines:
            aside = unused_name(self.path.parent, self.path.stem, ".jsonl")
            with replacing(aside) as file:
                file.writelines(chain(self.store.lines(ids), self.foreign_lines))
            count = len(ids) + len(self.foreign_lines)
            notify(f"Rows whose items have changed or left the input were moved to {aside}: {count:,}.")
            self.store.update("settings = NULL", ids)
            self.foreign_lines = []

    def _accept_raised_limits(self) -> None:
        """Failed rows ask for higher limits, so a run that has some may be resumed with them."""
        now = self.state.settings
        for id, before in self.store.all_settings().items():
            limits = [name for name in _LIMITS if (now.values.get(name) or 0) > (before.values.get(name) or 0)]
            raised = before._replace(values=before.values | {name: now.values[name] for name in limits})
            if before.difference(now) and not raised.difference(now):
                with self.store.transaction() as sql:
                    failed = sql.execute("SELECT 1 FROM entries WHERE settings IS NULL").fetchone()
                    change = "UPDATE entries SET settings = ? WHERE settings = ?"
                    if failed and sql.execute(change, (self.store.settings_id(raised), id)).rowcount:
                        notify(f"The rows that are kept were written with {before.difference(now)}.")

    def _borrow_results(self) -> None:
        """Start from the results and edits of the same output in another format, such as out.jsonl for out.csv."""
        stores = sorted(self.path.parent.glob(f".{glob.escape(self.path.stem)}.*.vlm/{FILE_NAME}"))
        folders = {self.path.with_name(found.parent.stem[1:]): found.parent for found in stores}
        # The output that was saved last is the one with the latest edits.
        for path in sorted(folders, key=lambda path: -path.stat().st_mtime_ns if path.exists() else 0):
            if path != self.path and path.stem == self.path.stem:
                with suppress(VlmError), closing(Store(folders[path])) as store:
                    before = store.all_settings().get(store.fact("settings"))
                    if before and not before.difference(self.state.settings):
                        self._borrow(store, self._exporter_for(path))
                        return

    def _borrow(self, store: Store, other: "RowFile") -> None:
        """The edits are read into the copy, so that the other output and its store stay as they are."""
        state = self.state
        self.store.copy_from(store)
        state.settings_id = self.store.settings_id(state.settings)
        try:
            other.store = self.store
            other.read_edits(state, is_start=False)
        finally:
            self.store.record("settings", None)
        wanted = {state.key(item.fields) for item in state.items}
        self.store.remove([id for id, key in self.store.select("entries.key") if key not in wanted])
        notify(f"The results of {other.path.name} are used where they apply.")
