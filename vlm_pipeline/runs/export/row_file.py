"""An output file that a later run resumes."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from itertools import chain, count
from pathlib import Path

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.runs.export.base import Output
from vlm_pipeline.runs.export.journal import Journal, ResumeScan, has_answers, key_of, no_rows, read_lines, scan_rows
from vlm_pipeline.runs.export.migration import adopt_version_1, count_system_files
from vlm_pipeline.runs.export.stamps import StampLog, stamp_of
from vlm_pipeline.runs.export.tables import TABLE_WRITERS, flat_row
from vlm_pipeline.runs.state import STATE, RunSettings, RunState, difference, raised_limits
from vlm_pipeline.storage.atomic import claimed, replacing, writing
from vlm_pipeline.storage.paths import same_file
from vlm_pipeline.tasks.base import Item, Outcome, Spool, Task

_REMEDY = "Choose another [[output_file]], or add [[overwrite]] to start again."


class RowFile(Output):
    """A JSONL output is its own journal. A table is written from one that is kept with the state."""

    def __init__(self, path: Path, overwrite: bool, note: Callable[[str], None]) -> None:
        self._path = path.resolve()
        self._folder = self._path.with_name(f".{self._path.name}.vlm")
        self._write_table = TABLE_WRITERS.get(path.suffix.lower())
        self._journal_path = self._folder / "rows.jsonl" if self._write_table else self._path
        self._overwrite = overwrite
        self._note = note
        self._started: dict[bytes, int] = {}  # the stamps of items in flight, taken before their images are read
        self.files = (path,)

    def check(self, items: Spool, protected: Sequence[Path]) -> None:
        file, is_own = self.files[0], os.path.lexists(self._folder / STATE)
        images = () if is_own else (image for item in items for image in item.images)
        if file.exists() and not file.is_file():
            raise InputError(f"{file} is not a regular file. Name one, or leave out [[output_file]] to print the rows.")
        if file.exists() and any(same_file(file, each) for each in chain(map(str, protected), images)):
            raise InputError(f"{file} is an input of this run. Choose another [[output_file]].")
        if file.suffix.lower() == ".parquet" and find_spec("pyarrow") is None:
            raise InputError("Parquet needs pyarrow. Install this package's `parquet` extra, or write .jsonl or .csv.")
        if file.suffix.lower() not in (".jsonl", ".ndjson", *TABLE_WRITERS):
            self._note(f"{file} is written as JSON Lines. The other formats are .csv and .parquet.")

    def has(self, place: int) -> bool:
        return self._journal.has(place)

    def kept(self) -> Iterator[Outcome]:
        return map(Outcome, self._journal.places(), self._journal.rows())

    def settle(self, item: Item) -> Item:
        if item.images:
            self._started[key_of(self._task, item.fields)] = stamp_of(item.images)
        return item

    def write(self, outcome: Outcome) -> None:
        stamp = self._started.pop(key := key_of(self._task, outcome.row), None)
        if stamp is not None and "error" not in outcome.row:
            self._stamps.add(key, stamp)
        self._journal.add(outcome)

    @contextmanager
    def open(self, task: Task, items: Spool, settings: RunSettings) -> Iterator[None]:
        with claimed(self._folder, self._path), ExitStack() as stack:
            before = RunState.read(self._folder)
            self._task, self._items, self._stamps = task, items, StampLog(self._folder / "stamps")
            if self._overwrite and not (
                before and before.overwriting_since and not difference(before.settings, settings)
            ):
                found = no_rows(items)
                stack.enter_context(self._undone_if_fruitless(before))
            else:
                found = self._resume(before, task, items, settings)
            # Outdated rows go before the new state is written, or a kill between the two would vouch for them.
            self._journal = journal = Journal(self._journal_path, found)
            state = RunState(settings=settings)
            state.overwriting_since = time.time_ns() if self._overwrite else None
            if self._write_table:
                state.table_digest = _digest(self._path)
            try:
                with journal.open(), self._stamps.open():
                    state.write(self._folder)
                    yield
            except KeyboardInterrupt:
                with suppress(VlmError):
                    if has_answers(self._journal_path):
                        self._finish(journal, state)
                raise
            state.overwriting_since = None
            self._finish(journal, state)

    @contextmanager
    def _undone_if_fruitless(self, before: RunState | None) -> Iterator[None]:
        """A run that gets no answer, as with a bad option, does not cost the answers that it was to replace."""
        earlier = self._folder / "earlier.jsonl"
        if not has_answers(self._journal_path):
            yield
            return
        with writing(earlier):
            shutil.copyfile(self._journal_path, earlier)
        try:
            yield
        except BaseException:
            if not has_answers(self._journal_path):
                (self._folder / STATE).unlink(missing_ok=True)
                with writing(self._journal_path):
                    shutil.copyfile(earlier, self._journal_path)
                if before:
                    before.write(self._folder)
            earlier.unlink()
            raise
        if has_answers(self._journal_path):
            earlier.unlink()
        else:
            aside = earlier.rename(_unused(self._path, ".jsonl"))
            self._note(f"Every item failed, so the earlier rows were moved to {aside}.")

    def _resume(self, before: RunState | None, task: Task, items: Spool, settings: RunSettings) -> ResumeScan:
        if before is None:
            if any(path.exists() and path.stat().st_size for path in (self._path, self._journal_path)):
                raise InputError(f"{self._path} exists, and there is no record of a run that wrote it. {_REMEDY}")
            return no_rows(items)
        if before.stamps is not None:
            adopt_version_1(self._journal_path, task, items, before.stamps, self._stamps)
        found = scan_rows(self._journal_path, task, items, self._stamps)
        raised = raised_limits(before.settings, settings) if found.failed else {}
        if (found.finished or found.strays) and (changed := difference(before.settings | raised, settings)):
            raise InputError(f"{self._path} was written with {changed}. Change it back to resume. {_REMEDY}")
        strays = len(found.strays)
        if strays and before.stamps is not None:
            strays -= count_system_files(read_lines(self._journal_path, found.strays))
        if strays > found.finished:
            raise InputError(
                f"{strays:,} of the {strays + found.finished:,} rows in {self._path} are for "
                f"items that have changed or are not in this input. Give the same input to resume. {_REMEDY}"
            )
        if found.finished and raised:
            self._note(f"The rows that are kept were written with {difference(before.settings, settings)}.")
        if found.strays:
            with replacing(aside := _unused(self._path, ".jsonl")) as file:
                file.writelines(read_lines(self._journal_path, sorted(found.strays)))
            self._note(f"Rows whose items have changed or left the input were moved to {aside}: {len(found.strays):,}.")
        if self._write_table and _digest(self._path) not in (None, before.table_digest):
            with writing(self._path):
                aside = self._path.rename(_unused(self._path, self._path.suffix))
            self._note(f"{self._path} was changed after it was written, so it was moved to {aside}.")
        return found

    def _finish(self, journal: Journal, state: RunState) -> None:
        journal.sort()
        if self._write_table:
            given = {name for item in self._items for name in item.fields}
            with replacing(self._path) as file:
                self._write_table(lambda: (flat_row(row, given) for row in journal.rows()), file)
            state.table_digest = _digest(self._path)
        state.write(self._folder)


def _unused(path: Path, suffix: str) -> Path:
    names = (path.with_name(f"{path.stem}.old{number}{suffix}") for number in count(1))
    return next(name for name in names if not name.exists())


def _digest(path: Path) -> str | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
