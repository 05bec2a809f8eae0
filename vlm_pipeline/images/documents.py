"""PDFs and multi-page TIFFs, one page at a time."""

import re
from collections.abc import Generator
from dataclasses import dataclass

from vlm_pipeline.errors import InputError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.reading import ImageSource, open_document
from vlm_pipeline.images.sources import name_of

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:(-)\s*([0-9]{1,9})?\s*)?")


@dataclass(frozen=True, eq=False)
class Page:
    rgb: Rgb
    number: int  # from 1
    count: int  # of the whole document, whichever pages were chosen


def read_pages(
    source: ImageSource, pages: str | None = None, *, spare_pictures: bool = False
) -> Generator[Page, None, None]:
    """Every page, or those chosen like "1-3,5" or "2-". An ordinary image is one page.

    With `spare_pictures`, the choice does not apply to such an image.
    The source is opened when the first page is asked for, and stays open until the generator ends.
    """
    with open_document(source) as document:
        count = len(document.pages)
        is_spared = spare_pictures and count == 1 and not document.is_pdf
        for number in choose_pages(None if is_spared else pages, count, name_of(source)):
            yield Page(document.pages[number - 1](), number, count)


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
            raise InputError(f"--pages cannot be {pages!r}. Count from 1, as in 1-3,5 or 2-.")
        first = int(match[1])
        last = int(match[3] or (max(first, count) if match[2] else first))
        if last > count:
            raise InputError(f"There is no page {last}: {name} ends at page {count}. Change --pages.")
        chosen.update(dict.fromkeys(range(first, last + 1)))
    return list(chosen)
