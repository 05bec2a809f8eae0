"""Any colour model, depth and profile to 8-bit sRGB on white."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

WHITE = (255, 255, 255)


def to_srgb(image: Image.Image) -> Image.Image:
    """An RGB image. The argument is never changed, and is returned itself if it needs no work."""
    profile = image.info.get("icc_profile")
    colour, alpha = _split_alpha(image)
    transform = _transform(profile, colour.mode) if profile and isinstance(profile, bytes) else None
    if transform:
        colour = transform.apply(colour)
    elif colour.mode != "RGB":
        colour = colour.convert("RGB")
    if alpha is None or alpha.getextrema() == (255, 255):
        return colour
    page = Image.new("RGB", colour.size, WHITE)
    page.paste(colour, mask=alpha)
    return page


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Colour as L, RGB or CMYK, the modes that profiles describe, and opacity if there is any."""
    if image.mode.startswith(("I", "F")):
        return _deep_grey(image)
    if image.mode == "CMYK":
        return image, None
    base = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if not image.has_transparency_data:
        return _convert(image, base), None
    image = _convert(image, base + "A")
    return image.convert(base), image.getchannel("A")


def _convert(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _deep_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Pillow's own conversion clips at 255, which turns most 16-bit pictures white."""
    values = np.asarray(image)
    key = image.info.get("transparency")
    alpha = Image.fromarray(values != key).convert("L") if isinstance(key, int) else None
    if image.mode.startswith("I;16"):
        return Image.fromarray((values >> 8).astype(np.uint8)), alpha
    # 32-bit samples declare no range: take the first usual one that holds them, or else their own.
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0.0), float(values.max())
    usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    high = next((ceiling for ceiling in usual if high <= ceiling), high)
    return Image.fromarray(np.rint((values - low) * (255 / (high - low))).astype(np.uint8)), alpha


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """None if the profile changes nothing, or is unusable: viewers ignore those too."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # There are many sRGB profiles, under many names, so tell them by what they do.
    bands = Image.getmodebands(mode)
    lattice = np.stack(np.meshgrid(*[np.arange(0, 256, 17, dtype=np.uint8)] * bands), axis=-1)
    probe = Image.frombytes(mode, (lattice.size // bands, 1), lattice.tobytes())
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
