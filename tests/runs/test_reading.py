"""`vlm read`, on pages that mostly need no model."""

import itertools
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from tests.runs.commands import MODEL
from tests.tasks.read.pages import JOINED, PROSE, pdf, scan, scripted_reader, text
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.tasks.read.page_reader import PageReader
from vlm_pipeline.tasks.read.task import Reading
from vlm_pipeline.ui.cli.app import main


@pytest.fixture
def read(vlm, monkeypatch, capsysbinary):
    """Gives stdout and stderr. `read.pages` lists the pages that were worked on."""

    def read(*arguments, status=0):
        read.pages.clear()
        monkeypatch.setattr(Pipeline, "load", lambda *_: scripted_reader().pipeline)
        monkeypatch.setattr(sys, "argv", ["vlm", "read", *map(str, arguments), "--model", MODEL])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = (each.decode() for each in capsysbinary.readouterr())
        assert ended.value.code == status, err
        return out, err

    read.pages, real = [], PageReader.read
    monkeypatch.setattr(PageReader, "read", lambda self, number: read.pages.append(number) or real(self, number))
    return read


def book(name, *words):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(pdf(*(text(f"This page is about {word}.", 200) for word in words)))


def said(*words):
    return "\n".join(f"This page is about {word}.\n" for word in words)


def test_pages_are_printed_in_order(read):
    book("a.pdf", "one", "two", "three")
    assert read("a.pdf")[0] == said("one", "two", "three")
    blocks = json.loads(read("a.pdf", "--pages", "3,1", "--format", "json")[0])["blocks"]
    assert [(each["page"], each["kind"], len(each["box"])) for each in blocks] == [(3, "text", 4), (1, "text", 4)]


def test_a_page_that_needs_no_model_loads_none(text_reader, monkeypatch, tmp_path, capsysbinary):
    Image.fromarray(scan(text(PROSE, 200))[450:650, 150:1300]).save(tmp_path / "scan.png")
    monkeypatch.setattr(Pipeline, "load", lambda *_: pytest.fail("The model was loaded."))
    monkeypatch.setattr(sys, "argv", ["vlm", "read", str(tmp_path / "scan.png")])
    with pytest.raises(SystemExit) as ended:
        main()
    assert (ended.value.code, capsysbinary.readouterr().out.decode()) == (0, f"{JOINED}\n")


def test_a_running_head_is_printed_once_for_each_document(read):
    for name in ("a.pdf", "b.pdf"):
        Path(name).write_bytes(pdf(*[text("Annual report", 40, size=8) + text(PROSE, 200)] * 2))
    assert read("a.pdf", "b.pdf")[0].count("Annual report") == 2


def test_a_bundle_of_invoices_keeps_the_number_in_each_head(read):
    heads = [f"Invoice No. {number}" for number in (101, 102)]
    Path("a.pdf").write_bytes(pdf(*(text(head, 40, size=8) + text(PROSE, 200) for head in heads)))
    printed = read("a.pdf")[0]
    assert all(head in printed for head in heads)


def test_a_second_run_reads_only_what_is_new_or_changed(read):
    book("in/a.pdf", "one", "two")
    read("in", "--output-dir", "out", "--pages", "1")
    read("in", "--output-dir", "out")
    assert (read.pages, Path("out/a.md").read_text()) == ([2], said("one", "two"))
    read("in", "--output-dir", "out", "--format", "html")
    assert read.pages == [] and "about two." in Path("out/a.html").read_text()
    assert "only the chosen --pages" in read("out/../in/a.pdf", "--output-dir", "out", "--pages", "2")[1]
    book("in/a.pdf", "eleven")
    read("in", "--output-dir", "out")
    assert Path("out/a.md").read_text() == said("eleven")


def interrupt_at(page, monkeypatch):
    """Stops the run as it is about to save a page, with no time to tidy up."""
    save = RunState.save

    def saving(state, place, fields, result, stamp):
        if stamp is not None and next(count) == page:
            raise KeyboardInterrupt
        return save(state, place, fields, result, stamp)

    count = itertools.count(1)
    monkeypatch.setattr(RunState, "save", saving)


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_a_stopped_run_goes_on_where_it_was(read, monkeypatch, flags):
    book("a.pdf", "one", "two", "three")
    if flags:
        read("a.pdf", "-o", "out")
    with monkeypatch.context() as patch:
        interrupt_at(3, patch)
        read("a.pdf", "-o", "out", *flags, status=130)
    read("a.pdf", "-o", "out", *flags)
    assert len(read.pages) == 1 and Path("out/a.md").read_text() == said("one", "two", "three")


