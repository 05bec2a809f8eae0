"""A visitor's files in one tab, and the run of a task over them. Results and edits are in the run's own store."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.inputs.pages import file_items
from vlm_pipeline.runs.run import Run
from vlm_pipeline.runs.settings import named_model_settings
from vlm_pipeline.runs.store import Store
from vlm_pipeline.tasks.base import Item, Row, Task
from vlm_pipeline.ui.web import pictures
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.settings import Typed, keywords_of
from vlm_pipeline.ui.web.visitors import Visitor, Work
from vlm_pipeline.ui.web.wording import as_control, for_page, label_of

MAX_FILES = 1000


@dataclass(frozen=True)
class ListedItem:
    """A file, page or scene, with its result under the latest settings if it has one."""

    label: str
    file: Path
    row: Row  # Only the item's own fields, until it is done.
    entry: int | None = None  # Its id in the store.
    is_edited: bool = False

    @property
    def is_done(self) -> bool:
        return self.entry is not None and "error" not in self.row


class RunWork(Work, ABC):
    """`data` has the `files` by name, the `items` of each, the labels that were `removed`, and the latest `run`."""

    def __init__(self, visitor: Visitor) -> None:
        super().__init__(visitor)
        self.data |= {"files": {}, "items": {}, "removed": [], "run": {}} | self.data
        if self.data["run"].get("is_open"):  # The server stopped during it.
            with suppress(VlmError):
                self.start(self.data["run"]["typed"])

    @abstractmethod
    def task(self, keywords: dict[str, Any]) -> Task:
        """Return the task that these options describe."""

    @abstractmethod
    def export(self, kind: str) -> tuple[str, bytes]:
        """Return the name and the content of a download."""

    def items_of(self, file: Path, keywords: dict[str, Any]) -> list[Item]:
        return file_items(file, keywords.get("pages"))

    def model(self, keywords: dict[str, Any]) -> str:
        return str(keywords.get("model", self.visitor.host.default))

    @cached_property
    def store(self) -> Store:
        return Store(self.visitor.folder / self.name)

    def add(self, file: str | Path, name: str | None = None) -> None:
        """A name that is taken gets a number, so that each row has its own."""
        files, given = self.data["files"], PureWindowsPath(name or file)  # It knows both kinds of slash.
        with self.visitor.lock:
            if len(files) >= MAX_FILES:
                raise InputError(f"A tab takes {MAX_FILES:,} files, so {given.name} and the rest were left out.")
            names = (f"{given.stem} ({number}){given.suffix}" if number > 1 else given.name for number in count(1))
            files[next(each for each in names if each not in files)] = self.visitor.stored_name(file)

    def start(self, typed: Typed) -> None:
        """Do whatever has no result under these settings. Results of other settings are hidden from now on."""
        keywords = keywords_of(typed)
        task, model = self.task(keywords), self.visitor.host.options(self.model(keywords))

        def work(job: BackgroundJob) -> None:
            try:
                with job.lease(self.visitor.host.pool, model, self.visitor.folder.name) as models:
                    run = Run(task, self._items(keywords, job), LocalExecutor(models), store=self.store)
                    run.spelling = as_control
                    job.on_stop(run.cancel)
                    for outcome in run:
                        self.on_result(outcome.row)
            finally:
                latest["is_open"] = job.is_interrupted
                self.visitor.save()

        with self.visitor.lock:
            if not self.data["files"]:
                raise InputError("There are no files yet. Add some, or try the example.")
            if self.is_busy:
                return
            self.visitor.lost_upload = False
            self.store.remove(each.id for each in self.store.entries() if each.settings is None and not each.edit)
            settings = self.store.settings_id(named_model_settings(model).with_task(task))
            latest = self.data["run"] = {"typed": dict(typed), "settings": settings, "is_open": True}
            self.job = BackgroundJob(work)

    def on_result(self, row: Row) -> None:
        """Make its small picture now, so that showing a table decodes no file."""
        with suppress(VlmError):
            picture = pictures.thumbnail(self.visitor.folder / self.data["files"][row["path"]], row)
            self.data.setdefault("pictures", {})[label_of(row)] = self.visitor.stored_name(picture)

    def listed(self) -> list[ListedItem]:
        results = {label_of(row): (row, entry) for row, entry in self._results()}
        listed = []
        for name, stored in list(self.data["files"].items()):
            for fields in self.data["items"].get(name, [{"path": name}]):
                label, file = label_of(fields), self.visitor.folder / stored
                row, entry = results.get(label, (fields, None))
                if label not in self.data["removed"] and name not in self.data["removed"]:
                    listed.append(ListedItem(label, file, row, entry and entry.id, bool(entry and entry.edit)))
        return listed

    def find(self, label: str) -> ListedItem | None:
        return next((item for item in self.listed() if item.label == label), None)

    def rows(self) -> list[Row]:
        """Return what a download holds, which is what the page shows."""
        rows = [item.row for item in self.listed() if item.entry]
        if not rows:
            raise InputError("There are no results to download yet.")
        return rows

    def remove(self, label: str) -> None:
        """Leave one item out of the table, of runs and of downloads. Its result and its edit are kept."""
        if self.find(label):
            self.data["removed"].append(label)

    def put_back(self) -> None:
        self.data["removed"] = []

    def clear(self) -> None:
        self.close()
        with self.visitor.lock:
            for file in self.data["files"].values():
                self.visitor.discard(file)
            shutil.rmtree(self.visitor.folder / self.name, ignore_errors=True)
            kept = {"settings": self.data.get("settings", {})}
            self.data.clear()
            self.data |= {"files": {}, "items": {}, "removed": [], "run": {}} | kept
            self.job = None

    def close(self) -> None:
        super().close()
        with self.visitor.lock:
            if "store" in vars(self):
                vars(self).pop("store").close()

    def _items(self, keywords: dict[str, Any], job: BackgroundJob) -> Iterator[Item]:
        for name, stored in list(self.data["files"].items()):
            if name not in self.data["removed"] and not job.cancel.is_set():
                found = self.items_of(self.visitor.folder / stored, keywords)
                items = [item._replace(fields=item.fields | {"path": name}) for item in found]
                self.data["items"][name] = [item.fields for item in items]
                yield from (item for item in items if label_of(item.fields) not in self.data["removed"])

    def _results(self) -> list[tuple[Row, Any]]:
        with self.visitor.lock:
            if not self.data["run"]:
                return []
            stored, entries = self.store.all_settings(), list(self.store.entries())
            latest = stored.get(self.data["run"]["settings"])
        current = {None, *(id for id, settings in stored.items() if latest and not settings.difference(latest))}
        return [(_without_folders(entry.row), entry) for entry in entries if entry.settings in current]


def _without_folders(row: Row) -> Row:
    if "error" in row:
        row["error"] = for_page(row["error"])
    if row.get("notes"):
        row["notes"] = list(map(for_page, row["notes"]))
    return row
