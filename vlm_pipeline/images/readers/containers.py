"""Checks on a container's structure, for decoders that would show part of a cut-off file without a word."""

import re
from typing import BinaryIO

from vlm_pipeline.errors import ImageError
from vlm_pipeline.images.sources import stream_size, unreadable

_MP4 = rb"....(ftyp|moov|mdat|wide|free|skip)"
_MATROSKA = rb"\x1aE\xdf\xa3"
_AVI = rb"RIFF....AVI "
_OTHERS = rb"(....)?G(.{187}|.{191})G|\0\0\x01\xba|FLV\x01|0&\xb2u|GIF8[79]a"  # TS, PS, FLV, WMV, GIF
_MATROSKA_SEGMENT = b"\x18S\x80g"
_MAX_BOXES = 500_000  # a day of video in fragments of half a second has fewer
_PDF_TAIL_BYTES = 1 << 20  # some writers pad the file after its end marker


def check_video(file: BinaryIO, name: str) -> bool:
    """Return whether the file is whole. Only known containers pass: FFmpeg would follow a playlist to other hosts."""
    head = file.read(256)
    size = stream_size(file)
    if re.match(_MP4, head, re.DOTALL):
        declared = _mp4_size(file, size, name)
    elif re.match(_MATROSKA, head):
        declared = _matroska_size(head)
    elif re.match(_AVI, head, re.DOTALL):
        declared = int.from_bytes(head[4:8], "little") % 0xFFFFFFFF  # all ones: written to a pipe
    elif re.match(_OTHERS, head, re.DOTALL):
        return True
    else:
        raise unreadable(
            name, "it is not a video in a supported format. Use MP4, MOV, MKV, WebM, AVI, MPEG, FLV, WMV or GIF."
        )
    return declared <= size


def check_heif(file: BinaryIO, name: str) -> None:
    """libheif leaves the missing tiles of a phone photo blank."""
    size = stream_size(file)
    if _mp4_size(file, size, name) > size:
        raise _cut_off(name)
    file.seek(0)


def check_pdf(file: BinaryIO, name: str) -> None:
    """PDFium falls back on the first page's index, or on an earlier revision."""
    file.seek(max(0, stream_size(file) - _PDF_TAIL_BYTES))
    _, marker, rest = file.read().rpartition(b"%%EOF")
    if not marker or re.search(rb"\d obj\b", rest):
        raise _cut_off(name)
    file.seek(0)


def _cut_off(name: str) -> ImageError:
    return unreadable(name, "it is cut off. Copy or export it again.")


def _mp4_size(file: BinaryIO, size: int, name: str) -> int:
    """Where the last box that matters ends. Some phones append data that is not a box."""
    position = end = boxes = 0
    while position + 8 <= size:
        boxes += 1
        if boxes > _MAX_BOXES:
            raise unreadable(name, f"it is over the limit of {_MAX_BOXES:,} parts. Export it again, or split it.")
        file.seek(position)
        box = file.read(16)
        length = int.from_bytes(box[:4])
        if length == 1:
            length = int.from_bytes(box[8:])
        if length < 8:
            break
        position += length
        if box[4:8] in (b"moov", b"moof", b"mdat"):
            end = position
    return end


def _matroska_size(head: bytes) -> int:
    """The segment's size, or 0 for a live recording, which declares none."""
    field = head.partition(_MATROSKA_SEGMENT)[2]
    if not field:
        return 0
    width = 9 - field[0].bit_length()
    unknown = (1 << 7 * width) - 1
    return (int.from_bytes(field[:width]) & unknown) % unknown
