"""Bringing an image to the shape that an encoder takes."""

import numpy as np
from PIL import Image

from vlm_pipeline.errors import InputError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import to_array
from vlm_pipeline.options.image import GREY, Fit, ImageOptions

LANCZOS = Image.Resampling.LANCZOS


def resize(rgb: Rgb, width: int, height: int, filter: Image.Resampling = LANCZOS) -> Rgb:
    """With Pillow, as the publishers' processors do: other libraries' filters give other pixels."""
    if rgb.shape[:2] == (height, width):
        return rgb
    return to_array(Image.fromarray(rgb).resize((width, height), filter))


def letterbox(
    rgb: Rgb, width: int, height: int, background: tuple[int, int, int], filter: Image.Resampling = LANCZOS
) -> Rgb:
    """Scale to fit, keeping the aspect ratio, and centre between bars."""
    scale = min(height / rgb.shape[0], width / rgb.shape[1])
    rows, columns = (max(1, round(side * scale)) for side in rgb.shape[:2])
    top, left = (height - rows) // 2, (width - columns) // 2
    canvas = np.full((height, width, 3), background, np.uint8)
    canvas[top : top + rows, left : left + columns] = resize(rgb, columns, rows, filter)
    return canvas


def fit(
    rgb: Rgb, width: int, height: int, options: ImageOptions, trained: Fit, filter: Image.Resampling = LANCZOS
) -> Rgb:
    """Letterbox or stretch: as the options say, or else as the model was `trained`."""
    if (options.fit or trained) == "letterbox":
        return letterbox(rgb, width, height, options.image_background or GREY, filter)
    if options.image_background is not None:
        raise InputError(
            "[[image_background]] colours the letterbox bars, but the image is being stretched. "
            "Use [[fit=letterbox]], or leave the background out."
        )
    return resize(rgb, width, height, filter)