def test_no_text_of_the_users_is_replaced_unasked(read):
    book("a.pdf", "one")
    book("b.pdf", "two")
    book("other/a.pdf", "three")
    Path("b.md").write_text("mine")
    assert "b.md exists" in read("a.pdf", "b.pdf", "-o", ".", status=1)[1]
    assert "a.md exists" in read("other/a.pdf", "-o", ".", status=1)[1]
    Path("a.md").write_text("edited")
    assert "was edited" in read("a.pdf", "-o", ".")[1]
    assert [Path(name).read_text() for name in ("a.md", "b.md")] == ["edited", "mine"]
    read("b.pdf", "-o", ".", "--overwrite")
    assert Path("b.md").read_text() == said("two")


def test_files_with_one_name_get_a_file_each(read):
    book("x/a.pdf", "one")
    book("y/a.pdf", "two")
    read("x", "y", "-o", "out")
    assert [Path(f"out/{folder}/a.pdf.md").read_text() for folder in "xy"] == [said("one"), said("two")]


def test_an_unread_page_and_a_bad_file_fail_the_run_but_not_the_rest(read):
    Image.fromarray(scan(text(PROSE, 200))).save("scan.png")
    Path("good.pdf").write_bytes(pdf(text(PROSE, 200)))
    Path("bad.pdf").write_text("nothing")
    assert "scan.png was not read whole" in read("scan.png", "good.pdf", "bad.pdf", "-o", "out", status=1)[1]
    assert "not read whole" in Path("out/scan.md").read_text() and Path("out/good.md").read_text() == f"{JOINED}\n"
    assert not Path("out/bad.md").exists()
    assert "earlier run" in read("scan.png", "-o", "out", status=1)[1]


def test_a_newer_state_is_refused(read):
    book("a.pdf", "one")
    read("a.pdf", "-o", "out")
    with closing(sqlite3.connect("out/.vlm-read/run.sqlite")) as sql:
        sql.execute("PRAGMA user_version = 99")
    assert "Upgrade vlm" in read("a.pdf", "-o", "out", status=2)[1]


def during_a_page(monkeypatch, action):
    real = Reading.perform
    monkeypatch.setattr(Reading, "perform", lambda *arguments: (real(*arguments), action())[0])


def test_a_file_that_is_written_by_hand_during_the_run_is_kept(read, monkeypatch):
    book("a.pdf", "one")
    during_a_page(monkeypatch, lambda: Path("out/a.md").write_text("mine"))
    assert "a.md exists" in read("a.pdf", "-o", "out", status=1)[1]
    assert Path("out/a.md").read_text() == "mine"


def test_the_text_of_a_file_that_was_moved_away_is_not_replaced_by_its_namesakes(read):
    book("jan/scan.pdf", "one")
    book("feb/scan.pdf", "eleven")
    read("jan/scan.pdf", "-o", "text")
    Path("jan").rename("archive")
    assert "scan.md exists" in read("feb/scan.pdf", "-o", "text", status=1)[1]
    read("archive/scan.pdf", "-o", "text")
    assert read.pages == [] and Path("text/scan.md").read_text() == said("one")


@pytest.mark.linux
def test_names_that_nearly_clash_or_are_as_long_as_can_be_get_a_file_each(read):
    names = ("a.pdf", "a.PDF", "a.pdf.pdf", "é" * 125 + "x.pdf")
    for number, name in enumerate(names):
        book(f"in/{name}", f"number {number}")
    read("in", "-o", "out", "--format", "html")
    assert len({path.read_text() for path in Path("out").glob("*.html")}) == len(names)


def test_a_document_that_is_replaced_while_it_is_read_is_not_mixed(read, monkeypatch):
    book("a.pdf", "one", "two")
    read("a.pdf", "-o", "out", "--pages", "1")
    with monkeypatch.context() as patch:
        during_a_page(patch, lambda: book("a.pdf", "eleven", "twelve"))
        assert "changed while" in read("a.pdf", "-o", "out", status=1)[1]
    assert Path("out/a.md").read_text() == said("one")
    read("a.pdf", "-o", "out")
    assert Path("out/a.md").read_text() == said("eleven", "twelve")


@pytest.mark.parametrize("damaged", [b"about two", b"SQLite format"])
def test_a_damaged_store_costs_only_the_reading(read, damaged):
    book("a.pdf", "one", "two")
    read("a.pdf", "-o", "out")
    store = Path("out/.vlm-read/run.sqlite")
    store.write_bytes(store.read_bytes().replace(damaged, b'"' + damaged[1:]))
    read("a.pdf", "-o", "out", "--format", "html")
    assert 2 in read.pages and "about two." in Path("out/a.html").read_text()
