"""Runs that a release left half finished go on from where they were."""

import csv
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import vlm_pipeline as vp
from tests.runs.commands import MODEL, read_rows
from tests.runs.conftest import vlm  # noqa: F401
from tests.runs.test_reading import read, said  # noqa: F401
from tests.tasks.search.colours import colour_embedder
from vlm_pipeline.embedder import Embedder
from vlm_pipeline.metadata.xmp import SUBJECT, Xmp
from vlm_pipeline.runs.state import key_of
from vlm_pipeline.storage.cache import Checksums, digest
from vlm_pipeline.tasks.search import queries

RELEASED = Path(__file__).parent / "released"
RECORDED_IN = "/tmp/recorded"  # Some formats hold absolute paths, which `restore` points at the test's folder.

pytestmark = pytest.mark.posix


@pytest.fixture
def restore(vlm):  # noqa: F811
    def restore(name):
        shutil.copytree(RELEASED / name, ".", dirs_exist_ok=True)
        for path in Path().rglob("*"):
            if path.suffix in (".png", ".pdf"):
                os.utime(path, (1, 1))  # Git keeps no times.
            elif path.suffix == ".json":
                path.write_text(path.read_text().replace(f"{RECORDED_IN}/{name}", str(Path.cwd())))
        return vlm

    return restore


def captions(path):
    return [row["caption"] for row in read_rows(path)]


@pytest.mark.parametrize("name", ["run-v2", "run-v3"])
def test_a_batch_resumes(restore, name):
    assert restore(name)("batch", "--input-file", "in.jsonl", "-o", "answers.jsonl").asked == 1
    assert [row["output"] for row in read_rows("answers.jsonl")] == ["Grüße", "0,0,0 one", "Grüße", "1,0,0 2,0,0 two"]


def test_a_store_keeps_its_edit_and_gives_its_results_another_prefix(restore):
    run = restore("run-v3")
    Path("out.csv").unlink()
    assert run("caption", "in", "-o", "out.csv", "--prompt", "{name}", "--prefix", "new").asked == 1
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["caption"] for row in csv.DictReader(file)] == ["new 0,0,0 00", "my own words", "new 2,0,0 02"]


def test_captions_in_json_lines_resume(restore):
    assert restore("run-v2")("caption", "in", "-o", "out.jsonl", "--prompt", "{name}", "--prefix", "sks").asked == 1
    assert captions("out.jsonl") == [f"sks {number},0,0 0{number}" for number in range(3)]
    assert not list(Path().glob("out.old*"))


def test_captions_in_a_table_resume(restore):
    assert restore("run-v2")("caption", "in", "-o", "out.csv", "--prompt", "{name} é").asked == 1
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["caption"] for row in csv.DictReader(file)] == [f"{each},0,0 0{each} é" for each in range(3)]
    assert not list(Path().glob("out.old*"))


def test_a_picture_that_changed_since_is_captioned_again(restore):
    run = restore("run-v2")
    shutil.copy("in/01.png", "in/00.png")
    assert run("caption", "in", "-o", "out.jsonl", "--prompt", "{name}", "--prefix", "sks").asked == 2
    assert captions("out.jsonl")[0] == "sks 1,0,0 00"


def test_an_overwrite_resumes(restore):
    assert restore("run-v2")("caption", "in", "-o", "again.jsonl", "--prompt", "new", "--overwrite").asked == 1
    assert captions("again.jsonl") == [f"{number},0,0 new" for number in range(3)]


@pytest.mark.parametrize("style", ["short", "tags"])
def test_a_run_in_a_ready_made_style_resumes_whatever_that_style_has_become(restore, style):
    run = restore("run-v2")
    (kept,) = read_rows(f"{style}.jsonl")
    run("caption", "in", "-o", f"{style}.jsonl", *(["--style", style] if style != "short" else []))
    rows = read_rows(f"{style}.jsonl")
    assert rows[0] == kept and len(rows) == 3 and all(row["caption"] for row in rows)


def test_sidecars_resume(restore):
    run = restore("sidecars-v2")
    (state,) = Path("home/runs").iterdir()
    state.rename(state.with_name(digest(os.path.realpath("in"))))
    assert run("caption", "in", "--sidecar", "--prompt", "{name}").asked == 1
    assert [path.read_text() for path in sorted(Path("in").glob("*.txt"))] == [f"{n},0,0 0{n}" for n in range(3)]


