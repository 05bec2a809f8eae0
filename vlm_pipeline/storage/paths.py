"""Paths as people type them, and where vlm keeps its own files."""

import os
from pathlib import Path

import platformdirs


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, this leaves a name such as ~draft.jpg alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def vlm_home() -> Path:
    return expand_home(os.environ.get("VLM_HOME") or platformdirs.user_data_dir("vlm", appauthor=False))


def same_file(first: str | Path, second: str | Path) -> bool:
    try:
        return Path(first).samefile(second)
    except (OSError, ValueError):
        return False
