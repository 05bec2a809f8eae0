"""The lines of a PDF's own text, with the reader's words in place of those that the file spells wrongly."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.text_layer.glyph_check import ONE_WITNESS, read_alone, wrong_words
from vlm_pipeline.text_layer.layer import DOUBTFUL_BELOW, Levelling, Line, Word, grouped, split_at_gaps
from vlm_pipeline.text_layer.pdf_words import PdfWord, is_crossed, text_alone, visible_words

if TYPE_CHECKING:
    from vlm_pipeline.images.readers.pdf_text import PdfText
    from vlm_pipeline.ocr.reader import TextReader

MIN_CONFIDENCE = 0.7  # Below it, the reader's line is no better than the file's.
SIGNS = {"土": "±", "士": "±", "一": "−", "十": "+"}  # Alone, the reader takes these signs for Chinese.
WATERMARK_SIZE = 2.5  # Times that of the text that it crosses.


class PdfLines(NamedTuple):
    lines: list[Line]
    stamps: list[Line]
    unread: list[Box]


def pdf_lines(text: "PdfText", rgb: Rgb, frame: Levelling, reader: "TextReader | None") -> PdfLines:
    """The visible text of a page whose picture is `rgb`, turned by `frame`."""
    change, graphics = frame.upright(text_alone(rgb, text.graphics)), frame.upright(text.graphics)
    found = visible_words(text.glyphs, frame, change, graphics)
    marks = _watermarks(found)
    wrong = wrong_words([each for each in found if each not in marks], change, reader)
    grey = np.asarray(cv2.cvtColor(graphics, cv2.COLOR_RGB2GRAY), np.uint8)
    result = PdfLines([], [], [])
    for line in _level_lines([each.word for each in found if each.is_level and each not in marks]):
        words: list[Word] = []
        is_ruled = _lies_on_a_rule(line, grey)
        for is_wrong, group in groupby(line.words, wrong.__contains__):
            run = Line(tuple(group))
            read = list(run.words)
            if is_wrong:
                read = _read_again(run, change, reader, max(wrong[word] for word in run.words))
            words += [replace(word, is_struck=False) for word in read] if is_ruled else read
            if not read and _is_text(run):
                result.unread.append(run.box)
        if words:
            result.lines.append(Line(tuple(words)))
    for stamp in _stamps([each for each in found if not each.is_level or each in marks]):
        if wrong.keys().isdisjoint(stamp.words):
            result.stamps.append(stamp)
        else:
            result.unread.append(stamp.box)
    return result


def _is_text(run: Line) -> bool:
    """A single odd glyph is a bullet or an icon, and TeX's large brackets and sums have no characters at all."""
    return run.box.width > 1.2 * max(run.size, run.box.height) and "cmex" not in run.words[0].font


def _watermarks(words: Sequence[PdfWord]) -> set[PdfWord]:
    """Large words that lie across several small ones."""
    size = median([each.word.size for each in words] or [0])
    return {
        large
        for large in words
        if large.word.size > WATERMARK_SIZE * size
        and sum(large.word.box.holds(each.word.box) for each in words if each.word.size < 1.5 * size) >= 3
    }


def _level_lines(words: Sequence[Word]) -> list[Line]:
    """Words that follow each other in the file and on the page make a run, and runs that touch make a line."""
    runs = grouped(words, lambda run, word: _gap(run[-1], word) < 1)
    joined: list[list[Word]] = []
    reach = max((word.size for word in words), default=0)
    open_ends: list[list[Word]] = []
    for run in sorted((sorted(run, key=lambda word: word.box.left) for run in runs), key=lambda run: run[0].box.left):
        first = run[0]
        open_ends = [each for each in open_ends if each[-1].box.right > first.box.left - reach]
        near = (each for each in open_ends if abs(each[-1].baseline - first.baseline) < reach)
        before = next((each for each in near if _gap(each[-1], first) < 0.5), None)
        if before is None:
            joined.append(run)
            open_ends.append(run)
        else:
            before += run
    return [line for run in joined for line in split_at_gaps(_without_copies(run))]


def _gap(first: Word, second: Word) -> float:
    """The font sizes between two words, which is infinite unless they stand side by side."""
    size = max(first.size, second.size)
    if abs(first.middle - second.middle) > 0.5 * size or size > 2.2 * min(first.size, second.size):
        return math.inf
    return max(second.box.left - first.box.right, first.box.left - second.box.right) / size


def _without_copies(words: list[Word]) -> Iterator[Word]:
    """Some programs make bold type or a shadow by drawing the text twice."""
    last = None
    for word in sorted(words, key=lambda word: word.box.left):
        if not (last and word.text == last.text and last.box.holds(word.box)):
            yield word
        last = word


def _lies_on_a_rule(line: Line, grey: Rgb) -> bool:
    """A stroke that runs on well past the text is a rule or a chart's grid, and strikes nothing out."""
    if not all(word.is_struck for word in line.words):
        return False
    beyond = line.box.left - 0.8 * line.size, line.box.right + 0.7 * line.size
    return all(is_crossed(grey, x, x + 0.1 * line.size, line.words[0].baseline, line.size) for x in beyond)


def _read_again(run: Line, change: Rgb, reader: "TextReader | None", certainty: float) -> list[Word]:
    first, box = run.words[0], run.box
    if "cmex" in first.font:
        return []
    read = reader and read_alone(run, change, reader)
    if not read or read.confidence < MIN_CONFIDENCE:
        return [replace(word, confidence=certainty) for word in run.words] if certainty < 1 else []
    if len(read.words) == len(run.words) > 1 and any(each.confidence < DOUBTFUL_BELOW for each in read.words):
        alone = [_read_again(Line((word,)), change, reader, certainty) for word in run.words]
        if all(len(words) == 1 and not words[0].is_doubtful for words in alone):
            return [words[0] for words in alone]
    if len(read.words) == len(run.words):
        originals = list(run.words)
    else:
        start, length = read.words[0].box.left, max(read.words[-1].box.right - read.words[0].box.left, 1)
        shares = (Box((each.box.left - start) / length, 0, (each.box.right - start) / length, 1) for each in read.words)
        originals = [replace(first, text="?", box=box.part(share)) for share in shares]
    words = []
    for each, original in zip(read.words, originals, strict=True):
        lacks_a_glyph = len(each.text) < len(original.text)
        confidence = min(each.confidence, ONE_WITNESS if lacks_a_glyph else certainty)
        text = SIGNS.get(each.text) or _in_case_of(original.text, each.text)
        words.append(replace(original, text=text, confidence=confidence, origin="reader"))
    return words


def _in_case_of(claimed: str, read: str) -> str:
    """In a word alone, the reader cannot tell an s from an S. The file can, where both have the same letter."""
    if len(claimed) != len(read):
        return read
    text = "".join(old if old.lower() == new.lower() else new for old, new in zip(claimed, read, strict=True))
    return text if text.islower() or text.isupper() or text.istitle() else read


def _stamps(words: Sequence[PdfWord]) -> list[Line]:
    def goes_on(run: list[PdfWord], word: PdfWord) -> bool:
        distance = math.dist(run[-1].glyphs[-1].origin, word.glyphs[0].origin)
        return abs(run[-1].angle - word.angle) < 1 and distance < 2 * word.word.size

    return [Line(tuple(each.word for each in run)) for run in grouped(words, goes_on)]
