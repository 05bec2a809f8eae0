import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vlm_pipeline as vp
from tests.images.footage import record
from tests.tasks.search.colours import colour_embedder
from vlm_pipeline.embedder import Embedder

COLOURS = {"red": (250, 9, 9), "green": (9, 250, 9), "blue": (9, 9, 250)}


@pytest.fixture
def index(tmp_path, monkeypatch, own_home):
    monkeypatch.chdir(tmp_path)
    Path("photos/trip").mkdir(parents=True)
    for name, colour in COLOURS.items():
        Image.new("RGB", (8, 8), colour).save(f"photos/{'trip/' * (name == 'blue')}{name}.png")
    Path("model.rkllm").write_bytes(b"weights")  # such a file is told by its bytes alone
    embedder = colour_embedder()
    monkeypatch.setattr(Embedder, "load", lambda *_: embedder)
    with vp.Index("photos.sqlite", model="model.rkllm") as index:
        assert index.update("photos") == {"indexed": 3}
        index.encoder = embedder.vision.encoder
        yield index


def found(index, *text, **keywords):
    return [os.path.relpath(hit["path"], "photos").replace(os.sep, "/") for hit in index.search(*text, **keywords)]


def test_by_words_and_by_picture(index):
    assert found(index, "a blue thing", limit=1) == ["trip/blue.png"]
    best, *others = index.search(like=Image.new("RGB", (8, 8), COLOURS["green"]))
    assert (Path(best["path"]).name, best["score"], len(others)) == ("green.png", pytest.approx(1, abs=1e-3), 2)
    with pytest.raises(vp.InputError, match="nothing to search"):
        index.search(" ")


def test_a_hit_in_a_video_gives_the_moment(index, caplog):
    frames = [np.full((32, 32, 3), bgr, np.uint8) for bgr in ((9, 9, 250), (250, 9, 9), (9, 250, 9))]
    Path("clips").mkdir()
    record("clips/walk.mp4", 9, lambda seconds: frames[int(seconds / 3)])
    shutil.copy("photos/red.png", "clips")
    assert index.update("clips") == {"moved": 1} and "passed over: 1" in caplog.text
    assert index.update("clips", videos=True) == {"unchanged": 1, "indexed": 1}
    Path("clips/walk.mp4").rename("clips/stroll.mp4")
    assert index.update("clips/stroll.mp4") == {"moved": 1}
    index.update("clips")
    moments = [(Path(hit["path"]).name, hit["start"], hit["end"]) for hit in index.search("blue") if "start" in hit]
    assert len(moments) == 3 and moments[0] == ("stroll.mp4", 3, 6)


def test_only_what_is_new_or_changed_is_decoded(index, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "load", lambda _: pytest.fail("decoded"))
        assert index.update("photos") == {"unchanged": 3}
        Path("photos/red.png").rename("photos/trip/moved.png")
        os.utime("photos/green.png", (5, 5))
        assert index.update("photos") == {"unchanged": 2, "moved": 1, "removed": 1}
    assert found(index, "red", limit=1) == ["trip/moved.png"]
    Image.new("RGB", (9, 9), (255, 0, 0)).save("photos/green.png")
    Path("photos/trip/moved.png").unlink()
    assert index.update("photos") == {"indexed": 1, "unchanged": 1, "removed": 1}
    assert found(index, "red") == ["green.png", "trip/blue.png"]


@pytest.mark.parametrize("place", ["photos", "photos/trip"])
def test_an_unplugged_drive_does_not_empty_it(index, place):
    shutil.move(place, "elsewhere")
    Path(place).mkdir()
    assert "removed" not in index.update("photos")
    Path(place).rmdir() if place == "photos" else None
    assert "removed" not in index.update("photos") and index.search("blue")[0]["missing"]
    assert index.update("photos", prune=True)["removed"] == (3 if place == "photos" else 1)


def test_a_bad_file_is_reported_once_and_a_document_has_a_hit_for_each_page(index, caplog):
    Path("photos/bad.jpg").write_text("no")
    Image.new("RGB", (8, 8), "red").save(
        "photos/doc.pdf", save_all=True, append_images=[Image.new("RGB", (8, 8), "blue")]
    )
    assert index.update("photos") == {"indexed": 1, "failed": 1, "unchanged": 3}
    assert "bad.jpg" in caplog.text
    assert index.update("photos") == {"unchanged": 5}
    assert [hit["page"] for hit in index.search("blue") if "page" in hit] == [2, 1]


def test_an_interrupted_run_keeps_its_rows_and_can_be_searched_meanwhile(index, monkeypatch):
    from vlm_pipeline.runs.export.index import _IndexUpdate

    def write_one(update, outcome, write=_IndexUpdate.write):
        write(update, outcome)
        assert len(index.search("red")) == 4
        raise KeyboardInterrupt

    for shade in range(3):
        Image.new("RGB", (8, 8), (shade, 99, 99)).save(f"photos/{shade}.png")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_IndexUpdate, "write", write_one)
        index.update("photos")
    assert index.update("photos") == {"indexed": 2, "unchanged": 4}


