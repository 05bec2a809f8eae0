"""Makes the text layer of a page: from a PDF's own text where that is sound, and from the reader elsewhere."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from vlm_pipeline.encoders.orientation import quarter_turns
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box, Matrix, Quad, moved_points
from vlm_pipeline.images.reading import Page
from vlm_pipeline.text_layer.ink import Ink
from vlm_pipeline.text_layer.layer import Levelling, Line, TextLayer
from vlm_pipeline.text_layer.pdf_lines import pdf_lines
from vlm_pipeline.text_layer.read_lines import read_lines
from vlm_pipeline.text_layer.signs import with_signs

if TYPE_CHECKING:
    from vlm_pipeline.images.readers.pdf_text import PdfText
    from vlm_pipeline.ocr.page import PageText
    from vlm_pipeline.ocr.reader import TextReader

MIN_SKEW = 0.1  # Degrees below which a page is left as it is.
MIN_DRAWN_MARKS = 24  # Print that a PDF's text lacks is more than a logo from this many letters on.
STAMP_LETTERS = 100  # A PDF with less text may be a scan that was stamped.
MIN_IN_PICTURES = 0.8  # Among a PDF's drawings, a line that the reader is less sure of is seldom print.


def text_layer_of(page: Page, reader: "TextReader | None", use_pdf: bool = True) -> TextLayer:
    """All that is printed on a page, which should have been read `with_text`.

    A PDF's text is used where it is visible and its glyphs show what it says. The reader, if there is one, gives the
    rest. With `use_pdf` false, only the pixels count.
    """
    layer = None
    if use_pdf and page.text and page.text.glyphs:
        layer = _from_pdf(page.text, page.rgb, reader)
    layer = layer or _from_pixels(page.rgb, reader)
    if page.text:
        return replace(layer, unit="pt", scale=page.text.points)
    return replace(layer, scale=page.reduction)


def _from_pixels(rgb: Rgb, reader: "TextReader | None") -> TextLayer:
    picture = Box(0, 0, rgb.shape[1], rgb.shape[0])
    if reader is None:
        turned = Levelling(picture, 90 * quarter_turns(rgb))
        return TextLayer(Levelling(picture, turned.angle + Ink(turned.upright(rgb)).skew()), lacks_reader=True)
    found = reader.read(rgb)
    nearest = 90 * round(found.angle / 90)
    frame = Levelling(picture, nearest if abs(found.angle - nearest) < MIN_SKEW else found.angle)
    lines, stamps = read_lines(found.lines, rgb, frame.matrix)
    unread = (_box_of(quad, frame.matrix) for quad in found.unread)
    lines = with_signs(lines, frame.upright(rgb))
    return TextLayer(frame, tuple(lines), tuple(stamps), tuple(unread), found.unknown_script)


def _from_pdf(text: "PdfText", rgb: Rgb, reader: "TextReader | None") -> TextLayer | None:
    """None if all of its text is hidden."""
    frame = Levelling(Box(0, 0, rgb.shape[1], rgb.shape[0]), 90 * text.quarter_turns)
    lines, stamps, unread = pdf_lines(text, rgb, frame, reader)
    if not (lines or stamps or unread):
        return None
    graphics = frame.upright(text.graphics)
    ink = Ink(graphics)
    drawn = ink.print_outside([line.box for line in lines])
    drawn_marks, letters = sum(map(ink.count_in, drawn)), _letters(lines)
    # A scan with a typed stamp or page number may lie sideways or askew, whichever way that text does.
    if letters < STAMP_LETTERS and (len(ink.marks) if reader else drawn_marks) > 10 * letters:
        scanned = _from_pixels(rgb, reader)
        if reader is None or _letters(scanned.lines) > 3 * letters:
            return scanned
    unknown_script = bool(reader) and sum(box.width for box in unread) > sum(line.box.width for line in lines) / 4
    if reader is None:
        unread += [box for box in drawn if ink.count_in(box) >= MIN_DRAWN_MARKS]
    elif drawn:
        region = Box.around(drawn).grown(ink.page.height / 20).within(ink.page)
        found, more_lines, more_stamps, more_unread = _drawn_print(graphics, region, reader)
        lines += _apart_from(more_lines, lines)
        stamps += _apart_from(more_stamps, stamps)
        if found.unknown_script and drawn_marks >= 4 * MIN_DRAWN_MARKS:
            unknown_script = True
            unread += more_unread
    lines = with_signs(lines, graphics)
    return TextLayer(frame, tuple(lines), tuple(stamps), tuple(unread), unknown_script, not reader and bool(unread))


def _drawn_print(
    graphics: Rgb, region: Box, reader: "TextReader"
) -> tuple["PageText", list[Line], list[Line], list[Box]]:
    """Read the print in a PDF's pictures, and the letters that it draws as shapes."""
    rows, columns = region.slices
    pixels = np.ascontiguousarray(graphics[rows, columns])
    found = reader.read(pixels)
    shift = np.array([[1, 0, columns.start], [0, 1, rows.start]], np.float64)
    lines, stamps = read_lines((line for line in found.lines if line.confidence >= MIN_IN_PICTURES), pixels, shift)
    return found, lines, stamps, [_box_of(quad, shift) for quad in found.unread]


def _apart_from(lines: Iterable[Line], others: Sequence[Line]) -> list[Line]:
    return [line for line in lines if not any(each.box.holds(line.box) or line.box.holds(each.box) for each in others)]


def _letters(lines: Iterable[Line]) -> int:
    return sum(len(word.text) for line in lines for word in line.words)


def _box_of(quad: Quad, matrix: Matrix) -> Box:
    return Box.around_points(moved_points(quad, matrix))
