"""The one check of a stored format's version."""

import json
from pathlib import Path
from typing import Any

from vlm_pipeline.errors import InputError


def check_version(subject: object, found: int, supported: int, error: type[InputError] = InputError) -> None:
    """Refuse what a later release wrote, so that it is neither misread nor taken for damage and replaced."""
    if found > supported:
        raise error(f"{subject} has format version {found}, and this vlm reads up to {supported}. Upgrade vlm.")


def read_record(
    path: Path, supported: int, error: type[InputError] = InputError, key: str = "format_version"
) -> dict[str, Any] | None:
    """Read a JSON object whose version is under `key`, and refuse a newer one.

    Returns None if there is no such file, and an empty record if it is unreadable or has no version.
    """
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = int(record[key])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return {}
    check_version(path, version, supported, error)
    return record
