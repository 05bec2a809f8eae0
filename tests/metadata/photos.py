"""Small pictures with metadata, laid out as cameras and photo programs do."""

import io
import struct
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import IFD, Base

from vlm_pipeline.metadata.xmp import NAMESPACES, Xmp

CAMERA, TIME = "Mirrorless 7", "2024:09:21 16:30:00"


def packet(caption=None, keywords=(), more=""):
    spaces = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    if caption:
        more += f'<dc:description><rdf:Alt><rdf:li xml:lang="x-default">{caption}</rdf:li></rdf:Alt></dc:description>'
    if keywords:
        more += bag("dc:subject", keywords)
    body = f'<rdf:RDF {spaces}><rdf:Description rdf:about="">{more}</rdf:Description></rdf:RDF>'
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/">{body}</x:xmpmeta>'.encode()


def bag(name, items):
    return f"<{name}><rdf:Bag>{''.join(f'<rdf:li>{each}</rdf:li>' for each in items)}</rdf:Bag></{name}>"


def iptc(*datasets):
    return b"".join(struct.pack(">BBBH", 0x1C, record, number, len(data)) + data for record, number, data in datasets)


def exif(camera=CAMERA, time=TIME, description=None, comment=None):
    block = Image.Exif()
    block.update({tag: text for tag, text in ((Base.Model, camera), (Base.ImageDescription, description)) if text})
    inner = {tag: value for tag, value in ((Base.DateTimeOriginal, time), (Base.UserComment, comment)) if value}
    if inner:
        block[IFD.Exif] = inner
    return block.tobytes()


def jpeg(iptc=b"", **metadata):
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", **{"exif": exif()} | metadata)
    resource = b"Photoshop 3.0\08BIM\4\4\0\0" + len(iptc).to_bytes(4) + iptc + b"\0" * (len(iptc) % 2)
    segment = b"\xff\xed" + (len(resource) + 2).to_bytes(2) + resource if iptc else b""
    return file.getvalue()[:2] + segment + file.getvalue()[2:]


def dng(xmp=b"", camera=CAMERA, time=TIME, **options):
    """Its first directory is the sensor's data."""
    file = io.BytesIO()
    tags = [(Base.DNGVersion, "B", 4, (1, 4, 0, 0)), (Base.Model, "s", 0, camera)]
    tags += [(Base.XMLPacket, "B", len(xmp), xmp)] if xmp else []
    options = {"data": np.zeros((8, 8), np.uint16), "photometric": "cfa"} | options
    tifffile.imwrite(file, datetime=time, extratags=tags, metadata=None, **options)
    return file.getvalue()


def box(kind, data):
    return (len(data) + 8).to_bytes(4) + kind + data


def said(path, name="dc:description"):
    return Xmp(Path(path).read_bytes()).texts(name)
