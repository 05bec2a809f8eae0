"""Any colour model, depth and profile to 8-bit sRGB on a ground that shows it."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vlm_pipeline.images.tones import to_eight_bits

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

WHITE = (255, 255, 255)
_EDGE, _NEARLY_WHITE, _MUCH = 1024, 230, 0.3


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
    page = Image.new("RGB", colour.size, _ground(colour, alpha))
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
    return Image.fromarray(to_eight_bits(values)), alpha


def _ground(colour: Image.Image, alpha: Image.Image) -> tuple[int, int, int]:
    """White, unless much of what borders on the transparent part would vanish on it."""
    width, height = (max(1, side * _EDGE // max(*alpha.size, _EDGE)) for side in alpha.size)
    size = width, height
    opacity, grey = (np.asarray(each.resize(size, Image.Resampling.NEAREST)) for each in (alpha, colour.convert("L")))
    is_solid = np.pad(opacity > 127, 1, mode="edge")
    is_inside = is_solid[:-2, 1:-1] & is_solid[2:, 1:-1] & is_solid[1:-1, :-2] & is_solid[1:-1, 2:]
    border = grey[is_solid[1:-1, 1:-1] & ~is_inside]
    if not border.size or np.mean(border > _NEARLY_WHITE) < _MUCH:
        return WHITE
    return (128, 128, 128) if np.mean(border < 96) >= _MUCH / 2 else (32, 32, 32)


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
