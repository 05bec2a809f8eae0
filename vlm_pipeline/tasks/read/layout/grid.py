"""The cells of a table, from its lines and whatever rules it has."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.blocks import Block, Cell
from vlm_pipeline.tasks.read.layout.columns import LABEL, NUMBER
from vlm_pipeline.tasks.read.layout.running_text import Spelling
from vlm_pipeline.tasks.read.records import AMOUNT
from vlm_pipeline.text_layer.layer import Line, Word, in_reading_order, rows_of

Row = list[Line]
Span = tuple[int, int]  # A cell's first and last column.

MAX_HEADER_ROWS = 3


class Gutter(NamedTuple):
    """The white or the rule between two columns."""

    left: float
    right: float
    rules: tuple[Box, ...] = ()

    def is_ruled_at(self, y: float) -> bool:
        return any(rule.top <= y <= rule.bottom for rule in self.rules)


@dataclass
class _TextRow:
    """The words of one row of print, by the columns that they lie in."""

    middle: float
    cells: dict[Span, list[Word]] = field(default_factory=dict)

    def text(self, span: Span) -> str:
        return " ".join(word.text for word in self.cells[span])

    @property
    def numbers(self) -> set[Span]:
        return {span for span in self.cells if NUMBER.fullmatch(self.text(span))}


def white_gutters(rows: Sequence[Row], known: Sequence[Gutter] = ()) -> list[Gutter]:
    """Add to the known gutters each place where more rows have a gap than run across it."""
    gaps = [(a.box.right, b.box.left) for row in rows for a, b in pairwise(row) if a.box.right < b.box.left]
    gaps = [gap for gap in gaps if not any(gap[0] < each.right and each.left < gap[1] for each in known)]
    spans = np.array([(line.box.left, line.box.right) for row in rows for line in row])
    gutters, open_gaps = list(known), np.array(gaps).reshape(-1, 2)
    while len(open_gaps):
        places = np.unique(np.concatenate([np.ceil(open_gaps[:, 0] + 0.01), np.floor(open_gaps[:, 1] - 0.01)]))[:, None]
        votes = (open_gaps[:, 0] < places) & (places < open_gaps[:, 1])
        crossings = ((spans[:, 0] < places) & (places < spans[:, 1])).sum(axis=1)
        scores = votes.sum(axis=1) - crossings * (2 if known else 1)
        best = int(scores.argmax())
        if scores[best] < (2 if known else 1):
            break
        chosen = open_gaps[votes[best]]
        gutters.append(Gutter(float(chosen[:, 0].max()), float(chosen[:, 1].min())))
        open_gaps = open_gaps[~votes[best]]
    return sorted(gutters)


def table_of(lines: Sequence[Line], ruled: Sequence[Gutter], across: Sequence[Box], spelling: Spelling) -> Block:
    """Make a table of lines. `ruled` are its upright rules, and `across` the page's level ones."""
    rows = rows_of(part for line in lines for part in _cut_at_rules(line, ruled))
    box, size = Box.around(line.box for line in lines), median(line.size for line in lines)
    gutters = white_gutters(rows, ruled)
    text_rows = [_by_column(row, gutters) for row in rows]
    between = [[rule for rule in across if a.middle < rule.y < b.middle] for a, b in pairwise(text_rows)]
    is_parted = [_covered(rules, box.left, box.right) > 0.5 for rules in between]
    edges = [box.left, *((each.left + each.right) / 2 for each in gutters), box.right]
    if not ruled:
        for row, below, rules in zip(text_rows[:MAX_HEADER_ROWS], text_rows[1:], between, strict=False):
            has_amount = any(AMOUNT.search(row.text(span)) for span in row.cells)
            if len(row.cells) <= len(below.cells) / 2 + 1 < len(below.cells) and not has_amount:
                _widen_to_neighbours(row, below)
            _widen_to_rules(row, rules, edges)
        for row in text_rows[MAX_HEADER_ROWS if any(is_parted) else 0 :]:  # Such a line is merely long.
            row.cells = {(first, first): words for (first, _), words in row.cells.items()}
    groups = _groups(text_rows, is_parted, size)
    cells = _cells(groups, len(gutters) + 1, spelling)
    return Block("table", box, cells=_with_tall_cells(cells, groups, gutters, across, box) if ruled else cells)


