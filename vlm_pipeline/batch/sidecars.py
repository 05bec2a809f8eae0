"""A text file beside each picture, as trainers expect."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vlm_pipeline.batch.files import claimed, replacing, same_file, writing
from vlm_pipeline.batch.settings import Settings, difference
from vlm_pipeline.batch.state import State
from vlm_pipeline.batch.tasks import Row, Spool, Task, failure
from vlm_pipeline.encoders.sources import is_url
from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.runtime.folders import digest
from vlm_pipeline.runtime.home import vlm_home
from vlm_pipeline.textfiles import read_text


def sidecar_of(row: Row) -> Path:
    path = Path(row["path"])
    return path.with_name(f"{path.stem}-page{row['page']}.txt" if "page" in row else f"{path.stem}.txt")


def check_sidecars(tasks: Iterable[Task], others: Iterable[Path]) -> None:
    """Refuse if two pictures would share a sidecar, or if one would replace any of the `others`."""
    owners = {os.path.abspath(path): str(path) for path in others}  # noqa: PTH100 (resolving is slow)
    for task in tasks:
        path = task.fields["path"]
        if is_url(path):
            raise InputError(f"{path} is a URL, so it has no place for a sidecar. Download it, or drop --sidecar.")
        if task.result is not None:
            continue
        sidecar = sidecar_of(task.fields)
        owner = owners.setdefault(os.path.abspath(sidecar), path)  # noqa: PTH100
        if owner != path or same_file(sidecar, path):
            raise InputError(f"{owner} and {path} would share {sidecar}. Rename one of them.")


class Sidecars:
    """The files themselves say what is done. The state is kept in the store, to leave a dataset's folder clean."""

    def __init__(self, tasks: Spool, overwrite: bool, note: Callable[[str], None]) -> None:
        folders = {Path(task.images[0]).parent for task in tasks}
        self._root = Path(os.path.commonpath(folders)).resolve()
        self._folder = vlm_home() / "runs" / digest(str(self._root))
        self._tasks = tasks
        self._overwrite = overwrite
        self._note = note
        self._keep_since = self._written = self.unwritten = 0

    @contextmanager
    def open(self, settings: Settings) -> Iterator[None]:
        with claimed(self._folder, self._root):
            before = State.read(self._folder)
            changed = difference(before.settings, settings) if before else None
            state = State(settings=settings)
            resumed = before.overwriting_since if before and not changed else None
            if resumed and not self._overwrite:
                self._note("Carrying on with an --overwrite run that was stopped, so older sidecars are replaced.")
                self._overwrite = True
            if self._overwrite:
                self._keep_since = state.overwriting_since = resumed or self._now()
            else:
                self._remark(changed)
            state.write(self._folder)
            try:
                yield
            except InputError:  # such as a bad option, which is found before any sidecar is written
                if before and not self._written:
                    before.write(self._folder)
                raise
            if not self.unwritten:
                State(settings=settings).write(self._folder)

    def settle(self, task: Task) -> Task:
        """A task whose sidecar is kept needs no model."""
        if task.result is not None:
            return task
        if not self.is_kept(task.fields):
            folder = sidecar_of(task.fields).parent
            if folder.is_dir() and not os.access(folder, os.W_OK):
                return task._replace(result=failure(f"Cannot write a sidecar in {folder}. Check its permissions."))
            return task
        try:
            return task._replace(result={"caption": read_text(sidecar_of(task.fields)).strip(), "kept": True})
        except InputError as error:
            return task._replace(result=failure(error))

    def is_kept(self, row: Row) -> bool:
        try:
            status = sidecar_of(row).stat()
        except (OSError, ValueError):
            return False
        return status.st_size > 0 and (not self._overwrite or status.st_mtime_ns >= self._keep_since)

    def write(self, row: Row) -> None:
        """One that cannot be written stops the run only if the disk is full, since then none can."""
        if "caption" not in row or self.is_kept(row):
            return
        try:
            with replacing(sidecar_of(row)) as file:
                file.write(str(row["caption"]).encode("utf-8", "backslashreplace"))
            self._written += 1
        except VlmError as error:
            if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._note(str(error))
            self.unwritten += 1

    def _now(self) -> int:
        """By the clock that stamps files, which lags the system's."""
        with writing(self._folder):
            (marker := self._folder / "clock").touch()
            return marker.stat().st_mtime_ns

    def _remark(self, changed: str | None) -> None:
        kept = outdated = 0
        for task in self._tasks:
            if task.result is None and self.is_kept(task.fields):
                kept += 1
                outdated += _modified(Path(task.images[0])) > _modified(sidecar_of(task.fields))
        if kept and changed:
            self._note(f"The sidecars that are kept were written with {changed}. --overwrite replaces them.")
        if outdated:
            self._note(
                f"Sidecars that are kept though their pictures are newer: {outdated:,}. --overwrite replaces them."
            )


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0
