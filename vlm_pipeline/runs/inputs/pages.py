"""An item for each picture, each page of a document and each scene of a video, or for each whole file."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import numpy as np

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.readers.pillow_formats import MAX_PAGES
from vlm_pipeline.images.reading import ImageSource, choose_pages, count_pages
from vlm_pipeline.images.sources import is_url, name_of, unreadable
from vlm_pipeline.images.suffixes import DOCUMENT_SUFFIXES, PHOTO_SUFFIXES, split_name
from vlm_pipeline.runs.inputs.paths import find_pictures
from vlm_pipeline.runs.inputs.videos import is_video_source, scene_items
from vlm_pipeline.storage.paths import as_text
from vlm_pipeline.tasks.base import Item, failure
from vlm_pipeline.tasks.options import SceneOptions

Inputs = ImageSource | Iterable[ImageSource]  # A path may also name a folder, a glob or a list.


def page_items(inputs: Inputs, pages: str | None, scenes: SceneOptions | None = None) -> Iterator[Item]:
    """Return an item for each picture and each chosen page. The paths are checked at the call.

    With `scenes`, a video gives an item for each scene. Without, it gives an error.
    """
    wanted, files = _wanted(pages), _found(inputs, scenes.videos if scenes else None)
    sources = [each if isinstance(each, str) else each[1] for each in files]
    if scenes and scenes.every and not any(map(is_video_source, sources)):
        raise InputError("[[every]] divides videos, and there are none. Drop it, or add [[videos]] for a folder's.")
    if pages is not None and not any(_may_have_pages(each) and not is_video_source(each) for each in sources):
        raise InputError("[[pages]] chooses from PDF and TIFF files, and there are none. Drop it.")
    return (item for file in _as_items(files, str(Path.cwd())) for item in _items_of(file, pages, wanted, scenes))


def whole_file_items(inputs: Inputs) -> Iterator[Item]:
    """Return an item for each file, however many pages it has. The paths are checked at the call."""
    return _as_items(_found(inputs), str(Path.cwd()))


def file_items(file: str | Path, pages: str | None = None, scenes: SceneOptions | None = None) -> list[Item]:
    """Return the items of one absolute path. It is never taken for a pattern or a list, whatever its name."""
    item = Item({"path": as_text(str(file))}, images=(str(file),))
    return _items_of(item, pages, _wanted(pages) if pages else None, scenes)


def source_items(source: ImageSource, pages: str | None) -> list[Item]:
    """Return an item for each chosen page of one file or image, and raise if it cannot be opened."""
    return [
        Item({"page": page}, images=(source,)) for page in choose_pages(pages, count_pages(source), name_of(source))
    ]


def _found(inputs: Inputs, videos: bool | None = None) -> list[str | tuple[int, ImageSource]]:
    """Return the paths of files, and the images in memory, each of these with its place among the inputs."""
    is_one_array = isinstance(inputs, np.ndarray) and inputs.ndim < 4
    is_one = (
        is_one_array or isinstance(inputs, str | bytes | bytearray | memoryview) or not isinstance(inputs, Iterable)
    )
    given: list[Any] = [inputs] if is_one or hasattr(inputs, "read") else list(cast(Iterable[ImageSource], inputs))
    found: list[str | tuple[int, ImageSource]] = []
    for are_paths, group in groupby(enumerate(given), lambda each: isinstance(each[1], str | os.PathLike)):
        numbered = list(group)
        found += find_pictures([path for _, path in numbered], videos=videos) if are_paths else numbered
    return found


def _as_items(files: Iterable[str | tuple[int, ImageSource]], folder: str) -> Iterator[Item]:
    for file in files:
        if isinstance(file, str):
            yield Item({"path": as_text(file)}, images=(file if is_url(file) else os.path.join(folder, file),))  # noqa: PTH118
        else:
            yield Item({"path": f"<image {file[0]}>"}, images=(file[1],))


def _wanted(pages: str | None) -> list[int]:
    return choose_pages(pages, MAX_PAGES, "the longest document that can be read")


def _items_of(file: Item, pages: str | None, wanted: list[int] | None, scenes: SceneOptions | None) -> list[Item]:
    if scenes and is_video_source(file.images[0]):
        return scene_items(file, scenes.every)
    try:
        numbers = _pages_of(file.images[0], file.fields["path"], pages, wanted)
    except InputError as error:
        return [file._replace(result=failure(error))]
    return [file._replace(fields=file.fields | {"page": number}) for number in numbers] or [file]


def _pages_of(source: ImageSource, name: str, pages: str | None, wanted: list[int] | None) -> list[int]:
    """Return none at all for a plain picture."""
    if not _may_have_pages(source):
        return []
    if isinstance(source, str) and os.path.isdir(source):  # noqa: PTH112 (the method raises when permission is denied)
        raise unreadable(name_of(name), "the folder cannot be listed. Check its permissions.")
    count = count_pages(source)
    if count == 1 and not name.lower().endswith(".pdf"):
        return []
    # Documents differ in length, so "the first three" is an error only for one that has none of them.
    return [page for page in wanted or () if page <= count] or choose_pages(pages, count, name_of(name))


def _may_have_pages(source: ImageSource) -> bool:
    """Opening 50,000 photos to learn that each has one page would delay the start by minutes."""
    if not isinstance(source, str):
        return isinstance(source, bytes)
    suffix = split_name(source)[1]
    return suffix in DOCUMENT_SUFFIXES if is_url(source) else suffix not in PHOTO_SUFFIXES
