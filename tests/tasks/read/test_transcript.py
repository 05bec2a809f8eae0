"""From DocTags to Markdown and HTML."""

import lxml.html
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from tests.tasks.read.pages import tagged
from vlm_pipeline.images.reading import Page
from vlm_pipeline.tasks.read.blocks import Box
from vlm_pipeline.tasks.read.doctags import parse_doctags
from vlm_pipeline.tasks.read.page import PageImage
from vlm_pipeline.tasks.read.transcript import Transcript

PAGE = PageImage(Page(np.full((500, 500, 3), 255, np.uint8), 1, 1), use_layer=False)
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


def transcript(doctags):
    blocks = [PAGE.record(each.block, 1) for each in parse_doctags(doctags, Box(0, 0, 500, 500))]
    return Transcript("a<b>.pdf", ({"page": 1, "problems": [], "blocks": blocks},))


def test_every_kind_of_block_in_markdown():
    assert transcript(DOCTAGS).markdown.split("\n\n") == [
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


@given(MARKUP, st.sampled_from(["text", "title", "list_item", "table"]))
@example("<img src=x onerror=alert(1)>", "table")
@example("1. No list", "text")
@settings(max_examples=600, deadline=None, derandomize=True)
def test_page_text_stays_text(text, kind):
    text = " ".join(text.split()) or "a"
    cell = {"text": text, "row": 0, "column": 0, "rows": 1, "columns": 1, "is_header": True}
    block = {"kind": kind, "text": text, "level": 1, "cells": [cell]}
    read = Transcript(text, ({"page": 1, "problems": [], "blocks": [block]},))
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(read.markdown)
    for element in (lxml.html.fromstring(f"<div>{rendered}</div>"), lxml.html.fromstring(read.html).find(".//section")):
        assert element.text_content().strip() == text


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
