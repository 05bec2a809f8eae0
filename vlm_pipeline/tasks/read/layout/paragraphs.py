"""Paragraphs, headings, lists, labels with their values, code and formulas, from the rows of one column."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from statistics import fmean

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.blocks import Block
from vlm_pipeline.tasks.read.layout.columns import CAPTION, LABEL
from vlm_pipeline.tasks.read.layout.grid import Row
from vlm_pipeline.tasks.read.layout.running_text import LIST_MARKER, Spelling
from vlm_pipeline.text_layer.layer import TICKED, UNTICKED, Line, Word, direction_of, grouped, in_reading_order

TITLE_SIZE, HEADING_SIZE, NOTE_SIZE = 1.6, 1.12, 0.93  # Beside the body's.
MEASURING_ERROR = 0.12  # Of a size that was taken from pixels.
NARROW = 18  # Font sizes across a column whose lines are more likely a stack, such as an address, than prose.

CODE_FONT, _MATHS_FONT = re.compile(r"cmtt|mono(?!type)|monl|courier|consol|menlo"), re.compile(r"math|cmmi|cmsy|cmex")
_RELATION = re.compile(r"[=≤≥≈≡∑∫∏√∂]")
_SECTION_NUMBER = re.compile(r"\d{1,3}(?:\.\d{1,2})*\.?")
_NUMBERED = re.compile(rf"{_SECTION_NUMBER.pattern} [A-Z]")
CJK = "\u2e80"  # The scripts from here on have no spaces, so a line may end anywhere.
_SENTENCE_END = (".", "!", "?", ":", "。", "：")


@dataclass(frozen=True)
class Typography:
    """What is usual on a page."""

    page: Box
    size: float
    spelling: Spelling
    has_prose: bool
    is_typewritten: bool  # Then a font of even widths does not mean code.


class _Row:
    """A row of print as one line. Its `start` and `end` grow in the direction of its script."""

    def __init__(self, parts: Row) -> None:
        self.parts = parts
        self.line = Line(in_reading_order(word for part in parts for word in part.words))
        self.words, self.size, box = self.line.words, self.line.size, self.line.box
        self.text = " ".join(word.text for word in self.words)
        self.start, self.end = (-box.right, -box.left) if direction_of(self.text) < 0 else (box.left, box.right)
        self.error = MEASURING_ERROR * (self.words[0].origin != "pdf")
        self.is_item = len(self.words) > 1 and bool(LIST_MARKER.fullmatch(self.words[0].text))
        self.is_bold = fmean(word.is_bold for word in self.words for _ in word.text) > 0.9

    @cached_property
    def is_spread(self) -> bool:
        """Whether it has a gap that justifying would not explain."""
        gaps = [max(b.box.left - a.box.right, a.box.left - b.box.right) for a, b in pairwise(self.words)]
        return bool(gaps) and max(gaps) > 2 * self.size and (len(gaps) == 1 or max(gaps) > 1.6 * min(gaps))

    @property
    def has_far_parts(self) -> bool:
        return len(self.parts) > 1 and self.is_spread


def with_markers_attached(row: Row) -> Row:
    """Join a bullet, a tick box, or the number of a heading, item or footnote, to the text after it."""
    for at in reversed(range(len(row) - 1)):
        if row[at].text in (TICKED, UNTICKED) and row[at + 1].box.left - row[at].box.right < 2.5 * row[at].size:
            row = [*row[:at], Line(row[at].words + row[at + 1].words), *row[at + 2 :]]
    if len(row) < 2 or len(row[0].words) > 1:
        return row
    marker, text = row[0], row[1]
    is_near = text.box.left - marker.box.right < 4 * text.size
    is_number = len(row) == 2 and _SECTION_NUMBER.fullmatch(marker.text) and not text.text[:1].isdigit()
    is_bullet = LIST_MARKER.fullmatch(marker.text) and (len(row) == 2 or len(marker.text) == 1)
    return [Line(marker.words + text.words), *row[2:]] if is_near and (is_number or is_bullet) else row


def paragraphs_of(rows: Sequence[Row], column: Box, usual: Typography) -> list[Block]:
    """The blocks of rows that follow each other in a column."""
    blocks: list[Block] = []
    for kind, group in groupby(map(_Row, rows), lambda row: _special_kind(row, column, usual)):
        run = list(group)
        if kind == "code":
            blocks.append(_code(run))
        elif kind == "formula":
            words = [word for row in run for word in row.words]
            blocks.append(Block("text", Box.around(word.box for word in words), words, is_maths=True))
        else:
            blocks += [block for paragraph in _paragraphs(run, usual.size) for block in _blocks(paragraph, usual)]
    _demote_stacked_headings(blocks)
    return _with_depths(_with_formula_parts(blocks, usual.size), usual.size)


def _demote_stacked_headings(blocks: list[Block]) -> None:
    """Three in a row are an address or the like, in larger type."""
    for (kind, _), group in groupby(blocks, lambda block: (block.kind, block.level)):
        run = list(group)
        if kind in ("heading", "title") and len(run) > 2:
            for block in run:
                block.kind = "text"


def is_set_apart(rows: Sequence[Row], column: Box, usual: Typography) -> bool:
    """Whether these rows are code, or one formula. Both may line up as a table's cells do."""
    kinds = {_special_kind(_Row(row), column, usual) for row in rows}
    is_low = Box.around(line.box for row in rows for line in row).height < 3.5 * usual.size
    return kinds == {"code"} or (is_low and "formula" in kinds)


