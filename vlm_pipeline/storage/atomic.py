"""Files and folders that appear whole or not at all, whatever other processes, kills and full disks do."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from filelock import FileLock, Timeout

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.storage.drafts import new_draft
from vlm_pipeline.storage.paths import vlm_home

SYNC_SECONDS = 1.0  # the most that a power cut loses of a file that is appended to

_REMEDY = "Free some space or check its permissions"
_STORE_REMEDY = "Free some disk space, or set VLM_HOME to a writable folder with room"
_IN_USE_REMEDY = "Close any program that has it open, or check its permissions"


@contextmanager
def writing(path: Path | str, remedy: str | None = None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has seen enough
        raise
    except OSError as error:
        if isinstance(error, PermissionError) and os.name == "nt":
            remedy = _IN_USE_REMEDY
        elif remedy is None:
            remedy = _STORE_REMEDY if Path(path).is_relative_to(vlm_home()) else _REMEDY
        cause = error.strerror or error
        raise VlmError(f"Cannot write {path}: {cause}. {remedy}, then run the same command again.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that takes the file's place once it is whole. Close the file before that, as Windows demands."""
    draft = new_draft(path.parent)
    try:
        with writing(path):
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):  # there is no earlier file, its file system has no modes, or we are not root
                draft.chmod((earlier := path.stat()).st_mode)
                if sys.platform != "win32":
                    os.chown(draft, earlier.st_uid if os.geteuid() == 0 else -1, earlier.st_gid)
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def appending(path: Path) -> Iterator[Callable[[bytes], None]]:
    """A function that adds to the file, unbuffered so that a kill loses nothing."""
    with writing(path):
        file = path.open("ab", buffering=0)
    synced = monotonic()

    def append(data: bytes) -> None:
        nonlocal synced
        with writing(path):
            while data:
                data = data[file.write(data) :]
            if monotonic() - synced > SYNC_SECONDS:
                os.fsync(file.fileno())
                synced = monotonic()

    try:
        yield append
    finally:
        with writing(path), file:
            os.fsync(file.fileno())


@contextmanager
def claimed(folder: Path, output: Path) -> Iterator[None]:
    """Be the only run that writes `output`, whose state is in `folder`. A killed run's claim lapses with it."""
    lock = FileLock(folder / "lock")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is writing {output}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only process that changes `folder`."""
    with writing(folder, _STORE_REMEDY):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            yield


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A draft that replaces `folder` once the block has finished. Hold `locked(folder)`."""
    draft = _clear_draft(folder)
    draft.mkdir()
    try:
        yield draft
        for path in draft.iterdir():
            # A link to a download is read-only. Only Windows needs a file to be writable to flush it.
            with path.open("rb+" if os.name == "nt" else "rb") as file:
                os.fsync(file.fileno())
        _discard(folder)
        draft.rename(folder)
    finally:
        _clear_draft(folder)


def remove(folder: Path) -> None:
    with locked(folder):
        _discard(folder)
        _clear_draft(folder)


def _discard(folder: Path) -> None:
    """All of it or, where Windows refuses because a file in it is open, none."""
    old = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    with suppress(FileNotFoundError):
        folder.rename(old)
    shutil.rmtree(old, ignore_errors=True)


def _clear_draft(folder: Path) -> Path:
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    return draft
