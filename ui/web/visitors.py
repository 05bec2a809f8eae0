"""Each visitor's folder, which holds their files and, in `work.json`, everything else that they have done."""

import hashlib
import json
import os
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Event, Lock
from typing import Any

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.isolation import ReadingThreads
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import ModelPool, Models, Status
from vlm_pipeline.runs.store import Store
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.formats import read_record
from vlm_pipeline.ui.web.settings import explain

FORMAT_VERSION = 1
KEPT_DAYS = 30  # after the last visit
IDLE_SECONDS = 3600  # After this a visitor leaves memory.
FRESH_SECONDS = 60  # A newer file may be about to become part of some work.
CLOSING_SECONDS = 10
MAX_VISITOR_BYTES = 4 << 30
MIN_FREE_BYTES = 1 << 30
UPLOADING, UPLOAD_LOST = "A file is still uploading.", "A file did not arrive. Add it again."


class Visitor:
    """One browser's work. The folder is made when there is first something to keep."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.seen = folder, time.monotonic()
        self.lock, self._saving = Lock(), Lock()  # Each event holds the first. Background steps do not.
        self.works: dict[str, Work] = {}
        record = read_record(folder / "work.json", FORMAT_VERSION)
        if record == {}:
            (folder / "work.json").replace(folder / "work.damaged")
        self.record: dict[str, Any] = record or {}

    def work(self, title: str) -> "Work":
        return self.works.get(title) or self.works.setdefault(title, Work(self, title.lower()))

    def save(self) -> None:
        self.folder.mkdir(exist_ok=True)
        with self._saving, replacing(self.folder / "work.json") as file:
            file.write(json.dumps(self.record | {"format_version": FORMAT_VERSION}).encode())

    def new_path(self, name: str) -> Path:
        """Return a place for a file of this name, in a folder that pictures made of it will share."""
        folder = self.folder / "files" / secrets.token_hex(16)
        folder.mkdir(parents=True)
        return folder / name

    def stored_name(self, path: str | Path) -> str:
        """Return what `work.json` calls one of the visitor's files. It still holds after `VLM_HOME` has moved."""
        return Path(path).relative_to(self.folder).as_posix()

    def sweep(self) -> None:
        """Delete the files that no work names. A program has no work, and its call may wait long for its turn."""
        named = json.dumps(self.record)
        unused = (each for each in self.folder.glob("files/*") if each.name not in named)
        _delete_older(unused, FRESH_SECONDS if self.works else IDLE_SECONDS)

    def check_room(self, size: int) -> None:
        self.sweep()
        with suppress(FileNotFoundError):  # A picture's draft has just been renamed.
            used = sum(file.stat().st_size for file in self.folder.glob("files/*/*"))
            if self.works and used + size > MAX_VISITOR_BYTES:
                raise InputError(f"A visitor may keep {MAX_VISITOR_BYTES >> 30} GiB. Clear a tab to make room.")
        if shutil.disk_usage(self.folder.parent).free - size < MIN_FREE_BYTES:
            raise InputError("The server's disk is nearly full. Free some space on it.")

    def close(self) -> None:
        for work in list(self.works.values()):
            work.close()

    def delete(self) -> None:
        self.close()
        self.record, self.works = {}, {}
        shutil.rmtree(self.folder, ignore_errors=True)


