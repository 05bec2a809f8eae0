"""Paths as people type them."""

import os
from pathlib import Path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, this leaves a name such as ~draft.jpg alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
