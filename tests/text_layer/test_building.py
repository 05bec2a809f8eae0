"""The text layer of PDFs as people make them, and of their scans."""

import pickle

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.tasks.read.pages import MORE, PROSE, field, pdf, scan, text
from vlm_pipeline.images.reading import read_page
from vlm_pipeline.text_layer.building import text_layer_of
from vlm_pipeline.text_layer.pdf_lines import _in_case_of


def layer_of(source, reader=None, **options):
    return text_layer_of(read_page(source, with_text=True), reader, **options)


def test_a_sound_pdf_gives_its_own_words_and_boxes(loaded_text_reader, monkeypatch):
    monkeypatch.setattr(loaded_text_reader, "read", None)
    layer = layer_of(pdf(text(PROSE, 200) + text("Total", 300) + text("12.50", 300, 400)), loaded_text_reader)
    assert layer.text == "\n".join([*PROSE, "Total 12.50"])
    assert {(word.origin, word.confidence) for word in layer.words} == {("pdf", 1)}
    _, amount = layer.rows()[-1]
    assert layer.unit == "pt" and layer.to_page(amount.box) == pytest.approx([401, 292, 427, 300], abs=1)


def test_a_pdfs_text_can_be_sent_between_processes():
    found = read_page(pdf(text(PROSE, 200)), with_text=True).text
    assert pickle.loads(pickle.dumps(found)).glyphs == found.glyphs
    assert not read_page(pdf("72 72 100 100 re f"), with_text=True).text.graphics.size


@pytest.mark.parametrize("degrees", [0, 5, 90])
def test_a_scans_boxes_lead_back_to_its_picture(loaded_text_reader, degrees):
    picture = Image.fromarray(scan(text(MORE, 100))[150:400, 100:1300])
    rgb = np.asarray(picture.rotate(degrees, Image.BICUBIC, expand=True, fillcolor="white"))
    layer = layer_of(rgb, loaded_text_reader)
    assert layer.text == "\n".join(MORE) and {word.origin for word in layer.words} == {"reader"}
    assert layer.lines[0].size == pytest.approx(11 * 2048 / 792, rel=0.15)
    for pixels, place in ((rgb.copy(), layer.frame.to_picture), (layer.frame.upright(rgb).copy(), lambda box: box)):
        for word in layer.words:
            pixels[place(word.box.grown(5)).slices] = 255
        assert pixels.min() > 128


def test_the_rows_of_a_page_in_perspective_stay_rows(loaded_text_reader):
    rows = [(f"Crates of apples from field {at}", f"{at}2.50 crowns") for at in range(1, 9)]
    names, prices = zip(*rows, strict=True)
    flat = scan(text(names, 100) + text(prices, 100, 400))[150:600, 150:1300]
    corners = np.float32([(0, 0), (1150, 0), (1150, 450), (0, 450)])
    matrix = cv2.getPerspectiveTransform(corners, corners + np.float32([(0, 0), (0, 70), (0, -70), (0, 0)]))
    rgb = cv2.warpPerspective(flat, matrix, (1150, 450), borderValue=(255, 255, 255))
    assert layer_of(rgb, loaded_text_reader).text.split("\n") == list(map(" ".join, rows))


def test_a_word_that_is_struck_out_in_a_scan(loaded_text_reader):
    content = text("The fee is", 200) + text("400 550 crowns.", 200, 124.5) + "0.7 w 124 595 m 143 595 l S"
    assert layer_of(scan(content)[450:580, 150:650], loaded_text_reader).text == "The fee is 550 crowns."


@pytest.mark.parametrize(("rule", "expected"), [("92.5 591.5 4.5", "size_t"), ("72 591.5 30", "size t")])
def test_an_underscore_that_is_drawn_joins_its_word_and_an_underline_does_not(rule, expected):
    assert layer_of(pdf(text("size", 200) + text("t", 200, 98) + f"{rule} 0.5 re f")).text == expected


def test_texs_prime_is_no_raised_zero():
    assert layer_of(pdf(text("W", 200) + text("0", 196, 82.5, size=8, font="F5"))).text == "W′"


def test_a_scan_without_the_reader_says_so():
    layer = layer_of(scan(text(PROSE, 200)))
    assert layer.lacks_reader and not layer.lines


@pytest.mark.parametrize(
    "hidden",
    [
        text("Send money", 400, state="3 Tr"),
        text("Send money", 400, state="1 g"),
        text("Sam", 400) + "70 388 30 14 re f",
    ],
)
def test_text_that_cannot_be_seen_is_left_out(hidden):
    assert layer_of(pdf(text(PROSE, 200) + hidden)).text == "\n".join(PROSE)


def test_a_font_that_is_mapped_wrongly_is_read_from_its_pixels(loaded_text_reader):
    file = pdf(text(MORE, 200, font="F3"))
    assert layer_of(file, loaded_text_reader).text == "\n".join(MORE)
    without = layer_of(file)
    assert without.lacks_reader and len(without.unread) == 2 and not without.lines


