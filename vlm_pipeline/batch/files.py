"""Writing files so that a kill, a full disk or a second run harms nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.runtime.folders import digest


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
    draft = path.with_name(f".vlm-{digest(path.name)}.part")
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


def same_file(first: str | Path, second: str | Path) -> bool:
    try:
        return Path(first).samefile(second)
    except (OSError, ValueError):
        return False
