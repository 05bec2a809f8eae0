"""Paths as people type them, and where vlm keeps its own files."""

import os
import sys
import unicodedata
from collections.abc import Collection
from pathlib import Path

import platformdirs

_NAMES_ARE_UTF_8 = sys.getfilesystemencoding() == "utf-8"


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, this leaves a name such as ~draft.jpg alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def as_text(path: str) -> str:
    """A file's name as it is stored and shown: its bytes read as UTF-8, whatever the locale."""
    try:
        return path if _NAMES_ARE_UTF_8 else os.fsencode(path).decode("utf-8", "surrogateescape")
    except UnicodeError:  # it did not come from the system, and is text already
        return path


def as_path(text: str) -> str:
    """The name by which this process opens a file that `as_text` or a list names."""
    try:
        return text if _NAMES_ARE_UTF_8 else os.fsdecode(text.encode("utf-8", "surrogateescape"))
    except UnicodeError:  # no file has such a name
        return text


def vlm_home() -> Path:
    return expand_home(os.environ.get("VLM_HOME") or platformdirs.user_data_dir("vlm", appauthor=False))


def state_folder(name: str) -> Path:
    """A folder for runs' records and claims: in VLM_HOME or, if it cannot be written there, in the user's cache."""
    folder = vlm_home() / name
    nearest = folder if folder.exists() else folder.parent
    is_read_only = nearest.exists() and not os.access(nearest, os.W_OK)
    return Path(platformdirs.user_cache_dir("vlm", appauthor=False), name) if is_read_only else folder


def same_file(first: str | Path, second: str | Path) -> bool:
    try:
        return Path(first).samefile(second)
    except (OSError, ValueError):
        return False


def common_folder(folders: Collection[str | Path]) -> Path | None:
    """None if they are on several of Windows' drives."""
    drives = {os.path.normcase(os.path.splitdrive(folder)[0]) for folder in folders}
    return Path(os.path.commonpath(list(folders))) if len(drives) == 1 else None


def folded(name: str) -> str:
    """Equal for names that are one file on the usual disks of Windows and macOS, and on memory cards."""
    return unicodedata.normalize("NFC", name).casefold()


def is_case_blind(file: str | Path) -> bool:
    """Whether the disk of this existing file takes its name in any case."""
    path = Path(file)
    return path.name != path.name.swapcase() and same_file(path, path.with_name(path.name.swapcase()))
