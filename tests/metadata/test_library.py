import os
from pathlib import Path

import pytest

from tests.metadata.photos import bag, dng, exif, iptc, jpeg, packet, said
from vlm_pipeline.errors import InputError
from vlm_pipeline.metadata.library import SidecarLibrary
from vlm_pipeline.metadata.merge import Description
from vlm_pipeline.metadata.xmp import DESCRIPTION, EXIF_DESCRIPTION, HIERARCHY, SUBJECT, TAGS_LIST, Xmp
from vlm_pipeline.storage.cache import digest

OURS = Description({DESCRIPTION: "A cat."}, [("Animals", "cat"), ("rug",)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "home"))


def make(files):
    for name, data in files.items():
        Path(name).write_bytes(data)


def write(new=OURS, naming="auto", **options):
    return SidecarLibrary([""], naming).write("a.jpg", new, "run", **options)


def has():
    return SidecarLibrary([""]).has("a.jpg", "run")


def edit(change):
    xmp = Xmp(Path("a.jpg.xmp").read_bytes())
    change(xmp)
    make({"a.jpg.xmp": xmp.to_bytes()})


def test_a_second_run_is_refused_only_in_the_same_folder_and_only_meanwhile():
    with SidecarLibrary(["one", "two"]):
        with pytest.raises(InputError, match=r"Another run .*two"), SidecarLibrary(["three", "one/../two"]):
            pass
        with SidecarLibrary(["three"]):
            pass
    with SidecarLibrary(["two"]):
        assert len(list(Path("home/xmp-runs").glob("*.json"))) == 1


def test_a_shared_sidecar_has_what_either_half_says():
    settings = '<c:Exposure xmlns:c="http://ns.adobe.com/camera-raw-settings/1.0/">2</c:Exposure>'
    make({"a.jpg": jpeg(xmp=packet("Biscuit", ["Anna"], f"<xmp:Rating>5</xmp:Rating>{settings}"))})
    make({"a.dng": dng(packet("At home", ["Oslo"], "<xmp:Rating>0</xmp:Rating>"))})
    assert write(naming="short").kept_caption
    assert [path.name for path in Path().glob("*.xmp")] == ["a.xmp"]
    assert said("a.xmp") == said("a.xmp", EXIF_DESCRIPTION) == ["At home\nBiscuit"]
    assert said("a.xmp", TAGS_LIST) == ["Oslo", "Anna", "Animals/cat", "rug"]
    assert said("a.xmp", "xmp:Rating") == ["5"] and b"Exposure" not in Path("a.xmp").read_bytes()


@pytest.mark.parametrize(
    ("files", "caption"),
    [
        ({"a.jpg": jpeg(exif=exif(description="Biscuit"))}, "Biscuit"),
        ({"a.jpg": jpeg(iptc((2, 120, b"Biscuit")), xmp=packet("SONY DSC"))}, "Biscuit"),
        ({"a.jpg": jpeg(), "a.xmp": packet("Biscuit"), "a.jpg.xmp": packet()}, "Biscuit"),
        ({"a.jpg": jpeg(), "a.png": b"", "a.xmp": packet("Biscuit")}, "Biscuit"),
        ({"a.jpg": jpeg(), "a.dng": dng(camera="Other"), "a.xmp": packet("Biscuit")}, "A cat."),
        ({"a.jpg": jpeg(iptc((2, 120, b"OLYMPUS DIGITAL CAMERA  ")), exif=exif(description="default"))}, "A cat."),
        ({"a.jpg": jpeg(), "a.jpg.xmp": packet("OLYMPUS DIGITAL CAMERA")}, "A cat."),
    ],
)
def test_the_owners_caption_stays_and_stock_text_gives_way(files, caption):
    make(files)
    write(overwrite=True)
    assert said("a.jpg.xmp") == said("a.jpg.xmp", EXIF_DESCRIPTION) == [caption]


