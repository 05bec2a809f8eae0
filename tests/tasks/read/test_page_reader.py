"""When the model is asked about a page, and what becomes of what it says."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.tasks.read.pages import (
    JOINED,
    MORE,
    PROSE,
    ROWS,
    TABLE,
    pdf,
    scan,
    scripted_reader,
    table,
    tagged,
    text,
)
from vlm_pipeline.errors import InputError
from vlm_pipeline.ocr.page import PageText
from vlm_pipeline.pool import Models

TWO_PARAGRAPHS = text(PROSE, 200) + text(MORE, 500)
FIRST = tagged("text", JOINED, 0, 90)
FORMULA = text(PROSE, 200) + text("y = a / 12", 270, 200)


def texts(read):
    return [block["text"] for block in read.blocks]


@pytest.mark.parametrize("noise", [0, 4])
def test_a_blank_page_gives_nothing(noise):
    paper = np.random.default_rng(0).normal(np.linspace(190, 240, 900), noise, (1200, 900)).clip(0, 255)
    model = scripted_reader()
    read = model.read(paper.astype(np.uint8))
    assert (read.markdown, read.problems, read.pages[0]["method"], model.requests) == ("", [], "blank", [])


@pytest.mark.parametrize(
    ("latex", "mark"),
    [(r"y = \frac { a } { 1 2 }", ""), (r"y = \frac { a } { 1 7 }", "\n[?]"), (r"y = a \frac { a } { 1 2 }", "\n[?]")],
)
def test_the_model_writes_a_formula_and_its_digits_are_checked(latex, mark):
    model = scripted_reader(latex)
    assert model.read(pdf(FORMULA)).markdown == f"{JOINED}\n\n$${latex}$${mark}\n" and len(model.requests) == 1


def test_a_formula_whose_fractions_line_up_is_no_table():
    halves = "".join(text(["d", "dt"], 263, left) for left in (150, 250, 350))
    content = text(PROSE, 200) + halves + text("x + y =", 270, 180) + text("(a - b)", 270, 280)
    assert [each["kind"] for each in scripted_reader("x").read(pdf(content)).blocks] == ["text", "formula"]


def test_a_formula_that_the_model_cannot_read_is_kept_as_text():
    assert texts(scripted_reader().read(pdf(FORMULA))) == [JOINED, "y = a / 12"]


def test_an_unknown_script_is_said_to_be_so_and_left_unread(monkeypatch):
    found = PageText(unread=(((20, 20), (380, 20), (380, 50), (20, 50)),), unknown_script=True)
    monkeypatch.setattr(Models, "text_reader", SimpleNamespace(read=lambda _: found))
    model = scripted_reader("Fluent nonsense.")
    read = model.read(np.full((300, 400, 3), 255, np.uint8))
    assert "script" in read.problems[0] and read.markdown.endswith("\n[…]\n") and not model.requests


def test_without_the_reader_the_model_reads_and_the_page_is_unchecked():
    read = scripted_reader(tagged("text", JOINED)).read(pdf(text(PROSE, 200)), text_layer=False)
    assert (texts(read), read.problems, read.blocks[0]["confidence"]) == ([JOINED], [], None)
    assert read.markdown.startswith("> **Page 1 is unchecked.**") and "is unchecked" in read.html


def test_without_the_reader_the_model_reads_only_what_a_pdf_spells_wrongly():
    model = scripted_reader(" ".join(MORE))
    read = model.read(pdf(text(PROSE, 200) + text(MORE, 500, font="F3")))
    assert [(each["text"], each["confidence"]) for each in read.blocks] == [(JOINED, 1), (" ".join(MORE), None)]


def test_a_turned_scan_is_shown_upright():
    shown = []
    for turns in (0, 1):
        model = scripted_reader(FIRST)
        model.read(np.rot90(scan(TWO_PARAGRAPHS), turns))
        shown.append(model.requests[0][0][0].parts[0].key)
    assert shown[0] == shown[1]


def test_a_tilted_scan_is_levelled_and_its_boxes_are_not():
    rgb = np.asarray(Image.fromarray(scan(text(PROSE, 400))).rotate(-7, Image.BICUBIC, fillcolor="white"))
    (block,) = scripted_reader(tagged("text", JOINED, 0, 280)).read(rgb).blocks
    left, top, right, bottom = map(round, block["box"])
    assert (rgb[top:bottom, left:right] < 128).sum() == (rgb < 128).sum() and bottom - top < 500


def test_a_table_that_the_model_leaves_empty_is_read_again_as_text():
    words = " ".join(cell for row in ROWS for cell in row)
    read = scripted_reader(tagged("otsl", ""), words).read(scan(text(words, 200)))
    assert (texts(read), read.problems) == ([words], [])


def test_much_more_or_less_than_is_printed_is_a_problem():
    for answer in (JOINED * 4, "The orchard."):
        assert "much more or less" in scripted_reader(tagged("text", answer)).read(scan(TWO_PARAGRAPHS)).problems[0]


def looping():
    yield FIRST
    for step in itertools.count():
        assert step < 20, "the loop was not noticed"
        yield tagged("text", "and so on and so forth", 100 + 5 * step, 105 + 5 * step)


@pytest.mark.parametrize(
    "first",
    [
        FIRST,
        FIRST + "<text><loc_0><loc_420><loc_500><loc_500>Pears",
        looping(),
    ],
    ids=["skipped", "cut off", "loop"],
)
def test_what_the_model_left_is_read_again(first):
    read = scripted_reader(first, " ".join(MORE)).read(scan(TWO_PARAGRAPHS))
    assert (texts(read), read.problems) == ([JOINED, " ".join(MORE)], [])


def test_what_cannot_be_read_is_marked_in_its_place():
    read = scripted_reader(FIRST).read(scan(TWO_PARAGRAPHS))
    assert "left unread" in read.problems[0] and read.markdown.endswith(f"{JOINED}\n\n[…]\n")


def test_other_models_are_asked_for_markdown():
    answer = f"```markdown\n# Harvest\n\n{JOINED}\n\n{TABLE}```"
    content = text("Harvest", 150, size=20) + text(PROSE, 200) + table(300)
    model = scripted_reader(answer, doctags=False)
    read = model.read(scan(content), prompt="Copy it.")
    assert read.markdown.endswith(f"# Harvest\n\n{JOINED}\n\n{TABLE}") and not read.problems
    assert model.requests[0][0][0].parts[1] == "Copy it."
    assert scripted_reader("A report about fruit.", doctags=False).read(scan(content)).problems


def test_another_models_words_are_respelt_or_marked():
    answer = JOINED.replace("1,482", "1,432").replace("cold", "very cold").replace(" at the river.", "")
    read = scripted_reader(answer, doctags=False).read(pdf(text(PROSE, 200)), prompt="Copy it.")
    assert "1,482" in read.markdown and "very[?] cold" in read.markdown and "river." in read.problems[0]


def test_a_model_that_does_worse_than_the_text_layer_is_overruled():
    read = scripted_reader("A table of fruit.", doctags=False).read(pdf(table(200)))
    assert read.markdown == TABLE and "differed" in read.pages[0]["notes"][0]


def test_a_prompt_that_cannot_apply_is_refused():
    with pytest.raises(InputError, match="only its own prompts"):
        scripted_reader().read(pdf(text(PROSE, 200)), prompt="Copy it.")
