"""Names for files that are still being written. No two writers share one, and a killed writer's are cleared away."""

import os
import platform
import re
import time
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

ABANDONED_SECONDS = 24 * 3600  # for a draft whose writer cannot be asked after, as on another machine

_MACHINE = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_NAME = re.compile(r"\.vlm-(?:(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-)?[0-9a-f]{16}\.part")


def new_draft(folder: Path) -> Path:
    """An unused name in `folder`. The first call for a folder also removes the drafts that were abandoned there."""
    _remove_abandoned(folder.absolute())
    return folder / f".vlm-{_MACHINE}-{os.getpid()}-{os.urandom(8).hex()}.part"


@lru_cache(4096)
def _remove_abandoned(folder: Path) -> None:
    with suppress(OSError):
        for draft in filter(None, map(_NAME.fullmatch, os.listdir(folder))):  # noqa: PTH208
            path = folder / draft[0]
            with suppress(OSError):
                is_orphan = draft["machine"] == _MACHINE and not _is_running(int(draft["process"]))
                if is_orphan or time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()


def _is_running(process: int) -> bool:
    import psutil  # It is slow to import, and there is seldom a draft.

    return bool(psutil.pid_exists(process))
