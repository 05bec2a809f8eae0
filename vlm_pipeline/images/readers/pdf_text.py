"""A PDF page's own text, with its form's values, placed on its picture."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pypdfium2.raw as raw

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box, Matrix, Point, moved_points

LINE_END_HYPHEN = 2  # PDFium's code for one.
_BOLD_NAMES = ("bold", "black", "heavy", "-medi", "cmbx")
_ANNOTATIONS_WITH_TEXT = (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_STAMP)
_TICK_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


class Glyph(NamedTuple):
    """One character, in the pixels of its page's picture."""

    text: str
    box: Box  # Of its ink.
    origin: Point
    size: float  # Of its font.
    angle: float  # Of its line, anticlockwise in degrees.
    font: str = ""  # Its name in lower case and a number, since two fonts with different maps may share a name.
    is_bold: bool = False
    starts_word: bool = True
    is_visible: bool = True  # As far as the file says.
    is_tick_box: bool = False  # It stands for a field of a form.


@dataclass(frozen=True, eq=False)
class PdfText:
    """A page's glyphs in the file's order. It is plain data, which can be sent between processes."""

    glyphs: list[Glyph]
    graphics: Rgb  # The page without its text, which is empty if there are no glyphs.
    points: float  # For each pixel.

    @property
    def quarter_turns(self) -> int:
        """The anticlockwise turns that set most of the text upright. A diagonal watermark has no say."""
        turns = [round(-glyph.angle / 90) % 4 for glyph in self.glyphs if abs((glyph.angle + 45) % 90 - 45) < 5]
        return int(np.bincount(turns or [0]).argmax())


def read_text(pdf: Any, index: int, draw: Callable[[Any], Rgb], long_edge: int) -> PdfText:
    """The text of a page. `draw` renders a page with `long_edge` pixels along its longer side."""
    with closing(pdf[index]) as page:
        points = max(page.get_size()) / long_edge
        if not raw.FPDFPage_GetAnnotCount(page) and not any(page.get_objects([raw.FPDF_PAGEOBJ_TEXT])):
            return PdfText([], np.empty((0, 0, 3), np.uint8), points)
        graphics = _without_text(page, draw)
        fields = list(_fields(page, _placing(page, graphics)))
        # PDFium gives the text of fields and notes only once they are part of the page, which must then be reloaded.
        if not fields or raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) != raw.FLATTEN_SUCCESS:
            return _with_ticks(_text_of(page, graphics, points), fields)
    with closing(pdf[index]) as page:
        flat = _without_text(page, draw)
        for box, _ in fields if flat.shape == graphics.shape else ():
            graphics[box.slices] = flat[box.slices]
        return _with_ticks(_text_of(page, graphics, points), fields)


def _without_text(page: Any, draw: Callable[[Any], Rgb]) -> Rgb:
    texts = list(page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
    for each in texts:
        raw.FPDFPageObj_SetIsActive(each, False)
    graphics = draw(page)
    for each in texts:
        raw.FPDFPageObj_SetIsActive(each, True)
    return graphics


def _text_of(page: Any, graphics: Rgb, points: float) -> PdfText:
    turn, place = page.get_rotation(), _placing(page, graphics)

    def read() -> PdfText:
        with closing(page.get_textpage()) as text:
            return PdfText(list(_glyphs(text, place, points, turn)), graphics, points)

    found = read()
    if found.quarter_turns:  # PDFium sorts lines that lie sideways as if they were one.
        page.set_rotation((turn - 90 * found.quarter_turns) % 360)
        found = read()
        page.set_rotation(turn)
    return found


def _fields(page: Any, place: Matrix) -> Iterator[tuple[Box, bool | None]]:
    """The place of each field or note that shows text, and for a tick box whether it is ticked."""
    rect = raw.FS_RECTF()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            is_shown = annotation and not raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN
            if is_shown and raw.FPDFAnnot_GetSubtype(annotation) in _ANNOTATIONS_WITH_TEXT:
                raw.FPDFAnnot_GetRect(annotation, rect)
                is_box = page.formenv and raw.FPDFAnnot_GetFormFieldType(page.formenv, annotation) in _TICK_FIELDS
                is_ticked = bool(raw.FPDFAnnot_IsChecked(page.formenv, annotation)) if is_box else None
                yield _placed(place, rect.left, rect.bottom, rect.right, rect.top), is_ticked
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _with_ticks(text: PdfText, fields: list[tuple[Box, bool | None]]) -> PdfText:
    """Put a glyph for each tick box in place of the letter that its tick is drawn with."""
    glyphs, turns = text.glyphs, text.quarter_turns
    for box, is_ticked in fields:
        if is_ticked is None:
            continue
        glyphs = [each for each in glyphs if not box.holds(each.box)]
        size = min(box.width, box.height)
        across, down = ((0, 1), (-1, 0), (0, -1), (1, 0))[turns]
        origin = box.x + 0.3 * size * across, box.y + 0.3 * size * down
        glyphs.append(Glyph("☒" if is_ticked else "☐", box, origin, size, -90 * turns, is_tick_box=True))
    return PdfText(glyphs, text.graphics, text.points)


def _placing(page: Any, picture: Rgb) -> Matrix:
    """The map from the page's space to pixels, through its crop box and rotation."""
    height, width = picture.shape[:2]
    corners = []
    for across, down in ((0, 0), (width, 0), (0, height)):
        x, y = ctypes.c_double(), ctypes.c_double()
        raw.FPDF_DeviceToPage(page, 0, 0, width, height, 0, across, down, x, y)
        corners.append((x.value, y.value, 1))
    return np.asarray(np.linalg.solve(corners, [(0, 0), (width, 0), (0, height)]).T, np.float64)


def _placed(place: Matrix, left: float, bottom: float, right: float, top: float) -> Box:
    return Box.around_points(moved_points([(left, top), (right, bottom)], place))


def _glyphs(text: Any, place: Matrix, points: float, turn: int) -> Iterator[Glyph]:
    x, y, matrix, name = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX(), ctypes.create_string_buffer(256)
    fonts: dict[int | None, str] = {}
    starts_word = True
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        letter = "-" if code == LINE_END_HYPHEN else chr(code) if code < 0x110000 else "\ufffd"
        if letter.isspace():
            starts_word = True
            continue
        box = _placed(place, *text.get_charbox(index))
        raw.FPDFText_GetCharOrigin(text, index, x, y)
        raw.FPDFText_GetMatrix(text, index, matrix)
        owner = raw.FPDFText_GetTextObject(text, index)
        address = ctypes.cast(raw.FPDFTextObj_GetFont(owner), ctypes.c_void_p).value
        if address not in fonts:
            name.value = b""
            raw.FPDFText_GetFontInfo(text, index, name, len(name), None)
            fonts[address] = f"{name.value.decode(errors='replace').lower()} {len(fonts)}"
        font = fonts[address]
        size = abs(raw.FPDFText_GetFontSize(text, index)) * math.hypot(matrix.c, matrix.d) / points
        mode = raw.FPDFTextObj_GetTextRenderMode(owner)
        yield Glyph(
            text=letter,
            box=box,
            origin=moved_points([(x.value, y.value)], place)[0],
            size=size,
            angle=math.degrees(math.atan2(matrix.b, matrix.a)) - turn,
            font=font,
            is_bold=any(word in font for word in _BOLD_NAMES),
            starts_word=starts_word,
            is_visible=mode != raw.FPDF_TEXTRENDERMODE_INVISIBLE,
        )
        starts_word = code == LINE_END_HYPHEN
