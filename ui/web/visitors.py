"""Each visitor's folder, which holds their files and, in `work.json`, everything else that they have done."""

import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import Any, ClassVar, TypeVar

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.formats import read_record
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.models import ModelHost

FORMAT_VERSION = 1
KEPT_DAYS = 30  # after the last visit
IDLE_SECONDS = 3600  # After this a visitor leaves memory, and an upload to `/ask` leaves the disk.
CLOSING_SECONDS = 10  # A job stops sooner, unless it is scanning a long video.
MAX_VISITOR_BYTES = 4 << 30
MIN_FREE_BYTES = 1 << 30

W = TypeVar("W", bound="Work")


class Visitor:
    """One browser's work. The folder is made when there is first something to keep."""

    def __init__(self, folder: Path, host: ModelHost) -> None:
        self.folder, self.host = folder, host
        self.lock = RLock()
        self.seen = time.monotonic()
        self.is_deleted = False
        self.lost_upload = False  # The latest upload broke off or was refused.
        self._parts: dict[type[Work], Any] = {}
        record = read_record(folder / "work.json", FORMAT_VERSION)
        if record == {}:
            (folder / "work.json").replace(folder / "work.damaged")
        self.record: dict[str, Any] = record or {"format_version": FORMAT_VERSION}

    def work(self, kind: type[W]) -> W:
        """Return the visitor's work in one tab."""
        with self.lock:
            if kind not in self._parts:
                self._parts[kind] = kind(self)
            part: W = self._parts[kind]
            return part

    def save(self) -> None:
        with self.lock:
            if self.is_deleted:
                return
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with replacing(self.folder / "work.json") as file:
                file.write(json.dumps(self.record).encode())

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Remember whether an upload fails, since its browser may have been reloaded."""
        self.lost_upload = False
        try:
            yield
        except BaseException:
            self.lost_upload = True
            raise

    def new_path(self, name: str) -> Path:
        """Return a place for a file of this name."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        folder = self.folder / "files" / secrets.token_hex(8)
        folder.mkdir(parents=True)
        return folder / name

    def stored_name(self, path: str | Path) -> str:
        """Return what `work.json` calls one of the visitor's files. It still holds after `VLM_HOME` has moved."""
        return Path(path).relative_to(self.folder).as_posix()

    def discard(self, stored_name: str) -> None:
        """Delete a file with the pictures that were made of it."""
        shutil.rmtree((self.folder / stored_name).parent, ignore_errors=True)

    @property
    def size(self) -> int:
        total = 0
        for file in self.folder.glob("files/*/*"):
            with suppress(OSError):
                total += file.stat().st_size
        return total

    @property
    def is_busy(self) -> bool:
        return any(part.is_busy for part in list(self._parts.values()))

    def close(self) -> None:
        for part in list(self._parts.values()):
            part.close()


class Work:
    """What a visitor has in one tab. `data` is plain JSON, and lasts once the visitor is saved."""

    name: ClassVar[str]

    def __init__(self, visitor: Visitor) -> None:
        self.visitor = visitor
        self.data: dict[str, Any] = visitor.record.setdefault(self.name, {})
        self.job: BackgroundJob | None = None
        self.problem = ""  # Why the latest action was refused.

    @property
    def is_busy(self) -> bool:
        return self.job is not None and self.job.is_running

    def stop(self) -> None:
        if self.job:
            self.job.stop()

    def close(self) -> None:
        if self.job:
            self.job.is_interrupted = True
            self.job.stop()
            self.job.finished.wait(CLOSING_SECONDS)


class Visitors:
    """All visitors of a page, under a folder that only this account can open."""

    def __init__(self, root: Path, host: ModelHost) -> None:
        for folder in (root, root / "visitors"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.chmod(0o700)
        self.root, self._host = root.resolve(), host
        self._present: dict[Path, Visitor] = {}
        self._lock = RLock()

    def find(self, token: str) -> Visitor:
        """The folder's name is a digest, so that a path gives no cookie away."""
        folder = self.root / "visitors" / hashlib.sha256(token.encode()).hexdigest()[:32]
        with self._lock:
            if folder not in self._present:
                self._present[folder] = Visitor(folder, self._host)
            self._present[folder].seen = time.monotonic()
            return self._present[folder]

    def check_room(self, visitor: Visitor | None, size: int) -> None:
        if visitor and visitor.size + size > MAX_VISITOR_BYTES:
            raise InputError(f"A visitor may keep {MAX_VISITOR_BYTES >> 30} GiB of files. Clear a tab to make room.")
        if shutil.disk_usage(self.root).free - size < MIN_FREE_BYTES:
            raise InputError("The server's disk is nearly full. Free some space on it.")

    def delete(self, visitor: Visitor) -> None:
        visitor.close()
        with self._lock, visitor.lock:
            visitor.is_deleted = True
            self._present.pop(visitor.folder, None)
            shutil.rmtree(visitor.folder, ignore_errors=True)

    def expire(self) -> None:
        """Forget idle visitors, and delete what has been kept long enough."""
        with self._lock:
            for folder, visitor in list(self._present.items()):
                with suppress(FileNotFoundError):
                    os.utime(folder)
                if time.monotonic() - visitor.seen > IDLE_SECONDS and not visitor.is_busy:
                    self._present.pop(folder).close()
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
