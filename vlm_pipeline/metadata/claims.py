"""Keeps two runs from writing sidecars in the same folder.

A run lists its folders in one locked file. A lock in each folder would litter the library and run out of descriptors.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.atomic import locked, replacing
from vlm_pipeline.storage.paths import state_folder


@contextmanager
def claimed_folders(folders: Iterable[str]) -> Iterator[None]:
    """Be the only run that writes sidecars in these folders. A killed run's claim lapses with it."""
    wanted = {os.path.normcase(os.path.realpath(folder)) for folder in folders}
    register = state_folder("xmp-runs")
    with ExitStack() as stack:
        with locked(register):
            register.mkdir(exist_ok=True)
            for claim in register.glob("*.json"):
                if taken := wanted.intersection(_folders_held(claim)):
                    raise InputError(f"Another run is writing XMP sidecars in {min(taken)}. Wait for it to end.")
            claim = register / f"{os.urandom(8).hex()}.json"
            stack.enter_context(FileLock(claim.with_suffix(".lock")))
            with replacing(claim) as file:
                file.write(json.dumps(sorted(wanted)).encode())
        yield


def _folders_held(claim: Path) -> list[str]:
    """The claim of a run that has ended holds none, and is removed."""
    lock = claim.with_suffix(".lock")
    try:
        with FileLock(lock, timeout=0):
            claim.unlink()
    except Timeout:
        return list(json.loads(claim.read_bytes()))
    lock.unlink(missing_ok=True)
    return []
