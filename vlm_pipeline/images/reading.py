"""Whatever a caller calls an image, as numbered pages of upright sRGB pixels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import from_array, from_pillow
from vlm_pipeline.images.readers.containers import check_heif
from vlm_pipeline.images.readers.pillow_formats import decoding, identify, open_image
from vlm_pipeline.images.sources import FileSource, name_of, open_source, unreadable

ImageSource: TypeAlias = FileSource | Image.Image | NDArray[Any]


@dataclass(frozen=True)
class Document:
    """An open source. An ordinary image is a document of one page."""

    pages: Sequence[Callable[[], Rgb]]  # call one to decode it
    is_pdf: bool = False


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
def open_document(source: ImageSource) -> Iterator[Document]:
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

            with open_pdf(stream, name) as pages:
                yield Document(pages, is_pdf=True)
        elif kind == "TIFF":
            from vlm_pipeline.images.readers.tiff import tiff_pages

            yield Document(tiff_pages(stream, name))
        else:
            if kind in ("HEIC", "AVIF"):
                check_heif(stream, name)
            with decoding(name):
                image = open_image(stream, kind)
            yield Document([lambda: from_pillow(image, name)])
