"""A PDF's glyphs as the words that a viewer shows."""

import cmath
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import TYPE_CHECKING

import cv2
import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box, moved_points
from vlm_pipeline.text_layer.layer import Levelling, Word, direction_of, grouped

if TYPE_CHECKING:
    from vlm_pipeline.images.readers.pdf_text import Glyph

VISIBLE_CHANGE = 24  # In grey levels.
LEVEL_DEGREES = 5
SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_RAISED = dict(zip("0123456789+-−", f"{SUPERSCRIPTS}⁺⁻⁻", strict=True))
_PRIVATE_BULLETS = ("\uf0b7", "\uf0a7", "\uf0d8", "\uf076")  # Word's, in the Symbol and Wingdings fonts.
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")
# TeX's fonts of symbols often come without a map, and then claim the characters of their own codes.
_TEX_SIGNS = {
    "cmsy": dict(zip("0123", "′∞∈∋", strict=True)),
    "cmex": dict(zip("\x00\x01-\x03\x10\x11\x12\x13\x14\x15PQRXYZ", "()[]()()[]∑∏∫∑∏∫", strict=True)),
}
_LAM = "\u0644"


@dataclass(frozen=True, eq=False)
class PdfWord:
    """A word with the glyphs that it was spelt from."""

    word: Word
    glyphs: list["Glyph"]

    @property
    def angle(self) -> float:
        """Anticlockwise degrees, from -180 to 180."""
        return (self.glyphs[0].angle + 180) % 360 - 180

    @property
    def is_level(self) -> bool:
        return abs(self.angle) < LEVEL_DEGREES


def text_alone(rgb: Rgb, graphics: Rgb) -> Rgb:
    """A grey picture of how much the text changes each pixel of the page."""
    red, green, blue = cv2.split(cv2.absdiff(rgb, graphics))
    return np.asarray(cv2.max(cv2.max(red, green), blue), np.uint8)


def visible_words(glyphs: Iterable["Glyph"], frame: Levelling, change: Rgb, graphics: Rgb) -> list[PdfWord]:
    """The words in the file's order. `change`, from `text_alone`, and `graphics` are of the upright page."""
    upright = (_turned(glyph, frame) for glyph in glyphs) if frame.angle else glyphs
    upright = _with_true_sizes(list(map(_with_true_sign, upright)))
    grey = np.asarray(cv2.cvtColor(graphics, cv2.COLOR_RGB2GRAY), np.uint8)
    words = []
    for run in grouped(_with_superscripts(_with_underscores(_shown(upright, change), grey)), _goes_on):
        marks = _struck_glyphs(run, grey)
        for is_struck, part in groupby(zip(marks, run, strict=True), lambda pair: pair[0]):
            words.append(_word([glyph for _, glyph in part], is_struck))
    return words


