"""Which version of its images each row was written for."""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vlm_pipeline.storage.atomic import appending, replacing

_RECORD = struct.Struct("<16sI")  # an item's key and its stamp


def stamp_of(images: Iterable[str]) -> int:
    """A checksum of their sizes and times."""
    stamp = 0
    for image in images:
        try:
            status = os.stat(image)  # noqa: PTH116 (making a Path takes longer than the call)
        except (OSError, ValueError):  # a URL, or a missing file
            continue
        stamp = zlib.crc32(b"%d,%d;" % (status.st_size, status.st_mtime_ns), stamp)
    return stamp


class StampLog:
    """A record is added with each row, so a new run looks at no image before its turn. An item's last one counts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        data = path.read_bytes() if path.exists() else b""
        self._size = len(data)
        self._stamps: dict[bytes, int] = dict(_RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]))

    def is_current(self, key: bytes, images: Iterable[str]) -> bool:
        """A row whose record is missing, as after a power cut, is taken to be for the images as they are."""
        stamp = stamp_of(images)
        return self._stamps.setdefault(key, stamp) == stamp

    def adopt(self, key: bytes, stamp: int) -> None:
        self._stamps[key] = stamp
        self._size = -1

    @contextmanager
    def open(self) -> Iterator[None]:
        """After this, only `add` may be called."""
        if self._size != len(self._stamps) * _RECORD.size:
            with replacing(self._path) as file:
                file.writelines(_RECORD.pack(*each) for each in self._stamps.items())
        self._stamps.clear()
        with appending(self._path) as self._append:
            yield

    def add(self, key: bytes, stamp: int) -> None:
        self._append(_RECORD.pack(key, stamp))
