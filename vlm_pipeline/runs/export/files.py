"""Exporters that write a file for each item or source, and never replace what a person wrote in one."""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from vlm_pipeline.errors import InputError, VlmError, notify
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.runs.export.base import Exporter
from vlm_pipeline.runs.items import Items
from vlm_pipeline.runs.store import FILE_NAME, Store
from vlm_pipeline.storage.atomic import replacing, writing
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.storage.paths import common_folder, state_folder
from vlm_pipeline.storage.text import read_text
from vlm_pipeline.tasks.base import Row

COPIES_FOLDER = ".vlm-old"
MAX_NAME_BYTES = 255
MAX_BLANK_BYTES = 64  # A larger file is taken to have text.
_FOLDERS = "folders.json"
_OVERWRITE_BEGAN = "overwrite began"


def fitted(stem: str, ending: str) -> str:
    """Join a file's name. One that would be too long is cut, and kept distinct by a digest."""
    if len(os.fsencode(stem + ending)) <= MAX_NAME_BYTES:
        return stem + ending
    ending = f"-{digest(stem)[:8]}{ending}"
    return os.fsencode(stem)[: MAX_NAME_BYTES - len(ending)].decode(errors="ignore") + ending


def unused_name(folder: Path, stem: str, suffix: str) -> Path:
    """Return the first of STEM.old1.SUFFIX, STEM.old2.SUFFIX and so on that does not exist."""
    names = (folder / fitted(stem, f".old{number}{suffix}") for number in count(1))
    return next(name for name in names if not name.exists())


def keep_copy(path: Path, folder: Path) -> Path:
    """Copy a file into `folder`, under a name that is not taken."""
    with writing(folder):
        folder.mkdir(exist_ok=True)
        copy = unused_name(folder, path.stem, path.suffix)
        with path.open("rb") as file, replacing(copy) as draft:
            shutil.copyfileobj(file, draft)
    return copy


def picture_folders(items: Items, option: str) -> set[str]:
    """Return the folders that the items' sidecars go in."""
    if link := next((item.images[0] for item in items if is_url(item.images[0])), None):
        raise InputError(f"{link!s} is a URL, so it has no place for a sidecar. Download it, or drop [[{option}]].")
    return set(map(os.path.realpath, {os.path.dirname(str(item.images[0])) for item in items}))  # noqa: PTH120


def open_store_of(folders: set[str], *kind: str) -> Store:
    """Open the store of a run that writes into these folders. It is kept in VLM_HOME, to leave a dataset clean.

    Runs from different roots have different stores, though they may share folders. Such runs exclude each other,
    and a new store starts as a copy of one that knows some of its folders.
    """
    root = common_folder(folders) or Path(min(folders))
    folder = state_folder("-".join(("runs", *kind))) / digest(str(root))
    is_new = not (folder / FILE_NAME).exists()
    store = Store(folder, root)
    try:
        with replacing(folder / _FOLDERS) as file:
            file.write(json.dumps(sorted(folders)).encode())
        for record in folder.parent.glob(f"*/{_FOLDERS}"):
            shared: set[str] = set()
            with suppress(OSError, ValueError, TypeError):
                shared = folders.intersection(json.loads(record.read_bytes()))
            if shared and record.parent != folder:
                with closing(Store(record.parent, Path(min(shared)))) as other:
                    if is_new and next(other.entries(), None):
                        store.copy_from(other)
                        is_new = False
    except BaseException:
        store.close()
        raise
    return store


class FileExporter(Exporter):
    """Records a digest of each file that it writes. A file that differs from its record is a person's."""

    has_store = True
    noun = "Files"

    def __init__(self) -> None:
        self._unwritten = 0
        self._copies: list[Path] = []

    def record_name(self, path: Path) -> str:
        """Return the name that a file's record is stored under."""
        return str(path)

    def before_overwrite(self, is_fruitless: bool) -> None:
        self.store.record(_OVERWRITE_BEGAN, time.time_ns())

    def predates_overwrite(self, path: Path) -> bool:
        """Whether the last overwrite has yet to replace a file. A kill may come after its result is stored."""
        return bool(path.stat().st_mtime_ns < (self.store.fact(_OVERWRITE_BEGAN) or 0))

    def inspect(self, path: Path) -> tuple[str | None, Row | None]:
        """Return the digest of a file, or None if it is missing or blank, and its record if it is as vlm wrote it."""
        try:
            data = path.read_bytes()
        except OSError as error:
            return ("unreadable" if isinstance(error, PermissionError) else None), None
        with suppress(InputError):
            if len(data) <= MAX_BLANK_BYTES and not read_text(path).strip():
                return None, None
        found = digest(data)
        return found, (self.store.fact(self.record_name(path)) or {}).get(found)

    def put(self, path: Path, text: str, record: Row, may_replace: Callable[[Row | None], bool]) -> bool:
        """Write a file, unless it has other text and `may_replace` refuses its record. Returns False if so.

        The file is looked at here, at the moment of writing. One that has no record is copied before it is replaced.
        """
        data, name = text.encode("utf-8", "backslashreplace"), self.record_name(path)
        (found, before), after = self.inspect(path), {digest(data): record}
        if found in after:
            if before != record:
                self.store.record(name, after)
            return True
        if found and not may_replace(before):
            return False
        try:
            if found and before is None:
                self._copies.append(keep_copy(path, path.parent / COPIES_FOLDER))
            self.store.record(name, after | ({found: before} if found and before else {}))  # A kill may leave either.
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(data)
            self.store.record(name, after)
        except VlmError as error:
            if getattr(error.__cause__, "errno", errno.ENOSPC) in (errno.ENOSPC, errno.EDQUOT):
                raise  # No other file could be written either.
            self.fail(error.template)
        return True

    def fail(self, message: str) -> None:
        """Report a file that was not written. The run goes on, and fails at its end."""
        notify(message)
        self._unwritten += 1

    def finish(self) -> None:
        if self._copies:
            places = sorted({str(copy.parent) for copy in self._copies})[:3]
            notify(f"Copies of the text that vlm had not written are in {', '.join(places)}: {len(self._copies):,}.")
        if self._unwritten:
            raise VlmError(f"{self.noun} that could not be written: {self._unwritten:,}. Mend that and run again.")