def _special_kind(row: _Row, column: Box, usual: Typography) -> str:
    if usual.has_prose and not usual.is_typewritten and all(map(_is_code, row.words)):
        return "code"
    is_set_off = row.line.box.left > column.left + 1.5 * usual.size and not row.is_item
    plain = sum(len(each) for each in re.findall(r"(?<!\S)[^\W\d_]{3,}(?![^\s,.])|[\u3400-\u9fff]", row.text))
    # Some books set formulas flush left.
    is_set_off |= plain < 0.1 * len(row.text) and len(row.text) > 25 and not row.is_item
    has_variable = re.search(r"(?<![^\W\d_])[^\W\d_x](?![^\W\d_])", row.text)
    is_maths = _RELATION.search(row.text) and (has_variable or any(_MATHS_FONT.search(w.font) for w in row.words))
    return "formula" if usual.has_prose and is_set_off and is_maths and plain < 0.3 * len(row.text) else ""


def _is_code(word: Word) -> bool:
    return bool(CODE_FONT.search(word.font)) and not word.is_struck


def _with_formula_parts(blocks: list[Block], size: float) -> list[Block]:
    """A fraction's halves and a sum's limits are rows of their own, close above and below the formula."""
    merged: list[Block] = []
    for block in blocks:
        while merged and (block.is_maths or merged[-1].is_maths):
            other = merged[-1] if block.is_maths else block
            is_part = other.is_maths or not re.search(r"[^\W\d_]{4,}", other.text)
            if not is_part or block.box.top - merged[-1].box.bottom > 0.5 * size:
                break
            last = merged.pop()
            block = Block("text", Box.around([last.box, block.box]), last.words + block.words, is_maths=True)
        merged.append(block)
    return merged


def _code(rows: list[_Row]) -> Block:
    box, longest = Box.around(row.line.box for row in rows), max(rows, key=lambda row: len(row.text))
    advance = 0.6 * longest.size
    pitch = min((b.line.middle - a.line.middle for a, b in pairwise(rows)), default=1)
    lines: list[str] = []
    for before, row in zip([rows[0], *rows], rows, strict=False):
        text = ""
        for word in row.words:
            text = (
                text.ljust(max(round((word.box.left - box.left) / advance - 0.2), len(text) + bool(text))) + word.text
            )
        lines += [""] * (row.line.middle - before.line.middle > 1.6 * pitch) + [text]
    weakest = min((word for row in rows for word in row.words), key=lambda word: word.confidence)
    return Block("code", box, [replace(weakest, text="\n".join(lines), box=box, is_struck=False)])