def _widen_to_rules(row: _TextRow, below: Sequence[Box], edges: Sequence[float]) -> None:
    """A short rule under a header shows which columns it stands for."""
    for rule in below:
        columns = [
            at for at, (left, right) in enumerate(pairwise(edges)) if rule.left < (left + right) / 2 < rule.right
        ]
        over = [span for span in row.cells if span[0] in columns or span[1] in columns]
        if len(over) == 1 and 1 < len(columns) < len(edges) - 1:
            row.cells[min(columns[0], over[0][0]), max(columns[-1], over[0][1])] = row.cells.pop(over[0])
    row.cells = dict(sorted(row.cells.items()))


def _widen_to_neighbours(row: _TextRow, below: _TextRow) -> None:
    """A header that is centred over two cells of the next row stands for both."""
    places = {span: Box.around(word.box for word in words) for span, words in below.cells.items() if span[0]}
    for span, words in list(row.cells.items()):
        box, size = Box.around(word.box for word in words), words[0].size
        for left, right in pairwise(places):
            both = left[0], right[1]
            is_free = not any(other != span and other[0] <= both[1] and both[0] <= other[1] for other in row.cells)
            is_centred = abs(Box.around([places[left], places[right]]).x - box.x) < size
            if is_centred and is_free and both[0] <= span[0] <= span[1] <= both[1]:
                row.cells[both] = row.cells.pop(span)
                break


def _cut_at_rules(line: Line, ruled: Sequence[Gutter]) -> list[Line]:
    places = [each.left for each in ruled if each.is_ruled_at(line.middle)]
    parts: dict[int, list[Word]] = {}
    for word in line.words:
        parts.setdefault(sum(x < word.box.x for x in places), []).append(word)
    return [Line(tuple(words)) for words in parts.values()]


def _covered(rules: Sequence[Box], left: float, right: float) -> float:
    """The share of the way from `left` to `right` along which there is a rule."""
    places = np.linspace(left, right, 50)
    return float(np.mean([any(rule.left <= x <= rule.right for rule in rules) for x in places])) if rules else 0


def _by_column(row: Row, gutters: Sequence[Gutter]) -> _TextRow:
    result = _TextRow(median(line.middle for line in row))
    for line in row:
        for part in _cut_at_gutters(line, gutters, is_full=len(row) > max(len(gutters) / 2, 2)):
            first, last = _span(part, gutters)
            words = list(part.words)
            for other in [span for span in result.cells if span[1] >= first]:
                first, last = min(first, other[0]), max(last, other[1])
                words = list(in_reading_order(result.cells.pop(other) + words))
            result.cells[first, last] = words
    return result


def _cut_at_gutters(line: Line, gutters: Sequence[Gutter], is_full: bool) -> list[Line]:
    """Cells that nearly touch were taken for one line. In a row with few cells, such a line spans its columns."""
    first, last = _span(line, gutters)
    words = sorted(line.words, key=lambda word: word.box.left)
    for gutter in gutters[first:last]:
        costs = {}
        for at, (before, after) in enumerate(pairwise(words), 1):
            gap = after.box.left - before.box.right
            are_numbers = NUMBER.fullmatch(before.text) and NUMBER.fullmatch(after.text)
            is_inside = before.box.right < gutter.right and after.box.left > gutter.left
            if is_inside and not gutter.rules and (is_full or are_numbers or gap > 0.5 * line.size):
                costs[at] = min(abs(before.box.right - gutter.left), abs(after.box.left - gutter.right)) - 3 * gap
        if costs:
            at = min(costs, key=costs.__getitem__)
            halves = (Line(in_reading_order(half)) for half in (words[:at], words[at:]))
            return [part for half in halves for part in _cut_at_gutters(half, gutters, is_full)]
    return [line]


def _span(line: Line, gutters: Sequence[Gutter]) -> Span:
    first = last = sum((each.left + each.right) / 2 < line.box.x for each in gutters)

    def is_crossed(gutter: Gutter) -> bool:
        if gutter.rules:
            return not gutter.is_ruled_at(line.middle) and any(each.is_ruled_at(line.middle) for each in gutters)
        return line.box.left < gutter.left - line.size / 4 and line.box.right > gutter.right + line.size / 4

    while first and is_crossed(gutters[first - 1]):
        first -= 1
    while last < len(gutters) and is_crossed(gutters[last]):
        last += 1
    return first, last


