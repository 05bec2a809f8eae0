"""A PDF's text as words and lines, and how far it can be believed."""

import cmath
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.orientation import LETTERS, letter_shapes, shape_of
from vlm_pipeline.images import Rgb
from vlm_pipeline.tasks.read.blocks import Box

if TYPE_CHECKING:
    from vlm_pipeline.images.readers.pdf_text import Glyph, PdfText

VISIBLE_CHANGE = 24  # grey levels
SAMPLED_GLYPHS, MIN_SAMPLE = 60, 6  # of a font's letters, and of its digits
CLOSEST_LETTERS, MIN_LOOKALIKES = 4, 0.4  # this share of glyphs must have their letter among those they look most like
WIDE_GAP = 1.3  # font sizes between two words. Prose has less
LIST_MARKER = re.compile(r"[•·●○◦▪■□‣➢►✓*–—-]|\(?(?:\d{1,3}|[a-zA-Z]|[ivx]{2,4})[.)]")
SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_RAISED = dict(zip("0123456789+-−", f"{SUPERSCRIPTS}⁺⁻⁻", strict=True))
_PRIVATE_BULLETS = ("\uf0b7", "\uf0a7", "\uf0d8", "\uf076")  # Word's, in the Symbol and Wingdings fonts
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)} | {0xAD: "-"}


@dataclass(frozen=True, eq=False)
class Word:
    text: str
    box: Box
    baseline: float
    size: float
    font: str
    is_bold: bool
    is_level: bool
    is_visible: bool
    is_trusted: bool  # it is visible, and its characters are what its glyphs show


@dataclass(frozen=True, eq=False)
class TextLine:
    words: list[Word]

    @property
    def box(self) -> Box:
        return Box.around(word.box for word in self.words)

    @property
    def size(self) -> float:
        return median(word.size for word in self.words for _ in word.text)

    @property
    def baseline(self) -> float:
        return median(word.baseline for word in self.words)

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    def cells(self) -> list[str]:
        """Its text, cut at wide gaps."""
        cells, gap = [self.words[0].text], WIDE_GAP * self.size
        for before, word in pairwise(self.words):
            if word.box.left - before.box.right > gap:
                cells.append(word.text)
            else:
                cells[-1] += f" {word.text}"
        return cells


