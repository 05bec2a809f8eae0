"""Finding what is printed on pictures and pages, with the real text reader and a search model that knows colours."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import vlm_pipeline as vp
from tests.ocr.pictures import drawn
from tests.tasks.extract.printed import typed_pdf
from tests.tasks.search.colours import colour_embedder
from vlm_pipeline.embedder import Embedder
from vlm_pipeline.ocr.reader import TextReader
from vlm_pipeline.tasks.search import index_file, queries, words
from vlm_pipeline.ui.cli.app import build_app

FORMAT_1 = Path(__file__).parents[2] / "compatibility" / "released" / "index-v1" / "photos.sqlite"


@pytest.fixture
def index(tmp_path, monkeypatch, own_home):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(queries, "GOOD_FOR_TEXT", 0.9)  # These vectors are far more alike than SigLIP2's.
    monkeypatch.setattr(queries, "WORDS_WEIGHT", 1)
    Path("files").mkdir()
    Image.new("RGB", (64, 64), "red").save("files/red.png")
    drawn(["Order 993548900", "Total RM26.75"], (260, 120), paper="lime").save("files/receipt.png")
    Path("model.rkllm").write_bytes(b"weights")
    embedder = colour_embedder()
    monkeypatch.setattr(Embedder, "load", lambda *_: embedder)
    with vp.Index("photos.sqlite", model="model.rkllm", threads=1) as index:
        yield index


def best(index, text):
    hit = index.search(text)[0]
    return Path(hit["path"]).name, hit["matched"][:1]


def test_printed_words_are_found_and_quoted_and_a_photo_is_not_read(index, text_reader, monkeypatch):
    def count(reader, rgb, read=TextReader.read):
        sizes.append(rgb.shape[:2])
        return read(reader, rgb)

    sizes = []
    monkeypatch.setattr(TextReader, "read", count)
    assert index.update("files") == {"indexed": 2}
    assert sizes == [(120, 260)]
    assert best(index, "993548900") == best(index, "26.75") == ("receipt.png", ["print"])
    assert index.search("993548900")[0]["excerpt"] == "Order 993548900 Total RM26.75"
    assert best(index, "red") == ("red.png", ["picture"])


def test_print_moves_with_its_file_and_goes_with_it(index, text_reader, monkeypatch):
    index.update("files")
    monkeypatch.setattr(TextReader, "has_print", lambda *_: False)
    Path("files/receipt.png").rename("files/moved.png")
    assert index.update("files") == {"unchanged": 1, "moved": 1, "removed": 1}
    assert best(index, "order") == ("moved.png", ["print"])
    Image.new("RGB", (9, 9), "lime").save("files/moved.png")
    index.update("files")
    assert best(index, "order")[1] == []


def test_a_pdf_is_found_by_page_without_the_reader_and_after_the_photos_of_what_it_mentions(index):
    Path("files/report.pdf").write_bytes(typed_pdf("Minutes", "The red boat left the har-\nbour at noon"))
    index.update("files")
    hit = index.search("harbour")[0]
    assert (Path(hit["path"]).name, hit["page"], hit["matched"][0]) == ("report.pdf", 2, "print")
    assert [hit["matched"] for hit in index.search("red", limit=3)] == [["picture"], ["print"], []]


def test_a_name_is_found_inside_japanese_and_chinese_captions(index):
    Path("files/red.txt").write_text("青葉村の夏祭りで撮影", "utf-8")
    Path("files/receipt.txt").write_text("在村里看青草和落葉，2024年", "utf-8")
    index.update("files")
    assert [hit["matched"] for hit in index.search("青葉村")] == [["caption"], []]
    assert index.search("青葉村")[0]["text"] == "青葉村の夏祭りで撮影"
    assert best(index, "草") == best(index, "2024") == ("receipt.png", ["caption"])


def test_the_command_says_what_matched_or_that_nothing_did(index, text_reader):
    def search(text):
        return CliRunner().invoke(build_app("search"), ["search", text, "--index", "photos.sqlite", "--limit", "1"])

    index.update("files")
    assert search("order").stdout.endswith("receipt.png  [print: Order 993548900 Total RM26.75]\n")
    missed = search("a blue elephant")
    assert missed.stdout.endswith("[no good match]\n")
    assert "No good match" in missed.stderr


def make_format_1():
    """Put the index's rows into the tables of a file that the last release wrote."""
    os.rename("photos.sqlite", "new.sqlite")  # noqa: PTH104
    shutil.copy(FORMAT_1, "photos.sqlite")
    with closing(sqlite3.connect("photos.sqlite")) as sql:
        sql.executescript(
            """ATTACH 'new.sqlite' AS new;
            DELETE FROM files; DELETE FROM vectors; DELETE FROM settings;
            INSERT INTO settings SELECT * FROM new.settings;
            INSERT INTO files SELECT * FROM new.files;
            INSERT INTO vectors SELECT file, page, step, codes FROM new.vectors;
            INSERT INTO words (rowid, given) SELECT id, '青葉村の夏祭り' FROM files
                WHERE CAST(path AS TEXT) LIKE '%red.png';"""
        )


