"""How the words of a page become blocks. No model is asked."""

from itertools import product
from random import Random

import numpy as np
import pytest

from tests.tasks.read.pages import JOINED, MORE, PROSE, ROWS, TABLE, field, pdf, scan, scripted_reader, table, text
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.layout.page import lay_out
from vlm_pipeline.text_layer.layer import Levelling, Line, TextLayer, Word

REPORT = text("Annual report", 40, size=8) + text("Harvest", 150, size=20, font="F2") + text(PROSE, 200)
REPORT += text("Later fruit", 260, font="F2") + text(["1. Pears keep well.", "2. Plums do not."], 280) + text("12", 760)
AS_MARKDOWN = f"Annual report\n\n# Harvest\n\n{JOINED}\n\n### Later fruit\n\n1. Pears keep well.\n2. Plums do not.\n"


def read(source):
    model = scripted_reader()
    transcript = model.read(pdf(source) if isinstance(source, str) else source)
    assert not model.requests and not transcript.problems
    return transcript


def texts(source):
    return [block["text"] for block in read(source).blocks]


def row(top, *cells, lefts=(72, 220, 320, 420)):
    return "".join(text(cell, top, left) for cell, left in zip(cells, lefts, strict=False) if cell)


def rule(left, top, right, bottom):
    return f"{left} {792 - top} m {right} {792 - bottom} l S "


def test_headings_lists_and_margins():
    found = read(REPORT)
    assert found.markdown == AS_MARKDOWN
    assert [found.blocks[at]["kind"] for at in (0, -1)] == ["page_header", "page_footer"]
    assert (found.pages[0]["method"], found.pages[0]["unit"]) == ("text-layer", "pt")
    assert found.blocks[1]["box"] == pytest.approx([73, 135.5, 145, 150], abs=2)


@pytest.mark.parametrize(("turn", "box"), [(90, [642, 73, 656.5, 145]), (180, [467, 642, 539, 656.5])])
def test_a_turned_pdf_has_the_same_text_and_its_own_boxes(turn, box):
    turned = read(pdf(REPORT, page=f"/Rotate {turn}"))
    assert turned.markdown == AS_MARKDOWN and turned.blocks[1]["box"] == pytest.approx(box, abs=2)


def test_a_scan_gives_the_same_blocks(text_reader):
    dots = "".join(f"74 {792 - top + 1.5} 3.5 3.5 re f " for top in (400, 414))
    content = text("Harvest", 170, size=20) + text(PROSE, 200) + table(300) + dots
    found = read(scan(content + text("Pears keep well.", 400, 92) + text("Plums do not.", 414, 92))[350:1150, 100:1300])
    assert found.markdown == f"# Harvest\n\n{JOINED}\n\n{TABLE}\n- Pears keep well.\n- Plums do not.\n"
    assert found.pages[0]["method"] == "reader" and all(0.9 < each["confidence"] <= 1 for each in found.blocks)


def test_a_raised_digit_stays_raised():
    content = "BT /F1 11 Tf 72 600 Td (About 10) Tj /F1 7 Tf 4 Ts (-6) Tj /F1 11 Tf 0 Ts ( seeds were sown.) Tj ET"
    assert texts(content) == ["About 10⁻⁶ seeds were sown."]


def test_columns_are_read_one_after_the_other_whatever_the_files_order():
    left, right = ([f"line {at} of the {side} column runs" for at in range(5)] for side in ("left", "right"))
    rows = "".join(row(200 + 14 * at, *pair, lefts=(72, 230)) for at, pair in enumerate(zip(left, right, strict=True)))
    assert texts(text(MORE, 320) + rows + text(PROSE, 130)) == [JOINED, " ".join(left), " ".join(right), " ".join(MORE)]


