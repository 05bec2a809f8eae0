"""A run's items, and what comes of each."""

import pickle
import tempfile
import zlib
from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from vlm_pipeline.storage.atomic import writing
from vlm_pipeline.storage.fingerprints import content_digest, file_stamp
from vlm_pipeline.tasks.base import Item, Row, T

_BLOCK_BYTES = 2**16  # Items are pickled in blocks of about this size.
_MEMORY_BYTES = 2**20  # A shorter list needs no file.

Numbered = tuple[int, Item]  # An item with its place in the input, counted from 0.


class Outcome(NamedTuple):
    """An item's row, with its place in the input. The notes, the cut and the problems are its `TaskResult`'s."""

    place: int
    row: Row
    notes: tuple[str, ...] = ()
    is_cut: bool = False
    problems: tuple[str, ...] = ()
    is_stored: bool = False  # An earlier run made it.
    is_kept: bool = False  # An exporter already had text for it, so the model was not asked.


class InputOrder:
    """Holds each row back until all those before it have come."""

    def __init__(self) -> None:
        self._early: dict[int, Row] = {}
        self._next = 0

    def add(self, outcome: Outcome) -> Iterator[Row]:
        self._early[outcome.place] = outcome.row
        while self._next in self._early:
            self._next += 1
            yield self._early.pop(self._next - 1)


def batches(values: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
    rest = iter(values)
    return iter(lambda: list(islice(rest, size)), [])


def stamp_of(sources: Iterable[object]) -> int:
    """Return a checksum of the files' sizes and times. URLs, missing files and images in memory add nothing to it."""
    stamp = 0
    for source in sources:
        try:
            if isinstance(source, str):
                stamp = zlib.crc32(b"%d,%d;" % file_stamp(source), stamp)
        except (OSError, ValueError):
            continue
    return stamp


def file_digest(path: str | Path) -> str | None:
    """Return a digest of a file's bytes, or None if it cannot be read."""
    with suppress(OSError, ValueError):
        return content_digest(path)
    return None


class Spool:
    """Items read once into a temporary file, so that a pipe or a huge input can be gone through several times."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, buffering=0)  # noqa: SIM115
        self._places, self._offsets = [0], [0]  # Where each block starts, and where the last one ends.
        self._loaded: tuple[int, int, list[tuple[Any, ...]]] = (0, 0, [])
        rest, size = map(tuple, items), 1
        while block := list(islice(rest, size)):
            data = pickle.dumps(block)
            self._store(data)
            self._places.append(self._places[-1] + len(block))
            self._offsets.append(self._offsets[-1] + len(data))
            size = max(1, min(2 * size, size * _BLOCK_BYTES // len(data)))

    def __len__(self) -> int:
        return self._places[-1]

    def __iter__(self) -> Iterator[Item]:
        for number in range(len(self._places) - 1):
            yield from map(Item._make, self._block(number))

    def __getitem__(self, place: int) -> Item:
        start, end, block = self._loaded
        if not start <= place < end:
            number = bisect(self._places, place) - 1
            start, end, block = self._loaded = self._places[number], self._places[number + 1], self._block(number)
        return Item._make(block[place - start])

    def close(self) -> None:
        self._file.close()

    def _store(self, data: bytes) -> None:
        with writing(f"the list of items in {tempfile.gettempdir()}", "Free some space or set TMPDIR"):
            while data:
                data = data[self._file.write(data) :]

    def _block(self, number: int) -> list[tuple[Any, ...]]:
        start, end = self._offsets[number : number + 2]
        self._file.seek(start)
        block: list[tuple[Any, ...]] = pickle.loads(self._file.read(end - start))
        return block


Items = Spool | list[Item]