def _paragraphs(rows: Sequence[_Row], body: float) -> Iterator[list[_Row]]:
    pitches = sorted(b.line.middle - a.line.middle for a, b in pairwise(rows))
    paragraph = [rows[0]]
    for at, row in enumerate(rows[1:], 1):
        near = [each for each in rows[max(at - 5, 0) : at + 4] if abs(each.size - row.size) < 0.25 * row.size]
        ends = sorted(each.end for each in near if (each.end < 0) == (row.end < 0))
        steps = [b.line.middle - a.line.middle for a, b in pairwise(near)] if len(near) > 3 else pitches
        steps = sorted(step for step in steps if 0.8 * row.size < step < 2.6 * row.size)
        pitch = steps[len(steps) // 3] if len(steps) > 2 else 1.25 * row.size
        if _starts_anew(row, paragraph, pitch, ends[-2 if len(ends) > 3 else -1], body):
            yield paragraph
            paragraph = []
        paragraph.append(row)
    yield paragraph


def _starts_anew(row: _Row, paragraph: list[_Row], pitch: float, edge: float, body: float) -> bool:
    last, size = paragraph[-1], row.size
    if row.line.middle - last.line.middle > 1.3 * pitch or abs(last.size - size) > (0.08 + 2 * row.error) * size:
        return True
    if row.has_far_parts or last.has_far_parts or row.text[0] in (TICKED, UNTICKED):
        return True
    runs_on = row.text[0].islower() and not last.text.endswith(_SENTENCE_END)
    if runs_on and last.text.endswith(("-", "\xad")):
        return False
    if row.is_item and (
        paragraph[0].is_item or last.text.endswith(_SENTENCE_END) or not re.search(r"[\w–—-]", row.words[0].text)
    ):
        return True
    if _NUMBERED.match(row.text) and _NUMBERED.match(paragraph[0].text):
        return True
    if not runs_on and (
        (row.is_bold != last.is_bold and not row.error) or (_is_labelled(row) and _is_labelled(paragraph[0]))
    ):
        return True
    indent = row.start - last.start
    if abs(indent + row.end - last.end) < 0.5 * size < abs(indent) and last.text[-1].isalpha():  # Both are centred.
        return False
    first_word = size if direction_of(row.text) >= 0 and row.text[0] >= CJK else row.words[0].box.width
    has_room = last.end + first_word + (4 if runs_on else 1.5) * size < edge
    is_stack = edge - min(last.start, row.start) < NARROW * size and not runs_on and len(last.words) < 5
    is_stack &= last.text[-1] < CJK and not (row.is_bold and last.is_bold and row.size > 1.1 * body)
    is_indented = indent > 0.7 * size and len(paragraph) > 1
    is_outdented = indent < -0.7 * size and len(paragraph) > 1
    return has_room or is_stack or (not runs_on and (is_indented or is_outdented))


def _is_labelled(row: _Row) -> bool:
    label = LABEL.match(row.text)
    return label is not None and len(label[0].split()) <= 4


def _blocks(rows: list[_Row], usual: Typography) -> list[Block]:
    first = rows[0]
    if first.has_far_parts:
        return [Block("text", line.box, list(line.words)) for line in _by_label(first.parts)]
    words = usual.spelling.joined(row.words for row in rows)
    block = Block("text", Box.around(row.line.box for row in rows), words)
    text, size = block.text, fmean(row.size for row in rows) / usual.size
    is_short = len(rows) <= 3 and len(text) < 160 and sum(map(str.isalpha, text)) > max(len(text) / 2, 2)
    is_bold = all(row.is_bold for row in rows) and size > NOTE_SIZE and not text.endswith((".", ","))
    # A form or an invoice has no body text, and many sizes that mean little.
    is_large = size >= HEADING_SIZE + 1.5 * first.error + 0.2 * (not usual.has_prose)
    if CAPTION.match(text):
        block.kind = "caption"
    elif (
        is_short
        and not (_is_labelled(first) and not usual.has_prose)
        and (is_large or (is_bold and usual.has_prose and not _is_labelled(first) and not text[0].islower()))
    ):
        block.kind, block.level = "title" if size >= TITLE_SIZE else "heading", 1 if is_large else 2
    elif (
        usual.has_prose
        and size < NOTE_SIZE
        and block.box.top > usual.page.y
        and re.match(r"\d{1,3}\.? ?[^\d.,]|[*†]", text)
    ):
        block.kind = "footnote"
    elif first.is_item and len(words) > 1 and not (words[0].is_struck or re.match(r"[–—-] \W?\d", text)):
        marker = words.pop(0).text
        block.kind, block.marker = "list_item", marker if len(marker) > 1 or marker in "✓*" else ""
    return [block]


def _by_label(parts: Row) -> list[Line]:
    """A form's row may hold several labels, each with its value."""
    groups = grouped(parts, lambda _, part: not (LABEL.match(part.text) or part.text.startswith((TICKED, UNTICKED))))
    return [Line(in_reading_order(word for part in group for word in part.words)) for group in groups]


def _with_depths(blocks: list[Block], size: float) -> list[Block]:
    indents: list[float] = []
    for block in blocks:
        if block.kind == "list_item":
            indents = [*(each for each in indents if each < block.box.left - size), block.box.left]
            block.level = len(indents)
        else:
            indents = []
    return blocks
