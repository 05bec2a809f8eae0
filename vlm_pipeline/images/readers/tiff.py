"""The pages of a TIFF file."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, islice
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tags
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile

from vlm_pipeline.errors import ImageError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import from_pillow, with_square_pixels
from vlm_pipeline.images.readers.pillow_formats import MAX_PAGES, check_page_count, check_size, decoding
from vlm_pipeline.images.sources import stream_size

_THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
_OLD_STYLE_THUMBNAIL = 2  # a value of SubfileType
_WHITE_IS_ZERO = 0


def tiff_pages(stream: BinaryIO, name: str, enough_pixels: int | None) -> list[Callable[[], Rgb]]:
    if not _is_ordinary(stream, name):
        from vlm_pipeline.images.readers.deep_tiff import deep_pages  # tifffile is slow to import

        if pages := deep_pages(stream, name, enough_pixels):
            return pages
    with decoding(name):
        stream.seek(0)
        tiff = TiffImageFile(stream)
        frames = list(islice(_page_frames(tiff, stream_size(stream)), MAX_PAGES + 1))
    check_page_count(len(frames), name)
    return [partial(_read_frame, tiff, frame, name) for frame in frames]


def _is_ordinary(stream: BinaryIO, name: str) -> bool:
    with suppress(ImageError), decoding(name):
        directory = TiffImageFile(stream).tag_v2
        bits = directory.get(tags.BITSPERSAMPLE, (1,))
        return not {Base.SubIFDs, Base.DNGVersion} & directory.keys() and (len(bits) == 1 or bits[0] == 8)
    return False


def _page_frames(tiff: TiffImageFile, file_size: int) -> Iterator[int]:
    for frame in count():
        try:
            tiff.seek(frame)
        except EOFError:
            return
        _check_whole(tiff.tag_v2, file_size)
        is_thumbnail = tiff.tag_v2.get(Base.SubfileType) == _OLD_STYLE_THUMBNAIL
        if not is_thumbnail and not tiff.tag_v2.get(Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            yield frame


def _check_whole(directory: tags.ImageFileDirectory_v2, file_size: int) -> None:
    """Pillow takes a cut-off directory for the last one, and libtiff reports cut-off pixels on stderr."""
    starts = directory.get(tags.STRIPOFFSETS) or directory.get(tags.TILEOFFSETS, ())
    lengths = directory.get(tags.STRIPBYTECOUNTS) or directory.get(tags.TILEBYTECOUNTS, ())
    end = max((start + length for start, length in zip(starts, lengths, strict=False)), default=0)
    if end > file_size or directory.next == directory.offset:  # the link to the next was never read
        raise OSError("a page runs past the end of the file")


def _read_frame(tiff: TiffImageFile, frame: int, name: str) -> Rgb:
    with decoding(name):
        tiff.seek(frame)
        check_size(*tiff.size, name)
        # Pillow would carry one page's profile over to the next.
        tiff.info["icc_profile"] = tiff.tag_v2.get(tags.ICCPROFILE)
        across, down = (float(tiff.tag_v2.get(tag) or 0) for tag in (tags.X_RESOLUTION, tags.Y_RESOLUTION))
        is_sideways = tiff.tag_v2.get(Base.Orientation, 1) > 4
        rgb = from_pillow(_full_range(tiff) if tiff.mode.startswith("I;16") else tiff, name)
    if not (across > 0 and down > 0):
        return rgb
    return with_square_pixels(rgb, across / down if is_sideways else down / across)  # a fax has half as many rows


def _full_range(tiff: TiffImageFile) -> Image.Image:
    """Pillow neither scales 12-bit grey nor inverts 16-bit grey whose zero is white."""
    values = np.asarray(tiff) << (16 - tiff.tag_v2[tags.BITSPERSAMPLE][0])
    inverted = tiff.tag_v2.get(tags.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    image = Image.fromarray(~values if inverted else values)
    image.info["icc_profile"] = tiff.info["icc_profile"]
    return image
