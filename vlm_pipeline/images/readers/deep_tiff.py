"""The TIFF files that Pillow cannot read, or reads only the thumbnail of: through tifffile, or as camera RAW."""

from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import numpy as np
import tifffile

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import from_samples
from vlm_pipeline.images.readers.pillow_formats import MAX_PAGES, check_page_count, check_size, decoding
from vlm_pipeline.images.sources import unreadable

_SENSOR_DATA = (tifffile.PHOTOMETRIC.CFA, tifffile.PHOTOMETRIC.LINEAR_RAW)
_CAMERA_COMPRESSIONS = (32767, 32770, 34713, 65535)  # Sony, Samsung, Nikon, Pentax
_PLAIN = (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)


def deep_pages(stream: BinaryIO, name: str, enough_pixels: int | None) -> list[Callable[[], Rgb]] | None:
    """None if Pillow does as well."""
    stream.seek(0)
    with decoding(name):
        file = tifffile.TiffFile(stream, name="")
        tops = [each.aspage() for each in file.pages[: MAX_PAGES + 1]]
        pages = [max([top, *(each.aspage() for each in top.pages or ())], key=lambda each: each.size) for top in tops]
    if file.is_dng or any(
        each.photometric in _SENSOR_DATA or each.compression in _CAMERA_COMPRESSIONS for each in pages
    ):
        from vlm_pipeline.images.readers.raw import read_raw

        return [partial(read_raw, stream, name, enough_pixels)]
    shown = [(top, page) for top, page in zip(tops, pages, strict=True) if not (page.is_reduced or page.is_mask)]
    if not any(page is not top or _is_deep(page) for top, page in shown):
        return None
    check_page_count(len(shown), name)
    return [partial(_read, page, top.tags.valueof("Orientation", 1), name) for top, page in shown]


def _is_deep(page: tifffile.TiffPage) -> bool:
    is_colour = page.samplesperpixel > 1 and page.bitspersample != 8
    return page.photometric in _PLAIN and (is_colour or page.dtype in (np.float16, np.float64))


def _read(page: tifffile.TiffPage, orientation: int, name: str) -> Rgb:
    check_size(page.imagewidth, page.imagelength * page.imagedepth * -(-page.samplesperpixel // 4), name)
    if page.photometric not in _PLAIN and page.compression != tifffile.COMPRESSION.JPEG:
        raise unreadable(name, "its colour model is not supported in this kind of TIFF. Export it as RGB.")
    with decoding(name):
        samples = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
        has_opacity = page.extrasamples and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED
        kept = samples if has_opacity or samples.ndim == 2 else samples[..., : 3 if samples.shape[2] >= 3 else 1]
        return from_samples(kept, name, orientation, page.iccprofile)
