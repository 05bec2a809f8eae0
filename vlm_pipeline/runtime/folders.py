"""Folders that appear whole or not at all, whatever other processes, kills and full disks do."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from vlm_pipeline.errors import VlmError
from vlm_pipeline.runtime.home import vlm_home

SIZES, CHECKSUM = "sizes.json", "checksum"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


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


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}


def derived_root(source: Path) -> Path:
    """Where what is compiled from `source` is kept: beside it in the model store, else in the cache."""
    source, home = source.resolve(), vlm_home().resolve()
    return source.parent / "compiled" if source.is_relative_to(home / "models") else home / "cache" / digest(source)


def derived(folder: Path, key: str, build: Callable[[Path], None]) -> Path:
    """A cache folder, built again when it is missing or damaged or was made for another `key`."""
    if not _is_current(folder, key):
        with locked(folder):
            if not _is_current(folder, key):
                with staged(folder) as draft:
                    build(draft)
                    record = json.dumps({"key": key, "sizes": file_sizes(draft)})
                    (draft / SIZES).write_text(record, encoding="utf-8")
    return folder


def checked(folder: Path, key: str, build: Callable[[Path], None], checksum: Callable[[Path], bytes]) -> Path:
    """Like `derived`, but also notices damage that leaves the sizes as they were, such as pages zeroed by a crash."""

    def build_and_sign(draft: Path) -> None:
        build(draft)
        (draft / CHECKSUM).write_bytes(checksum(draft))

    if (derived(folder, key, build_and_sign) / CHECKSUM).read_bytes() != checksum(folder):
        with locked(folder):
            (folder / CHECKSUM).unlink(missing_ok=True)
    return derived(folder, key, build_and_sign)


def _is_current(folder: Path, key: str) -> bool:
    try:
        sizes = file_sizes(folder)
        del sizes[SIZES]
        return bool(json.loads((folder / SIZES).read_bytes()) == {"key": key, "sizes": sizes})
    except (OSError, KeyError, ValueError):
        return False
