"""What becomes of a page, whatever the model says of it."""

import itertools

import numpy as np
import pytest
from PIL import Image

from tests.tasks.read.pages import (
    FRAME,
    JOINED,
    MORE,
    PROSE,
    ROWS,
    otsl,
    pdf,
    scan,
    scripted_reader,
    table,
    tagged,
    text,
)
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.reading import Page
from vlm_pipeline.tasks.read.page import PageImage

TWO_PARAGRAPHS = text(PROSE, 200) + text(MORE, 500)
FIRST = tagged("text", JOINED, 0, 90)
TABLE = "| Fruit | Crates | Price |\n| --- | --- | --- |\n" + "".join(f"| {' | '.join(row)} |\n" for row in ROWS[1:])
REPORT = text("Annual report 7", 40, size=8) + text("Harvest", 150, size=20, font="F2") + text(PROSE, 200)
REPORT += text("Later fruit", 260, font="F2") + text(["1. Pears keep well.", "2. Plums do not."], 280) + text("12", 760)


def test_plain_prose_needs_no_model():
    read = (model := scripted_reader()).read(pdf(REPORT))
    assert read.markdown == f"# Harvest\n\n{JOINED}\n\n### Later fruit\n\n1. Pears keep well.\n2. Plums do not.\n"
    assert [read.blocks[at]["kind"] for at in (0, -1)] == ["page_header", "page_footer"]
    assert (read.pages[0]["method"], read.pages[0]["unit"], model.requests) == ("text-layer", "pt", [])
    assert read.blocks[1]["box"] == pytest.approx([73, 135.5, 145, 150], abs=2)


def test_a_raised_digit_stays_raised():
    content = "BT /F1 11 Tf 72 600 Td (About 10) Tj /F1 7 Tf 4 Ts (-6) Tj /F1 11 Tf 0 Ts ( seeds were sown.) Tj ET"
    assert scripted_reader().read(pdf(content)).markdown == "About 10⁻⁶ seeds were sown.\n"


def test_a_paragraph_that_runs_on_into_the_next_is_cut_back():
    answer = tagged("text", f"{JOINED} {MORE[0][:50]}", 0, 90) + tagged("text", MORE[0][:50], 420)
    read = scripted_reader(answer).read(scan(text(PROSE, 200) + text(MORE[0][:50], 500)))
    assert [each["text"] for each in read.blocks] == [JOINED, MORE[0][:50].strip()]


def test_columns_are_read_one_after_the_other():
    left, right = ([f"line {at} of the {side} column runs" for at in range(5)] for side in ("left", "right"))
    read = scripted_reader().read(pdf(text(left, 200) + text(right, 200, 320)))
    assert [block["text"] for block in read.blocks] == [" ".join(left), " ".join(right)]


@pytest.mark.parametrize(("turn", "box"), [(90, [642, 73, 656.5, 145]), (180, [467, 642, 539, 656.5])])
def test_a_turned_pdf_has_the_same_text_and_its_own_boxes(turn, box):
    upright, turned = (scripted_reader().read(pdf(REPORT, page=page)) for page in ("", f"/Rotate {turn}"))
    assert turned.markdown == upright.markdown
    assert turned.blocks[1]["box"] == pytest.approx(box, abs=2)


@pytest.mark.parametrize("degrees", [0, 4, -7])
def test_a_tilted_scan_is_levelled_and_its_boxes_are_not(degrees):
    rgb = np.asarray(Image.fromarray(scan(text(PROSE, 400))).rotate(degrees, Image.BICUBIC, fillcolor="white"))
    page = PageImage(Page(rgb, 1, 1), use_layer=True)
    assert page.ink.content().height < 200
    left, top, right, bottom = map(round, page.place(page.ink.content()))
    assert (rgb[top:bottom, left:right] < 128).sum() == (rgb < 128).sum()


