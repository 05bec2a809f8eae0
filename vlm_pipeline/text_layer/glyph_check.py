"""Finds the glyphs that a PDF maps to the wrong characters, such as a minus sign that claims to be a 2.

A font draws a character the same way throughout, so the reader needs to see each one only once.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import ge
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from vlm_pipeline.encoders.orientation import LETTERS, letter_shapes, shape_of
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.text_layer.layer import Line, Word
from vlm_pipeline.text_layer.pdf_words import PdfWord

if TYPE_CHECKING:
    from vlm_pipeline.images.readers.pdf_text import Glyph
    from vlm_pipeline.ocr.page import PrintedLine
    from vlm_pipeline.ocr.reader import TextReader

Key = tuple[str, str, int]  # A glyph's font, character and width. Two glyphs may claim one character.

MIN_SIZE = 12  # The reader is no judge of print with fewer pixels.
MARGINS = (0.7, 0.25), (0.4, 0.15), (0.3, 0.35)  # Across and down, in font sizes.
SURE, CLEAR = 0.75, 0.9
WITNESSES = 3  # The words that must all contradict a glyph, if the page has that many with it.
ONE_WITNESS = 0.5  # The confidence where it is the reader's word against the file's.
MIN_SAMPLE, MAX_SAMPLE = 6, 60
CLOSEST_LETTERS, MIN_LOOKALIKES, PLAIN_LIKENESS = 4, 0.4, 0.6
_CONFUSED = [
    set(pair) for pair in ("b6", "b8", "g9", "q9", "gq", "s5", "z2", "uv", "lj", "ad")
]  # Above all in italics.
_LOOKALIKES = str.maketrans("i1|!ı0οо°", "llllloooo")


def wrong_words(words: Sequence[PdfWord], change: Rgb, reader: "TextReader | None") -> dict[Word, float]:
    """The words whose characters are not what their glyphs show, each with how sure that is.

    `change` is the picture of the text alone.
    """
    fonts = _fonts_of_symbols(words)
    keys: dict[Key, int] = {}
    if reader is None:
        fonts |= _fonts_unlike_their_letters(words, change)
    else:
        keys, misread_fonts = _contradicted([each for each in words if each.word.font not in fonts], change, reader)
        fonts |= misread_fonts
    wrong = {}
    for each in words:
        witnesses = [keys[key] for key in map(_key, each.glyphs) if key in keys] if keys else []
        if _is_no_text(each.word.text) or any(glyph.font in fonts or _is_flat_digit(glyph) for glyph in each.glyphs):
            wrong[each.word] = 1.0
        elif witnesses:
            wrong[each.word] = 1.0 if max(witnesses) > 1 else ONE_WITNESS
    return wrong


def read_alone(line: Line, change: Rgb, reader: "TextReader") -> "PrintedLine | None":
    """Read some of a PDF's text without its neighbours, its background or any stroke through it."""
    box, size, baseline = line.box, line.size, line.words[0].baseline
    band = Box.around([box, Box(box.left, baseline - 0.75 * size, box.right, baseline + 0.2 * size)]).grown(1)
    pixels = change[band.slices]
    if not pixels.size:
        return None
    claimed = [len(word.text) for word in line.words]

    def merit(reading: "PrintedLine") -> float:
        lengths = [len(word.text) for word in reading.words]
        is_whole = all(map(ge, lengths, claimed)) if len(lengths) == len(claimed) else sum(lengths) >= sum(claimed)
        return min(word.confidence for word in reading.words) * (1 if is_whole else 0.5)

    readings: list[PrintedLine] = []
    # The reader may skip a ligature, and be sure of the rest. With another margin it seldom does so again.
    for across, down in MARGINS:
        margin = (round(down * size),) * 2, (round(across * size),) * 2
        paper = 255 - np.pad(pixels * (255 / max(pixels.max(), 1)), margin).astype(np.uint8)
        rgb = np.asarray(cv2.cvtColor(paper, cv2.COLOR_GRAY2RGB), np.uint8)
        readings += filter(None, reader.read_lines(rgb, [Box(0, 0, rgb.shape[1], rgb.shape[0]).corners]))
        if readings and merit(readings[-1]) > CLEAR:
            break
    return max(readings, key=merit, default=None)


def _key(glyph: "Glyph") -> Key:
    return glyph.font, glyph.text, round(20 * glyph.box.width / max(glyph.size, 1))


def _is_no_text(text: str) -> bool:
    return "\ufffd" in text or any(unicodedata.category(letter) in ("Cc", "Co", "Cn") for letter in text)


def _is_flat_digit(glyph: "Glyph") -> bool:
    box = glyph.box
    return glyph.text.isascii() and glyph.text.isdigit() and not glyph.angle % 180 and box.height < 0.25 * box.width


def _is_clipped(glyph: "Glyph", change: Rgb) -> bool:
    """A narrow field or cell may cut off a part of its letters, which the reader would then misread."""
    pixels = change[glyph.box.slices]
    return min(pixels.shape) > 6 and not all(side[:3].any() for side in (pixels, pixels[::-1], pixels.T[::-1]))


def _judged(word: PdfWord) -> set[Key]:
    """The reader confuses signs and accents with each other, so it judges only plain letters and digits."""
    return {_key(glyph) for glyph in word.glyphs if glyph.text.isascii() and glyph.text.isalnum()}


