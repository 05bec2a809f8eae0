"""Whatever a caller calls an image, as numbered pages of upright sRGB pixels."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile

from vlm_pipeline.errors import InputError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import from_array, from_pillow, from_samples
from vlm_pipeline.images.readers.containers import check_heif
from vlm_pipeline.images.readers.pillow_formats import decoding, identify, open_image, reduce_jpeg
from vlm_pipeline.images.sources import FileSource, name_of, open_source, unreadable

if TYPE_CHECKING:
    from vlm_pipeline.images.readers.pdf_text import PdfText

ImageSource: TypeAlias = FileSource | Image.Image | NDArray[Any]
ENOUGH_PIXELS = 12_000_000  # three times what any model is shown


@dataclass(frozen=True)
class Document:
    """An open source. An ordinary image is a document of one page."""

    pages: Sequence[Callable[[], Rgb]]  # call one to decode it
    text_of: "Callable[[int], PdfText] | None" = None  # of a PDF's page with this index
    reduction: float = 1  # the file's pixels for each one that is decoded, along a side

    @property
    def is_pdf(self) -> bool:
        return self.text_of is not None


def read_image(source: ImageSource) -> Rgb:
    """A path, URL, bytes, PIL image or array as (H, W, 3) uint8, the way a photo viewer shows it.

    An animation or a multi-page TIFF gives its first picture, and a PDF must have exactly one page.
    Raises `ImageError` if the source cannot be read.
    """
    with open_document(source) as document:
        if document.is_pdf and len(document.pages) > 1:
            raise unreadable(
                name_of(source),
                f"it has {len(document.pages)} pages where one image is expected. "
                "Ask about it with `vlm ask` or Model.ask, which read every page.",
            )
        return document.pages[0]()


@contextmanager
def open_document(source: ImageSource, enough_pixels: int | None = None) -> Iterator[Document]:
    """A JPEG is decoded at a half, a quarter or an eighth of its size, if that leaves `enough_pixels`."""
    name = name_of(source)
    if isinstance(source, Image.Image):
        yield Document([lambda: from_pillow(source, name)])
        return
    if isinstance(source, np.ndarray):
        yield Document([lambda: from_array(source, name)])
        return
    with open_source(source) as stream:
        kind = identify(stream, name)
        if kind == "PDF":
            from vlm_pipeline.images.readers.pdf import open_pdf

            with open_pdf(stream, name) as (pages, text_of):
                yield Document(pages, text_of)
        elif kind == "TIFF":
            from vlm_pipeline.images.readers.tiff import tiff_pages

            yield Document(tiff_pages(stream, name, enough_pixels))
        elif kind == "RAW":
            from vlm_pipeline.images.readers.raw import read_raw

            yield Document([lambda: read_raw(stream, name, enough_pixels)])
        elif kind == "JPEG XL":
            from vlm_pipeline.images.readers.jpeg_xl import read_jpeg_xl

            yield Document([lambda: read_jpeg_xl(stream, name)])
        elif kind == "SVG":
            from vlm_pipeline.images.readers.svg import read_svg

            yield Document([lambda: read_svg(stream, name)])
        else:
            if kind in ("HEIC", "AVIF"):
                check_heif(stream, name)
            with decoding(name):
                image = open_image(stream, kind)
            reduction = reduce_jpeg(image, enough_pixels, name) if kind == "JPEG" else 1
            yield Document([lambda: _decode(image, stream, name)], reduction=reduction)


def _decode(image: ImageFile, stream: BinaryIO, name: str) -> Rgb:
    """Pillow keeps only the high byte of a PNG's 16-bit colours, which is too little of a dark one."""
    is_deep = image.format == "PNG" and bool(image.tile) and image.tile[0].args == "RGB;16B"
    rgb = from_pillow(image, name)
    if not is_deep or rgb.max() >= 64:
        return rgb
    import imagecodecs

    stream.seek(0)
    return from_samples(imagecodecs.png_decode(stream.read()), name)


_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:(-)\s*([0-9]{1,9})?\s*)?")


@dataclass(frozen=True, eq=False)
class Page:
    rgb: Rgb
    number: int  # from 1
    count: int  # of the whole document, whichever pages were chosen
    reduction: float = 1
    text: "PdfText | None" = None  # if it was asked for, and the file is a PDF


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
    with open_document(source, enough_pixels) as document:
        count = len(document.pages)
        is_spared = spare_pictures and count == 1 and not document.is_pdf
        for number in choose_pages(None if is_spared else pages, count, name_of(source)):
            rgb = document.pages[number - 1]()
            text = document.text_of(number - 1) if with_text and document.text_of else None
            yield Page(rgb, number, count, document.reduction, text)


def read_page(
    source: ImageSource, number: int = 1, enough_pixels: int = ENOUGH_PIXELS, with_text: bool = False
) -> Page:
    with closing(read_pages(source, str(number), enough_pixels=enough_pixels, with_text=with_text)) as pages:
        return next(pages)


def count_pages(source: ImageSource) -> int:
    """Decodes no pixels."""
    with open_document(source) as document:
        return len(document.pages)


def choose_pages(pages: str | None, count: int, name: str) -> list[int]:
    """Page numbers in the order written, each once."""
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
