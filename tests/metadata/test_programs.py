"""After a merge, every program shows all that the owner wrote, plus ours.

ExifTool writes the owner's words and reads the result. Each program is modelled by the order in which it reads.
"""

import json
import random
import subprocess
from pathlib import Path

import pytest

from tests.metadata.photos import dng, jpeg
from vlm_pipeline.metadata.library import SidecarLibrary
from vlm_pipeline.metadata.merge import Description
from vlm_pipeline.metadata.xmp import DESCRIPTION

pytestmark = pytest.mark.full

PHOTOS = 120
XMP_CAPTIONS = ["XMP-dc:Description", "XMP-tiff:ImageDescription"]
XMP_KEYWORDS = ["XMP-dc:Subject", "XMP-lr:HierarchicalSubject", "XMP-digiKam:TagsList"]
CAPTIONS = [*XMP_CAPTIONS, "IFD0:ImageDescription", "IPTC:Caption-Abstract"]
KEYWORDS = [*XMP_KEYWORDS, "IPTC:Keywords"]
SEPARATORS = {"XMP-lr:HierarchicalSubject": "|", "XMP-digiKam:TagsList": "/"}
STOCK = "OLYMPUS DIGITAL CAMERA"


def exiftool(arguments):
    text = "\n".join(arguments)
    return subprocess.run(["exiftool", "-@", "-"], input=text, capture_output=True, encoding="utf-8", check=True).stdout


def invent(number, chance):
    """Makes a photo's files. Returns its pictures, the owner's captions, keywords and rating, and ExifTool's orders."""
    pictures = chance.choice([["jpg"], ["dng"], ["jpg", "dng"], ["jpg", "dng"]])
    pictures = [f"{number}.{suffix}" for suffix in pictures]
    for picture in pictures:
        Path(picture).write_bytes(jpeg() if picture.endswith("jpg") else dng())
    sidecars = [name for name in (f"{number}.xmp", *(f"{each}.xmp" for each in pictures)) if chance.random() < 0.35]
    captions, keywords, orders = set(), set(), []
    rating = None if sidecars else chance.randint(1, 5)
    rated = chance.choice(pictures)
    for name in pictures + sidecars:
        tags = ["-XMP-xmp:Label=Red", *([f"-XMP-xmp:Rating={rating}"] if rating and name == rated else [])]
        tags += ["-IPTC:CodedCharacterSet=UTF8"] if name in pictures and chance.random() < 0.5 else []
        for place in CAPTIONS if name in pictures else XMP_CAPTIONS:
            if chance.random() < 0.25:
                text = chance.choice([STOCK, STOCK, f"Großmutter <{len(captions)}> & co"])
                captions |= {text} - {STOCK}
                tags.append(f"-{place}={text}")
        for place in KEYWORDS if name in pictures else XMP_KEYWORDS:
            if chance.random() < 0.3:
                leaf = chance.choice(["Kätzchen", "AC/DC"] if place != "XMP-digiKam:TagsList" else ["Kätzchen"])
                path = (*(["Family"] if place in SEPARATORS else []), f"{leaf} {len(keywords)}")
                keywords.add(path)
                tags.append(f"-{place}={SEPARATORS.get(place, '').join(path)}")
        orders += [*tags, "-overwrite_original", name, "-execute"]
    return (pictures, captions, keywords, rating), orders


def first(tags, *places):
    return next((place for place in places if place in tags), None)


def shown(tags, caption_places, keyword_places):
    place = first(tags, *keyword_places)
    items = tags.get(place, [])
    paths = [item.split(SEPARATORS.get(place, "\0")) for item in (items if isinstance(items, list) else [items])]
    keywords = {tuple(level.replace("∕", "/") for level in path) for path in paths}
    return tags.get(first(tags, *caption_places)), keywords, tags.get("XMP-xmp:Rating")


def views(picture, files):
    """What each program that finds a sidecar shows: the caption, the keywords and the rating."""
    long, short = files.get(f"{picture}.xmp"), files.get(str(Path(picture).with_suffix(".xmp")))
    inside = files[picture].copy()
    if "IFD0:ImageDescription" in inside:
        inside["XMP-tiff:ImageDescription"] = inside["IFD0:ImageDescription"]
    yield "Immich", shown(inside | (long or short or {}), XMP_CAPTIONS[::-1], [*XMP_KEYWORDS[:0:-1], "IPTC:Keywords"])
    for sidecar in filter(None, (long, short)):  # either name, by a setting; the picture's own is then ignored
        yield "digiKam", shown(sidecar, XMP_CAPTIONS, XMP_KEYWORDS[::-1])
    for program, sidecar in (("darktable", long), ("Lightroom", short)):
        if sidecar:
            yield program, shown(sidecar, XMP_CAPTIONS[:1], XMP_KEYWORDS[1::-1])


def read_all():
    rows = json.loads(exiftool(["-j", "-a", "-G1", "-validate", "-xmp:all", "-iptc:all", "-exif:all", "."]))
    return {Path(row["SourceFile"]).name: row for row in rows}


def test_every_program_shows_all_that_the_owner_wrote_plus_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance = random.Random(0)
    photos, orders = zip(*(invent(number, chance) for number in range(PHOTOS)), strict=True)
    exiftool([argument for each in orders for argument in each][:-1])
    before = read_all()
    for pictures, *_ in photos:
        library = SidecarLibrary([""], chance.choice(["auto", "short", "long"]))
        for word in chance.choice([["cat"], ["dog", "cat"]]):
            ours = Description({DESCRIPTION: f"A {word}."}, [("Animals", word)] if word == "cat" else [(word,)])
            assert not library.write(pictures[0], ours, "run", overwrite=True).problems
    after = read_all()

    for pictures, captions, keywords, rating in photos:
        for picture in pictures:
            for program in ("Immich", "darktable", "Lightroom"):
                earlier, now = (dict(views(picture, files)).get(program, [None])[0] for files in (before, after))
                assert earlier in (None, STOCK) or earlier in now, (picture, program)
            for program, (caption, tags, stars) in views(picture, after):
                assert tags == keywords | {("Animals", "cat")}, (picture, program)
                assert set(caption.split("\n")) <= (captions or {"A cat."}), (picture, program)
                assert stars == rating, (picture, program)
    for name, tags in after.items():
        assert not name.endswith(".xmp") or tags["ExifTool:Validate"] == "OK"
        kept = {key: value for key, value in before.get(name, {}).items() if key in CAPTIONS and value != STOCK}
        assert kept.items() <= tags.items() and tags.get("XMP-xmp:Label") == "Red", name
