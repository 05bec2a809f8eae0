"""From DocTags to Markdown and HTML."""

import lxml.html
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from tests.tasks.read.pages import tagged
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.blocks import UNREADABLE, Block, Cell
from vlm_pipeline.tasks.read.doctags import parse_doctags
from vlm_pipeline.tasks.read.records import block_record
from vlm_pipeline.tasks.read.transcript import Transcript
from vlm_pipeline.text_layer.layer import Levelling, TextLayer, Word

BOX = Box(0, 0, 500, 500)
MERGED = "<ched>Region<ched>Crates<lcel><nl><ucel><ched>2023<ched>2024<nl><fcel>North<fcel>5<ecel><nl>"
DOCTAGS = "".join(
    [
        "<doctag>" + tagged("page_header", "Report", 5, 15),
        tagged("title", "Harvest", 20, 40),
        tagged("section_header_level_2", "Apples", 50, 60, 10, 90),
        "<unordered_list>" + tagged("list_item", "Red", 70, 80),
        "<ordered_list>" + tagged("list_item", "Early", 80, 90) + "</ordered_list></unordered_list>",
        tagged("otsl", MERGED + tagged("caption", "Table 1", 200, 210), 100, 200),
        tagged("formula", "a < b", 220, 230),
        tagged("code", "<_Python_>if a:\n    print('```')", 240, 270),
        tagged("page_footer", "7", 480, 490) + "</doctag>",
    ]
)


def document(*pages, name="a<b>.pdf"):
    rows = (
        {
            "page": number,
            "problems": [],
            "blocks": [block_record(each, TextLayer(Levelling(BOX)), number) for each in blocks],
        }
        for number, blocks in enumerate(pages, 1)
    )
    return Transcript.of(name, rows)


def transcript(doctags):
    return document([each.block for each in parse_doctags(doctags, BOX)])


def words(text):
    """A word that ends in ? is doubtful, and one that ends in ^ is struck out."""
    return [
        Word(
            each.removesuffix("?").removesuffix("^"),
            BOX,
            0.5 if each.endswith("?") else 1,
            is_struck=each.endswith("^"),
        )
        for each in text.split()
    ]


def test_every_kind_of_block_in_markdown():
    assert transcript(DOCTAGS).markdown.split("\n\n") == [
        "Report",
        "# Harvest",
        "### Apples",
        "- Red\n  1. Early",
        '<table>\n<tr><th rowspan="2">Region</th><th colspan="2">Crates</th></tr>\n'
        "<tr><th>2023</th><th>2024</th></tr>\n<tr><td>North</td><td>5</td><td></td></tr>\n</table>",
        "Table 1",
        "$$a <  b$$",
        "````python\nif a:\n    print('```')\n````\n",
    ]


MARKUP = st.lists(
    st.sampled_from([*"\\`*_[]()<>&#+-=|~!:.; a1", "<b>", "&amp;", "<!--", "[a](b)", "<title>"]), min_size=1
).map("".join)

KINDS = st.sampled_from(["text", "title", "list_item", "table"])


@given(st.lists(st.tuples(MARKUP, st.sampled_from(["", "", "?", "^"])), min_size=1, max_size=3), KINDS)
@example([("<img src=x onerror=alert(1)>", "")], "table")
@example([("1. No list", "")], "text")
@example([("a", "?"), ("(b)", "")], "text")
@settings(max_examples=400, deadline=None, derandomize=True)
def test_page_text_stays_text(parts, kind):
    marked = [(word, mark) for text, mark in parts for word in text.split() or "a"]
    own = words(" ".join(word + mark for word, mark in marked))
    read = document([Block(kind, BOX, cells=[Cell(own, 0, 0)]) if kind == "table" else Block(kind, BOX, own)])
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(read.markdown)
    shown = lxml.html.fromstring(f"<div>{rendered}</div>")
    assert shown.text_content().split() == [word + "[?]" * (mark == "?") for word, mark in marked]
    assert " ".join(shown.xpath("//s/text()")).split() == [word for word, mark in marked if mark == "^"]
    assert lxml.html.fromstring(read.html).find(".//section").text_content().split() == [word for word, _ in marked]


def test_doubtful_and_struck_words_are_marked_in_place():
    cells = [Cell(words("Fee"), 0, 0, is_header=True), Cell(words("now 55O?"), 0, 1, is_header=True)]
    read = document(
        [
            Block("text", BOX, words(f"The fee? is 400^ 550 {UNREADABLE}? {UNREADABLE}?")),
            Block("table", BOX, cells=cells),
        ]
    )
    assert read.markdown == "The fee[?] is ~~400~~ 550 […]\n\n| Fee | now 55O[?] |\n| --- | --- |\n"
    assert 'The <mark title="Doubtful">fee</mark> is <del>400</del> 550' in read.html
    text, table = read.blocks
    assert (text["text"], [word["text"] for word in text["struck"]]) == (f"The fee is 550 {UNREADABLE}", ["400"])
    assert table["doubtful"] == [{"text": "55O", "start": 8, "box": [0, 0, 500, 500], "confidence": 0.5}]
    assert (table["text"][8:], table["confidence"]) == ("55O", pytest.approx(7.5 / 9, abs=0.001))


def test_a_running_head_is_shown_once_and_a_page_number_never():
    def page(number, foot):
        margins = [f"{number + 40} | Annual report", f"Page {number} of 3", str(number), foot]
        return [Block("page_header", BOX, words(each)) for each in margins]

    read = document(page(1, "Invoice 20417"), page(2, "Invoice 20417"), page(3, "Invoice 20419"))
    assert read.markdown == "41 | Annual report\n\nPage 1 of 3\n\nInvoice 20417\n\nInvoice 20419\n"
    assert read.html.count("Annual report") == 1 and len(read.blocks) == 12


def test_a_page_that_was_stored_without_confidences_is_shown_as_unchecked():
    cell = {"text": "5", "row": 0, "column": 0, "rows": 1, "columns": 1, "is_header": True}
    block = {"kind": "table", "text": "5", "page": 1, "box": [0, 0, 9, 9], "cells": [cell]}
    read = Transcript.of("a.png", [{"method": "model", "problems": [], "blocks": [block]}])
    assert read.markdown.startswith("> **Page 1 is unchecked.**") and read.markdown.endswith("| 5 |\n| --- |\n")


def test_words_that_look_like_tags_are_kept():
    assert (
        transcript(tagged("text", "Put <title> before </text> and <code>.")).blocks[0]["text"]
        == "Put <title> before </text> and <code>."
    )


@pytest.mark.full
def test_docling_reads_the_same_blocks_and_cells():
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

    flat = DOCTAGS.replace("<ordered_list>", "").replace("</ordered_list>", "")
    theirs = DoclingDocument.load_from_doctags(
        DocTagsDocument.from_doctags_and_image_pairs([flat], [Image.new("L", (500, 500))])
    )
    ours = transcript(flat).blocks
    assert {each["text"]: each["box"] for each in ours if each["kind"] != "table"} == {
        each.text: pytest.approx(list(each.prov[0].bbox.as_tuple())) for each in theirs.texts
    }
    assert [
        (c["text"], c["row"], c["column"], c["rows"], c["columns"]) for each in ours for c in each.get("cells", ())
    ] == [
        (c.text, c.start_row_offset_idx, c.start_col_offset_idx, c.row_span, c.col_span)
        for c in theirs.tables[0].data.table_cells
    ]