def test_a_store_still_tells_its_own_sidecars_from_a_persons(restore):
    run = restore("sidecars-v3")
    (state,) = Path("home/runs").iterdir()
    state = state.rename(state.with_name(digest(os.path.realpath("in"))))
    with closing(sqlite3.connect(state / "run.sqlite")) as sql, sql:
        places = f"{RECORDED_IN}/sidecars-v3", str(Path.cwd())
        sql.execute("UPDATE facts SET name = CAST(replace(CAST(name AS TEXT), ?, ?) AS BLOB)", places)
        for name in ("00.png", "01.png"):
            keys = [key_of((f"{place}/in/{name}", None, None)) for place in places]
            assert sql.execute("UPDATE entries SET key = ?2 WHERE key = ?1", keys).rowcount == 1
    assert run("caption", "in", "--sidecar", "--prompt", "{name}", "--prefix", "new").asked == 1
    texts = [path.read_text() for path in sorted(Path("in").glob("*.txt"))]
    assert texts == ["new 0,0,0 00", "my own words", "new 2,0,0 02"]


@pytest.mark.parametrize("name", ["xmp-v1", "xmp-v2"])
def test_xmp_sidecars_resume_and_their_captions_are_still_known_as_ours(restore, name):
    run = restore(name)
    assert run("caption", "in", "--xmp", "--prompt", "{name}").asked == 1
    assert all(f"{number},0,0 0{number}" in Path(f"in/0{number}.png.xmp").read_text() for number in range(3))
    run("caption", "in", "--xmp", "--prompt", "new", "--overwrite")
    assert "0,0,0 new" in Path("in/00.png.xmp").read_text()
    assert "0,0,0 00" not in Path("in/00.png.xmp").read_text()


def test_xmp_sidecars_in_a_ready_made_style_resume(restore):
    run = restore("xmp-v1")
    before = Path("tags/00.png.xmp").read_bytes()
    assert not run("caption", "tags/00.png", "--xmp", "--style", "tags").asked
    assert Xmp(Path("tags/00.png.xmp").read_bytes()).texts(SUBJECT) == Xmp(before).texts(SUBJECT) != []


@pytest.mark.parametrize("name", ["read-v1", "read-v3"])
def test_reading_resumes_and_stored_pages_give_other_formats(restore, read, name):  # noqa: F811
    restore(name)
    read("in", "-o", "out")
    assert read.pages == [3]
    assert [Path(f"out/{stem}.md").read_text() for stem in "ab"] == [said("one"), said("two", "three", "four")]
    for kind in ("html", "json"):
        read("in", "-o", "out", "--format", kind)
        assert read.pages == [] and "about two." in Path(f"out/b.{kind}").read_text()


def test_checksums_still_match_and_still_find_damage(restore):
    restore("checksums-v1")
    record = Checksums.read(Path())
    assert (record.key, record.damage(Path())) == ("example", None)
    Path("graph.bin").write_bytes(bytes(256))
    assert "graph.bin is damaged" in record.damage(Path())


@pytest.mark.parametrize(("name", "printed"), [("index-v1", {}), ("index-v2", {"quinces": "letter.pdf"})])
def test_an_index_is_searched_and_brought_up_to_date(restore, monkeypatch, name, printed):
    restore(name)
    with closing(sqlite3.connect("photos.sqlite")) as sql, sql:
        places = f"{RECORDED_IN}/{name}", str(Path.cwd())
        sql.execute("UPDATE files SET path = CAST(replace(CAST(path AS TEXT), ?, ?) AS BLOB)", places)
        sql.execute("UPDATE settings SET value = replace(value, ?, ?)", places)
    embedder = colour_embedder()
    monkeypatch.setattr(queries, "WORDS_WEIGHT", 1)  # These vectors are far more alike than SigLIP2's.
    monkeypatch.setattr(Embedder, "load", lambda *_: embedder)
    with vp.Index("photos.sqlite", model=MODEL) as index:

        def best(words):
            return Path(index.search(words)[0]["path"]).name

        assert [best(words) for words in ("blue", "maple", "otter")] == ["blue.png", "blue.png", "green.png"]
        assert {words: best(words) for words in printed} == printed
        assert index.update("photos") == {"indexed": 1, "unchanged": 2 + len(printed)}
        assert [best(words) for words in ("red", "otter")] == ["red.png", "green.png"]
