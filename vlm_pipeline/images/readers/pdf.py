"""The pages of a PDF file, rendered by PDFium. That is not thread-safe, so call this only in a worker process."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import BinaryIO

import numpy as np
import pypdfium2 as pdfium

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.readers.containers import check_pdf
from vlm_pipeline.images.readers.pdf_text import PdfText, read_text
from vlm_pipeline.images.readers.pillow_formats import check_page_count, decoding
from vlm_pipeline.images.sources import unreadable

LONG_EDGE = 2048


@contextmanager
def open_pdf(stream: BinaryIO, name: str) -> Iterator[tuple[list[Callable[[], Rgb]], Callable[[int], PdfText]]]:
    """What draws each page, and what reads the text of the page with an index."""
    check_pdf(stream, name)
    with decoding(name):
        pdf = _load(stream, name)
    try:
        with decoding(name):
            pdf.init_forms()  # or filled-in fields stay blank
            count = len(pdf)
        check_page_count(count, name)
        yield [partial(_render, pdf, index, name) for index in range(count)], partial(_read_text, pdf, name)
    finally:
        pdf.close()


def _load(stream: BinaryIO, name: str) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(stream)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise unreadable(name, "it is encrypted. Save a copy without the password.") from None
        raise


def _render(pdf: pdfium.PdfDocument, index: int, name: str) -> Rgb:
    with decoding(f"page {index + 1} of {name}"), closing(pdf[index]) as page:
        return _draw(page)


def _read_text(pdf: pdfium.PdfDocument, name: str, index: int) -> PdfText:
    with decoding(f"page {index + 1} of {name}"):
        return read_text(pdf, index, _draw, LONG_EDGE)


def _draw(page: pdfium.PdfPage) -> Rgb:
    scale = (LONG_EDGE - 0.01) / max(page.get_size())  # sizes are rounded up
    with closing(page.render(scale=scale, rev_byteorder=True)) as bitmap:
        return np.array(bitmap.to_numpy()[..., :3], order="C")
