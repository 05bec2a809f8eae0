"""SVG, drawn by resvg, which runs no scripts and opens no connections."""

import gzip
import io
from typing import BinaryIO

import resvg_py
from lxml import etree

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.pixels import from_pillow
from vlm_pipeline.images.readers.pillow_formats import decoding, open_image
from vlm_pipeline.images.sources import unreadable

LONG_EDGE = 1024
MAX_BYTES = 32 << 20


def read_svg(stream: BinaryIO, name: str) -> Rgb:
    with decoding(name):
        is_packed = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        if len(data := (gzip.GzipFile(fileobj=stream) if is_packed else stream).read(MAX_BYTES + 1)) > MAX_BYTES:
            raise unreadable(name, f"it is over the limit of {MAX_BYTES >> 20} MB for SVG. Export it as PNG.")
        root = etree.fromstring(data, etree.XMLParser(resolve_entities="internal", no_network=True))
        if etree.QName(root).localname != "svg":
            raise unreadable(name, "it is not an image, but some other XML. Give an SVG or another picture.")
        # resvg would read a picture from any path, and leaving it out would show less than the drawing has.
        for link in root.xpath("//*[local-name()='image' or local-name()='feImage']/@*[local-name()='href']"):
            if link.strip() and not link.startswith(("data:", "#")):
                raise unreadable(name, "it links to a picture outside itself. Embed that, or export it as PNG.")
        text = etree.tostring(root, encoding="unicode")
        drawn = resvg_py.svg_to_bytes(svg_string=text, width=LONG_EDGE, height=LONG_EDGE, dpi=96)
        return from_pillow(open_image(io.BytesIO(bytes(drawn)), "PNG"), name)