def test_a_new_sidecar_repeats_what_it_would_hide():
    inside = packet(more="<xmp:Rating>4</xmp:Rating><tiff:Orientation>6</tiff:Orientation>")
    make({"a.jpg": jpeg(iptc((2, 80, b"Anna"), (2, 90, b"Oslo")), xmp=inside)})
    write()
    names = ("xmp:Rating", "dc:creator", "photoshop:City", "tiff:Orientation")
    assert [said("a.jpg.xmp", name) for name in names] == [["4"], ["Anna"], ["Oslo"], []]


def test_a_separator_in_a_name_makes_no_hierarchy():
    make({"a.jpg": jpeg(xmp=packet(keywords=["AC/DC"]))})
    for _ in range(2):
        write(Description(keywords=[("Signs", "24/7")]), overwrite=True)
        assert said("a.jpg.xmp", HIERARCHY) == ["AC/DC", "Signs|24/7"]
        assert said("a.jpg.xmp", TAGS_LIST) == ["AC∕DC", "Signs/24∕7"]
        assert said("a.jpg.xmp", SUBJECT) == ["AC/DC", "24/7"]


@pytest.mark.parametrize(
    ("files", "mode", "cause"),
    [
        ({"a.jpg.xmp": packet()}, 0o444, "read-only"),
        ({"a.jpg.xmp": packet(more="<vlm:Version>3</vlm:Version>")}, 0o644, "format version 3"),
        ({"a.jpg": jpeg(xmp=packet("Biscuit")[:-30])}, 0o644, "would hide"),
    ],
)
def test_what_may_not_be_written_is_left_alone_and_reported(files, mode, cause):
    make(files := {"a.jpg": jpeg()} | files)
    for name in files:
        Path(name).chmod(mode)
    assert [cause in str(problem) for problem in write().problems] == [True]
    assert {path.name: path.read_bytes() for path in Path().glob("a.*")} == files


def test_a_lost_caption_is_written_again_but_a_weeded_keyword_is_not():
    make({"a.jpg": jpeg()})
    write()
    edit(lambda xmp: xmp.remove_texts(SUBJECT, "rug".__eq__))
    assert has()
    edit(lambda xmp: xmp.remove(DESCRIPTION))
    assert not has()
    write()
    assert has() and (said("a.jpg.xmp"), said("a.jpg.xmp", SUBJECT)) == (["A cat."], ["cat"])


def test_our_copy_follows_a_caption_that_the_owner_corrected():
    make({"a.jpg": jpeg()})
    write()
    edit(lambda xmp: xmp.set_text(DESCRIPTION, "Biscuit"))
    assert has() and not write(None).problems
    assert said("a.jpg.xmp", EXIF_DESCRIPTION) == ["Biscuit"]


def test_a_replaced_picture_is_described_again_and_a_touched_one_is_not():
    make({"a.jpg": jpeg(), "a.jpg.xmp": packet(keywords=["Anna"])})
    write()
    os.utime("a.jpg", (1, 1))
    assert has()
    make({"a.jpg": jpeg(quality=20)})
    assert not has()
    write(Description({DESCRIPTION: "A dog."}, [("dog",)]))
    assert has() and said("a.jpg.xmp") == said("a.jpg.xmp", EXIF_DESCRIPTION) == ["A dog."]
    assert said("a.jpg.xmp", TAGS_LIST) == ["Anna", "dog"]


def test_a_sidecar_of_version_1_is_mended_without_the_model():
    make({"a.jpg": jpeg(iptc((2, 25, b"D\xe4nemark"), (2, 25, b"AC/DC")), exif=exif(description="Biscuit"))})
    copied = ["D\ufffdnemark", "AC/DC"]
    ledger = bag("vlm:Written", [digest(DESCRIPTION, "A cat.")]) + bag("vlm:Runs", ["run"])
    make({"a.jpg.xmp": packet("A cat.", copied, bag(HIERARCHY, copied) + bag(TAGS_LIST, copied) + ledger)})
    assert has() and not write(None).problems
    assert (said("a.jpg.xmp"), said("a.jpg.xmp", TAGS_LIST)) == (["Biscuit"], ["AC∕DC", "Dänemark"])
    assert has()