def words_of(text: "PdfText", rgb: Rgb, turns: int) -> list[Word]:
    """In the file's order, and on the page once it has been turned."""
    change = np.abs(rgb.astype(np.int16) - text.graphics).max(axis=2)
    height, width = change.shape
    seen = [glyph._replace(is_visible=glyph.is_visible and _shows(glyph, change)) for glyph in text.glyphs]
    lying, words = _lying_fonts((glyph for glyph in seen if glyph.is_visible), change), []
    for glyphs in _by_word(_with_superscripts(seen)):
        box, is_visible = Box.around(Box(*each.box) for each in glyphs), glyphs[0].is_visible
        main = glyphs[len(glyphs) // 2]
        spelt = "".join(each.text for each in glyphs).translate(_LIGATURES)
        spelt = spelt.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        spelt = "•" if spelt in _PRIVATE_BULLETS else spelt
        is_sound = "\ufffd" not in spelt and not any(unicodedata.category(each) in ("Cc", "Co", "Cn") for each in spelt)
        words.append(
            Word(
                text=unicodedata.normalize("NFC", spelt),
                box=box.turned(turns, height, width),
                baseline=Box(*main.origin, *main.origin).turned(turns, height, width).top,
                size=max(main.size, 1),
                font=main.font,
                is_bold=main.is_bold,
                is_level=abs((main.angle + 90 * turns + 180) % 360 - 180) < 5,
                is_visible=is_visible,
                is_trusted=is_visible and is_sound and not any(_font_key(each) in lying for each in glyphs),
            )
        )
    return words


def lines_of(words: Iterable[Word]) -> list[TextLine]:
    lines: list[TextLine] = []
    for word in words:
        if lines and _runs_on(lines[-1].words[-1], word):
            lines[-1].words.append(word)
        else:
            lines.append(TextLine([word]))
    return lines


def joined(lines: Iterable[str]) -> str:
    """As running text, with words that were broken at a line's end made whole."""
    text = ""
    for line in lines:
        last = text.rpartition(" ")[2]
        if re.fullmatch(r"\W*[^\W\d_]{2,}-", last) and line[:1].islower():
            text = text[:-1] + line
        elif re.search(r"\w[-–/]$", last) or (last and unicodedata.east_asian_width(last[-1]) in "WF"):
            text += line
        else:
            text = f"{text} {line}".lstrip()
    return text


def draft_of(lines: Sequence[TextLine], doctags: bool) -> str:
    """What the model is likely to write."""
    paragraphs: list[list[str]] = []
    for before, line in zip([None, *lines], lines, strict=False):
        if before is None or not 0 < line.baseline - before.baseline < 1.7 * line.size:
            paragraphs.append([])
        is_row = doctags and len(cells := line.cells()) > 2
        paragraphs[-1].append(f"{'<fcel>'.join(cells)}<nl><fcel>" if is_row else line.text)
    return "\n\n".join(map(joined, paragraphs)).replace("<fcel> ", "<fcel>")


def _runs_on(last: Word, word: Word) -> bool:
    if not (word.is_level or last.is_level):
        return True
    is_leftwards = any(unicodedata.bidirectional(each) in ("R", "AL") for each in last.text + word.text)
    is_beside = abs(word.baseline - last.baseline) < 0.6 * max(word.size, last.size)
    return is_beside and (word.box.left > last.box.left or is_leftwards)


def _shows(glyph: "Glyph", change: NDArray[np.int16]) -> bool:
    """A glyph too small to judge by its middle, such as a full stop, is judged with the pixels around it."""
    box = Box(*glyph.box)
    return bool(change[box.grown(-1 if min(box.width, box.height) > 8 else 1).slices].max(initial=0) > VISIBLE_CHANGE)


def _with_superscripts(glyphs: Iterable["Glyph"]) -> Iterator["Glyph"]:
    """Or a million, written as a power of ten, would be 106."""
    base = None
    for glyph in glyphs:
        if base and glyph.text in _RAISED and glyph.size < 0.85 * base.size:
            offset = (complex(*glyph.origin) - complex(*base.origin)) * cmath.rect(1, math.radians(base.angle))
            if 0.2 < -offset.imag / base.size < 0.8 and 0 < offset.real < 4 * base.size:
                yield glyph._replace(text=_RAISED[glyph.text], size=base.size, origin=base.origin, starts_word=False)
                continue
        yield (base := glyph)


def _by_word(glyphs: Iterable["Glyph"]) -> Iterator[list["Glyph"]]:
    word: list[Glyph] = []
    for glyph in glyphs:
        if word and (
            glyph.starts_word
            or glyph.is_visible != word[-1].is_visible
            or abs(complex(*glyph.origin) - complex(*word[-1].origin)) > 2 * max(glyph.size, word[-1].size)
        ):
            yield word
            word = []
        word.append(glyph)
    if word:
        yield word


def _font_key(glyph: "Glyph") -> tuple[str, bool]:
    return glyph.font, glyph.text.isdigit()


def _lying_fonts(glyphs: Iterable["Glyph"], change: NDArray[np.int16]) -> set[tuple[str, bool]]:
    """Those whose map to Unicode is wrong, so that their glyphs do not look like the letters that they claim to be."""
    by_font: dict[tuple[str, bool], list[Glyph]] = defaultdict(list)
    for glyph in glyphs:
        by_font[_font_key(glyph)].append(glyph)
    lying = set()
    for key, own in by_font.items():
        letters = [each for each in own if each.text in LETTERS]
        sample = letters[:: len(letters) // SAMPLED_GLYPHS + 1]
        verdicts = [verdict for each in sample if (verdict := _looks_right(each, change)) is not None]
        # A wrong map often gives accented letters and symbols, which no language has so many of.
        strange = sum("\x80" <= each.text < "\u0250" or each.text in '!"#$%&*+<=>@\\^`{|}~' for each in own)
        if (len(verdicts) >= MIN_SAMPLE and np.mean(verdicts) < MIN_LOOKALIKES) or strange > max(len(own) / 2, 20):
            lying.add(key)
    return lying


def _looks_right(glyph: "Glyph", change: NDArray[np.int16]) -> bool | None:
    patch = np.rot90(change[Box(*glyph.box).slices], round(-glyph.angle / 90))
    if min(patch.shape) < 4 or not patch.any():
        return None
    likeness = (letter_shapes() @ shape_of(patch > patch.max() / 3).ravel()).reshape(len(LETTERS), -1).max(axis=1)
    return glyph.text.lower() in {LETTERS[at].lower() for at in np.argsort(-likeness)[:CLOSEST_LETTERS]}