def test_captions_and_keywords_that_exist_are_searched(index):
    xmp = (
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description '
        'xmlns:dc="http://purl.org/dc/elements/1.1/" dc:description="{}"/></rdf:RDF>'
    )
    Image.new("RGB", (8, 8), COLOURS["red"]).save("photos/inside.jpg", xmp=xmp.format("Zürich trams").encode())
    Path("photos/green.png.xmp").write_text(xmp.format("Total 26.75"))
    Path("photos/trip/blue.txt").write_text("Maple Market")
    Path("rows.jsonl").write_text(json.dumps({"path": "photos/red.png", "caption": "A", "keywords": ["otter"]}))
    index.update("photos", captions="rows.jsonl")
    queries = {
        "zurich tram": "inside.jpg",
        "26.75": "green.png",
        '"maple" AND (*': "trip/blue.png",
        "otters": "red.png",
    }
    assert {text: found(index, text)[0] for text in queries} == queries
    Path("photos/trip/blue.txt").unlink()
    index.update("photos")
    assert not any("Maple" in hit.get("text", "") for hit in index.search("maple"))


def test_another_model_a_newer_format_and_a_foreign_file_are_refused(index):
    Path("model.rkllm").write_bytes(b"others")
    with pytest.raises(vp.InputError, match="was made with"):
        index.update("photos")
    with sqlite3.connect("photos.sqlite") as sql:
        sql.execute("PRAGMA user_version = 99")
    with pytest.raises(vp.InputError, match=r"version 99.*Upgrade"):
        index.search("red")
    before = Path("photos/red.png").read_bytes()
    with pytest.raises(vp.InputError, match="is no index"):
        vp.Index("photos/red.png").update("photos")
    assert Path("photos/red.png").read_bytes() == before


def test_a_picture_that_is_rewritten_while_it_is_indexed_is_indexed_again(index, monkeypatch):
    def rewrite_then_embed(embedder, image, embed=Embedder.embed_image):
        Image.new("RGB", (8, 8), COLOURS["blue"]).save("photos/new.bmp")
        os.utime("photos/new.bmp", (5, 5))
        return embed(embedder, image)

    Image.new("RGB", (8, 8), COLOURS["red"]).save("photos/new.bmp")
    with monkeypatch.context() as patch:
        patch.setattr(Embedder, "embed_image", rewrite_then_embed)
        assert index.update("photos")["failed"] == 1
    assert index.update("photos")["indexed"] == 1
    assert set(found(index, "blue", limit=2)) == {"new.bmp", "trip/blue.png"}


def test_a_replaced_picture_loses_its_captions_until_there_are_newer_ones(index):
    def words():
        index.update("photos", captions="rows.jsonl")
        return [hit["text"] for hit in index.search("red") if "text" in hit]

    Path("rows.jsonl").write_text(json.dumps({"path": "photos/red.png", "caption": "otter"}))
    os.utime("rows.jsonl", (5, 5))
    assert words() == ["otter"]
    Image.new("RGB", (9, 9), "red").save("photos/red.png")
    os.utime("photos/red.png", (6, 6))
    assert words() == words() == []
    Path("rows.jsonl").write_text(json.dumps({"path": "photos/red.png", "caption": "heron"}))
    assert words() == ["heron"]


def test_a_new_file_costs_no_more_beside_many_files_of_its_size(index, monkeypatch):
    def count_steps(*arguments, connect=sqlite3.connect, **keywords):
        sql = connect(*arguments, **keywords)
        sql.set_progress_handler(lambda: steps.append(1), 100)
        return sql

    Path("more").mkdir()
    Image.new("RGB", (8, 8), "white").save("more/new.bmp")
    with closing(sqlite3.connect("photos.sqlite")) as sql, sql:
        others = [(f"/other/{number}".encode(), Path("more/new.bmp").stat().st_size, number) for number in range(5000)]
        sql.executemany("INSERT INTO files (path, mount, size, time, digest) VALUES (?, '/', ?, 0, ?)", others)
    steps = []
    monkeypatch.setattr(sqlite3, "connect", count_steps)
    assert index.update("more") == {"indexed": 1}
    assert len(steps) < 50  # Looking at each of the others takes hundreds.


def test_an_index_in_a_read_only_folder_is_searched_without_writing_there(index, monkeypatch):
    before = sorted(Path().glob("photos.*"))
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).absolute() != Path.cwd())
    assert found(index, "red", limit=1) == ["red.png"]
    assert sorted(Path().glob("photos.*")) == before