def format_version():
    with closing(sqlite3.connect("photos.sqlite")) as sql:
        return sql.execute("PRAGMA user_version").fetchone()[0]


def test_format_1_gains_the_words_and_no_picture_is_encoded_again(index, request, monkeypatch, caplog):
    Path("files/report.pdf").write_bytes(typed_pdf("Minutes"))
    index.update("files")
    make_format_1()
    monkeypatch.setattr(Embedder, "embed_image", lambda *_: pytest.fail("encoded"))
    assert index.update("files") == {"read": 1, "unchanged": 2}  # Only the PDF can be read without the reader.
    assert (format_version(), best(index, "minutes")) == (2, ("report.pdf", ["print"]))
    assert best(index, "青葉村") == ("red.png", ["caption"])
    request.getfixturevalue("text_reader")
    index.close()
    assert best(index, "993548900")[1] != ["print"]
    assert "not in the index yet: 2." in caplog.text
    assert index.update("files") == {"read": 2, "unchanged": 1}
    assert best(index, "993548900") == ("receipt.png", ["print"])
    assert index.update("files") == {"unchanged": 3}


def test_format_1_is_left_whole_by_a_failed_migration_and_by_a_search_that_may_not_write(index, monkeypatch):
    index.update("files")
    make_format_1()
    with monkeypatch.context() as patch, pytest.raises(vp.VlmError, match="Cannot use the index"):
        patch.setattr(index_file, "as_stored", lambda _: 1 / 0)
        index.search("red")
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).absolute() != Path.cwd())
    assert best(index, "青葉村") == ("red.png", ["caption"])
    assert format_version() == 1


def test_a_moment_has_its_start_and_end(index):
    index.update("files")
    with closing(sqlite3.connect("photos.sqlite")) as sql, sql:
        sql.execute("UPDATE vectors SET start = 0, end = 4")
        sql.execute("INSERT INTO vectors SELECT NULL, file, page, 4, 9.5, print_state, step, codes FROM vectors")
    assert {(hit["start"], hit["end"]) for hit in index.search("red", limit=2)} == {(0, 4), (4, 9.5)}


def test_every_word_of_a_long_query_is_looked_for():
    with closing(sqlite3.connect(":memory:")) as sql:
        sql.execute("CREATE VIRTUAL TABLE print USING fts5(text)")
        sql.execute("INSERT INTO print VALUES ('Order 1999')")
        phrases = words.phrases_of(" ".join(map(str, range(2000))))
        assert list(words.shares(sql, "print", phrases, 1)) == [1]
        assert words.excerpt(sql, "print", phrases, 1) == "Order 1999"
