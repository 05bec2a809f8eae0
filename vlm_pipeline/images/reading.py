"""Whatever a caller calls an image, as numbered pages of upright sRGB pixels."""

import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_pipeline.errors import InputError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.documents import Document, open_document, pillow_document
from vlm_pipeline.images.isolation import allow_file, isolated_stream
from vlm_pipeline.images.pixels import from_array, from_pillow
from vlm_pipeline.images.readers.pillow_formats import MAX_PIXELS, identify
from vlm_pipeline.images.readers.plain_jpeg import open_plain_jpeg
from vlm_pipeline.images.sources import FileSource, name_of, open_source, shared_path, stream_size, unreadable
from vlm_pipeline.storage.paths import expand_home

if TYPE_CHECKING:
    from vlm_pipeline.images.readers.pdf_text import PdfText

T = TypeVar("T")
ImageSource: TypeAlias = FileSource | Image.Image | NDArray[Any]
MAX_PAGE_RANGES = 1000
ENOUGH_PIXELS = 12_000_000  # three times what any model is shown
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:(-)\s*([0-9]{1,9})?\s*)?")


@dataclass(frozen=True, eq=False)
class Page:
    rgb: Rgb
    number: int  # from 1
    count: int  # of the whole document, whichever pages were chosen
    reduction: float = 1
    text: "PdfText | None" = None  # if it was asked for, and the file is a PDF
    source: ImageSource | None = None  # if it can be read a second time, as a pipe or a URL cannot
    is_pdf: bool = False

    def again(self) -> Callable[[], "Page"]:
        """A call that gives this page with its text. Where it can, it holds the source and not the pixels."""
        if self.source is None:
            return lambda: self
        return partial(read_page, self.source, self.number, with_text=True)


def read_image(source: ImageSource) -> Rgb:
    """Read an image as (H, W, 3) uint8, upright and in sRGB, the way a photo viewer shows it.

    Args:
        source: A path, URL, bytes, PIL image or array. An animation or a multi-page TIFF gives its first picture,
            and a PDF must have exactly one page.

    Raises:
        ImageError: The source cannot be read.
    """
    (rgb,) = _read(source, None, _only_picture)
    return rgb


def read_pages(
    source: ImageSource,
    pages: str | None = None,
    *,
    spare_pictures: bool = False,
    enough_pixels: int = ENOUGH_PIXELS,
    with_text: bool = False,
) -> Generator[Page, None, None]:
    """Every page, or those chosen like "1-3,5" or "2-". An ordinary image is one page.

    With `spare_pictures`, the choice does not apply to such an image.
    The source is opened when the first page is asked for, and stays open until the generator ends.
    """
    is_lasting = not isinstance(source, str | os.PathLike) or os.path.isfile(expand_home(source))  # noqa: PTH113
    with closing(
        _read(source, enough_pixels, _chosen_pages, pages, spare_pictures, with_text or not is_lasting)
    ) as read:
        for page in read:
            yield replace(page, source=source) if is_lasting else page


def read_page(
    source: ImageSource, number: int = 1, enough_pixels: int = ENOUGH_PIXELS, with_text: bool = False
) -> Page:
    with closing(read_pages(source, str(number), enough_pixels=enough_pixels, with_text=with_text)) as pages:
        return next(pages)


def count_pages(source: ImageSource) -> int:
    """Decodes no pixels."""
    ((count, _),) = _read(source, None, _outline)
    return count


def has_pages(source: ImageSource) -> bool:
    """Whether it is a PDF or has several pages, as against an ordinary picture."""
    ((count, is_pdf),) = _read(source, None, _outline)
    return bool(is_pdf or count > 1)


def choose_pages(pages: str | None, count: int, name: str) -> list[int]:
    """Page numbers in the order written, each once."""
    if str(pages).count(",") >= MAX_PAGE_RANGES:
        raise InputError(f"[[pages]] has over {MAX_PAGE_RANGES:,} parts. Join them into ranges, as in 1-3,5.")
    chosen: dict[int, None] = {}
    for part in ("1-" if pages is None else str(pages)).split(","):
        match = _RANGE.fullmatch(part)
        if not match or not 1 <= int(match[1]) <= int(match[3] or match[1]):
            raise InputError(f"[[pages]] cannot be {pages!r}. Count from 1, as in 1-3,5 or 2-.")
        first = int(match[1])
        last = int(match[3] or (max(first, count) if match[2] else first))
        if last > count:
            raise InputError(f"There is no page {last}: {name} ends at page {count}. Change [[pages]].")
        chosen.update(dict.fromkeys(range(first, last + 1)))
    return list(chosen)


def _read(
    source: ImageSource, enough_pixels: int | None, take: Callable[..., Iterator[T]], *arguments: object
) -> Generator[T, None, None]:
    """What `take(document, name, *arguments)` yields. For any file but a plain JPEG, that runs in a worker."""
    name = name_of(source)
    if isinstance(source, Image.Image):
        yield from take(Document([lambda: from_pillow(source, name)]), name, *arguments)
        return
    if isinstance(source, np.ndarray):
        yield from take(Document([lambda: from_array(source, name)]), name, *arguments)
        return
    with open_source(source) as stream:
        if jpeg := open_plain_jpeg(stream, name):
            yield from take(pillow_document(jpeg, stream, name, enough_pixels), name, *arguments)
            return
        identify(stream, name)  # what is no image at all needs no worker
        file = shared_path(source, stream) or stream.read()
    yield from isolated_stream(name, _read_in_worker, file, name, enough_pixels, take, arguments)


def _read_in_worker(
    file: str | bytes, name: str, enough_pixels: int | None, take: Callable[..., Iterator[T]], arguments: Any
) -> Generator[T, None, None]:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice its setting
    with open_source(file) as stream:
        allow_file(stream_size(stream))
        with open_document(stream, name, enough_pixels) as document:
            yield from take(document, name, *arguments)


def _only_picture(document: Document, name: str) -> Iterator[Rgb]:
    if document.is_pdf and len(document.pages) > 1:
        raise unreadable(
            name,
            f"it has {len(document.pages)} pages where one image is expected. "
            "Ask about it with `vlm ask` or Model.ask, which read every page.",
        )
    yield document.pages[0]()


def _chosen_pages(
    document: Document, name: str, pages: str | None, spare_pictures: bool, with_text: bool
) -> Iterator[Page]:
    count = len(document.pages)
    is_spared = spare_pictures and count == 1 and not document.is_pdf
    for number in choose_pages(None if is_spared else pages, count, name):
        rgb = document.pages[number - 1]()
        text = document.text_of(number - 1) if with_text and document.text_of else None
        yield Page(rgb, number, count, document.reduction, text, is_pdf=document.is_pdf)


def _outline(document: Document, name: str) -> Iterator[tuple[int, bool]]:
    yield len(document.pages), document.is_pdf
