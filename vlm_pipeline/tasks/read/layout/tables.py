"""Where a page's tables are: within crossing rules, or in rows that leave the same gaps."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.layout.columns import CAPTION, LABEL, is_long
from vlm_pipeline.tasks.read.layout.drawing import Drawing
from vlm_pipeline.tasks.read.layout.grid import Gutter, Row, white_gutters
from vlm_pipeline.text_layer.layer import Line, grouped, rows_of

MAX_ROW_GAP = 3.5  # Font sizes from one row of a table without rules to the next.
RECENT_ROWS = 12  # Whose gaps the next row must share.
MAX_SINGLE_ROWS = 5  # Rows in a row that have only one cell.


class RuledArea(NamedTuple):
    """A place where upright rules stand between words."""

    box: Box
    gutters: list[Gutter]
    is_chart: bool


def ruled_areas(drawing: Drawing, lines: Sequence[Line], size: float) -> Iterator[RuledArea]:
    """The tables that have upright rules, and the charts whose bars and grids look much like them."""
    words = [word.box for line in lines for word in line.words]
    for across, down in _crossing(drawing, size):
        frame = Box.around([*across, *down])
        rules = [rule for rule in down if frame.left + size < rule.x < frame.right - size]
        if not rules:
            continue
        top, bottom = min(rule.top for rule in rules), max(rule.bottom for rule in rules)
        level = [rule for rule in across if top - size < rule.y < bottom + size]
        box = Box.around([*level, *rules])._replace(top=top, bottom=bottom)
        inside = [line for line in lines if any(box.holds(word.box) for word in line.words)]
        if len(rows_of(inside)) < 2 or not level:
            continue
        gutters = _gutters(rules, box, size)
        uneven = len(_gutters(rules, box, size, 0)) - len(gutters)
        edges = [box.left, *(gutter.left for gutter in gutters), box.right]
        filled = [any(box.holds(word) and a < word.x < b for word in words) for a, b in pairwise(edges)]
        has_rows = any(top + size < rule.y < bottom - size for rule in level)
        if filled.count(False) > max(len(filled) / 4, 1) or uneven > max(len(gutters) / 2, 3):
            yield RuledArea(box, [], is_chart=True)
        elif _has_full_row(inside, gutters) and (has_rows or sum(map(is_long, inside)) < len(inside) / 3):
            yield RuledArea(box, gutters, is_chart=False)


def _has_full_row(lines: Sequence[Line], gutters: Sequence[Gutter]) -> bool:
    boxes = (Box.around(line.box for line in row) for row in rows_of(lines))
    return any(box.left < gutter.left < box.right for box in boxes for gutter in gutters)


def _crossing(drawing: Drawing, size: float) -> list[tuple[list[Box], list[Box]]]:
    """The sets of level and upright rules that touch each other."""
    groups: list[tuple[set[Box], list[Box]]] = []
    for rule in drawing.down:
        reach = rule.grown(size / 2)
        across, down = {each for each in drawing.across if reach.overlaps(each)}, [rule]
        for group in [group for group in groups if not group[0].isdisjoint(across)]:
            groups.remove(group)
            across, down = across | group[0], down + group[1]
        if across:
            groups.append((across, down))
    return [(sorted(across), down) for across, down in groups]


def _gutters(rules: Sequence[Box], box: Box, size: float, share: float = 0.4) -> list[Gutter]:
    """The rules that stand in line and together cover this share of the height."""
    groups = grouped(sorted(rules, key=lambda rule: rule.x), lambda group, rule: rule.x - group[-1].x < 0.7 * size)
    tall = (group for group in groups if sum(rule.height for rule in group) > share * box.height)
    return [Gutter(group[0].x, group[-1].x, tuple(group)) for group in tall]


def unruled_table(rows: Sequence[Row], start: int) -> int:
    """How many rows from `start` on make a table. It is 0 if none begins there."""
    if len(rows[start]) < 2:
        return 0
    end, gutters = start + 1, white_gutters(rows[start : start + 1])
    for at in range(start + 1, len(rows)):
        row, size = rows[at], rows[at][0].size
        if row[0].middle - rows[at - 1][0].middle > MAX_ROW_GAP * size or at - end > MAX_SINGLE_ROWS:
            break
        crossed = sum(
            any(line.box.left < each.left and each.right < line.box.right for line in row) for each in gutters
        )
        shared = sum(any(a.box.right < e.right and e.left < b.box.left for e in gutters) for a, b in pairwise(row))
        if len(row) > 1 and shared and crossed <= shared:
            end, gutters = at + 1, white_gutters(rows[max(start, at - RECENT_ROWS) : at + 1]) or gutters
        elif CAPTION.match(row[0].text) or crossed > (len(gutters) > 2) or (len(row) > 1 and not shared):
            break
    full = [row for row in rows[start:end] if len(row) > 1]
    is_enough = len(full) > 2 or (len(full) == 2 and len(full[0]) == len(full[1]) == len(gutters) + 1 > 2)
    if not gutters or not is_enough or _are_labelled(full):
        return 0
    while end < len(rows) and _is_rest_of_cell(rows[end], rows[end - 1], gutters):
        end += 1
    return end - start


def _are_labelled(rows: Sequence[Row]) -> bool:
    """Labels with their values read better as lines."""
    first = sum(row[0].text.endswith((":", "：")) or row[1].text.startswith(":") for row in rows)
    lines = [line for row in rows for line in row]
    return first > len(rows) / 2 or sum(bool(LABEL.match(line.text)) for line in lines) > len(lines) / 3


def _is_rest_of_cell(row: Row, above: Row, gutters: Sequence[Gutter]) -> bool:
    line = row[0]
    is_close = len(row) == 1 and line.middle - above[0].middle < 1.45 * line.size
    is_inside = not any(line.box.left < each.left and each.right < line.box.right for each in gutters)
    is_close &= line.box.left > gutters[0].left or abs(line.size - above[0].size) < 0.1 * line.size
    return is_close and is_inside and not LABEL.match(line.text)
