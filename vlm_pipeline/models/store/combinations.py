"""A model and its options, saved once under a name."""

import json
import os
import re
from pathlib import Path

from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.models.resolver import FILE_SUFFIXES, resolve
from vlm_pipeline.options.fields import from_keywords
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.storage.formats import read_record
from vlm_pipeline.storage.paths import vlm_home

FORMAT_VERSION = 1
MAX_NAME_LENGTH = 64
_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_NAME_LENGTH - 1}}}")


def saved_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json") if _is_name(path.stem))


def apply_saved(options: ModelOptions) -> ModelOptions:
    """If `options.model` names a combination, fill in from it. Options that were set win."""
    if options.model not in saved_names():
        return options
    saved = _read(options.model)
    return ModelOptions.of(saved.as_keywords() | options.changed() | {"model": saved.model})


def save(name: str, options: ModelOptions) -> None:
    """Files are saved by absolute path, so that the name works from any folder."""
    if not _is_name(name):
        raise InputError(
            f"A combination cannot be called {name!r}. Use up to {MAX_NAME_LENGTH} letters, digits, "
            "dots, dashes and underscores, not ending as a model file does."
        )
    options = apply_saved(options)
    source = resolve(options.model)
    values = options.changed() | {"model": source.path if source.is_local else options.model}
    stored = {key: _absolute(value) if isinstance(value, Path) else value for key, value in values.items()}
    _folder().mkdir(parents=True, exist_ok=True)
    with replacing(_file(name)) as file:
        file.write(json.dumps({"version": FORMAT_VERSION, "options": stored}, indent=2).encode())


def forget(name: str) -> bool:
    """Remove a combination, but not the files it names. False if there was none."""
    if name not in saved_names():
        return False
    _file(name).unlink()
    return True


def _read(name: str) -> ModelOptions:
    stored = read_record(_file(name), FORMAT_VERSION, ModelError, key="version") or {}
    try:
        options: ModelOptions = from_keywords(stored["options"], ModelOptions)[0]
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"The combination {name} in {_file(name)} is damaged ({error}). Make it again with `vlm save`."
        ) from error
    return options


def _absolute(path: Path) -> str:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    return os.fspath(path.absolute())


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not name.lower().endswith(FILE_SUFFIXES)


def _folder() -> Path:
    return vlm_home() / "combinations"


def _file(name: str) -> Path:
    return _folder() / f"{name}.json"