def test_addresses_side_by_side_do_not_cut_the_table_below_them():
    buyer, seller = (
        ["Pino Bird", "Sesame Street", "Amsterdam"],
        ["Fruit Limited", "Weena North", "Rotterdam", "Holland"],
    )
    found = texts(text(buyer, 126, size=13) + text(seller, 120, 320, size=9) + table(250))
    assert found == [*buyer, *seller, "\n".join(map("\t".join, ROWS))]


@pytest.mark.parametrize(
    ("end", "start", "whole"),
    [
        ("coopera-", "tive", "cooperative"),
        ("re-", "signed", "re-signed"),
        ("north-", "quay.example.org", "north-quay.example.org"),
        ("AX-", "2041", "AX-2041"),
        ("Anglo-", "Saxon", "Anglo-Saxon"),
        ("short-", "and", "short- and"),
        ("lease-", "shed", "lease-shed"),
        ("long-", "standing", "longstanding"),
        ("frost-", "free", "frost-free"),
        ("cy-", "cles/byte", "cycles/byte"),
    ],
)
def test_only_a_hyphen_that_breaks_a_word_is_dropped(end, start, whole):
    first = "The society re-signed the lease for the shed in May, and then the"
    assert texts(text([f"{first} {end}", f"{start} one too."], 200)) == [f"{first} {whole} one too."]


def test_line_numbers_stay_out_of_the_sentences():
    found = read(text(["11", "12", "13", "14"], 200, 40) + text([*PROSE[:2], PROSE[1], PROSE[2]], 200))
    assert "12" not in found.markdown and found.markdown.count("cooperative") == 1
    assert (found.blocks[-1]["kind"], found.blocks[-1]["text"]) == ("line_numbers", "11 12 13 14")


def test_a_tables_row_numbers_are_kept():
    assert texts(text(["1", "2", "3", "4"], 200, 30) + table(200))[0].startswith("1\tFruit\tCrates\tPrice\n2\tApples")


def test_numbers_that_count_but_belong_to_their_lines_are_kept():
    lines = [f"{at} barrels of cider and {at + 4} crates of apples with {at + 8} sacks" for at in range(1, 6)]
    assert read(text(lines, 200)).markdown.split() == " ".join(lines).split()


def test_what_a_margin_says_once_is_kept():
    head, foot = "Invoice no. HB-20417, dated 14 March", "Pay by 30 April to account 5521 0098 7733"
    assert (
        read(text(head, 40, size=8) + text(PROSE, 200) + text(foot, 760, size=8)).markdown
        == f"{head}\n\n{JOINED}\n\n{foot}\n"
    )


def test_a_total_at_the_foot_of_every_page_is_no_running_foot():
    page = text(PROSE, 200) + row(740, "Total due", "250")
    assert read(pdf(page, page)).markdown.count("Total due 250") == 2


def test_a_watermark_is_said_once_and_apart():
    marks = "".join(f"q 0.8 g BT /F1 30 Tf 0.8 0.6 -0.6 0.8 {x} 540 Tm (COPY 7731) Tj ET Q " for x in (100, 300))
    assert read(marks + text(PROSE, 200)).markdown == f"{JOINED}\n\nCOPY 7731\n"


def test_labels_keep_their_values_and_tick_boxes_their_labels():
    content = row(200, "Boat:", "", "", "Berth: C12") + row(230, "Crew:") + row(260, "Paid:", "250")
    content += "".join(text(each, 290 + 20 * at, 100) for at, each in enumerate(["Storage", "Power", "Water"]))
    ticks = [
        field(290 + 20 * at, f"/FT /Btn /V /{on} /AS /{on}", 72, 14) for at, on in enumerate(["Yes", "Off", "Off"])
    ]
    file = pdf(content, fields=[field(200, "/FT /Tx /V (Grey Heron)"), field(230, "/FT /Tx /V (3)"), *ticks])
    assert texts(file) == ["Boat: Grey Heron", "Berth: C12", "Crew: 3", "Paid: 250", "☒ Storage", "☐ Power", "☐ Water"]


