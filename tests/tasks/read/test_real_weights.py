"""Granite-Docling on pages whose text is known."""

import io

import numpy as np
import pytest
from PIL import Image

import vlm_pipeline as vp
from tests.tasks.read.pages import JOINED, MORE, PROSE, ROWS, pdf, scan, text
from tests.ui.server.serving import running

pytestmark = pytest.mark.full

CELLS = [
    text(cell, 281 + 22 * at, 72 + 120 * column, font="F1" if at else "F2")
    + f"{66 + 120 * column} {504 - 22 * at} 120 22 re S "
    for at, row in enumerate(ROWS)
    for column, cell in enumerate(row)
]
PAGE = text("Harvest report", 150, size=20, font="F2") + text(PROSE, 200) + "".join(CELLS) + text(MORE, 400)


@pytest.fixture(scope="module")
def reader():
    with vp.load("granite-docling", threads=1) as model:
        yield model


def sideways_jpeg():
    Image.fromarray(np.rot90(scan(PAGE))).convert("L").save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


@pytest.mark.parametrize("source", [lambda: pdf(PAGE), sideways_jpeg], ids=["pdf", "sideways scan"])
def test_a_page_with_a_table(reader, source):
    read = reader.read(source())
    assert not read.problems
    assert "# Harvest" in read.markdown and [each["kind"] for each in read.blocks[1:]] == ["text", "table", "text"]
    assert [each["text"] for each in read.blocks] == [
        "Harvest report",
        JOINED,
        "\n".join(map("\t".join, ROWS)),
        " ".join(MORE),
    ]


def test_a_formula(reader):
    formula = text("y =", 280, 200) + text("a + 3b", 272, 222) + text("12", 288, 232) + "221 515 m 255 515 l S "
    _, latex, _ = reader.read(pdf(text(PROSE, 200) + formula + text(MORE, 330))).blocks
    assert latex["text"].replace(" ", "") == r"y=\frac{a+3b}{12}" and not latex["doubtful"]


def test_doclings_own_client_gets_its_doctags(reader):
    from docling.utils.api_image_request import api_image_request

    with running(reader.pipeline) as server:
        page, url = Image.fromarray(scan(PAGE)).resize((1224, 1584)), f"{server.url}/v1/chat/completions"
        # As docling's preset for vLLM sends them.
        fields = {"model": "ibm-granite/granite-docling-258M", "max_tokens": 4096, "skip_special_tokens": True}
        said = api_image_request(page, "Convert this page to docling.", url, timeout=300, **fields).text
    assert said.startswith("<doctag>") and said.endswith("</doctag>") and "<loc_" in said and JOINED in said
