"""Reading order: a page as flows, each of which is read from top to bottom.

A white strip between lines may part two columns of text or two columns of a table. It is taken for the first only if
both sides are prose, or if they do not keep to the same rows.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from statistics import fmean

from vlm_pipeline.tasks.read.blocks import Block
from vlm_pipeline.tasks.read.layout.running_text import LIST_MARKER
from vlm_pipeline.text_layer.layer import Line, grouped, rows_of

Part = Line | Block  # A table or a picture is found first, and takes part as a whole.

MIN_GUTTER, PROSE_WIDTH = 0.45, 9  # In font sizes.
NUMBER = re.compile(r"\W*(?:[A-Z]{1,3} ?)?\d[\d\W]*(?:[A-Z]{1,3})?")
CAPTION = re.compile(
    r"(?i:fig(?:ure|\.)|table|tab\.|chart|abb(?:\.|ildung)|[图表]) ?(?:\d[\d.-]*|[IVX]+\b)[.:]? ?[^a-z\s]"
)
LABEL = re.compile(r"[^\W\d][^:：]{0,40}(?<!\d)(?::(?!//)|：)")


class Strip(list[Part]):
    """The parts between two white bands across a region."""

    @cached_property
    def rows(self) -> list[list[Line]]:
        return rows_of(part for part in self if isinstance(part, Line))


def flows_of(parts: Sequence[Part], size: float, is_leftwards: bool) -> list[list[Part]]:
    """Cut at the tallest gutter, and then again in each of the four regions around it."""
    strips = _strips(parts)
    for x, start, end in sorted(_gutters(strips, size), key=lambda each: (each[1] - each[2], each[0])):
        inside = [part for strip in strips[start:end] for part in strip]
        left, right = [part for part in inside if part.box.x < x], [part for part in inside if part.box.x >= x]
        if _are_columns(left, right, size):
            above, below = ([part for strip in each for part in strip] for each in (strips[:start], strips[end:]))
            regions = (above, right, left, below) if is_leftwards else (above, left, right, below)
            return [flow for region in regions if region for flow in flows_of(region, size, is_leftwards)]
    return [list(parts)]


def is_long(line: Line) -> bool:
    """Whether it could be a line of prose."""
    return line.box.width > PROSE_WIDTH * line.size and sum(map(str.isalpha, line.text)) > len(line.text) / 2


def _extent(part: Part) -> tuple[float, float]:
    if isinstance(part, Block):
        return part.box.top, part.box.bottom
    return part.middle - 0.3 * part.size, part.middle + 0.3 * part.size


def _strips(parts: Sequence[Part]) -> list[Strip]:
    def reaches(strip: list[Part], part: Part) -> bool:
        return any(_extent(part)[0] <= _extent(other)[1] for other in reversed(strip))

    return list(map(Strip, grouped(sorted(parts, key=_extent), reaches)))


def _gutters(strips: list[Strip], size: float) -> Iterator[tuple[float, int, int]]:
    """Each upright white strip with parts on both sides: where it lies, and the strips that it runs through."""
    reach = MIN_GUTTER * size / 2
    boxes = [[part.box for part in strip] for strip in strips]
    edges = (
        x
        for strip in boxes
        if len(strip) > 1
        for box in strip
        for x in (box.left - 1.5 * reach, box.right + 1.5 * reach)
    )
    breaks = [at for at in range(1, len(strips)) if _is_apart(strips, at, size)]
    bands = [range(start, end) for start, end in pairwise([0, *breaks, len(strips)])]
    seen = set()
    for x in sorted({round(edge / reach) * reach for edge in edges}):
        is_open = [all(box.right <= x - reach or box.left >= x + reach for box in strip) for strip in boxes]
        for band in (*bands, range(len(strips))):  # Each row of an airy table is a band of its own.
            for run in _runs(band, is_open):
                for at in _table_strips([strips[at] for at in run], x, size):
                    is_open[run[at]] = False
        for run in _runs(range(len(strips)), is_open):
            has_right = [at for at in run if any(box.left > x for box in boxes[at])]
            has_left = [at for at in run if any(box.left < x for box in boxes[at])]
            if not has_left or not has_right:
                continue
            # What stands apart above the left column, or below the right one, belongs to neither.
            # Neither does the short last line of a paragraph above both.
            first = has_left[0] if run[0] in (0, *breaks) else max(has_left[0], has_right[0])
            start = max((at for at in breaks if run[0] < at <= first), default=run[0])
            end = run[-1] + 1
            if end < len(strips):
                end = min((at for at in breaks if has_right[-1] < at < end), default=end)
            key = start, end, sum(box.left < x for strip in boxes[start:end] for box in strip)
            if key not in seen:
                seen.add(key)
                yield x, start, end


def _is_apart(strips: list[Strip], at: int, size: float) -> bool:
    return min(part.box.top for part in strips[at]) - max(part.box.bottom for part in strips[at - 1]) > 1.2 * size


def _runs(places: range, is_open: list[bool]) -> list[list[int]]:
    return [list(run) for value, run in groupby(places, is_open.__getitem__) if value]


def _table_strips(strips: list[Strip], x: float, size: float) -> range:
    """Those of the strips in which the rows of a table run across the gutter."""
    left, right = _rows_beside(strips, x)
    if min(len(left), len(right)) < 2 or (_are_labels(left) and _are_labels(right)):
        return range(0)
    inner = [row[-1] for row in left], [row[0] for row in right]
    if _cuts_sentences(*inner) or _cuts_sentences(*inner[::-1]):
        return range(0)
    if _share_in_line(*inner, size) > 0.8 and any(sum(map(is_long, side)) < 0.2 * len(side) for side in inner):
        return range(len(strips))
    # Whatever stands above them, amounts must not be parted from what they are for.
    amounts = [line for line in inner[1] if NUMBER.fullmatch(line.text) and _share_in_line([line], inner[0], size)]
    if len(amounts) < 2 or _is_prose(inner[0]) or _number_notes(amounts, right):
        return range(0)
    places = [at for at, strip in enumerate(strips) if any(line in strip for line in amounts)]
    has_header = places[0] > 0 and all(_rows_beside([strips[places[0] - 1]], x))
    return range(places[0] - has_header, places[-1] + 1)


def _number_notes(numbers: list[Line], rows: list[list[Line]]) -> bool:
    """Whether they count upwards before lines of text, as in the second column of a page's footnotes."""
    counts = [int(row[0].text) for row in rows if row[0] in numbers and row[0].text.isdecimal() and len(row) == 2]
    return len(counts) == len(numbers) and all(after == before + 1 for before, after in pairwise(counts))


