"""Cache folders, which are built again when they are outdated or damaged."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from vlm_pipeline.storage.atomic import locked, staged
from vlm_pipeline.storage.paths import vlm_home

SIZES, CHECKSUM = "sizes.json", "checksum"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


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
