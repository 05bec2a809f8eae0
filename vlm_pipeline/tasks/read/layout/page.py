"""The layout of a page: its margins, tables and pictures are taken out, and the rest is read column by column."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from vlm_pipeline.images import Rgb
from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.blocks import UNREADABLE, Block
from vlm_pipeline.tasks.read.layout.columns import Part, flows_of, is_long
from vlm_pipeline.tasks.read.layout.drawing import Drawing, find_drawing
from vlm_pipeline.tasks.read.layout.grid import Row, table_of
from vlm_pipeline.tasks.read.layout.leaders import without_leaders
from vlm_pipeline.tasks.read.layout.margins import line_numbers, running_heads
from vlm_pipeline.tasks.read.layout.paragraphs import (
    CODE_FONT,
    Typography,
    is_set_apart,
    paragraphs_of,
    with_markers_attached,
)
from vlm_pipeline.tasks.read.layout.pictures import take_lines, take_pictures
from vlm_pipeline.tasks.read.layout.running_text import Spelling
from vlm_pipeline.tasks.read.layout.tables import ruled_areas, unruled_table
from vlm_pipeline.tasks.read.running_heads import PAGE_NUMBER
from vlm_pipeline.text_layer.layer import Line, TextLayer, Word, direction_of, rows_of


def lay_out(layer: TextLayer, upright: Rgb) -> list[Block]:
    """Every word of the layer, in blocks in reading order. `upright` is the picture that its boxes fit."""
    lines = [part for line in layer.lines for part in without_leaders(line)]
    size = _body_size(lines) if lines else layer.height / 70
    lines += [_unreadable(box, size) for box in layer.unread]
    usual = _typography(lines, layer.frame.page, size)
    drawing = find_drawing(upright, [*layer.words, *(line.words[0] for line in lines if line.text == UNREADABLE)], size)
    numbers = line_numbers(lines)
    lines = _without(lines, set(numbers))
    stamps = list(layer.stamps)
    found = _take_ruled(drawing, lines, stamps, usual)
    found += take_pictures(drawing.shapes, lines, stamps, usual.page, size)
    head, foot = running_heads(lines, usual.page, size)
    body: list[Part] = [*(line for line in lines if line not in head and line not in foot), *found]
    is_leftwards = direction_of("".join(line.text for line in lines)) < 0
    blocks = [Block("page_header", line.box, list(line.words)) for line in head]
    for flow in flows_of(body, size, is_leftwards) if body else ():
        blocks += _flow(flow, drawing, usual)
    blocks.sort(key=lambda block: block.kind == "footnote")
    blocks += [Block("page_footer", line.box, list(line.words)) for line in foot]
    # A stamp is shown once, as a running foot is, but a number among them is no page number.
    blocks += [
        Block("text" if PAGE_NUMBER.fullmatch(each.text) else "page_footer", each.box, list(each.words))
        for each in stamps
    ]
    if numbers:
        blocks.append(Block("line_numbers", Box.around(word.box for word in numbers), numbers))
    return _with_unread_as_one(blocks)


def _with_unread_as_one(blocks: list[Block]) -> list[Block]:
    merged = []
    for is_unread, group in groupby(blocks, lambda block: set(block.text.split()) == {UNREADABLE}):
        run = list(group)
        words = [word for block in run for word in block.all_words]
        merged += [Block("text", Box.around(block.box for block in run), words)] if is_unread else run
    return merged


def _unreadable(box: Box, size: float) -> Line:
    return Line((Word(UNREADABLE, box, 0, "reader", size, box.y + 0.3 * size),))


def _body_size(lines: Sequence[Line]) -> float:
    sizes = sorted(line.size for line in lines for word in line.words for _ in word.text)
    # Long footnotes or a large table can outweigh the text that they belong to.
    counts = Counter(round(size, 1) for size in sizes)
    common = [size for size, count in counts.items() if count >= len(sizes) / 4]
    return max(*common, sizes[len(sizes) // 2], 1)


def _typography(lines: Sequence[Line], page: Box, size: float) -> Typography:
    long = [line for line in lines if is_long(line)]
    running = sum(line.text[0].isalpha() and not line.text[0].isupper() for line in long)
    typed = sum(bool(CODE_FONT.search(line.words[0].font)) for line in long)
    has_prose = running >= max(min(len(lines) / 20, 3), 1)
    return Typography(page, size, Spelling(line.words for line in lines), has_prose, is_typewritten=typed == len(long))


def _without(lines: Sequence[Line], words: set[Word]) -> list[Line]:
    kept = ((line, tuple(word for word in line.words if word not in words)) for line in lines)
    return [line if len(rest) == len(line.words) else Line(rest) for line, rest in kept if rest]


def _take_ruled(drawing: Drawing, lines: list[Line], stamps: list[Line], usual: Typography) -> list[Block]:
    """The ruled tables and the charts. Their words are removed from `lines` and `stamps`."""
    blocks = []
    for area in sorted(ruled_areas(drawing, lines, usual.size), key=lambda area: -area.box.area):
        if area.is_chart:
            blocks += take_pictures([area.box], lines, stamps, usual.page, usual.size)
        elif any(area.box.holds(line.box) for line in lines):
            # Headings of narrow columns are often set upright.
            upright = [each for each in stamps if area.box.holds(each.box) and each.box.width < 2 * each.size]
            stamps[:] = [each for each in stamps if each not in upright]
            inside = [*take_lines(lines, area.box), *map(_as_level, upright)]
            blocks.append(table_of(inside, area.gutters, drawing.across, usual.spelling))
    return blocks


def _as_level(line: Line) -> Line:
    weakest = min(line.words, key=lambda word: word.confidence)
    return Line((replace(weakest, text=" ".join(each.text for each in line.words), box=line.box, baseline=line.box.y),))


def _flow(parts: list[Part], drawing: Drawing, usual: Typography) -> list[Block]:
    column = Box.around(part.box for part in parts)
    rows = [with_markers_attached(row) for row in rows_of(part for part in parts if isinstance(part, Line))]
    in_order: list[Row | Block] = [*rows, *(part for part in parts if isinstance(part, Block))]
    in_order.sort(key=lambda each: each.box.y if isinstance(each, Block) else each[0].middle)
    blocks: list[Block] = []
    for _, group in groupby(in_order, type):
        run = list(group)
        blocks += [each for each in run if isinstance(each, Block)]
        blocks += _rows([each for each in run if not isinstance(each, Block)], column, drawing, usual)
    return blocks


def _rows(rows: list[Row], column: Box, drawing: Drawing, usual: Typography) -> list[Block]:
    blocks: list[Block] = []
    start = at = 0
    while at < len(rows):
        count = unruled_table(rows, at)
        if count and not is_set_apart(rows[at : at + count], column, usual):
            blocks += paragraphs_of(rows[start:at], column, usual)
            lines = [line for row in rows[at : at + count] for line in row]
            blocks.append(table_of(lines, [], drawing.across, usual.spelling))
            start = at + count
        at += count or 1
    return blocks + paragraphs_of(rows[start:], column, usual)
