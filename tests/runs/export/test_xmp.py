import json
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.metadata.photos import CAMERA, dng, jpeg, said
from tests.runs.commands import write_pictures
from vlm_pipeline.metadata.xmp import SUBJECT
from vlm_pipeline.runs.inputs.paths import find_pictures

HISTORY = '<darktable:history><rdf:Seq><rdf:li darktable:operation="exposure"/></rdf:Seq></darktable:history>'
OWNERS = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:darktable="http://darktable.sf.net/"
 xmlns:dc="http://purl.org/dc/elements/1.1/" xmp:Rating="4">{HISTORY}
<dc:description><rdf:Alt><rdf:li xml:lang="x-default">Größe</rdf:li></rdf:Alt></dc:description>
<dc:subject><rdf:Bag><rdf:li>Anna</rdf:li></rdf:Bag></dc:subject>
</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>"""


def caption(vlm, text, *flags, **keywords):
    return vlm("caption", "in", "--xmp", *flags, script=lambda *_: [text], **keywords)


@pytest.mark.parametrize("more", [(), ("--report", "sheet.html"), ("--sidecar",)])
@pytest.mark.parametrize("output", [None, "-", "out.jsonl", "out.csv"])
def test_sidecars_are_written_beside_any_other_output(vlm, output, more):
    write_pictures("in", 2)
    flags = (*more, *(("-o", output) if output else ()))
    assert caption(vlm, "A cat.", *flags).asked == 2
    assert caption(vlm, "A dog.", *flags).asked == 0
    assert said("in/01.png.xmp") == ["A cat."]
    caption(vlm, "A dog.", *flags, "--overwrite")
    assert said("in/01.png.xmp") == ["A dog."]


def test_only_vlms_own_text_is_ever_replaced(vlm):
    write_pictures("in", 3)
    Path("in/00.png.xmp").write_text(OWNERS, "utf-16")
    Image.new("RGB", (8, 8)).save("in/inside.jpg", xmp=OWNERS.encode())
    originals = {path: path.read_bytes() for path in Path("in").glob("*g")}
    assert "were kept: 2" in caption(vlm, "A <b> & \x01c.").stderr
    assert caption(vlm, "Other.").asked == 0 and said("in/01.png.xmp") == ["A <b> & c."]
    Path("in/02.png.xmp").write_text(Path("in/02.png.xmp").read_text().replace("c.<", "corrected<"))
    caption(vlm, "New.", "--overwrite")
    assert [said(f"in/0{at}.png.xmp") for at in range(3)] == [["Größe"], ["New."], ["A <b> & corrected"]]
    caption(vlm, "anna, cat, rug", "--style", "tags")
    caption(vlm, "cat, bowl, mat", "--style", "tags", "--overwrite")
    assert said("in/00.png.xmp", SUBJECT) == said("in/inside.jpg.xmp", SUBJECT) == ["Anna", "cat", "bowl", "mat"]
    assert HISTORY in Path("in/00.png.xmp").read_text() and all(
        path.read_bytes() == data for path, data in originals.items()
    )


def test_the_librarys_habit_is_followed_and_a_raw_twin_gets_it_too(vlm):
    write_pictures("in", 2)
    Path("in/00.xmp").write_text(OWNERS, "utf-8")
    Image.new("RGB", (8, 8)).save("in/pair.jpg")
    Path("in/pair.nef").touch()
    caption(vlm, "A cat.")
    assert sorted(path.name for path in Path("in").glob("*.xmp")) == ["00.xmp", "01.xmp", "pair.xmp"]


@pytest.mark.parametrize("damaged", [OWNERS[:300], "<html/>", '<!DOCTYPE a [<!ENTITY b "c">]>' + OWNERS])
def test_a_sidecar_that_cannot_be_parsed_is_left_alone_and_reported(vlm, damaged):
    write_pictures("in", 2)
    Path("in/00.png.xmp").write_text(damaged, "utf-8")
    assert "Cannot read in/00.png.xmp" in caption(vlm, "A cat.", status=1).stderr
    assert (Path("in/00.png.xmp").read_text("utf-8"), said("in/01.png.xmp")) == (damaged, ["A cat."])


@pytest.mark.full
def test_exiftool_reads_what_was_merged(vlm):
    write_pictures("in", 2)
    Path("in/00.png.xmp").write_text(OWNERS, "utf-8")
    fields = {"caption": "A cat.", "alt_text": "A tabby.", "keywords": ["cat", "rug"]}
    caption(vlm, json.dumps(fields), "--schema", "caption, alt_text, keywords list")
    merged, new = json.loads(
        subprocess.check_output(["exiftool", "-j", "-validate", "-all", "in/00.png.xmp", "in/01.png.xmp"])
    )
    assert (merged["Rating"], merged["Description"], new["Description"], new["Validate"]) == (
        4,
        "Größe",
        "A cat.",
        "OK",
    )
    assert merged["Subject"] == merged["HierarchicalSubject"] == merged["TagsList"] == ["Anna", "cat", "rug"]
    assert merged["AltTextAccessibility"] == "A tabby."


def test_a_document_is_described_by_the_first_of_the_chosen_pages(vlm):
    Path("in").mkdir()
    first, *rest = (Image.new("RGB", (8, 8), (shade, 0, 0)) for shade in range(3))
    first.save("in/a.tif", save_all=True, append_images=rest)
    vlm("caption", "in", "--xmp", "--pages", "2-3", "--xmp-name", "short")
    assert said("in/a.xmp")[0].startswith("1,0,0")


def test_a_replaced_picture_gets_a_new_caption(vlm):
    write_pictures("in", 2)
    caption(vlm, "Old.")
    Image.new("RGB", (9, 9)).save("in/01.png")
    assert caption(vlm, "New.").asked == 1
    assert (said("in/00.png.xmp"), said("in/01.png.xmp")) == (["Old."], ["New."])


def test_namesakes_from_other_cameras_are_two_photos(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    for camera, count in ((CAMERA, 1), ("Phone 3", 2)):
        (tmp_path / "a.dng").write_bytes(dng(camera=camera))
        assert len(find_pictures(tmp_path, print)) == count
