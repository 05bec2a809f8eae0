"""Files, folders and globs as a list of pictures."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.sources import is_url

PHOTO_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".heic", ".heif", ".avif"}
SUFFIXES = PHOTO_SUFFIXES | {".tif", ".tiff", ".pdf"}
_OWN_SUFFIXES = {".txt", ".jsonl", ".csv", ".parquet", ".html"}  # what runs write, so not worth a remark

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_pictures(paths: Paths, note: Callable[[str], None]) -> list[str]:
    """In the order given, each once. A folder that cannot be listed is returned too, to fail in a row of its own."""
    found: dict[object, str] = {}
    skipped: Counter[str] = Counter()
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    for each in given:
        if not isinstance(each, str | os.PathLike):
            raise InputError(f"Captions are made of files, folders and globs, not {type(each).__name__}. Use ask().")
        for path in _expand(os.fspath(each), skipped):
            found.setdefault(_location(path), path)
    if skipped:
        kinds = ", ".join(f"{count} {suffix or 'without a suffix'}" for suffix, count in skipped.most_common(5))
        note(f"Passed over files that are not named as pictures: {kinds}.")
    if given and not any(is_url(path) or os.path.lexists(path) for path in found.values()):
        raise InputError(f"There are no pictures at {given[0]}. Check the path.")
    return list(found.values())


def _location(path: str) -> object:
    """Two spellings of a path are one item. A link to a file is an item of its own, with its own sidecar."""
    try:
        folder = Path(path).parent.stat()
    except (OSError, ValueError):
        return path
    return folder.st_dev, folder.st_ino, Path(path).name


def _expand(given: str, skipped: Counter[str]) -> Iterator[str]:
    if is_url(given):
        yield given
        return
    name = os.path.expanduser(given)  # noqa: PTH111 (the method raises for a name such as ~draft.jpg)
    if os.path.lexists(name):
        yield from _visit([Path(name)], skipped, set()) if Path(name).is_dir() else [str(Path(name))]
    elif matches := glob.glob(name, recursive=True):  # noqa: PTH207 (the method takes no absolute pattern)
        yield from _visit(map(Path, matches), skipped, set())
    elif Path(name).suffix.lower() in SUFFIXES and not {"*", "?"} & set(name):
        yield str(Path(name))  # one missing file does not hold up the others
    else:
        raise InputError(f"No file or folder matches {given!r}. Check the path.")


def _visit(paths: Iterable[Path], skipped: Counter[str], visited: set[Path]) -> Iterator[str]:
    for path in sorted(paths):
        suffix = path.suffix.lower()
        if os.path.isdir(path):  # noqa: PTH112 (the method raises when permission is denied)
            yield from _list_folder(path, skipped, visited)
        elif suffix in SUFFIXES:
            yield str(path)
        elif suffix not in _OWN_SUFFIXES:
            skipped[suffix] += 1


def _list_folder(folder: Path, skipped: Counter[str], visited: set[Path]) -> Iterator[str]:
    if folder.resolve() in visited:  # links may form a loop
        return
    visited.add(folder.resolve())
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError:
        yield str(folder)
        return
    yield from _visit(entries, skipped, visited)