def test_struck_out_words_are_shown_as_such():
    found = read(text("The fee is", 200) + text("400 550 crowns.", 200, 124.5) + rule(124, 197, 143, 197))
    assert (found.markdown, found.blocks[0]["text"]) == ("The fee is ~~400~~ 550 crowns.\n", "The fee is 550 crowns.")


def test_code_keeps_its_lines_and_indents():
    code = ["if crates:", "    press[0] += 1"]
    assert read(text(PROSE, 200) + text(code, 260, font="F4")).markdown == "\n".join(
        [JOINED, "", "```", *code, "```\n"]
    )


def test_code_that_lines_up_in_columns_stays_code():
    code = ["name     1  10 10", "colour  10   0 10", "size     0   5  7"]
    assert texts(text(PROSE, 200) + text(code, 260, font="F4")) == [JOINED, "\n".join(code)]


def test_a_numbered_list_keeps_what_stands_beside_one_item():
    items = [f"{at}. Apples from the north field, by the crate" for at in range(1, 7)]
    found = texts(text(items, 200) + text("only in May", 200 + 2 * 13.75, 300))
    assert "only in May" in found[2] and len(found) == 6


def test_footnotes_in_two_columns_are_no_table():
    left = [*PROSE[:2], *MORE, *PROSE[:2]]
    prose = text([line[:44] for line in left], 500, 72) + text([line[:44] for line in left], 500, 322)
    first = ["See the report of the growers for", "the years before the war, which", "is lost."]
    notes = text("7", 610, 72) + text(first, 610, 94) + text("8", 610, 322) + text("9", 637.5, 322)
    notes += text(["The press at the river was sold", "to the growers in the same year.", "Ibid."], 610, 344)
    found = read(prose + notes)
    assert " ".join(first) in found.markdown and "|" not in found.markdown


def test_a_table_without_rules_between_paragraphs():
    assert read(text(PROSE, 200) + table(260) + text(MORE, 330)).markdown == f"{JOINED}\n\n{TABLE}\n{' '.join(MORE)}\n"


def test_wrapped_and_empty_cells_keep_their_places():
    rows = [("Fruit", "Crates", "Note"), ("Apples from the", "1482", "Sold to the"), ("north field", "", "press")]
    rows += [("Pears", "", "Kept"), ("Plums", "96", "")]
    assert texts("".join(row(200 + 14 * at, *cells) for at, cells in enumerate(rows))) == [
        "Fruit\tCrates\tNote\nApples from the north field\t1482\tSold to the press\nPears\t\tKept\nPlums\t96\t"
    ]


def test_headers_that_nearly_touch_go_to_their_own_columns():
    lefts = (72, 250, 320, 385)
    body = "".join(row(214 + 14 * at, "Apples", "1", "21%", "399.00", lefts=lefts) for at in range(3))
    header = row(200, "Article", "Count", "VAT Price with tax", lefts=lefts)
    assert texts(header + body)[0].startswith("Article\tCount\tVAT\tPrice with tax\nApples\t1\t21%\t399.00\n")


def test_rules_tell_merged_cells_and_long_ones():
    content = row(200, "Region", "Crates") + row(220, "", "2023", "2024") + row(240, "North and", "5", "7")
    content += row(254, "East") + row(274, "South", "6", "8")
    content += "".join(rule(66, top, 400, top) for top in (186, 226, 260, 280)) + rule(210, 206, 400, 206)
    content += "".join(rule(left, 186, left, 280) for left in (66, 210, 400)) + rule(310, 206, 310, 280)
    (found,) = read(content).blocks
    assert [(cell["text"], cell["rows"], cell["columns"]) for cell in found["cells"][:5]] == [
        ("Region", 2, 1),
        ("Crates", 1, 2),
        ("2023", 1, 1),
        ("2024", 1, 1),
        ("North and East", 1, 1),
    ]