class Work:
    """What a visitor has in one tab. What is slow runs in a thread, and goes on whatever becomes of the browser.

    `data` is plain JSON, and lasts once the visitor is saved. `memory` holds what a restart may lose.
    """

    def __init__(self, visitor: Visitor, name: str) -> None:
        self.visitor, self._folder = visitor, visitor.folder / name
        self.data: dict[str, Any] = defaultdict(dict, visitor.record.get(name, {}))
        visitor.record[name] = self.data
        self.memory: dict[object, Any] = {}
        self.problem = ""  # Why the latest action was refused, or failed.
        self.uploads: dict[object, str] = {}  # What to say of each upload that is under way, or has failed.
        self.is_interrupted = False  # The server stopped it, and the visitor did not.
        self._steps: list[Future[None]] = []
        self._cancel, self._thread = Event(), ReadingThreads(1, "vlm-page")  # It can end a video's scan midway.
        self._cancel_step: Callable[[], None] | None = None
        self._loading: Callable[[], Status | None] = lambda: None

    @cached_property
    def store(self) -> Store:
        return Store(self._folder)

    @property
    def is_busy(self) -> bool:
        return not all(step.done() for step in self._steps)

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """An upload that raises is remembered as lost, since the browser may have been reloaded."""
        key = object()
        self.forget_lost_uploads()
        self.uploads[key] = UPLOADING
        try:
            yield
        except BaseException:
            if key in self.uploads:  # Otherwise the visitor has been told already.
                self.uploads[key] = UPLOAD_LOST
            raise
        self.uploads.pop(key, None)

    def forget_lost_uploads(self) -> None:
        for key, state in self.uploads.copy().items():
            if state == UPLOAD_LOST:
                self.uploads.pop(key, None)

    def activity(self, otherwise: str) -> str:
        """Say what holds the work up, such as a download, if anything does."""
        status = self._loading()
        if self._cancel.is_set() or status is None:
            return "Stopping…" if self._cancel.is_set() else otherwise
        return f"{status.stage}…" if status.done is None else f"{status.stage}: {status.done:.0%}"

    def start(self, pool: ModelPool, options: ModelOptions, step: Callable[[Models], None]) -> None:
        """Do a step in the background, after any that are still to do, and then save the visitor."""
        if self._cancel.is_set():
            wait(self._steps)
            self._cancel, self._thread, self._steps = Event(), ReadingThreads(1, "vlm-page"), []
            self.is_interrupted = False

        def attempt(models: Models) -> None:
            self._loading = lambda: pool.loading_for(models)
            try:
                with models, suppress(CancelledError):
                    step(models)
            except Exception as error:
                self.problem = explain(error)
            self._cancel_step = None  # A stream would keep its model in memory.
            self.visitor.save()

        models = _PrivateModels(options, pool, self._cancel)
        models.salt = self.visitor.folder.name.encode()
        self._steps.append(self._thread.submit(attempt, models))

    def on_stop(self, cancel: Callable[[], None]) -> None:
        """Say how the present step is cancelled."""
        self._cancel_step = cancel
        if self._cancel.is_set():
            cancel()

    def stop(self) -> None:
        self._cancel.set()
        self._thread.interrupt()
        if cancel := self._cancel_step:
            cancel()

    def clear(self) -> None:
        """Delete all but what is typed."""
        self.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        for key in self.data.keys() - {"settings", "draft"}:
            del self.data[key]
        self.memory = {}
        self.visitor.sweep()

    def close(self) -> None:
        self.is_interrupted = not self._cancel.is_set()
        self.stop()
        wait(self._steps, CLOSING_SECONDS)
        if "store" in vars(self):
            vars(self).pop("store").close()


class _PrivateModels(Models):
    """Shares no cached image with other visitors, because a quick answer would give theirs away."""

    salt: bytes

    @property
    def pipeline(self) -> Pipeline:
        shared = super().pipeline

        def prepare(*arguments: Any) -> Any:
            image = shared.prepare(*arguments)
            return replace(image, key=hashlib.sha256(self.salt + image.key).digest())

        private = copy(shared)
        private.prepare = prepare  # type: ignore[assignment]
        return private


class Visitors:
    """All visitors of a page, under a folder that only this account can open."""

    def __init__(self, root: Path) -> None:
        (root / "visitors").mkdir(parents=True, exist_ok=True)
        root.chmod(0o700)
        self.root, self._lock = root.resolve(), Lock()
        self._present: dict[Path, Visitor] = {}

    def find(self, token: str) -> Visitor:
        """The folder's name is a digest, so that a path gives no cookie away."""
        folder = self.root / "visitors" / hashlib.sha256(token.encode()).hexdigest()[:32]
        with self._lock:
            visitor = self._present.get(folder) or self._present.setdefault(folder, Visitor(folder))
            visitor.seen = time.monotonic()
            return visitor

    def expire(self) -> None:
        """Forget idle visitors, and delete what has been kept long enough."""
        for folder, visitor in list(self._present.items()):
            visitor.sweep()
            with self._lock, suppress(FileNotFoundError):
                is_busy = any(work.is_busy for work in list(visitor.works.values()))
                if time.monotonic() - visitor.seen > IDLE_SECONDS and not is_busy:
                    self._present.pop(folder).close()
                os.utime(folder)
        _delete_older(self.root.glob("visitors/*"), KEPT_DAYS * 86_400)
        _delete_older((each for each in self.root.iterdir() if each.name != "visitors"), IDLE_SECONDS)

    def close(self) -> None:
        for visitor in list(self._present.values()):
            visitor.close()


def _delete_older(paths: Iterable[Path], seconds: float) -> None:
    for path in paths:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > seconds:
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
