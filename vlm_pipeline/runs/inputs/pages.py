"""A task for each picture, and for each page of a document."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.readers.pillow_formats import MAX_PAGES
from vlm_pipeline.images.reading import ENOUGH_PIXELS, Page, choose_pages, count_pages, read_page
from vlm_pipeline.images.sources import is_url, name_of, unreadable
from vlm_pipeline.images.suffixes import DOCUMENT_SUFFIXES, PHOTO_SUFFIXES, split_name
from vlm_pipeline.runs.inputs.paths import Paths, find_pictures
from vlm_pipeline.storage.paths import as_text
from vlm_pipeline.tasks.base import Item, failure


def page_items(paths: Paths, pages: str | None, note: Callable[[str], None]) -> Iterator[Item]:
    """The paths are checked at the call."""
    wanted, pictures, folder = _wanted(pages), find_pictures(paths, note), str(Path.cwd())
    if pages is not None and not any(map(_may_have_pages, pictures)):
        raise InputError("[[pages]] chooses from PDF and TIFF files, and there are none. Drop it.")
    return (item for path in pictures for item in _items_of(path, folder, pages, wanted))


def file_items(file: str | Path, pages: str | None = None) -> list[Item]:
    """Of one absolute path. It is never taken for a pattern or a list, whatever its name."""
    return _items_of(str(file), "", pages, None if pages is None else _wanted(pages))


def read_item(item: Item, enough_pixels: int = ENOUGH_PIXELS, with_text: bool = False) -> Page:
    page = read_page(item.images[0], item.fields.get("page", 1), enough_pixels, with_text)
    if page.count > 1 and "page" not in item.fields:
        remedy = "Save it under a name that ends in .pdf or .tif, to have each done."
        raise unreadable(name_of(item.images[0]), f"it has {page.count} pages. {remedy}")
    return page


def _wanted(pages: str | None) -> list[int]:
    return choose_pages(pages, MAX_PAGES, "the longest document that can be read")


def _items_of(path: str, folder: str, pages: str | None, wanted: list[int] | None) -> list[Item]:
    name, images = as_text(path), (path if is_url(path) else os.path.join(folder, path),)  # noqa: PTH118
    try:
        numbers = _pages_of(path, pages, wanted)
    except InputError as error:
        return [Item({"path": name}, images=images, result=failure(error))]
    return [Item({"path": name, "page": each}, images=images) for each in numbers] or [
        Item({"path": name}, images=images)
    ]


def _pages_of(path: str, pages: str | None, wanted: list[int] | None) -> list[int]:
    """None at all for a plain picture."""
    if not _may_have_pages(path):
        return []
    if os.path.isdir(path):  # noqa: PTH112 (the method raises when permission is denied)
        raise unreadable(name_of(path), "the folder cannot be listed. Check its permissions.")
    count = count_pages(path)
    if count == 1 and Path(path).suffix.lower() != ".pdf":
        return []
    # Documents differ in length, so "the first three" is an error only for one that has none of them.
    return [page for page in wanted or () if page <= count] or choose_pages(pages, count, name_of(path))


def _may_have_pages(path: str) -> bool:
    """Opening 50,000 photos to learn that each has one page would delay the start by minutes."""
    suffix = split_name(path)[1]
    return suffix in DOCUMENT_SUFFIXES if is_url(path) else suffix not in PHOTO_SUFFIXES