def _groups(rows: list[_TextRow], is_parted: list[bool], size: float) -> list[list[_TextRow]]:
    """The rows of print that make each row of the table."""
    bands = [[rows[0]]]
    for row, has_rule in zip(rows[1:], is_parted, strict=True):
        if has_rule:
            bands.append([])
        bands[-1].append(row)
    pitches = sorted(b.middle - a.middle for a, b in pairwise(rows))
    groups = []
    for band in bands:
        is_small = len(band) <= (0.6 if len(bands) > 3 else 0.5) * len(rows)
        is_one_row = len(bands) > 1 and is_small and not any(a.numbers & b.numbers for a, b in pairwise(band))
        is_one_row &= band is bands[0] or len(bands) > 2
        groups.append([band[0]])
        for row in band[1:]:
            if _fits(row, groups[-1]) and (
                is_one_row or _continues(row, groups[-1], pitches[-1 - len(pitches) // 4], size)
            ):
                groups[-1].append(row)
            else:
                groups.append([row])
    return groups


def _fits(row: _TextRow, group: list[_TextRow]) -> bool:
    """Whether no cell of the row lies under one that spans it and its neighbour, as a heading over two does."""
    return not any(
        sum(first <= span[0] <= last for span in row.cells) > 1 for above in group for first, last in above.cells
    )


def _continues(row: _TextRow, group: list[_TextRow], wide_pitch: float, size: float) -> bool:
    """Whether a row holds the further lines of cells, where no rule tells."""
    pitch, filled = row.middle - group[-1].middle, {span for each in group for span in each.cells}
    if any(row.numbers & each.numbers for each in group):
        return False
    if filled == {(0, 0)} and (0, 0) in row.cells and len(row.cells) > 1:  # A heading, or the start of a long label.
        return pitch < 1.7 * size and row.text((0, 0))[0].islower()
    if pitch < 0.9 * size:  # Cells are centred beside taller ones.
        return True
    if pitch > 1.7 * size:
        return False
    if any(LABEL.match(row.text(span)) for span in row.cells):
        return False
    has_digits = any(letter.isdigit() for span in row.cells for letter in row.text(span))
    if wide_pitch > 1.3 * pitch and (len(row.cells) < len(filled) or not has_digits):
        return True
    runs_on = all(row.text(span)[0].islower() or row.text(span)[0] in "(&" for span in row.cells)
    lacks_first = min(row.cells)[0] > min(filled)[0]
    return len(row.cells) < len(filled) and not row.numbers and (runs_on or lacks_first)


def _cells(groups: list[list[_TextRow]], width: int, spelling: Spelling) -> list[Cell]:
    cells = []
    for number, group in enumerate(groups):
        spans = sorted({span for row in group for span in row.cells})
        column = 0
        while column < width:
            last = column
            for first, end in spans:
                last = max(last, end) if column <= first <= last else last
            lines = (words for row in group for span, words in row.cells.items() if column <= span[0] <= last)
            cells.append(Cell(spelling.joined(lines), number, column, 1, last - column + 1, is_header=not number))
            column = last + 1
    if any(AMOUNT.search(word.text) for cell in cells if cell.is_header for word in cell.words):
        return [replace(cell, is_header=False) for cell in cells]
    return cells


def _with_tall_cells(
    cells: list[Cell], groups: list[list[_TextRow]], gutters: Sequence[Gutter], across: Sequence[Box], box: Box
) -> list[Cell]:
    """Merge a cell with the one above it where the rule between their rows leaves out their column."""
    lefts, rights = [box.left, *(each.right for each in gutters)], [*(each.left for each in gutters), box.right]
    above: dict[Span, Cell] = {}
    kept = []
    for cell in cells:
        span = cell.column, cell.column + cell.columns - 1
        upper = above.get(span)
        if upper and upper.row + upper.rows == cell.row:
            top, bottom = groups[cell.row - 1][-1].middle, groups[cell.row][0].middle
            rules = [rule for rule in across if top < rule.y < bottom]
            is_ruled_elsewhere = _covered(rules, box.left, box.right) > 0.3
            runs_on = not upper.words or not cell.words or cell.words[0].text[0].islower()
            if runs_on and is_ruled_elsewhere and _covered(rules, lefts[span[0]], rights[span[1]]) < 0.2:
                upper.words += cell.words
                upper.rows += 1
                continue
        above[span] = cell
        kept.append(cell)
    return kept
