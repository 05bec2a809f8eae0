"""Hands a file to the reader of its format. The decoders run in the process that calls this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from PIL.ImageFile import ImageFile

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import from_pillow, from_samples
from vlm_pipeline.images.readers.containers import check_heif
from vlm_pipeline.images.readers.pillow_formats import decoding, identify, open_image, reduce_jpeg

if TYPE_CHECKING:
    from vlm_pipeline.images.readers.pdf_text import PdfText


@dataclass(frozen=True)
class Document:
    """An open source. An ordinary image is a document of one page."""

    pages: Sequence[Callable[[], Rgb]]  # call one to decode it
    text_of: "Callable[[int], PdfText] | None" = None  # of a PDF's page with this index
    reduction: float = 1  # the file's pixels for each one that is decoded, along a side

    @property
    def is_pdf(self) -> bool:
        return self.text_of is not None


@contextmanager
def open_document(stream: BinaryIO, name: str, enough_pixels: int | None) -> Iterator[Document]:
    """A JPEG is decoded at a half, a quarter or an eighth of its size, if that leaves `enough_pixels`."""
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
        yield pillow_document(image, stream, name, enough_pixels)


def pillow_document(image: ImageFile, stream: BinaryIO, name: str, enough_pixels: int | None) -> Document:
    reduction = reduce_jpeg(image, enough_pixels, name) if image.format == "JPEG" else 1
    return Document([lambda: _decode(image, stream, name)], reduction=reduction)


def _decode(image: ImageFile, stream: BinaryIO, name: str) -> Rgb:
    """Pillow keeps only the high byte of a PNG's 16-bit colours, which is too little of a dark one."""
    is_deep = image.format == "PNG" and bool(image.tile) and image.tile[0].args == "RGB;16B"
    rgb = from_pillow(image, name)
    if not is_deep or rgb.max() >= 64:
        return rgb
    import imagecodecs

    stream.seek(0)
    return from_samples(imagecodecs.png_decode(stream.read()), name)
