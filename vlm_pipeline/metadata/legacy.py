"""IPTC and EXIF fields as the XMP properties that stand for them."""

import re
from collections import defaultdict

from PIL.ExifTags import Base

from vlm_pipeline.metadata.tiff_tags import Tags
from vlm_pipeline.metadata.xmp import COMMENT, DESCRIPTION, EXIF_DESCRIPTION, SUBJECT, TITLE

Properties = dict[str, list[str]]

# By dataset of record 2. Once there is a sidecar, digiKam shows these only if the sidecar has them.
_IPTC = {
    5: TITLE,
    10: "photoshop:Urgency",
    15: "photoshop:Category",
    20: "photoshop:SupplementalCategories",
    25: SUBJECT,
    40: "photoshop:Instructions",
    80: "dc:creator",
    85: "photoshop:AuthorsPosition",
    90: "photoshop:City",
    92: "Iptc4xmpCore:Location",
    95: "photoshop:State",
    100: "Iptc4xmpCore:CountryCode",
    101: "photoshop:Country",
    103: "photoshop:TransmissionReference",
    105: "photoshop:Headline",
    110: "photoshop:Credit",
    115: "photoshop:Source",
    116: "dc:rights",
    120: DESCRIPTION,
    122: "photoshop:CaptionWriter",
}
_CODED_CHARACTER_SET = (1, 90)
# The last byte of an ISO 2022 escape sequence, and the part of ISO 8859 that it selects.
_ISO_8859 = {b"A": 1, b"B": 2, b"C": 3, b"D": 4, b"L": 5, b"G": 6, b"F": 7, b"H": 8, b"M": 9, b"b": 15}
_EXIF = {Base.ImageDescription: EXIF_DESCRIPTION, Base.Artist: "dc:creator", Base.Copyright: "dc:rights"}


def iptc_properties(block: bytes) -> Properties:
    """The text fields of an IPTC-IIM block, in the encoding that it declares."""
    datasets: dict[tuple[int, int], list[bytes]] = defaultdict(list)
    position = 0
    while block[position : position + 1] == b"\x1c" and position + 5 <= len(block):
        start, size = position + 5, int.from_bytes(block[position + 3 : position + 5])
        if size & 0x8000:  # the rest says how many bytes hold the size
            width = size & 0x7FFF
            start, size = start + width, int.from_bytes(block[start : start + width])
        datasets[block[position + 1], block[position + 2]].append(block[start : start + size])
        position = start + size
    part = re.search(rb"\x1b[-./](.)", b"".join(datasets[_CODED_CHARACTER_SET]))
    encoding = f"iso8859-{_ISO_8859[part[1]]}" if part and part[1] in _ISO_8859 else "utf-8"
    return {name: [decode(each, encoding) for each in datasets[2, number]] for number, name in _IPTC.items()}


def exif_properties(tags: Tags) -> Properties:
    """EXIF's text fields, with those that Windows adds."""

    def windows_text(tag: int) -> str:
        return tags.get(tag, b"").decode("utf-16-le", "ignore").partition("\0")[0]

    return {name: [decode(tags.get(tag, b""))] for tag, name in _EXIF.items()} | {
        COMMENT: [_user_comment(tags.get(Base.UserComment, b"")) or windows_text(Base.XPComment)],
        TITLE: [windows_text(Base.XPTitle)],
        SUBJECT: windows_text(Base.XPKeywords).split(";"),
    }


def decode(data: bytes, encoding: str = "utf-8") -> str:
    """Undeclared text is UTF-8 if it is valid as that, and else Latin, as the Metadata Working Group advises."""
    data = data.partition(b"\0")[0]
    try:
        return data.decode(encoding).strip()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace").strip()


def _user_comment(data: bytes) -> str:
    """Eight bytes name the encoding. Writers disagree on the byte order of UTF-16."""
    code, text = data[:8], data[8:]
    if not code.startswith(b"UNICODE"):
        return decode(text)
    is_big_endian = text.startswith(b"\xfe\xff") or len(set(text[::2])) < len(set(text[1::2]))
    return text.decode("utf-16-be" if is_big_endian else "utf-16-le", "ignore").strip("\ufeff\0 ")