def _contradicted(words: Sequence[PdfWord], change: Rgb, reader: "TextReader") -> tuple[dict[Key, int], set[str]]:
    """How often each glyph was read as something else, if it always was, and the fonts that are full of such."""
    keys_of = {each: _judged(each) for each in words if each.is_level and each.word.size >= MIN_SIZE}
    open_keys = set[Key]().union(*keys_of.values())
    glyph_counts = Counter(font for font, _, _ in open_keys)
    examples = {_key(glyph): glyph for each in keys_of for glyph in each.glyphs}
    # Templates clear most glyphs at a hundredth of the reader's cost.
    open_keys = {key for key in open_keys if not _is_plainly_right(examples[key], change)}
    against: Counter[Key] = Counter()
    surely_against, confirmed = set[Key](), set[Key]()
    while open_keys and keys_of:
        # Short words with many new glyphs cost the least.
        word = max(keys_of, key=lambda each: len(keys_of[each] & open_keys) / (len(each.glyphs) + 4))
        keys = keys_of.pop(word) & open_keys
        if not keys:
            break
        if any(_is_clipped(glyph, change) for glyph in word.glyphs):
            continue
        read = read_alone(Line((word.word,)), change, reader)
        agreed = _agreed(word, read.text if read else "")
        confirmed |= agreed
        against.update(keys - agreed)
        if read and read.confidence >= SURE:
            surely_against |= keys - agreed
        open_keys -= agreed | {key for key in keys if against[key] >= WITNESSES}
        keys_of = {each: own for each, own in keys_of.items() if not own.isdisjoint(open_keys)}
    failures = Counter(key[0] for key in against if key not in confirmed)
    fonts = {font for font, count in failures.items() if count >= MIN_SAMPLE and count > 0.4 * glyph_counts[font]}
    return {key: against[key] if key in surely_against else 1 for key in against.keys() - confirmed}, fonts


def _agreed(word: PdfWord, reading: str) -> set[Key]:
    claimed = [_folded(glyph.text) for glyph in word.glyphs]
    read = [_folded(letter) for letter in reading if not letter.isspace()]
    # That the reader drops one of two letters that touch is no sign of a wrong map.
    against = ("replace",) if 2 * len(read) > len(claimed) else ("replace", "delete")
    changed = {
        edit.src_pos
        for edit in Levenshtein.editops(claimed, read)
        if edit.tag in against and {claimed[edit.src_pos], *read[edit.dest_pos : edit.dest_pos + 1]} not in _CONFUSED
    }
    return {_key(glyph) for at, glyph in enumerate(word.glyphs) if at not in changed}


def _folded(letter: str) -> str:
    return unicodedata.normalize("NFKD", letter)[:1].lower().translate(_LOOKALIKES)


def _by_font(words: Sequence[PdfWord]) -> dict[str, list["Glyph"]]:
    by_font = defaultdict(list)
    for word in words:
        for glyph in word.glyphs:
            by_font[glyph.font].append(glyph)
    return by_font


def _fonts_of_symbols(words: Sequence[PdfWord]) -> set[str]:
    """A wrong map often gives accented letters and symbols, which no language has so many of."""
    fonts = set()
    for font, glyphs in _by_font(words).items():
        strange = [
            each.text for each in glyphs if "\x80" <= each.text < "\u0250" or each.text in '!"#$%&*+<=>@\\^`{|}~'
        ]
        if len(strange) > max(len(glyphs) / 2, 20) and len(set(strange)) >= MIN_SAMPLE:
            fonts.add(font)
    return fonts


def _fonts_unlike_their_letters(words: Sequence[PdfWord], change: Rgb) -> set[str]:
    """Without the reader, letter templates can still tell a font that is wrong throughout."""
    fonts = set()
    for font, glyphs in _by_font([each for each in words if each.is_level]).items():
        for is_digit in (False, True):
            letters = [each for each in glyphs if each.text in LETTERS and each.text.isdigit() == is_digit]
            verdicts = [_looks_right(each, change) for each in letters[:: len(letters) // MAX_SAMPLE + 1]]
            right, wrong = verdicts.count(True), verdicts.count(False)
            if right + wrong >= MIN_SAMPLE and right < MIN_LOOKALIKES * (right + wrong):
                fonts.add(font)
    return fonts


def _looks_right(glyph: "Glyph", change: Rgb) -> bool | None:
    likeness = _likeness(glyph, change)
    if likeness is None:
        return None
    return glyph.text.lower() in {LETTERS[at].lower() for at in np.argsort(-likeness)[:CLOSEST_LETTERS]}


def _is_plainly_right(glyph: "Glyph", change: Rgb) -> bool:
    likeness = _likeness(glyph, change)
    if likeness is None:
        return False
    return bool(likeness.max() > PLAIN_LIKENESS) and LETTERS[likeness.argmax()].lower() == glyph.text.lower()


def _likeness(glyph: "Glyph", change: Rgb) -> NDArray[np.float32] | None:
    """How much a glyph looks like each of `LETTERS`, unless it is too small to tell."""
    patch = change[glyph.box.slices]
    if min(patch.shape) < 4 or not patch.any():
        return None
    scores = letter_shapes() @ shape_of(patch > patch.max() / 3).ravel()
    return np.asarray(scores.reshape(len(LETTERS), -1).max(axis=1), np.float32)
