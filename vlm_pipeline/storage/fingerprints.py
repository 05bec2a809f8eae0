"""Ways to tell whether a file has changed, from the cheapest to the surest. Stored formats hold these values."""

import hashlib
import os
from pathlib import Path

from xxhash import xxh3_128

_SAMPLES = 32
_SAMPLE_BYTES = 2**15


def file_stamp(path: str | Path) -> tuple[int, int]:
    """Return a file's size and modification time in nanoseconds, which cost no reading."""
    status = os.stat(path)  # noqa: PTH116 - making a `Path` takes longer than the call
    return status.st_size, status.st_mtime_ns


def sampled_digest(path: Path) -> str:
    """Return a digest of pieces spread through a file. It tells weights apart without reading gigabytes."""
    last_start = max(0, path.stat().st_size - _SAMPLE_BYTES)
    state = hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES + 1):
            file.seek(last_start * index // _SAMPLES)
            state.update(file.read(_SAMPLE_BYTES))
    return state.hexdigest()


def content_digest(path: str | Path) -> str:
    """Return a digest of every byte of a file."""
    with Path(path).open("rb") as file:
        return str(hashlib.file_digest(file, xxh3_128).hexdigest())
