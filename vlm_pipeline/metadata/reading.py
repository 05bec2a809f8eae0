"""The captions and keywords that a photo already has, inside it and beside it. No pixels are decoded."""

import os
import re
from contextlib import suppress
from datetime import datetime
from json import detect_encoding
from pathlib import Path
from typing import NamedTuple

from PIL.ExifTags import Base

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.images.readers.pillow_formats import decoding
from vlm_pipeline.images.sources import open_file
from vlm_pipeline.metadata.blocks import MetadataBlocks
from vlm_pipeline.metadata.legacy import decode, exif_properties, iptc_properties
from vlm_pipeline.metadata.stock_text import is_settings_dump, is_stock_text
from vlm_pipeline.metadata.xmp import ALT_TEXT, COMMENT, DESCRIPTION, EXIF_DESCRIPTION, SUBJECT, TITLE, Xmp
from vlm_pipeline.storage.text import read_text

MAX_SIDECAR_BYTES = 32 << 20
CAPTIONS = (DESCRIPTION, EXIF_DESCRIPTION, COMMENT)  # where a caption may stand, the most telling first
# Immich takes a sidecar's date in place of EXIF's, and then loses EXIF's time zone.
_DATES = ("xmp:CreateDate", "exif:DateTimeOriginal", "exif:DateTimeDigitized")


class Shot(NamedTuple):
    """Which camera took a picture, and when, as far as its EXIF says."""

    camera: str
    time: datetime | None


class Embedded(NamedTuple):
    """What a picture says of itself."""

    xmp: Xmp  # with IPTC's and EXIF's fields merged in, and without a camera's stock text
    is_whole: bool  # False if it holds metadata that could not be read


def read_embedded(path: str) -> Embedded:
    """Read all that can be read of a picture's XMP, IPTC and EXIF."""
    blocks, is_whole = _read_blocks(path)
    try:
        xmp = Xmp(_packet_in(blocks.xmp))
    except InputError:
        xmp, is_whole = Xmp(), False
    with suppress(InputError):  # mostly a phone's depth map, or a drawing without metadata
        more = Xmp(blocks.more_xmp)
        for name in sorted(more.names() - xmp.names()):
            xmp.copy(more, name)
    for name in CAPTIONS:
        xmp.remove_texts(name, is_stock_text)
    exif = exif_properties(blocks.tags)
    # XMP has one place for what EXIF says and for its own copy of that, which may differ.
    both = [text for text in exif.pop(EXIF_DESCRIPTION) + xmp.texts(EXIF_DESCRIPTION)[:1] if not is_stock_text(text)]
    if both:
        xmp.set_text(EXIF_DESCRIPTION, "\n".join(dict.fromkeys(both)))
    for properties in (iptc_properties(blocks.iptc), exif):
        xmp.add_items(SUBJECT, properties.pop(SUBJECT))
        for name, texts in properties.items():
            xmp.fill(name, [text for text in texts if name not in CAPTIONS or not is_stock_text(text)])
    if Base.DateTimeOriginal in blocks.tags:
        for name in _DATES:
            xmp.remove(name)
    return Embedded(xmp, is_whole)


def read_shot(path: str) -> Shot:
    """Read a picture's camera and time. What cannot be read is unknown."""
    tags = _read_blocks(path)[0].tags
    camera = " ".join(decode(tags.get(Base.Model, b"")).casefold().split())
    stamp = decode(tags.get(Base.DateTimeOriginal) or tags.get(Base.DateTime, b""))
    try:
        return Shot(camera, datetime.strptime(re.sub(r"\D", "", stamp)[:14], "%Y%m%d%H%M%S"))
    except ValueError:
        return Shot(camera, None)


def meaningful_texts(xmp: Xmp, name: str) -> list[str]:
    """A text property's values, without those that a camera put there."""
    texts = [text for text in xmp.texts(name) if not is_stock_text(text)]
    return [text for text in texts if name != COMMENT or not is_settings_dump(text)]


def read_sidecar(path: str) -> Xmp:
    """Parse an XMP file, or raise InputError."""
    try:
        if (file := Path(path)).stat().st_size > MAX_SIDECAR_BYTES:
            raise InputError(f"it is over {MAX_SIDECAR_BYTES >> 20} MB")
        return Xmp(file.read_bytes())
    except (InputError, OSError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. It is left alone; mend or remove it."
        ) from None


def sidecar_names(path: str) -> tuple[str, ...]:
    """The files beside a picture that may hold words about it."""
    stem = os.path.splitext(path)[0]  # noqa: PTH122
    return f"{stem}.txt", f"{path}.xmp", f"{stem}.xmp", f"{stem}.XMP"


def words_of(path: str) -> str:
    """A picture's titles, captions and keywords, one on a line, for searching."""
    packets, texts = [read_embedded(path).xmp], []
    for sidecar in filter(os.path.isfile, sidecar_names(path)):
        try:
            if sidecar.endswith(".txt"):
                texts.append(read_text(sidecar))
            else:
                packets.append(read_sidecar(sidecar))
        except InputError as error:
            notify(error)
    for packet in packets:
        texts += [text for name in (TITLE, *CAPTIONS, ALT_TEXT) for text in meaningful_texts(packet, name)]
        texts += packet.texts(SUBJECT)
    return "\n".join(dict.fromkeys(filter(None, (text.strip(" \0\n") for text in texts))))


def _packet_in(block: bytes) -> bytes:
    """The packet as UTF-8, without the padding and remains of older packets that may follow it."""
    text = block.decode(detect_encoding(block), "ignore") if b"\0" in block[:4] else decode(block)
    return re.sub(r"^<\?xml .*?\?>|(<\?xpacket end=[^>]*>).*", r"\1", text, flags=re.DOTALL).strip("\0").encode()


def _read_blocks(path: str) -> tuple[MetadataBlocks, bool]:
    blocks = MetadataBlocks()
    try:
        with open_file(path) as stream, decoding(path):
            blocks.read(stream, path)
    except InputError:
        return blocks, False
    return blocks, True
