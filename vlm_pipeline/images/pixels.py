"""PIL images and arrays to upright sRGB arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.Image import Transpose

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.colour import to_srgb
from vlm_pipeline.images.readers.pillow_formats import check_size, decoding
from vlm_pipeline.images.sources import unreadable
from vlm_pipeline.images.tones import HLG, PQ, to_eight_bits, tone_mapped

MAX_PIXEL_ASPECT = 4.5  # beyond it, the tags are more likely wrong
_BAND_PIXELS = 1 << 17
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = {Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90}
_FROM_THE_FAR_END = {Transpose.ROTATE_180, Transpose.FLIP_TOP_BOTTOM, Transpose.TRANSVERSE, Transpose.ROTATE_90}


def from_pillow(image: Image.Image, name: str) -> Rgb:
    """The image's current frame, as a viewer shows it."""
    check_size(*image.size, name)
    with decoding(name):
        image.load()
        rgb = to_array(to_srgb(image), _upright_turn(image))
    primaries, transfer = (
        image.info.get("nclx_profile", {}).get(key) for key in ("color_primaries", "transfer_characteristics")
    )
    return tone_mapped(rgb, transfer, primaries) if transfer in (PQ, HLG) else rgb


def from_samples(samples: NDArray[Any], name: str, orientation: int = 1, profile: bytes | None = None) -> Rgb:
    """A file's (H, W) or (H, W, C) samples of any depth. A second or fourth channel is opacity."""
    samples = np.atleast_3d(samples)
    colours = 3 if samples.shape[2] >= 3 else 1
    if samples.dtype != np.uint8:
        opacity = samples[..., colours : colours + 1].astype(np.float32) / (
            1 if samples.dtype.kind in "fb" else np.iinfo(samples.dtype).max
        )
        colour = samples[..., :colours]
        if colours == 3 and samples.dtype.kind == "f" and 0 < np.mean(colour > 1) < 0.5:
            colour = colour.clip(0, 1)  # highlights, which must not darken the rest
        samples = np.dstack([to_eight_bits(colour), np.rint(255 * opacity.clip(0, 1)).astype(np.uint8)])
    image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else np.ascontiguousarray(samples[..., :4]))
    image.info["icc_profile"] = profile
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return from_pillow(image, name)


def with_square_pixels(rgb: Rgb, aspect: float) -> Rgb:
    """`aspect` is a pixel's width over its height. The picture only ever grows."""
    if not 1.02 < max(aspect, 1 / aspect) <= MAX_PIXEL_ASPECT:
        return rgb
    size = round(rgb.shape[1] * max(aspect, 1)), round(rgb.shape[0] / min(aspect, 1))
    return to_array(Image.fromarray(rgb).resize(size, Image.Resampling.BICUBIC))


def from_array(array: NDArray[Any], name: str) -> Rgb:
    if array.ndim != 2 and (array.ndim != 3 or not 1 <= array.shape[2] <= 4):
        raise unreadable(
            name, f"the array's shape is {array.shape}. Give (H, W), or (H, W, C) with 1 to 4 channels last."
        )
    check_size(array.shape[1], array.shape[0], name)
    array = np.ascontiguousarray(np.atleast_3d(_to_bytes(array, name)))
    if array.shape[2] == 3:
        return array
    return from_pillow(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array), name)


def to_array(image: Image.Image, turn: Transpose | None = None) -> Rgb:
    """Copy and turn an RGB image in bands that stay in cache, with no second full-size copy."""
    width, height = image.size[::-1] if turn in _SIDEWAYS else image.size
    rgb = np.empty((height, width, 3), np.uint8)
    rows = max(1, _BAND_PIXELS // width)
    for top in range(0, height, rows):
        bottom = min(top + rows, height)
        start, end = (height - bottom, height - top) if turn in _FROM_THE_FAR_END else (top, bottom)
        band = image.crop((start, 0, end, width) if turn in _SIDEWAYS else (0, start, width, end))
        rgb[top:bottom] = np.asarray(band if turn is None else band.transpose(turn))
    return rgb


def _upright_turn(image: Image.Image) -> Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged EXIF fails in many ways, and viewers show the picture regardless
        return None


def _to_bytes(array: NDArray[Any], name: str) -> NDArray[np.uint8]:
    kind, size = array.dtype.kind, array.dtype.itemsize
    if (kind, size) == ("u", 1):
        return array
    if (kind, size) == ("u", 2):
        return np.asarray(array >> 8, np.uint8)
    if kind not in "bf":
        raise unreadable(name, f"the array holds {array.dtype}. Give uint8, uint16, bool or floats from 0 to 1.")
    low, high = float(array.min()), float(array.max())
    if not -0.001 <= low <= high <= 1.001:  # leaves room for rounding, and refuses NaN
        raise unreadable(name, f"the array runs from {low:g} to {high:g}. Scale it to 0 to 1, or give uint8.")
    scaled: NDArray[np.uint8] = np.rint(array * np.float32(255)).astype(np.uint8)
    return scaled