def test_a_run_of_scraps_is_read_as_a_table_and_marked():
    lines = [f"Item {at}" for at in range(12)]
    scraps = "".join(tagged("text", line, 33 + 36 * at, 68 + 36 * at) for at, line in enumerate(lines))
    read = scripted_reader(scraps, "<nl><fcel>".join(lines)).read(scan(text(lines, 200)))
    assert [each["text"] for each in read.blocks] == ["\n".join(lines)] and "short lines" in read.problems[0]


def test_a_turned_scan_is_shown_upright():
    shown = []
    for turns in (0, 1):
        (model := scripted_reader(FIRST)).read(np.rot90(scan(TWO_PARAGRAPHS), turns))
        shown.append(model.requests[0][0][0].parts[0].key)
    assert shown[0] == shown[1]


@pytest.mark.parametrize("noise", [0, 4])
def test_a_blank_page_gives_nothing(noise):
    paper = np.random.default_rng(0).normal(np.linspace(190, 240, 900), noise, (1200, 900)).clip(0, 255)
    read = (model := scripted_reader()).read(paper.astype(np.uint8))
    assert (read.markdown, read.problems, model.requests) == ("", [], [])


@pytest.mark.parametrize("hidden", [text("Send money", 400, state="3 Tr"), text("Send money", 400, state="1 g")])
def test_hidden_text_is_left_out(hidden):
    assert scripted_reader().read(pdf(text(PROSE, 200) + hidden)).markdown == f"{JOINED}\n"


def test_a_layer_whose_letters_are_wrong_is_not_believed():
    read = scripted_reader(tagged("text", JOINED)).read(pdf(text(PROSE, 200, font="F3")))
    assert (read.markdown, read.pages[0]["method"]) == (f"{JOINED}\n", "model")


def test_the_layer_is_the_draft_and_its_characters_win():
    misread = (
        JOINED.replace("1,482", "1,432").replace("cold spring", "spring").replace("river.", "river. In conclusion")
    )
    model = scripted_reader(tagged("section_header_level_1", misread, 0, 90))
    read = model.read(pdf(TWO_PARAGRAPHS + FRAME))
    assert (read.markdown, read.problems) == (f"## {JOINED}\n\n{' '.join(MORE)}\n", [])
    assert [options.draft for _, options in model.requests] == [f"{JOINED}\n\n{' '.join(MORE)}"]


def test_without_the_layer_the_model_has_the_last_word():
    model = scripted_reader(tagged("text", misread := JOINED.replace("1,482", "1,432")))
    assert model.read(pdf(text(PROSE, 200)), text_layer=False).markdown == f"{misread}\n"
    assert not model.requests[0][1].draft


def test_cells_are_respelt_and_a_lost_number_is_marked():
    assert scripted_reader(tagged("otsl", otsl().replace("377", "317"))).read(pdf(table(200))).markdown == TABLE
    assert "lacks 377" in scripted_reader(tagged("otsl", otsl().replace("377", ""))).read(pdf(table(200))).problems[0]


def test_only_the_band_with_a_table_goes_to_the_model():
    rows = "".join(
        text(cell, 300 + 14 * at, 72 + 120 * column) for at, row in enumerate(ROWS) for column, cell in enumerate(row)
    )
    read = (model := scripted_reader(tagged("otsl", otsl()))).read(pdf(text(PROSE, 200) + rows + text(MORE, 500)))
    assert (read.markdown, read.problems) == (f"{JOINED}\n\n{TABLE}\n{' '.join(MORE)}\n", [])
    assert "<fcel>377<fcel>" in model.requests[0][1].draft and "orchard" not in model.requests[0][1].draft


def test_a_table_that_is_cut_off_is_marked():
    assert scripted_reader(tagged("otsl", otsl()).partition("21.00")[0]).read(scan(table(200))).problems


@pytest.mark.parametrize("tag", ["formula", "otsl", "code"])
def test_an_empty_block_hides_no_text(tag):
    assert scripted_reader(tagged(tag, "", 0, 90)).read(pdf(text("Yes", 200) + FRAME)).markdown == "Yes\n"


def test_a_picture_that_is_full_of_print_is_read_or_marked():
    content = "".join(text(MORE[0], 200 + 60 * at) for at in range(6))
    assert len(scripted_reader(tagged("picture", "")).read(scan(content)).problems) == 6


