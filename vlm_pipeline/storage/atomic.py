"""Files and folders that appear whole or not at all, whatever other processes, kills and full disks do."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from vlm_pipeline.errors import InputError, VlmError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VlmError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Free some space or check its permissions, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that takes the file's place once it is whole."""
    draft = path.with_name(f".vlm-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.part")
    try:
        with writing(path):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):  # there is no earlier file, or its file system has no modes
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def claimed(folder: Path, output: Path) -> Iterator[None]:
    """Be the only run that writes `output`, whose state is in `folder`. A killed run's claim lapses with it."""
    lock = FileLock(folder / "lock")
    with writing(output):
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
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            yield
    except OSError as error:
        raise VlmError(
            f"Cannot write {folder}: {error.strerror or error}. "
            "Free some disk space, or set VLM_HOME to a writable folder with room."
        ) from error


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A draft that replaces `folder` once the block has finished. Hold `locked(folder)`."""
    draft = _clear_draft(folder)
    draft.mkdir()
    try:
        yield draft
        for path in draft.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        _clear_draft(folder)


def remove(folder: Path) -> None:
    with locked(folder):
        folder.rename(_clear_draft(folder))
        _clear_draft(folder)


def _clear_draft(folder: Path) -> Path:
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    return draft
