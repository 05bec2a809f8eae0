"""Tell a file's format by its content, and open it with Pillow without touching Pillow's settings."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import BinaryIO

from PIL import Image, ImageFile

from vlm_pipeline.errors import VlmError
from vlm_pipeline.images.isolation import allow_pixels
from vlm_pipeline.images.sources import unreadable

MAX_PIXELS = 250_000_000
MAX_PAGES = 10_000

# Format: signature, module and class. `Image.open` would try every plug-in, Ghostscript included,
# and refuse a 200 MP photo unless its limit were raised for the whole process.
_PLUGINS = {
    "JPEG": (rb"\xff\xd8\xff", "PIL.JpegImagePlugin", "JpegImageFile"),
    "PNG": (rb"\x89PNG", "PIL.PngImagePlugin", "PngImageFile"),
    "WebP": (rb"RIFF....WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    "GIF": (rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    "BMP": (rb"BM.{12}[\x0c-\x7c]\0\0\0", "PIL.BmpImagePlugin", "BmpImageFile"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin", "TiffImageFile"),
    "AVIF": (rb"....ftyp(....){0,8}avi[fs]", "PIL.AvifImagePlugin", "AvifImageFile"),
    "HEIC": (rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif.as_plugin", "HeifImageFile"),
}
# Formats with readers of their own. Most RAW files are TIFF files, and the TIFF reader passes them on.
_OTHERS = {
    "RAW": rb"....ftypcrx |FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|\0MRM|II\x1a\0\0\0HEAP|II\*\0....CR|IIII",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "SVG": rb"\x1f\x8b|(\xef\xbb\xbf)?\s*<(svg|\?xml|!--|!DOCTYPE svg)|\xff\xfe<\0|\xfe\xff\0<",
}
_CICP = {"AVIF": rb"colr(?:nclx\0(.)\0(.)|prof|rICC)", "PNG": rb"\0\0\0\x04cICP(.)(.)|IDAT"}

_decoding = ContextVar("decoding", default=False)


class _MatchesWhileDecoding(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _decoding.get()


class _DecodingWarning(Warning, metaclass=_MatchesWhileDecoding):
    """As a filter, matches only inside `decoding`. `warnings.catch_warnings` is not thread-safe."""


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Keep Pillow's remarks on odd metadata off stderr, and turn its failures into one line."""
    # Only when needed: any change of filters lets the host's show-once warnings show again.
    if not warnings.filters or warnings.filters[0][2] is not _DecodingWarning:
        warnings.simplefilter("ignore", _DecodingWarning)
    token = _decoding.set(True)
    try:
        yield
    except VlmError:
        raise
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise unreadable(name, f"it is over the limit of {limit} megapixels. Shrink it.") from None
    except ModuleNotFoundError as error:
        raise unreadable(name, f"its decoder, {error.name}, is not installed. Install it, or use JPEG.") from None
    except MemoryError:
        raise unreadable(name, "it does not fit in memory. Shrink it.") from None
    except Exception as error:  # decoders raise almost any type on damaged data
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise unreadable(name, f"it is cut off or damaged ({cause}). Copy or export it again.") from error
    finally:
        _decoding.reset(token)


def identify(stream: BinaryIO, name: str) -> str:
    head = stream.read(1024)
    stream.seek(0)
    for kind, signature in (*_OTHERS.items(), *((kind, plugin[0]) for kind, plugin in _PLUGINS.items())):
        if re.match(signature, head, re.DOTALL):
            return kind
    if b"%PDF-" in head:  # PDF readers allow a preamble
        return "PDF"
    if head[4:8] == b"ftyp" or head[8:12] == b"AVI " or head.startswith(b"\x1aE\xdf\xa3"):
        raise unreadable(name, "it looks like a video, not an image. Caption it, or ask about it with [[video]].")
    raise unreadable(name, f"it is not an image in a supported format. Use {', '.join([*_PLUGINS, *_OTHERS])} or PDF.")


def open_image(stream: BinaryIO, kind: str) -> ImageFile.ImageFile:
    """Reads only the header. Call it inside `decoding`."""
    _, module, plugin = _PLUGINS[kind]
    colour = re.search(_CICP[kind], stream.read(1 << 16), re.DOTALL) if kind in _CICP else None
    stream.seek(0)
    image: ImageFile.ImageFile = getattr(import_module(module), plugin)(stream)
    if colour and colour[1]:  # Pillow does not report these codes, so they go where the HEIF plug-in puts its own
        image.info["nclx_profile"] = {"color_primaries": ord(colour[1]), "transfer_characteristics": ord(colour[2])}
    if kind == "PNG":
        _scale_colour_key(image)
    return image


def reduce_jpeg(image: Image.Image, enough_pixels: int | None, name: str) -> float:
    """Have it decoded at a half, a quarter or an eighth of its size, if that leaves enough. Gives the divisor."""
    width, height = image.size
    check_size(width, height, name)
    if enough_pixels and width * height >= 4 * enough_pixels:
        share = math.sqrt(enough_pixels / (width * height))
        image.draft(None, (math.ceil(share * width), math.ceil(share * height)))
    return width / image.width


def check_size(width: int, height: int, name: str) -> None:
    """Refuse a size past the limit, and give the decoder of any other the time and memory for it."""
    if width * height == 0:
        raise unreadable(name, f"it is {width}x{height}. Give an image of at least one pixel.")
    if width * height > MAX_PIXELS:
        raise unreadable(
            name, f"it is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it."
        )
    allow_pixels(width * height)


def check_page_count(count: int, name: str) -> None:
    if count == 0:
        raise unreadable(name, "it has no pages. Export it again.")
    if count > MAX_PAGES:
        raise unreadable(name, f"it is over the limit of {MAX_PAGES} pages. Split it.")


def _scale_colour_key(png: ImageFile.ImageFile) -> None:
    """Pillow brings the samples to 8 bits but leaves the transparent colour at the file's depth."""
    if (key := png.info.get("transparency")) is None:
        return
    stored = png.tile[0].args
    if stored == "RGB;16B":
        png.info["transparency"] = tuple(channel >> 8 for channel in key)
    elif stored in ("L;2", "L;4"):
        png.info["transparency"] = key * (85 if stored == "L;2" else 17) % 256