def is_crossed(grey: Rgb, left: float, right: float, baseline: float, size: float) -> bool:
    """Whether a thin stroke runs from `left` to `right` through the middle of the letters on this baseline."""
    band = grey[Box(left, baseline - 0.62 * size, right, baseline - 0.02 * size).slices].astype(np.int16)
    if len(band) < 5 or not band.size:
        return False
    middle = band[len(band) // 5 : -max(len(band) // 6, 1)]
    stands_out = np.minimum(abs(middle - band[0]), abs(middle - band[-1])) > 2 * VISIBLE_CHANGE
    is_even = np.ptp(middle, axis=1) < 2 * VISIBLE_CHANGE
    return bool((stands_out.all(axis=1) & is_even).any())


def _turned(glyph: "Glyph", frame: Levelling) -> "Glyph":
    (origin,) = moved_points([glyph.origin], frame.matrix)
    return glyph._replace(box=glyph.box.moved(frame.matrix), origin=origin, angle=glyph.angle + frame.angle)


def _with_true_sign(glyph: "Glyph") -> "Glyph":
    """TeX's large signs also hang below their origin, so they are put on the baseline of their row."""
    family = glyph.font.rpartition("+")[2][:4]
    text = _TEX_SIGNS.get(family, {}).get(glyph.text)
    if text is None:
        return glyph
    baseline = glyph.box.y + 0.25 * glyph.size if family == "cmex" else glyph.origin[1]
    return glyph._replace(text=text, origin=(glyph.origin[0], baseline))


def _with_true_sizes(glyphs: list["Glyph"]) -> list["Glyph"]:
    """A font of bitmaps, as old TeX files have, states a size that has nothing to do with its letters'."""
    heights = defaultdict(list)
    for glyph in glyphs:
        if glyph.text.isalnum() and not glyph.angle % 180:
            heights[glyph.font, glyph.size].append(glyph.box.height)
    measured = {key: max(each) / 0.72 for key, each in heights.items() if not 0.2 * key[1] < median(each) < 2 * key[1]}
    if not measured:
        return glyphs
    return [each._replace(size=measured.get((each.font, each.size), each.size)) for each in glyphs]


def _shown(glyphs: Iterable["Glyph"], change: Rgb) -> Iterator["Glyph"]:
    """Leave out the glyphs that change no pixel. One too small to judge by its middle is judged with its edge."""
    follows_gap = False
    for glyph in glyphs:
        box = glyph.box
        pixels = change[box.grown(-1 if min(box.width, box.height) > 8 else 1).slices]
        is_shown = glyph.is_tick_box or (glyph.is_visible and pixels.max(initial=0) > VISIBLE_CHANGE)
        if is_shown:
            yield glyph._replace(starts_word=True) if follows_gap else glyph
        follows_gap = not is_shown and (follows_gap or glyph.starts_word or box.width > 0.2 * glyph.size)


def _with_underscores(glyphs: Iterable["Glyph"], grey: Rgb) -> Iterator["Glyph"]:
    """TeX draws an underscore as a short rule, which would leave size_t as two words."""
    last = None
    for glyph in glyphs:
        if last and glyph.starts_word and not glyph.angle % 360 and abs(glyph.origin[1] - last.origin[1]) < 1:
            baseline, size = glyph.origin[1], glyph.size
            gap = Box(last.box.right, baseline - 0.12 * size, glyph.box.left, baseline + 0.1 * size)
            if 0.25 * size < gap.width < 0.8 * size and _has_short_rule(grey, gap, size):
                yield glyph._replace(text="_", box=gap, origin=(gap.left, baseline), starts_word=False)
                last = glyph
                yield glyph._replace(starts_word=False)
                continue
        last = glyph
        yield glyph


def _has_short_rule(grey: Rgb, gap: Box, size: float) -> bool:
    """An underline would run on beneath the letters."""
    band = grey[gap._replace(left=gap.left - 0.3 * size, right=gap.right + 0.3 * size).slices]
    if not band.size:
        return False
    is_ruled = np.ptp(band, axis=0) > 2 * VISIBLE_CHANGE
    return bool(is_ruled.sum() > 0.2 * size and not is_ruled[0] and not is_ruled[-1])


def _offset(glyph: "Glyph", base: "Glyph") -> complex:
    """How far along its line, and how far below it, a glyph stands from another."""
    return (complex(*glyph.origin) - complex(*base.origin)) * cmath.rect(1, math.radians(base.angle))


def _with_superscripts(glyphs: Iterable["Glyph"]) -> Iterator["Glyph"]:
    """Keep raised digits raised, or a million, written as a power of ten, would be 106."""
    base = None
    for glyph in glyphs:
        if base and glyph.text in _RAISED:
            offset = _offset(glyph, base) / max(base.size, 1)
            is_raised = glyph.size < 0.85 * base.size and 0.2 < -offset.imag < 0.8
            # Some fonts have digits of their own for this, which stand on the same baseline.
            is_drawn_high = (
                glyph.text.isdigit()
                and not glyph.angle % 360
                and glyph.origin[1] - glyph.box.bottom > 0.25 * glyph.size
                and glyph.box.height > 0.25 * glyph.size
            )
            if 0 < offset.real < 3 and (is_raised or (is_drawn_high and not glyph.starts_word)):
                yield glyph._replace(text=_RAISED[glyph.text], size=base.size, origin=base.origin, starts_word=False)
                continue
        base = glyph
        yield glyph


def _goes_on(word: list["Glyph"], glyph: "Glyph") -> bool:
    offset = _offset(glyph, word[-1]) / max(glyph.size, word[-1].size, 1)
    is_after_note_number = offset.imag > 0.2 and glyph.text.isalpha() and all(each.text.isdecimal() for each in word)
    return not (glyph.starts_word or is_after_note_number or abs(offset.real) > 2 or abs(offset.imag) > 0.8)


def _struck_glyphs(glyphs: list["Glyph"], grey: Rgb) -> list[bool]:
    """Each glyph is judged alone, since a tracked change puts the new letters right after the old."""
    pixels = grey[Box.around(glyph.box for glyph in glyphs).grown(2).slices]
    if not pixels.size or np.ptp(pixels) < VISIBLE_CHANGE or abs((glyphs[0].angle + 180) % 360 - 180) > 1:
        return [False] * len(glyphs)
    return [
        not each.is_tick_box
        and each.text not in SUPERSCRIPTS
        and is_crossed(grey, each.box.left + 1, each.box.right - 1, each.origin[1], each.size)
        for each in glyphs
    ]


def _word(glyphs: list["Glyph"], is_struck: bool) -> PdfWord:
    text = "".join(glyph.text for glyph in glyphs)
    if direction_of(text) < 0:
        text = _from_the_right(glyphs)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = _PRESENTATION_FORMS.sub(lambda form: unicodedata.normalize("NFKC", form[0]), text)
    # A soft hyphen that is drawn ends a line, where it stays soft until the lines are joined.
    text = "•" if text in _PRIVATE_BULLETS else re.sub("\xad(?=.)|^\xad", "-", unicodedata.normalize("NFC", text))
    main = max(glyphs, key=lambda glyph: glyph.size)
    word = Word(
        text=text,
        box=Box.around(glyph.box for glyph in glyphs),
        size=max(main.size, 1),
        baseline=main.origin[1],
        font=glyphs[len(glyphs) // 2].font,
        is_bold=glyphs[len(glyphs) // 2].is_bold,
        is_struck=is_struck,
    )
    return PdfWord(word, glyphs)


def _from_the_right(glyphs: list["Glyph"]) -> str:
    """Spell an Arabic or Hebrew word by where its glyphs stand. Files store them in either order."""
    clusters: list[tuple[Box, str]] = []
    marks = []
    for box, same in groupby(glyphs, lambda glyph: glyph.box):
        text = "".join(glyph.text for glyph in same)
        if all(map(unicodedata.combining, text)):
            marks.append((box, text))
        else:
            # PDFium reverses the letters of a ligature along with the rest, unless it took the ligature apart itself.
            is_in_order = len(text) == 2 and text[0] == _LAM and text[1] in "\u0622\u0623\u0625\u0627"
            clusters.append((box, text if is_in_order else text[::-1]))
    if not clusters:
        return "".join(text for _, text in marks)
    for box, mark in marks:
        at = int(np.argmin([abs(other.x - box.x) for other, _ in clusters]))
        clusters[at] = clusters[at][0], clusters[at][1] + mark
    text = "".join(text for _, text in sorted(clusters, key=lambda cluster: -cluster[0].x))
    return re.sub(r"[\dA-Za-z]+(?:[.,:/-][\dA-Za-z]+)*", lambda run: run[0][::-1], text)
