"""Where each file format keeps its EXIF, IPTC and XMP. No pixels are decoded."""

import io
import mmap
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from PIL.ExifTags import Base
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngStream

from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.isolation import isolated
from vlm_pipeline.images.readers.pillow_formats import identify, open_image
from vlm_pipeline.images.sources import stream_size
from vlm_pipeline.metadata.tiff_tags import MAX_BLOCK_BYTES, PANASONIC_PREVIEW, Tags, read_exactly, read_tags

_CR3_XMP = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_CR3_EXIF = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48")
_RAF_PREVIEW = 84  # where the header gives its offset and length
_IPTC_RESOURCE = 0x0404  # among Photoshop's
_EXTENDED_XMP = b"http://ns.adobe.com/xmp/extension/\0"
_EXIF_PREFIX = b"Exif\0\0"


@dataclass
class MetadataBlocks:
    """A file's metadata, not yet parsed."""

    tags: Tags = field(default_factory=dict)
    iptc: bytes = b""
    xmp: bytes = b""
    more_xmp: bytes = b""  # a second packet: what did not fit in a JPEG's segment, or an SVG file's bare RDF

    def read(self, stream: BinaryIO, name: str) -> None:
        """Take all from this file. If it is damaged, what was found before the error stays."""
        head = stream.read(16)
        stream.seek(0)
        try:
            kind = identify(stream, name)
        except ImageError:
            kind = ""
        if kind == "JPEG":
            self._read_jpeg(stream)
        elif kind in ("WebP", "AVIF", "HEIC"):  # native code parses these headers
            self._add_info(isolated(name, _pillow_info, stream.read(), kind))
        elif kind == "PNG":
            self._read_png(stream)
        elif re.match(rb"II[*+RU]|MM(\0[*+]|OR)|IIII", head):
            self._read_tiff(stream)
        elif head.startswith(b"FUJIFILM"):
            place = read_exactly(stream, _RAF_PREVIEW, 8)
            preview = read_exactly(stream, int.from_bytes(place[:4]), int.from_bytes(place[4:]))
            self._read_jpeg(io.BytesIO(preview))
        elif head.startswith(b"\0MRM"):
            header = read_exactly(stream, 8, int.from_bytes(head[4:8]))
            self._read_tiff(io.BytesIO(header.partition(b"\0TTW")[2][4:]))
        elif head[4:12] == b"ftypcrx " or head[4:8] == b"JXL ":
            self._read_boxes(stream, 0, stream_size(stream))
        elif kind == "SVG" and stream_size(stream) <= MAX_BLOCK_BYTES:
            self.more_xmp = re.sub(rb"<!DOCTYPE[^>[]*>", b"", stream.read())
        elif head and kind not in ("PDF", "BMP", "JPEG XL"):  # a PDF's packets may describe the pictures in it
            self._scan_for_xmp(stream)

    def _read_jpeg(self, stream: BinaryIO) -> None:
        image = open_image(stream, "JPEG")
        segments = (data for _, data in cast(JpegImageFile, image).applist if data.startswith(_EXTENDED_XMP))
        # Each part begins with 40 bytes: the packet's digest, its length and the part's offset.
        self.more_xmp = b"".join(part[40:] for part in sorted(data.removeprefix(_EXTENDED_XMP) for data in segments))
        self._add_info(image.info)

    def _add_info(self, info: Mapping[Any, Any]) -> None:
        self.xmp = self.xmp or bytes(info.get("xmp") or b"")
        self.iptc = self.iptc or info.get("photoshop", {}).get(_IPTC_RESOURCE, b"")
        self._add_exif(info.get("exif") or b"")

    def _read_png(self, stream: BinaryIO) -> None:
        """Text may follow the pixels, where Pillow looks only after decoding them."""
        chunks, position, size = PngStream(stream), 8, stream_size(stream)
        while position + 8 <= size:
            stream.seek(position)
            kind, start, length = chunks.read()
            if kind == b"IEND":
                break
            if kind in (b"tEXt", b"zTXt", b"iTXt", b"eXIf"):
                chunks.call(kind, start, length)
            position = start + length + 4
        texts = {str(key): value for key, value in chunks.im_info.items()}

        def profile(name: str) -> bytes:
            """ImageMagick's form: a name, a length, then hexadecimal digits."""
            return bytes.fromhex("".join(texts.get(f"Raw profile type {name}", "").split()[2:]))

        self.xmp = texts.get("XML:com.adobe.xmp", "").encode() or profile("xmp")
        iptc = profile("iptc") or profile("8bim")
        self.iptc = iptc if iptc.startswith(b"\x1c") else _iptc_resource(iptc)
        self._add_exif(texts.get("exif") or profile("exif"))
        if "Description" in texts:
            self.tags.setdefault(Base.ImageDescription, texts["Description"].encode())

    def _read_tiff(self, stream: BinaryIO) -> None:
        self.tags = read_tags(stream)
        self.xmp = self.tags.pop(Base.XMLPacket, b"")
        self.iptc = self.tags.pop(Base.IPTCNAA, b"") or _iptc_resource(self.tags.pop(Base.ImageResources, b""))
        preview = self.tags.pop(PANASONIC_PREVIEW, b"")
        if preview.startswith(b"\xff\xd8"):
            self._read_jpeg(io.BytesIO(preview))

    def _read_boxes(self, stream: BinaryIO, start: int, end: int) -> None:
        for kind, first, last in _boxes(stream, start, end):
            if kind in (b"moov", _CR3_EXIF):
                self._read_boxes(stream, first, last)
            elif kind in (b"CMT1", b"CMT2", _CR3_XMP, b"xml ", b"Exif", b"brob"):
                self._add_box(kind, read_exactly(stream, first, last - first))

    def _add_box(self, kind: bytes, data: bytes) -> None:
        if kind == b"brob" and data[:4] in (b"xml ", b"Exif"):
            self._add_box(data[:4], isolated("the metadata", _unpack_brotli, data[4:]))
        elif kind in (_CR3_XMP, b"xml "):
            self.xmp = data
        elif kind == b"Exif":
            self._add_exif(data[4 + int.from_bytes(data[:4]) :])
        elif kind in (b"CMT1", b"CMT2"):
            self._add_exif(data)

    def _scan_for_xmp(self, stream: BinaryIO) -> None:
        """XMP is designed to be found this way in a file of any format."""
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start = data.find(b"<x:xmpmeta")
            if start >= 0:
                self.xmp = b"".join(data[start : start + MAX_BLOCK_BYTES].partition(b"</x:xmpmeta>")[:2])

    def _add_exif(self, data: bytes) -> None:
        while data.startswith(_EXIF_PREFIX):  # some writers repeat it
            data = data.removeprefix(_EXIF_PREFIX)
        if data:
            self.tags = read_tags(io.BytesIO(data)) | self.tags


