"""Checksums of stored files, and cache folders, which are built again when they are outdated or damaged."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import platformdirs
from xxhash import xxh3_128

from vlm_pipeline.errors import ModelError, VlmError, notify
from vlm_pipeline.storage.atomic import locked, remove, replacing, staged
from vlm_pipeline.storage.formats import read_record
from vlm_pipeline.storage.paths import vlm_home

FORMAT_VERSION = 1
CHECKSUMS = "checksums.json"
SEGMENT_BYTES = 16 << 20  # part of the format
BUFFER_BYTES = 256 << 10  # stays in a core's cache, where a megabyte is several times slower
MAX_THREADS = 4
READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)

Build = Callable[[Path], None]

_verified: set[tuple[object, str]] = set()  # the state and checksum of each file that was found sound


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}


@dataclass(frozen=True)
class Checksums:
    """The record of a folder's files."""

    key: str  # what they were made from
    files: dict[str, str]

    @classmethod
    def sign(cls, folder: Path, key: str, names: Iterable[str] | None = None) -> None:
        record = cls(key, _checksums(folder, names or file_sizes(folder)))
        with replacing(folder / CHECKSUMS) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Checksums | None":
        """None if there is no record. One that is itself damaged lists no files."""
        record = read_record(folder / CHECKSUMS, FORMAT_VERSION, ModelError)
        try:
            return None if record is None else cls(str(record["key"]), dict(record["files"]))
        except (ValueError, KeyError, TypeError):
            return cls("", {})

    def damage(self, folder: Path) -> str | None:
        """Say what is wrong, if anything is. Every byte is read, unless this process has already read the same file."""
        try:
            states = {name: _state(folder / name) for name in self.files}
            unread = [name for name in self.files if (states[name], self.files[name]) not in _verified]
            found = self.files | _checksums(folder, unread)
        except OSError as error:
            return f"{error.filename or folder} cannot be read ({error.strerror})"
        except ValueError:  # a name with a null in it
            found = {}
        changed = [name for name in found if found[name] != self.files[name]] if found else [CHECKSUMS]
        if changed:
            return f"{folder / changed[0]} is damaged"
        _verified.update((states[name], found[name]) for name in found)
        return None


def _state(path: Path) -> tuple[object, ...]:
    """Return what changes when a file is written or replaced, even by a program that restores its time."""
    status = path.stat()
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def derived_root(source: Path) -> Path:
    """Where what is compiled from `source` is kept: beside it in the model store, else in the cache."""
    source, home = source.resolve(), vlm_home().resolve()
    return source.parent / "compiled" if source.is_relative_to(home / "models") else home / "cache" / digest(source)


def derived(folder: Path, key: str, build: Build) -> Path:
    """A cache folder, checked in full, and built again if it is missing or damaged or was made for another `key`.

    Use the folder that is returned: if the store is read-only, it may lie in the user's cache folder instead.
    """
    try:
        return _kept(folder, key, build)
    except VlmError as error:
        if getattr(error.__cause__, "errno", None) not in READ_ONLY:
            raise
        spare = Path(platformdirs.user_cache_dir("vlm", appauthor=False), digest(folder.parent.resolve()), folder.name)
        try:
            return _kept(spare, key, build)
        except VlmError as second:
            if getattr(second.__cause__, "errno", None) in READ_ONLY:
                raise error from None
            raise


def discard_oldest(root: Path, pattern: str, kept: int) -> None:
    for folder in sorted(root.glob(pattern), key=os.path.getmtime)[:-kept]:
        shutil.rmtree(folder, ignore_errors=True)


def discard_damaged(root: Path) -> None:
    """Remove the damaged cache folders in `root`. Each is built again when it is next needed."""
    for folder in sorted(root.glob("[!.]*")):
        with suppress(VlmError):  # a newer format, or a read-only store
            if (record := Checksums.read(folder)) and (damage := record.damage(folder)):
                remove(folder)
                notify(f"{damage}. It will be rebuilt.")


def _kept(folder: Path, key: str, build: Build) -> Path:
    if _flaw(folder, key) is None:
        return folder
    with locked(folder):
        if (flaw := _flaw(folder, key)) is not None:  # unless another process was quicker
            if flaw:
                notify(f"{flaw}. Rebuilding it.")
            with staged(folder) as draft:
                build(draft)
                Checksums.sign(draft, key)
    return folder


def _flaw(folder: Path, key: str) -> str | None:
    """None if the folder can be used. Empty if it is only missing or outdated, which needs no telling."""
    with suppress(ModelError):
        if (record := Checksums.read(folder)) and record.key == key:
            return record.damage(folder)
    return ""


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """For each file, the XXH3 of its segments' XXH3s, so that all cores can work on one file."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
        segments = {
            name: [
                pool.submit(_hash_segment, folder / name, start)
                for start in range(0, (folder / name).stat().st_size, SEGMENT_BYTES)
            ]
            for name in names
        }
        return {name: xxh3_128(b"".join(s.result() for s in each)).hexdigest() for name, each in segments.items()}


def _hash_segment(path: Path, start: int) -> bytes:
    """Read and not mapped: mapped pages count as memory, and a bad sector would kill the process."""
    state, buffer, left = xxh3_128(), memoryview(bytearray(BUFFER_BYTES)), SEGMENT_BYTES
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while count := file.readinto(buffer[:left]):
            state.update(buffer[:count])
            left -= count
    return state.digest()
