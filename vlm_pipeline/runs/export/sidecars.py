"""A text file beside each picture, as trainers expect."""

import errno
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.runs.export.base import Output
from vlm_pipeline.runs.state import RunSettings, RunState, difference
from vlm_pipeline.storage.atomic import claimed, replacing, writing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import as_path, common_folder, folded, is_case_blind, same_file, vlm_home
from vlm_pipeline.storage.text import read_text
from vlm_pipeline.tasks.base import Item, Outcome, Row, Spool, Task, failure

FOLDERS = "folders.json"
MAX_BLANK_BYTES = 64  # a larger sidecar is taken to have text, without being read


def sidecar_of(row: Row) -> Path:
    path = Path(as_path(row["path"]))
    return path.with_name(f"{path.stem}-page{row['page']}.txt" if "page" in row else f"{path.stem}.txt")


class Sidecars(Output):
    """The files themselves say what is done. The state is kept in the store, to leave a dataset's folder clean."""

    def __init__(self, overwrite: bool, note: Callable[[str], None], is_all_wanted: bool = True) -> None:
        """Unless the caption `is_all_wanted`, the model is asked even where a sidecar is kept."""
        self._is_all_wanted = is_all_wanted
        self._overwrite = overwrite
        self._note = note
        self._keep_since = self._written = self._unwritten = 0

    def check(self, items: Spool, protected: Sequence[Path]) -> None:
        """Refuse if two pictures would share a sidecar, or if one would replace a protected file."""
        owners = {os.path.abspath(path): str(path) for path in protected}  # noqa: PTH100 (resolving is slow)
        alike = {folded(sidecar): path for sidecar, path in owners.items()}
        for item in items:
            path = item.fields["path"]
            if is_url(path):
                raise InputError(
                    f"{path} is a URL, so it has no place for a sidecar. Download it, or drop [[sidecar]]."
                )
            if item.result is not None:
                continue
            sidecar = sidecar_of(item.fields)
            owner = owners.setdefault(place := os.path.abspath(sidecar), path)  # noqa: PTH100
            if (other := alike.setdefault(folded(place), path)) != path and is_case_blind(as_path(path)):
                owner = other
            if owner != path or same_file(sidecar, as_path(path)):
                raise InputError(f"{owner} and {path} would share {sidecar}. Rename one of them.")

    @contextmanager
    def open(self, task: Task, items: Spool, settings: RunSettings) -> Iterator[None]:
        self._items = items
        self._picture_folders = set(map(os.path.realpath, {Path(item.images[0]).parent for item in items}))
        self._root = common_folder(self._picture_folders) or Path(min(self._picture_folders))
        self._folder = vlm_home() / "runs" / digest(str(self._root))
        with claimed(self._folder, self._root):
            self._refuse_overlap()
            before = RunState.read(self._folder)
            changed = difference(before.settings, settings) if before else None
            unfinished = before.overwriting_since if before and not changed else None
            self._keep_since = unfinished or (self._now() if self._overwrite else 0)
            if not self._overwrite:
                self._remark(changed)
            elif unfinished:
                self._note("Carrying on with an unfinished [[overwrite]]. Sidecars written since it began are kept.")
            RunState(settings=settings, overwriting_since=self._keep_since or None).write(self._folder)
            try:
                yield
            except BaseException:
                if not self._written:  # as with a bad option
                    (before or RunState(settings=settings)).write(self._folder)
                raise
            if left := self._count_unreplaced():
                self._note(f"Sidecars that an [[overwrite]] run has not replaced: {left:,}. Give it again to do those.")
            else:
                RunState(settings=settings).write(self._folder)

    def settle(self, item: Item) -> Item:
        """A task whose sidecar is kept needs no model."""
        if not self.is_kept(item.fields):
            folder = sidecar_of(item.fields).parent
            if folder.is_dir() and not os.access(folder, os.W_OK):
                return item._replace(result=failure(f"Cannot write a sidecar in {folder}. Check its permissions."))
            return item
        if not self._is_all_wanted:
            return item
        try:
            return item._replace(result={"caption": read_text(sidecar_of(item.fields)).strip(), "kept": True})
        except InputError as error:
            return item._replace(result=failure(error))

    def is_kept(self, row: Row) -> bool:
        written = _text_written_at(sidecar_of(row))
        return written is not None and (not self._overwrite or written >= self._keep_since)

    def write(self, outcome: Outcome) -> None:
        """One that cannot be written stops the run only if the disk is full, since then none can."""
        if "caption" not in (row := outcome.row) or self.is_kept(row):
            return
        try:
            with replacing(sidecar_of(row)) as file:
                file.write(str(row["caption"]).encode("utf-8", "backslashreplace"))
            self._written += 1
        except VlmError as error:
            if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._note(error.template)
            self._unwritten += 1

    def finish(self) -> None:
        if self._unwritten:
            raise VlmError(f"Sidecars that could not be written: {self._unwritten:,}. Mend that and run again.")

    def _refuse_overlap(self) -> None:
        """Runs with different roots hold different claims, though they may share folders."""
        with replacing(self._folder / FOLDERS) as file:
            file.write(json.dumps(sorted(self._picture_folders)).encode())
        for record in self._folder.parent.glob(f"*/{FOLDERS}"):
            shared: set[str] = set()
            with suppress(OSError, ValueError, TypeError):
                shared = self._picture_folders.intersection(json.loads(record.read_bytes()))
            if shared and record.parent != self._folder:
                with claimed(record.parent, Path(min(shared))):
                    record.unlink(missing_ok=True)  # its run has ended

    def _count_unreplaced(self) -> int:
        if not self._keep_since:
            return 0
        times = (_text_written_at(sidecar_of(item.fields)) for item in self._items if item.result is None)
        return sum(time is not None and time < self._keep_since for time in times)

    def _now(self) -> int:
        """By the clock that stamps files, which lags the system's."""
        with writing(self._folder):
            (marker := self._folder / "clock").touch()
            return marker.stat().st_mtime_ns

    def _remark(self, changed: str | None) -> None:
        kept = outdated = 0
        for item in self._items:
            if item.result is None and self.is_kept(item.fields):
                kept += 1
                outdated += _modified(Path(item.images[0])) > _modified(sidecar_of(item.fields))
        if kept and changed:
            self._note(f"The sidecars that are kept were written with {changed}. [[overwrite]] replaces them.")
        if outdated:
            self._note(
                f"Sidecars that are kept though their pictures are newer: {outdated:,}. [[overwrite]] replaces them."
            )


def _text_written_at(sidecar: Path) -> int | None:
    """None if it is missing or blank."""
    try:
        status = sidecar.stat()
    except (OSError, ValueError):
        return None
    with suppress(InputError):
        if not status.st_size or (status.st_size <= MAX_BLANK_BYTES and not read_text(sidecar).strip()):
            return None
    return status.st_mtime_ns


def _modified(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0