def _pillow_info(data: bytes, kind: str) -> dict[str, Any]:
    info = open_image(io.BytesIO(data), kind).info
    return {key: info[key] for key in ("xmp", "exif") if key in info}


def _unpack_brotli(data: bytes) -> bytes:
    import imagecodecs  # slow to import

    return bytes(imagecodecs.brotli_decode(data, out=MAX_BLOCK_BYTES))


def _boxes(stream: BinaryIO, position: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Each ISO box's type or UUID, and where its contents start and end."""
    while position + 8 <= end:
        header = read_exactly(stream, position, 8)
        size, kind, start = int.from_bytes(header[:4]), header[4:], position + 8
        if size == 1:
            size, start = int.from_bytes(read_exactly(stream, start, 8)), start + 8
        if kind == b"uuid":
            kind, start = read_exactly(stream, start, 16), start + 16
        position = max(start, position + size) if size else end
        yield kind, start, position


def _iptc_resource(resources: bytes) -> bytes:
    start = resources.find(b"8BIM" + _IPTC_RESOURCE.to_bytes(2))
    if start < 0:
        return b""
    padded_name = (resources[start + 6] + 2) // 2 * 2
    data = start + 6 + padded_name + 4
    return resources[data : data + int.from_bytes(resources[data - 4 : data])]
