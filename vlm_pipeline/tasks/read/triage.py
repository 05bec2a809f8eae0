"""Which part of a PDF's page is plain prose, and which band of it needs the model. In doubt, all of it does."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from vlm_pipeline.tasks.read.blocks import FURNITURE, Block, Box, insert_in_order
from vlm_pipeline.tasks.read.page import PageImage
from vlm_pipeline.tasks.read.prose_layout import blocks_of, furniture_kind
from vlm_pipeline.tasks.read.text_layer import LIST_MARKER, TextLine, lines_of

MAX_RULES, RULE_WIDTH = 3, 0.005  # the width is a share of the page's height
MIN_DRAWN_MARKS = 24  # from which print that the layer lacks is more than a logo
COLUMN_WORDS = 4  # in the usual line of a column of prose. A table's has fewer
MAX_BAND = 0.65  # of the height of the page's ink

_MATHS_FONT, _CODE_FONT = re.compile(r"math|cmmi|cmsy|cmex"), re.compile(r"cmtt|mon[ol]|courier|consol|menlo")
_MATHS = re.compile(r"[∀-⋿]")


class Triage(NamedTuple):
    above: list[Block]
    band: Box | None
    below: list[Block]


def triage(page: PageImage) -> Triage | None:
    level, stamps = ([word for word in page.visible if word.is_level == is_level] for is_level in (True, False))
    if not level:
        return None
    lines, size, area = lines_of(level), page.ink.page, Box.around(word.box for word in level)
    body = [line for line in lines if not furniture_kind(line, lines, size)]
    pictures, drawings = _graphics(page, has_rows=any(map(_has_columns, body)))
    hard = [*drawings, *_hard_lines(body), *(word.box for word in page.visible if not word.is_trusted)]
    hard += [word.box for word in stamps if area.holds(word.box)]
    blocks, content = blocks_of(lines, lines, size), page.ink.content()
    band = _band(hard, [*(each.box for each in blocks), *pictures], content, page.ink.print_height) if hard else None
    if band and band.height > MAX_BAND * content.height:
        return None

    def is_outside(box: Box) -> bool:
        return not (band and band.holds(box))

    prose = [line for line in body if is_outside(line.box)]
    downwards = sorted(prose, key=lambda line: line.baseline)
    if all(b.baseline - a.baseline > 0.8 * min(a.size, b.size) for a, b in pairwise(downwards)):
        prose = downwards  # one column, whatever the file's order
    blocks = blocks_of([*prose, *(line for line in lines if line not in body and is_outside(line.box))], lines, size)
    for box in filter(is_outside, pictures):
        insert_in_order(blocks, Block("picture", box))
    at = sum(not band or block.box.top < band.top for block in blocks)
    is_split = not band or all(block.box.top < band.top for block in blocks[:at] if block.kind not in FURNITURE)
    if not is_split or not _is_in_order(prose):
        return None
    margin = [Block("page_header", each.box, each.text) for each in lines_of(stamps) if is_outside(each.box)]
    return Triage(margin + blocks[:at], band, blocks[at:])


def _band(hard: Sequence[Box], others: Sequence[Box], content: Box, reach: float) -> Box:
    """Across the page, through all that is hard, any short block beside it, and every block that this would cut."""
    band = Box.around(hard)
    beside = (box for box in others if box.top < band.bottom + reach and box.bottom > band.top - reach)
    band = Box.around([band, *(box for box in beside if box.height < 6 * reach)])
    while near := [box for box in others if box.top < band.bottom and box.bottom > band.top]:
        band, others = Box.around([band, *near]), [box for box in others if box not in near]
    top = max([0, band.top - 2 * reach, *(box.bottom for box in others if box.bottom <= band.top)])
    bottom = min([content.bottom, band.bottom + 2 * reach, *(box.top for box in others if box.top >= band.bottom)])
    return content._replace(top=top, bottom=bottom)


def _hard_lines(lines: Sequence[TextLine]) -> Iterator[Box]:
    """Tables' rows, formulas and code."""
    for line in lines:
        maths = [word for word in line.words if _MATHS.search(word.text) or _MATHS_FONT.search(word.font)]
        is_formula = any(word.text not in "•∗†‡§" for word in maths)
        if _has_columns(line) or is_formula or all(_CODE_FONT.search(word.font) for word in line.words):
            yield line.box


def _graphics(page: PageImage, has_rows: bool) -> tuple[list[Box], list[Box]]:
    """Pictures without words, and whatever else is drawn but a few rules and plain grounds."""
    graphics, thin = page.graphics, RULE_WIDTH * page.ink.page.height
    pictures: list[Box] = []
    rules = []
    hard = [box for box in graphics.text_outside([]) if graphics.count_in(box) >= MIN_DRAWN_MARKS]
    for box in graphics.figures():
        if box.height < thin:
            rules.append(box)
        elif any(box.holds(word.box) for word in page.visible):
            hard += [] if graphics.is_plain(box.grown(-2 * thin)) and not has_rows else [box]
        else:  # a small one is a table's rule, a tick, or what was typed into a form
            (hard if min(box.width, box.height) < 6 * thin else pictures).append(box)
    if has_rows or len(rules) > MAX_RULES:  # but for those that set off running heads
        hard += [box for box in rules if 0.1 < box.top / page.ink.page.height < 0.88]
    return pictures, hard


def _has_columns(line: TextLine) -> bool:
    first, *rest = line.cells()
    return len(rest) > bool(LIST_MARKER.fullmatch(first) or re.fullmatch(r"[\d.]{1,7}", first))


def _is_in_order(lines: Sequence[TextLine]) -> bool:
    """Whether the file's order runs down each column, and on to the next."""
    columns = [list(lines[:1])]
    for before, line in pairwise(lines):
        if line.baseline > before.baseline:
            columns[-1].append(line)
        elif line.box.left > before.box.right:
            columns.append([line])
        else:
            return False
    return len(columns) == 1 or all(
        len(each) > 3 and median(len(line.words) for line in each) >= COLUMN_WORDS for each in columns
    )
