"""A text file beside each picture, as trainers expect, and subtitles beside each video."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.runs.export.files import FileExporter, open_store_of, picture_folders
from vlm_pipeline.runs.export.subtitles import subrip
from vlm_pipeline.runs.items import Items, Outcome, stamp_of
from vlm_pipeline.runs.migration import STATE, unfinished_overwrite
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import Store
from vlm_pipeline.storage.paths import as_path, folded, is_case_blind, same_file
from vlm_pipeline.storage.text import read_text
from vlm_pipeline.tasks.base import Item, Row, failure


def sidecar_of(row: Row) -> Path:
    path = Path(as_path(row["path"]))
    if "start" in row:
        return path.with_name(f"{path.stem}.srt")
    return path.with_name(f"{path.stem}-page{row['page']}.txt" if "page" in row else f"{path.stem}.txt")


def absolute_identity(row: Row) -> object:
    """Know an item by where its file is, so that a run resumes from any working folder."""
    return os.path.abspath(row["path"]), row.get("page"), row.get("start")  # noqa: PTH100 (resolving is slow)


class Sidecars(FileExporter):
    """Without `overwrite`, a sidecar is replaced only if it is vlm's own, and its picture or its prefix has changed."""

    noun = "Sidecars"
    identity = staticmethod(absolute_identity)

    def __init__(self, is_all_wanted: bool = True) -> None:
        """Unless the caption `is_all_wanted`, the model is asked even where a sidecar is kept."""
        super().__init__()
        self._is_all_wanted = is_all_wanted
        self._persons = self._outdated = 0
        self._changed_setting: str | None = None
        self._scenes: dict[str, list[Outcome]] = defaultdict(list)

    def check(self, items: Items, protected: Sequence[Path]) -> None:
        """Refuse if two pictures would share a sidecar, or if one would replace a protected file."""
        self._folders = picture_folders(items, "sidecar")
        self._scene_counts = Counter(item.fields["path"] for item in items if "start" in item.fields)
        owners = {self.record_name(path): str(path) for path in protected}
        alike = {folded(sidecar): path for sidecar, path in owners.items()}
        for item in (item for item in items if item.result is None):
            path, sidecar = item.fields["path"], sidecar_of(item.fields)
            owner = owners.setdefault(self.record_name(sidecar), path)
            other = alike.setdefault(folded(self.record_name(sidecar)), path)
            if other != path and is_case_blind(as_path(path)):
                owner = other
            if owner != path or same_file(sidecar, as_path(path)):
                raise InputError(f"{owner} and {path} would share {sidecar}. Rename one of them.")

    def open_store(self) -> Store:
        return open_store_of(self._folders)

    def record_name(self, path: Path) -> str:
        return os.path.abspath(path)  # noqa: PTH100

    @contextmanager
    def open(self, state: RunState) -> Iterator[None]:
        self._state = state
        self._settings_id = self.store.settings_id(state.settings)
        self._changes = {id: each.difference(state.settings) for id, each in self.store.all_settings().items()}
        self._keep_since = unfinished_overwrite(self.store.folder, state.settings)
        if state.store is self.store:
            state.keeps_failures = False
            for place, item in enumerate(state.items if any(state.done) else ()):
                # Subtitles are written once all scenes are done, so a stopped run has none.
                if state.done[place] and "start" not in item.fields and not os.path.lexists(sidecar_of(item.fields)):
                    state.done[place] = False  # Deleting a sidecar asks for a new caption.
        yield
        if state.overwrite:
            (self.store.folder / STATE).unlink(missing_ok=True)

    def known_result(self, item: Item) -> Row | None:
        path = sidecar_of(item.fields)
        found, record = self.inspect(path)
        if not found or self._may_replace(path, record, stamp_of(item.images), is_new=True):
            if path.parent.is_dir() and not os.access(path.parent, os.W_OK):
                return failure(f"Cannot write a sidecar in {path.parent}. Check its permissions.")
            return None
        if not self._is_all_wanted or "start" in item.fields:
            return None
        self._count_kept(path, record, item.fields)
        try:
            return {"caption": read_text(path).strip(), "kept": True}
        except InputError as error:
            return failure(error)

    def write(self, outcome: Outcome) -> None:
        if "start" in outcome.row:
            outcome = self._with_earlier_scenes(outcome)
        row = outcome.row
        if "caption" not in row or outcome.is_kept:
            return
        path, stamp = sidecar_of(row), stamp_of([as_path(row["path"])])

        def may_replace(record: Row | None) -> bool:
            is_same_run = record is not None and not self._changes[record["settings"]]
            is_overdue = record is not None and outcome.is_stored and self._state.store is self.store
            return is_same_run or is_overdue or self._may_replace(path, record, stamp, is_new=not outcome.is_stored)

        if not self.put(path, str(row["caption"]), {"stamp": stamp, "settings": self._settings_id}, may_replace):
            self._count_kept(path, self.inspect(path)[1], row)

    def finish(self) -> None:
        if self._changed_setting:
            notify(
                f"The sidecars that are kept were written with {self._changed_setting}. [[overwrite]] replaces them."
            )
        if self._persons:
            newer = f" The pictures of {self._outdated:,} are newer." if self._outdated else ""
            notify(f"Sidecars that are kept, as a person may have written them: {self._persons:,}.{newer}")
        super().finish()

    def _with_earlier_scenes(self, outcome: Outcome) -> Outcome:
        """Return an outcome for the whole video. It has a caption, the subtitles, once the last scene has come."""
        path = outcome.row["path"]
        self._scenes[path].append(outcome)
        if len(self._scenes[path]) < self._scene_counts[path]:
            return Outcome(outcome.place, {})
        scenes = sorted(self._scenes.pop(path), key=lambda each: each.place)
        text = subrip(each.row for each in scenes)
        row = {"path": path, "start": 0.0, "caption": text} if text else {}
        return Outcome(outcome.place, row, is_stored=all(each.is_stored for each in scenes))

    def _may_replace(self, path: Path, record: Row | None, stamp: int, is_new: bool) -> bool:
        if self._state.overwrite and is_new:
            return self._keep_since is None or path.stat().st_mtime_ns < self._keep_since
        if self._state.overwrite:
            return record is not None or self.predates_overwrite(path)
        return record is not None and record["stamp"] != stamp

    def _count_kept(self, path: Path, record: Row | None, row: Row) -> None:
        if record:
            self._changed_setting = self._changes.get(record["settings"]) or self._changed_setting
            return
        self._persons += 1
        picture = Path(as_path(row["path"]))
        self._outdated += picture.exists() and picture.stat().st_mtime_ns > path.stat().st_mtime_ns