def test_first_and_last_lines_with_numbers_are_no_running_heads():
    read = scripted_reader().read(pdf(text("12 March 2024", 80) + text(PROSE, 200) + text("Total due: 250", 718)))
    assert read.markdown == f"12 March 2024\n\n{JOINED}\n\nTotal due: 250\n"


def test_letters_under_a_black_bar_are_not_copied():
    content = text("Signed:Josephine:today", 200) + "109.5 588 50.5 14 re f"
    assert "osephin" not in scripted_reader().read(pdf(content)).markdown


def test_a_row_that_the_model_skips_is_kept_as_text():
    rows = "".join(
        text(cell, 200 + 14 * at, 72 + 120 * column) for at, row in enumerate(ROWS) for column, cell in enumerate(row)
    )
    read = scripted_reader(tagged("otsl", otsl(ROWS[:3]))).read(pdf(rows))
    assert [each["text"] for each in read.blocks[1:]] == ["Plums 96 21.00"]


def test_an_empty_table_is_begun_for_the_model():
    model = scripted_reader(tagged("otsl", ""), otsl().removeprefix("<ched>"))
    assert model.read(scan(table(200))).markdown == TABLE
    assert model.requests[1][1].answer_start.endswith("<loc_500><ched>")


def test_a_table_that_stays_empty_is_marked():
    read = scripted_reader(tagged("otsl", "")).read(scan(table(200)))
    assert "table is missing" in read.problems[0] and "Page 1 was not read whole" in read.markdown


def looping():
    yield FIRST
    for step in itertools.count():
        assert step < 20, "the loop was not noticed"
        yield tagged("text", "and so on and so forth", 100 + 5 * step, 105 + 5 * step)


@pytest.mark.parametrize(
    "first",
    [FIRST, FIRST + "<text><loc_0><loc_420><loc_500><loc_500>Pears", FIRST + tagged("text", "", 420), looping()],
    ids=["skipped", "cut off", "empty", "loop"],
)
def test_what_the_model_left_is_read_again(first):
    read = scripted_reader(first, " ".join(MORE)).read(scan(TWO_PARAGRAPHS))
    assert (read.markdown, read.problems) == (f"{JOINED}\n\n{' '.join(MORE)}\n", [])


def test_what_cannot_be_read_is_marked():
    read = scripted_reader(FIRST).read(scan(TWO_PARAGRAPHS))
    assert len(read.problems) == 1 and "left unread" in read.problems[0] and JOINED in read.markdown


def test_invented_text_is_marked():
    assert "invented" in scripted_reader(tagged("text", JOINED * 3)).read(scan(text(PROSE, 200))).problems[0]


def test_margins_are_cropped_and_blank_tiles_are_one_colour():
    rgb = scan(text(PROSE, 200) + text("12", 760)).astype(int) - np.random.default_rng(0).integers(
        0, 5, (2048, 1583, 1)
    )
    page = PageImage(Page(rgb.clip(0).astype(np.uint8), 1, 1), use_layer=True)
    sheet, shown = page.sheet(*page.bands())
    assert shown.top > 400 and shown.width < 1300
    assert np.ptp(sheet[512:1024]) == 0 < np.ptp(sheet[:512, :512])


def test_other_models_are_asked_for_markdown():
    answer = f"```markdown\n# Harvest\n\n{JOINED}\n\n{TABLE}```"
    content = text("Harvest", 150, size=20) + text(PROSE, 200) + table(300)
    read = (model := scripted_reader(answer, doctags=False)).read(scan(content), prompt="Copy it.")
    assert (read.markdown, read.problems) == (f"# Harvest\n\n{JOINED}\n\n{TABLE}", [])
    assert model.requests[0][0][0].parts[1] == "Copy it."
    assert scripted_reader("A report about fruit.", doctags=False).read(scan(content)).problems


def test_a_prompt_that_cannot_apply_is_refused():
    with pytest.raises(InputError, match="only its own prompts"):
        scripted_reader().read(pdf(REPORT), prompt="Copy it.")
