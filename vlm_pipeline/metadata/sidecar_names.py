"""Which files make up a photo, and which XMP sidecars belong to it."""

import os
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from vlm_pipeline.images.suffixes import CAMERA_SUFFIXES, DOCUMENT_SUFFIXES, PHOTO_SUFFIXES, RAW_SUFFIXES, split_name
from vlm_pipeline.metadata.pairs import are_unrelated, is_pair
from vlm_pipeline.storage.paths import folded, is_case_blind

Naming = Literal["auto", "short", "long"]  # as most sidecars are named; a.xmp; a.jpg.xmp

_SUFFIXES = PHOTO_SUFFIXES | DOCUMENT_SUFFIXES


class PhotoFile(NamedTuple):
    """One file of a photo, and its sidecars."""

    path: str
    sidecars: list[str]  # that exist, and are this photo's alone
    has_namesake: bool  # another photo has the same stem
    shared: str | None  # an a.xmp that may describe it, but is not its alone: read, and never written


class _FolderListing(NamedTuple):
    pictures: dict[str, list[str]]  # names, by stem
    short_lead: int  # how many more sidecars are named a.xmp than a.jpg.xmp
    alike: Counter[str]  # how many stems fold to each


class SidecarNames:
    """Remembers the last folders that it listed. Make a new one for each run."""

    def __init__(self, folders: Iterable[str] = (), naming: Naming = "auto") -> None:
        """`folders` show the library's habit, for a folder that has no sidecars to go by."""
        self._folders = folders
        self._naming = naming
        self._short_lead: int | None = None
        self._listing = lru_cache(64)(_list_folder)

    def files(self, picture: str) -> list[PhotoFile]:
        """The picture, and the other half of a RAW and JPEG pair."""
        folder, name = os.path.split(picture)
        listing, stem = self._listing(folder), split_name(name)[0]
        namesakes = [os.path.join(folder, each) for each in listing.pictures.get(stem, []) if each != name]  # noqa: PTH118
        halves = [picture, *_other_halves(picture, namesakes)]
        others = [each for each in namesakes if each not in halves]
        other_raws = list(filter(_is_raw, others))
        # Beside a RAW file and what was exported from it, a.xmp is the RAW file's.
        owns_short = not others or (any(map(_is_raw, halves)) and not other_raws)
        if listing.alike[folded(stem)] > 1 and is_case_blind(picture):  # A.jpg and a.png would share a.xmp
            owns_short = False
        files = []
        for path in halves:
            long, short = _existing(path), _existing(_without_suffix(path))
            own = list(filter(None, (long, short if owns_short else None)))
            is_shared = not owns_short and short and not any(are_unrelated(path, raw) for raw in other_raws)
            files.append(PhotoFile(path, own, not owns_short, short if is_shared else None))
        return files

    def targets(self, file: PhotoFile) -> list[str]:
        """The sidecars to write: those that it has, and a new one if it has none or none of the chosen name."""
        if self._naming == "auto":
            if file.sidecars:
                return file.sidecars
            is_short = self._lead_of_short_names(os.path.dirname(file.path)) > 0  # noqa: PTH120
        else:
            is_short = self._naming == "short"
        stem = _without_suffix(file.path) if is_short and not file.has_namesake else file.path
        return list(dict.fromkeys([*file.sidecars, _existing(stem) or f"{stem}.xmp"]))

    def _lead_of_short_names(self, folder: str) -> int:
        if lead := self._listing(folder).short_lead:
            return lead
        if self._short_lead is None:
            self._short_lead = sum(_list_folder(each).short_lead for each in self._folders)
        return self._short_lead


def _list_folder(folder: str) -> _FolderListing:
    try:
        names = sorted(os.listdir(folder or "."))  # noqa: PTH208
    except (OSError, ValueError):
        names = []
    pictures: dict[str, list[str]] = {}
    described = []
    for name in names:
        stem, suffix = split_name(name)
        if suffix in _SUFFIXES:
            pictures.setdefault(stem, []).append(name)
        elif suffix == ".xmp":
            described.append(stem)
    # a.jpg.xmp beside a.jpg and a.png says nothing of the habit, since a.xmp was no choice there.
    long = (pictures.get(split_name(stem)[0], ()) for stem in described if split_name(stem)[1] in _SUFFIXES)
    chosen = (each for each in long if len(each) == 1 or any(split_name(name)[1] in RAW_SUFFIXES for name in each))
    lead = sum(stem in pictures for stem in described) - sum(1 for _ in chosen)
    return _FolderListing(pictures, lead, Counter(map(folded, pictures)))


def _other_halves(picture: str, namesakes: list[str]) -> list[str]:
    if _is_raw(picture):
        rendered = [each for each in namesakes if split_name(each)[1] in CAMERA_SUFFIXES and is_pair(picture, each)]
        if not rendered:
            return []
        return [rendered[0], *_other_halves(rendered[0], namesakes)]
    if split_name(picture)[1] in CAMERA_SUFFIXES:
        return [each for each in namesakes if _is_raw(each) and is_pair(picture, each)]
    return []


def _is_raw(path: str) -> bool:
    return split_name(path)[1] in RAW_SUFFIXES


def _without_suffix(path: str) -> str:
    return os.path.splitext(path)[0]  # noqa: PTH122


def _existing(stem: str) -> str | None:
    return next(filter(os.path.lexists, (f"{stem}.xmp", f"{stem}.XMP")), None)