@pytest.mark.parametrize(
    ("claims", "line"),
    [
        ("bfchar <2d> <0032>", "Stored at -18 degrees, and frozen at -7 degrees."),
        ("bfchar <66> <0037>", "Our staff can offer a different berth."),
        ("bfchar <34> <0039>", "The fee is 400 crowns, or 340 for members."),
    ],
)
def test_one_glyph_that_is_mapped_wrongly_is_found(loaded_text_reader, claims, line):
    layer = layer_of(pdf(text(MORE, 200) + text(line, 300, font="F3"), claims=claims), loaded_text_reader)
    assert layer.text == "\n".join([*MORE, line])
    assert 2 <= sum(word.origin == "reader" for word in layer.words) <= 3


@pytest.mark.parametrize(
    ("claimed", "read", "kept"),
    [("sta77", "Staff", "staff"), ("O77er", "offer", "Offer"), ("Sta77", "STAFF", "STAFF"), ("sta7", "Staff", "Staff")],
)
def test_a_reread_word_keeps_the_files_case_where_that_is_plain(claimed, read, kept):
    assert _in_case_of(claimed, read) == kept


def test_the_readers_word_against_the_files_is_doubtful(loaded_text_reader):
    layer = layer_of(
        pdf(text("The fee is 450 crowns.", 300, font="F3"), claims="bfchar <34> <0039>"), loaded_text_reader
    )
    assert [word.text for word in layer.words if word.is_doubtful] == ["450"]


@pytest.mark.parametrize("turn", ["", "/Rotate 90"])
def test_a_forms_values_stand_beside_their_labels(turn):
    labels = text("Name of boat:", 200) + text("Crew:", 230) + text("Secret:", 260)
    labels += text("Winter storage", 290, 92) + text("Shore power", 320, 92)
    fields = [
        field(200, "/FT /Tx /V (Grey Heron)"),
        field(230, "/FT /Ch /Ff 131072 /Opt [[(c3) (Three)] [(c4) (Four)]] /V (c3)"),
        field(260, "/FT /Tx /F 2 /V (hidden)"),
        field(290, "/FT /Btn /V /Yes /AS /Yes", 72, 14),
        field(320, "/FT /Btn /V /Off /AS /Off", 72, 14),
    ]
    rows = layer_of(pdf(labels, fields=fields, page=turn)).text.split("\n")
    assert rows == ["Name of boat: Grey Heron", "Crew: Three", "Secret:", "☒ Winter storage", "☐ Shore power"]


def test_drawn_tick_boxes_are_told_apart(loaded_text_reader):
    content = text("Winter storage", 100, 92) + text("Shore power", 125, 92)
    content += "72 690 11 11 re S 72 665 11 11 re S 74 696 m 77 692 l 84 704 l S"
    for source in (pdf(content), scan(content)[150:400, 100:700]):
        assert layer_of(source, loaded_text_reader).text == "☒ Winter storage\n☐ Shore power"


@pytest.mark.parametrize(
    ("stroke", "struck"),
    [("124 595 m 143 595 l S", ["400"]), ("124 590 m 143 590 l S", []), ("20 595 m 500 595 l S", [])],
    ids=["struck", "underlined", "on a rule"],
)
def test_struck_out_words_are_not_in_force(stroke, struck):
    layer = layer_of(pdf(text("The fee is", 200) + text("400 550 crowns.", 200, 124.5) + stroke))
    assert [word.text for word in layer.words if word.is_struck] == struck
    assert ("400" in layer.text) != bool(struck)


@pytest.mark.parametrize("is_stored_as_read", [False, True])
def test_right_to_left_text_is_in_reading_order(is_stored_as_read):
    claims = "bfchar <61> <0633> <62> <06440627> <63> <0645> <64> <0641> <65> <064a>"
    shown = [(at, letter) for at, letter in enumerate("ed 120 cba") if letter != " "]
    content = "".join(
        text(letter, 200, 300 + 6.2 * at, font="F3") for at, letter in shown[:: -1 if is_stored_as_read else 1]
    )
    assert layer_of(pdf(content, claims=claims)).text == "سلام 120 في"


@pytest.mark.parametrize("matrix", ["0.8 0.6 -0.6 0.8 150 540", "1 0 0 1 150 575"], ids=["diagonal", "level"])
def test_a_watermark_stays_out_of_the_lines(matrix):
    layer = layer_of(pdf(f"q 0.8 g BT /F1 48 Tf {matrix} Tm (DRAFT) Tj ET Q " + text(PROSE, 200)))
    assert (layer.text, [stamp.text for stamp in layer.stamps]) == ("\n".join(PROSE), ["DRAFT"])


def test_print_that_the_files_text_lacks_comes_from_the_reader(loaded_text_reader):
    page = read_page(pdf(text(PROSE, 200) + text(MORE[0], 300)), with_text=True)
    page.text.graphics[740:800] = page.rgb[740:800]  # That line is now part of a picture.
    layer = text_layer_of(page, loaded_text_reader)
    assert layer.text == "\n".join([*PROSE, MORE[0]])
    assert [row[0].words[0].origin for row in layer.rows()] == ["pdf"] * 3 + ["reader"]
    assert text_layer_of(page, None).lacks_reader
