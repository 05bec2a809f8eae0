"""A PDF page's own text, placed on its picture."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pypdfium2.raw as raw

from vlm_pipeline.images import Rgb

LINE_END_HYPHEN = 2  # PDFium's code for one


class Glyph(NamedTuple):
    text: str
    box: tuple[float, float, float, float]  # of its ink, in pixels
    origin: tuple[float, float]
    size: float  # of its font, in pixels
    angle: float  # of its line, anticlockwise in degrees
    font: str
    is_bold: bool
    starts_word: bool
    is_visible: bool  # as far as the file says


@dataclass(frozen=True, eq=False)
class PdfText:
    glyphs: list[Glyph]  # in the file's order
    graphics: Rgb  # the page without its text. Text that changes no pixel is hidden
    points: float  # for each pixel

    @property
    def quarter_turns(self) -> int:
        """Anticlockwise, to set most of it upright."""
        return int(np.bincount([round(-glyph.angle / 90) % 4 for glyph in self.glyphs] or [0]).argmax())


def read_text(page: Any, render: Callable[[], Rgb]) -> PdfText:
    for each in list(page.get_objects([raw.FPDF_PAGEOBJ_TEXT])):
        raw.FPDFPageObj_SetIsActive(each, False)
    graphics = render()
    for each in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        raw.FPDFPageObj_SetIsActive(each, True)
    scale, turn = max(graphics.shape[:2]) / max(page.get_size()), page.get_rotation()
    place = _placing(page, graphics)

    def glyphs() -> list[Glyph]:
        with closing(page.get_textpage()) as text:
            return list(_glyphs(text, place, scale, turn))

    if turns := PdfText(found := glyphs(), graphics, 1 / scale).quarter_turns:
        page.set_rotation((turn - 90 * turns) % 360)  # PDFium sorts lines that lie sideways as if they were one
        found = glyphs()
        page.set_rotation(turn)
    return PdfText(found, graphics, 1 / scale)


def _placing(page: Any, picture: Rgb) -> Callable[[float, float], tuple[float, float]]:
    """From the page's space to pixels, through its crop box and rotation."""
    (height, width), corners = picture.shape[:2], []
    for across, down in ((0, 0), (width, 0), (0, height)):
        x, y = ctypes.c_double(), ctypes.c_double()
        raw.FPDF_DeviceToPage(page, 0, 0, width, height, 0, across, down, x, y)
        corners.append((x.value, y.value, 1))
    (a, b), (c, d), (e, f) = np.linalg.solve(corners, [(0, 0), (width, 0), (0, height)]).tolist()
    return lambda x, y: (a * x + c * y + e, b * x + d * y + f)


def _glyphs(
    text: Any, place: Callable[[float, float], tuple[float, float]], scale: float, turn: int
) -> Iterator[Glyph]:
    x, y, matrix, name = ctypes.c_double(), ctypes.c_double(), raw.FS_MATRIX(), ctypes.create_string_buffer(256)
    starts_word = True
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        letter = "-" if code == LINE_END_HYPHEN else chr(code) if code < 0x110000 else "\ufffd"
        if letter.isspace():
            starts_word = True
            continue
        left, bottom, right, top = text.get_charbox(index)
        across, down = map(sorted, zip(place(left, top), place(right, bottom), strict=True))
        raw.FPDFText_GetCharOrigin(text, index, x, y)
        raw.FPDFText_GetMatrix(text, index, matrix)
        raw.FPDFText_GetFontInfo(text, index, name, len(name), None)
        size = abs(raw.FPDFText_GetFontSize(text, index)) * math.hypot(matrix.c, matrix.d) * scale
        font, angle = name.value.decode(errors="replace").lower(), math.degrees(math.atan2(matrix.b, matrix.a)) - turn
        is_bold = any(word in font for word in ("bold", "black", "heavy", "-medi", "cmbx"))
        box = across[0], down[0], across[1], down[1]
        mode = raw.FPDFTextObj_GetTextRenderMode(raw.FPDFText_GetTextObject(text, index))
        yield Glyph(
            letter,
            box,
            place(x.value, y.value),
            size,
            angle,
            font,
            is_bold,
            starts_word,
            mode != raw.FPDF_TEXTRENDERMODE_INVISIBLE,
        )
        starts_word = code == LINE_END_HYPHEN
