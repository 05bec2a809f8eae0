"""Camera RAW files, through LibRaw."""

import io
from contextlib import suppress
from typing import BinaryIO

import rawpy
from PIL import ExifTags, Image

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import from_pillow
from vlm_pipeline.images.readers.pillow_formats import check_size, decoding, open_image, reduce_jpeg

ENOUGH_PREVIEW_EDGE = 1400  # the previews of most cameras pass, and no thumbnail does
_ORIENTATIONS = {3: 3, 5: 8, 6: 6}  # LibRaw's codes, and EXIF's


def read_raw(stream: BinaryIO, name: str, enough_pixels: int | None) -> Rgb:
    """The camera's own rendering if it is large enough, since that is quick and is what the owner has seen."""
    stream.seek(0)
    with decoding(name), rawpy.imread(stream) as raw:
        width, height, flip = raw.sizes.width, raw.sizes.height, raw.sizes.flip
        check_size(width, height, name)
        if (preview := _preview(raw)) and max(preview.size) >= min(ENOUGH_PREVIEW_EDGE, 0.9 * max(width, height)):
            reduce_jpeg(preview, enough_pixels, name)
            if preview.getexif().get(ExifTags.Base.Orientation, 1) == 1 and (preview.width > preview.height) == (
                width > height
            ):
                preview.getexif()[ExifTags.Base.Orientation] = _ORIENTATIONS.get(flip, 1)
            return from_pillow(preview, name)
        is_plenty = enough_pixels is not None and width * height >= 4 * enough_pixels
        rgb: Rgb = raw.postprocess(use_camera_wb=True, half_size=is_plenty)
        return rgb


def _preview(raw: rawpy.RawPy) -> Image.Image | None:
    with suppress(rawpy.LibRawError, SyntaxError, OSError):
        if (thumbnail := raw.extract_thumb()).format == rawpy.ThumbFormat.JPEG:
            return open_image(io.BytesIO(bytes(thumbnail.data)), "JPEG")
    return None