def _rows_beside(strips: list[Strip], x: float) -> tuple[list[list[Line]], list[list[Line]]]:
    left = ([line for line in row if line.box.left < x] for strip in strips for row in strip.rows)
    right = ([line for line in row if line.box.left >= x] for strip in strips for row in strip.rows)
    return list(filter(None, left)), list(filter(None, right))


def _are_columns(left: list[Part], right: list[Part], size: float) -> bool:
    if not left or not right:
        return False
    if _is_mostly_blocks(left) or _is_mostly_blocks(right):
        return True
    rows = [rows_of(part for part in side if isinstance(part, Line)) for side in (left, right)]
    inner = [row[-1] for row in rows[0]], [row[0] for row in rows[1]]
    if all(map(_is_prose, inner)) or all(map(_are_labels, rows)):
        return True
    if _cuts_sentences(*inner) or _cuts_sentences(*inner[::-1]):
        return True
    are_words = all(len(lines) >= 3 and sum(map(_has_words, lines)) > 0.6 * len(lines) for lines in inner)
    return are_words and _share_in_line(*inner, size) <= 0.5


def _cuts_sentences(prose: list[Line], others: list[Line]) -> bool:
    """Whether a paragraph runs on past the other lines, as past a chart's labels. A table's cells begin together."""
    edge = max((line.box.right for line in prose), default=0)
    running = [
        line
        for before, line in pairwise(prose)
        if is_long(before)
        and before.box.right > edge - 4 * line.size
        and line.middle - before.middle < 2 * line.size
        and not line.text[:1].isupper()
        and not LIST_MARKER.fullmatch(line.words[0].text)
    ]
    if len(running) < max(0.6 * len(prose), 3):
        return False
    beside = sum(any(abs(other.middle - line.middle) < 0.8 * line.size for line in running) for other in others)
    return beside > 0.7 * len(others) and not any(
        abs(other.middle - prose[0].middle) < 0.3 * other.size and is_long(other) for other in others
    )


def _are_labels(rows: list[list[Line]]) -> bool:
    return sum(bool(LABEL.match(row[0].text)) for row in rows) >= max(0.6 * len(rows), 2)


def _share_in_line(left: list[Line], right: list[Line], size: float) -> float:
    """The share of the shorter side's lines that have one at their height on the other."""
    fewer, more = sorted((left, right), key=len)
    return fmean(
        any(
            abs(_middle(line, other) - _middle(other, line)) < 0.25 * size
            for other in more
            if abs(other.middle - line.middle) < size
        )
        for line in fewer
    )


def _middle(line: Line, other: Line) -> float:
    """The line's height at its end that faces the other."""
    return min(line.words[0], line.words[-1], key=lambda word: abs(word.box.x - other.box.x)).middle


def _has_words(line: Line) -> bool:
    return sum(map(str.isalpha, line.text)) >= 4


def _is_prose(lines: list[Line]) -> bool:
    """A table's long cells begin with capitals, where many lines of prose begin in the middle of a sentence."""
    long = list(filter(is_long, lines))
    if len(long) < max(0.4 * len(lines), 3):
        return False
    running = sum(line.text[0].isalpha() and not line.text[0].isupper() for line in long)
    return running >= 0.25 * len(long) or running >= 4


def _is_mostly_blocks(side: list[Part]) -> bool:
    blocks = sum(part.box.area for part in side if isinstance(part, Block))
    return blocks > 2 * sum(part.box.area for part in side if isinstance(part, Line))