@pytest.mark.parametrize(
    ("lefts", "rules"),
    [
        ((72, 180, 0, 320), rule(178, 204, 266, 204) + rule(318, 204, 410, 204)),
        ((72, 205, 0, 348), rule(70, 220, 410, 220)),
    ],
    ids=["short rules", "centred"],
)
def test_a_header_spans_the_columns_that_it_stands_for(lefts, rules):
    content = row(200, "", "Apples", "", "Pears", lefts=lefts) + rules
    rows = ["Region 2023 2024 2023 2024", "North 12.5 13.1 7.2 8.8", "South 9.4 10.2 6.1 6.9"]
    for at, cells in enumerate(rows):
        content += row(216 + 16 * at, *cells.split(), lefts=(72, 180, 240, 320, 380))
    (found,) = read(content).blocks
    assert [(cell["text"], cell["columns"]) for cell in found["cells"][:3]] == [("", 1), ("Apples", 2), ("Pears", 2)]


def test_an_address_above_an_airy_table_does_not_part_the_amounts_from_their_items():
    rows = "".join(row(200 + 30 * at, *cells, lefts=(72, 320, 420)) for at, cells in enumerate(ROWS))
    address = text(["Pino Bird", "Sesame Street", "Amsterdam"], 100, 320) + text(["Invoice copy", "Second sheet"], 150)
    assert texts(address + rows)[-1] == "\n".join(map("\t".join, ROWS))


def test_row_labels_outside_a_grid_stay_in_their_rows():
    grid = "".join(rule(185, 190.5 + 13.75 * at, 400, 190.5 + 13.75 * at) for at in range(5))
    grid += "".join(rule(left, 190, left, 246) for left in (185, 300, 400)) + rule(66, 190.5, 400, 190.5)
    assert read(table(200) + grid).markdown == TABLE


def test_a_table_of_contents_loses_its_dots():
    entries = "".join(
        text(f"{name} {'.' * 60} {at}", 200 + 14 * at) for at, name in enumerate(["Pear", "Plum", "Figs"])
    )
    assert texts(entries) == ["Pear\t0\nPlum\t1\nFigs\t2"]


def test_a_leaders_first_dot_is_no_full_stop():
    assert texts("".join(text(f"Pear. {'. ' * 40}{at}", 200 + 14 * at) for at in range(3)))[0].startswith("Pear\t0")


def test_a_picture_stands_in_its_place():
    curves = "".join(f"{100 + 6 * at} 400 m {200 + 6 * at} 500 l S " for at in range(20))
    found = read(text(PROSE, 200) + curves + text("Figure 1: The press", 420) + text(MORE, 480))
    assert [block["kind"] for block in found.blocks] == ["text", "picture", "caption", "text"]


@pytest.mark.parametrize("seed", range(40))
def test_no_word_is_lost_or_doubled_however_a_page_is_set(seed):
    random, page = Random(seed), Box(0, 0, 600, 400)
    rgb, lines = np.full((400, 600, 3), 255, np.uint8), []
    lefts, tops = random.sample(range(0, 560, 8), random.randint(1, 7)), random.sample(range(10, 400, 7), 20)
    for number, (left, top) in enumerate(product(lefts, tops)):
        size = random.choice([6, 10, 10, 10, 20])
        spellings = (random.choice(["w{}", "W{}:", "{}", "{}.", "ש{}"]).format(f"9{number}0{at}00") for at in range(6))
        words = [
            Word(spelt, Box(left + 24 * at, top - 0.7 * size, left + 24 * at + 20, top), size=size, baseline=top)
            for at, spelt in enumerate(spellings)
        ]
        lines += [Line(tuple(words[: random.choice([1, 1, 2, 6])]))] * (random.random() < 0.6)
    for _ in range(seed % 3 * 5):
        rgb[random.randrange(400), random.randrange(100) :] = rgb[random.randrange(100) :, random.choice(lefts) - 3] = 0
    layer = TextLayer(Levelling(page), tuple(lines))
    found = [word.text for block in lay_out(layer, rgb) for word in block.all_words]
    assert sorted(found) == sorted(word.text for word in layer.words)
