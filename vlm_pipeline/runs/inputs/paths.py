"""Files, folders, globs and lists as a list of pictures."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.images.sources import is_url
from vlm_pipeline.images.suffixes import (
    CAMERA_SUFFIXES,
    DOCUMENT_SUFFIXES,
    PHOTO_SUFFIXES,
    RAW_SUFFIXES,
    VIDEO_SUFFIXES,
    split_name,
)
from vlm_pipeline.runs.inputs.lists import ListFile
from vlm_pipeline.runs.inputs.picture_lists import LIST_SUFFIXES, listed_pictures
from vlm_pipeline.runs.inputs.system_folders import is_system_folder, system_folder_in
from vlm_pipeline.storage.paths import as_text, expand_home

SUFFIXES = PHOTO_SUFFIXES | DOCUMENT_SUFFIXES
# Runs write these, so there is no need to say that they were passed over.
_OWN_SUFFIXES = {".txt", ".jsonl", ".csv", ".xlsx", ".parquet", ".md", ".html", ".xmp", ".srt", ".vtt"}

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_pictures(paths: Paths, may_be_empty: bool = False, videos: bool | None = None) -> list[str]:
    """In the order given, each once. A folder that cannot be listed is returned too, to fail in a row of its own.

    `videos` says whether those in folders are taken too. It is None for a command that has no such option.
    """
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    for each in given:
        if not isinstance(each, str | os.PathLike):
            raise InputError(f"This takes files, folders and globs, not {type(each).__name__}. Save it first.")
    search = _Search(is_alone=len(given) == 1, videos=videos)
    # The shell's * names system folders too, so they count only when nothing else is named.
    named = [(each, search.matches(os.fspath(each))) for each in given]
    spares_system = any(system_folder_in(path) is None for _, matches in named for path in matches)
    for each, matches in named:
        for path in matches:
            if spares_system and not is_url(path) and (folder := system_folder_in(path)):
                search.left_out.add(folder)
            else:
                search.take(path, each)
    pictures = search.finish()
    if given and not may_be_empty and not any(is_url(path) or os.path.lexists(path) for path in pictures):
        raise InputError(f"There are no pictures at {os.fspath(given[0])}. Check the path.")
    return pictures


def is_list(path: str) -> bool:
    return path.lower().endswith(LIST_SUFFIXES) and os.path.isfile(expand_home(path))  # noqa: PTH113


class _Search:
    """Works on strings: for half a million files, making a Path of each takes longer than the disk does."""

    def __init__(self, is_alone: bool, videos: bool | None) -> None:
        self.left_out: set[str] = set()
        self._is_alone, self._videos = is_alone, videos
        self._skipped_videos = 0
        # By folder and name, as two spellings of a path are one item. A link to a file is one of its own.
        self._found: dict[tuple[object, str], str] = {}
        self._identities: dict[str, object] = {}
        self._walked: set[object] = set()
        self._skipped: Counter[str] = Counter()

    def matches(self, given: str) -> list[str]:
        if is_url(given):
            return [given]
        name = os.path.expanduser(given)  # noqa: PTH111 (the method raises for a name such as ~draft.jpg)
        if os.path.lexists(name):
            return [str(Path(name))]
        if matches := glob.glob(name, recursive=True):  # noqa: PTH207 (the method takes no absolute pattern)
            paths = sorted((str(Path(match)) for match in matches), key=lambda path: as_text(path).split(os.sep))  # noqa: PTH206
            if self._videos is not None and split_name(name)[1] in VIDEO_SUFFIXES:
                return paths  # A pattern such as *.mp4 asks for videos.
            return [path for path in paths if os.path.isdir(path) or self._is_picture(os.path.basename(path))]  # noqa: PTH112, PTH119
        if split_name(name)[1] in SUFFIXES | VIDEO_SUFFIXES and not {"*", "?"} & set(name):
            return [str(Path(name))]  # one missing file does not hold up the others
        raise InputError(f"No file or folder matches {given!r}. Check the path.")

    def take(self, path: str, given: object) -> None:
        if os.path.isdir(path):  # noqa: PTH112 (the method raises when permission is denied)
            self._walk(path)
            return
        for each in self._listed(given if isinstance(given, ListFile) else ListFile(Path(path)), path):
            folder, name = os.path.split(each)
            self._found.setdefault((folder if is_url(each) else self._identity(folder), name), each)

    def finish(self) -> list[str]:
        paired = self._paired_raw_files()
        if self._skipped:
            kinds = (f"{count} {suffix or 'without a suffix'}" for suffix, count in self._skipped.most_common(5))
            notify(f"Passed over files that are not named as pictures: {', '.join(kinds)}.")
        if self._skipped_videos:
            notify(f"Videos that were passed over: {self._skipped_videos:,}. Add [[videos]] to take them too.")
        if self.left_out:
            notify(f"Left out system folders: {', '.join(sorted(self.left_out)[:5])}.")
        if paired:
            notify(f"RAW files that count as one photo with the JPEG or HEIF of the same name: {len(paired):,}.")
        return [path for key, path in self._found.items() if key not in paired]

    def _listed(self, file: ListFile, path: str) -> list[str]:
        if not is_list(path):
            return [path]
        try:
            return listed_pictures(file)
        except InputError as error:
            if self._is_alone:
                raise
            notify(error.template)
            return [path]  # to fail in a row of its own

    def _walk(self, folder: str) -> None:
        if (identity := self._identity(folder)) in self._walked:  # links may form a loop
            return
        self._walked.add(identity)
        prefix = "" if folder == "." else os.path.join(folder, "")  # noqa: PTH118
        try:
            entries = sorted(_entries(folder))
        except OSError:
            self._found[identity, ""] = folder
            return
        for _, name, is_folder in entries:
            if not is_folder:
                if self._is_picture(name):
                    self._found.setdefault((identity, name), prefix + name)
            elif is_system_folder(name):
                self.left_out.add(name)
            else:
                self._walk(prefix + name)

    def _is_picture(self, name: str) -> bool:
        if (suffix := split_name(name)[1]) in SUFFIXES:
            return True
        if suffix in VIDEO_SUFFIXES and self._videos is not None:
            self._skipped_videos += not self._videos
            return self._videos
        if suffix not in _OWN_SUFFIXES:
            self._skipped[suffix] += 1
        return False

    def _identity(self, folder: str) -> object:
        if folder not in self._identities:
            try:
                status = os.stat(folder or ".")  # noqa: PTH116
                # Some network drives give every folder the number 0.
                self._identities[folder] = (status.st_dev, status.st_ino or os.path.realpath(folder))
            except (OSError, ValueError):
                self._identities[folder] = folder
        return self._identities[folder]

    def _paired_raw_files(self) -> set[tuple[object, str]]:
        """The camera's own rendering is the one to read: it is quicker, and is what the owner has seen."""
        raw_endings, camera_endings = tuple(RAW_SUFFIXES), tuple(CAMERA_SUFFIXES)
        raw = [key for key in self._found if key[1].lower().endswith(raw_endings)]
        if not raw:
            return set()
        from vlm_pipeline.metadata.pairs import is_pair  # slow to import

        rendered: dict[tuple[object, str], list[str]] = {}
        for (at, name), path in self._found.items():
            if name.lower().endswith(camera_endings):
                rendered.setdefault((at, split_name(name)[0]), []).append(path)
        return {
            (at, name)
            for at, name in raw
            if any(is_pair(self._found[at, name], each) for each in rendered.get((at, split_name(name)[0]), ()))
        }


def _entries(folder: str) -> Iterator[tuple[str, str, bool]]:
    """How each sorts, its name, and whether it is a folder."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith("."):
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
                yield as_text(entry.name), entry.name, is_folder
