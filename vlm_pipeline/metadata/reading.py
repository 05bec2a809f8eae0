"""The captions and keywords that a photo already has, inside it and beside it. No pixels are decoded."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import ExifTags, IptcImagePlugin

from vlm_pipeline.errors import InputError
from vlm_pipeline.images.readers.pillow_formats import PILLOW_FORMATS, decoding, identify, open_image
from vlm_pipeline.images.sources import open_source
from vlm_pipeline.metadata.xmp import ALT_TEXT, DESCRIPTION, SUBJECT, TITLE, Xmp
from vlm_pipeline.storage.text import read_text

MAX_SIDECAR_BYTES = 32 << 20
_IPTC_CAPTION, _IPTC_KEYWORDS = (2, 120), (2, 25)


@dataclass
class Embedded:
    xmp: Xmp = field(default_factory=Xmp)
    camera_text: str = ""  # EXIF's description, which is often only the camera's name


def read_embedded(path: str) -> Embedded:
    """With IPTC's fields merged into the XMP. What cannot be read counts as absent."""
    found = Embedded()
    with suppress(InputError), open_source(path) as stream, decoding(path):
        if (kind := identify(stream, path)) not in PILLOW_FORMATS:
            return found
        image = open_image(stream, kind)
        with suppress(InputError):
            found.xmp = Xmp(bytes(image.info.get("xmp") or b"").rstrip(b"\0"))
        iptc = IptcImagePlugin.getiptcinfo(image) or {}
        captions, keywords = (_texts(iptc.get(key, [])) for key in (_IPTC_CAPTION, _IPTC_KEYWORDS))
        found.xmp.add_items(SUBJECT, "Bag", keywords)
        if captions and not found.xmp.texts(DESCRIPTION):
            found.xmp.set_text(DESCRIPTION, captions[0])
        if "exif" in image.info:  # or Pillow would decode a PNG to look behind its pixels
            text = str(image.getexif().get(ExifTags.Base.ImageDescription, ""))
            found.camera_text = text.encode("latin-1", "replace").decode(errors="replace")
    return found


def read_sidecar(path: str) -> Xmp:
    try:
        if (file := Path(path)).stat().st_size > MAX_SIDECAR_BYTES:
            raise InputError(f"it is over {MAX_SIDECAR_BYTES >> 20} MB")
        return Xmp(file.read_bytes())
    except (InputError, OSError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. It is left alone; mend or remove it."
        ) from None


def sidecar_names(path: str) -> tuple[str, ...]:
    stem = os.path.splitext(path)[0]  # noqa: PTH122
    return f"{stem}.txt", f"{path}.xmp", f"{stem}.xmp", f"{stem}.XMP"


def words_of(path: str, note: Callable[[str], None]) -> str:
    embedded = read_embedded(path)
    packets, texts = [embedded.xmp], [embedded.camera_text]
    for sidecar in filter(os.path.isfile, sidecar_names(path)):
        try:
            if sidecar.endswith(".txt"):
                texts.append(read_text(sidecar))
            else:
                packets.append(read_sidecar(sidecar))
        except InputError as error:
            note(error.template)
    texts += [text for each in packets for name in (TITLE, DESCRIPTION, ALT_TEXT, SUBJECT) for text in each.texts(name)]
    return "\n".join(dict.fromkeys(filter(None, (text.strip(" \0\n") for text in texts))))


def _texts(values: bytes | list[bytes]) -> list[str]:
    return [each.decode(errors="replace") for each in ([values] if isinstance(values, bytes) else values) if each]
