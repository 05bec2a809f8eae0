"""The folders that tools may read. Every path of a call goes through here, and is used only as it comes out."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.sources import is_url, name_of
from vlm_pipeline.images.suffixes import VIDEO_SUFFIXES, split_name
from vlm_pipeline.options.schema import schema_file
from vlm_pipeline.runs.inputs.paths import SUFFIXES
from vlm_pipeline.runs.inputs.system_folders import is_system_folder
from vlm_pipeline.storage.paths import expand_home

_MAX_ROUNDS = 8


class AllowedFolders:
    """A path is allowed if it lies under one of the folders once its links and `..` are resolved.

    A path is never taken for a pattern or a list of files, as it is on the command line.
    """

    def __init__(self, folders: Sequence[str | Path]) -> None:
        self.roots = [_real(expand_home(folder)) for folder in folders or [Path.cwd()]]
        for root in self.roots:
            if not root.is_dir():
                raise InputError(f"{root} is not a folder. Check the path.")
        if not folders and self.roots[0] == self.roots[0].parent:  # where some hosts start their servers
            raise InputError("The current folder is the whole disk. Name the folders that may be read.")

    def __str__(self) -> str:
        return ", ".join(map(str, self.roots))

    def allows(self, path: str | Path) -> bool:
        return self._holds(_real(path))

    def file(self, given: str) -> Path:
        """Return the real path of one file."""
        path = self._resolve(given)
        if not path.is_file():  # A pipe or a device could block for ever.
            raise InputError(f"{name_of(given)} is not a file. Name one picture or document.")
        return path

    def files(self, given: str, notes: list[str]) -> Iterator[Path]:
        """Yield one file, or the pictures and documents at any depth of a folder. What is left out gets a note."""
        top = self._resolve(given)
        if not top.is_dir():
            yield self.file(given)
            return
        pending, seen = [top], {top}
        while pending:
            folder = pending.pop(0)
            try:
                entries = sorted(folder.iterdir())
            except OSError as error:
                notes.append(f"{folder} was left out: {error.strerror}.")
                continue
            for entry in entries:
                path = _real(entry)
                if entry.name.startswith(".") or is_system_folder(entry.name) or path in seen:
                    continue
                if not self._holds(path):
                    notes.append(f"{entry} was left out: it leads outside the folders that may be read.")
                elif path.is_dir():
                    seen.add(path)
                    pending.append(path)
                elif split_name(entry.name)[1] in SUFFIXES and path.is_file():
                    seen.add(path)
                    yield path
                elif split_name(entry.name)[1] in VIDEO_SUFFIXES:
                    notes.append(f"{entry} was left out: a video counts only when it is named by itself.")

    def schema(self, given: str | dict[str, Any] | None) -> Path | str | dict[str, Any] | None:
        """Return a schema as it was given, or the real path of its file."""
        file = schema_file(given) if isinstance(given, str) else None
        return self.file(str(file)) if file else given

    def _resolve(self, given: str) -> Path:
        """A relative path is looked for in each folder. The error for one outside does not tell whether it exists."""
        if is_url(given) or "://" in given:
            raise InputError(f"These tools take no URL. Give the path of a file under {self}.")
        # Merely resolving a Windows path such as \\host\share would call that host.
        drives = {"", *(root.drive.lower() for root in self.roots)}
        is_usable = "\0" not in given and expand_home(given).drive.lower() in drives
        paths = [_real(root / expand_home(given)) for root in self.roots] if is_usable else []
        allowed = list(filter(self._holds, paths))
        if not allowed:
            raise InputError(f"{name_of(given)} is outside the folders that may be read: {self}.")
        found = list(filter(os.path.exists, allowed))
        if not found:
            raise InputError(f"There is no {name_of(given)} under {self}. Name a file or a folder, with no wildcard.")
        return found[0]

    def _holds(self, real: Path) -> bool:
        return any(map(real.is_relative_to, self.roots))


def _real(path: str | Path) -> Path:
    """At a loop of links, `realpath` may leave later links unresolved, so it is applied until nothing changes."""
    seen: list[str] = []
    real = os.path.realpath(path)
    while real not in seen and len(seen) < _MAX_ROUNDS:
        seen.append(real)
        real = os.path.realpath(real)
    if real != seen[-1]:
        raise InputError(f"{name_of(path)} leads into a loop of links. Name the file itself.")
    return Path(real)
