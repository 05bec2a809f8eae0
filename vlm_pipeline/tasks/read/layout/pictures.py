"""Pictures and charts, with the labels that stand in and around them."""

from collections.abc import Sequence

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.blocks import UNREADABLE, Block
from vlm_pipeline.tasks.read.layout.columns import CAPTION, is_long
from vlm_pipeline.text_layer.layer import Line, rows_of

MAX_PRINT = 0.2  # The share of a picture that its labels may cover.
LABEL_WORDS, LABEL_REACH = 3, 3  # The reach is in font sizes.


def take_pictures(places: Sequence[Box], lines: list[Line], stamps: list[Line], page: Box, size: float) -> list[Block]:
    """Make a picture of each place that holds no prose, and remove its labels from `lines` and `stamps`."""
    at_edge = [box for box in places if box.grown(size) != box.grown(size).within(page)]
    if at_edge and lines:  # These are the surroundings of a photographed page.
        content = Box.around(line.box for line in lines)
        places = [box for box in places if content.holds(box) and box not in at_edge]
    blocks: list[Block] = []
    for box in sorted(places, key=lambda box: -box.area):
        inside = [line for line in lines if box.overlaps(line.box)]
        is_text = sum(map(is_long, inside)) > 2 or sum(line.box.area for line in inside) > MAX_PRINT * box.area
        if is_text or any(each.box.overlaps(box) for each in blocks):
            continue
        labels = take_lines(lines, box)
        if len(labels) > 2:
            labels += _take_labels_around(lines, Box.around([box, *(line.box for line in labels)]), size)
        place = Box.around([box, *(line.box for line in labels)])
        labels = [line for row in rows_of(labels) for line in row] + take_lines(stamps, place.grown(2 * size))
        words = [word for line in labels for word in line.words if word.text != UNREADABLE]
        blocks.append(Block("picture", place, words))
    return blocks


def take_lines(lines: list[Line], box: Box) -> list[Line]:
    """Remove the lines that lie in a box from the list, and return them."""
    taken = [line for line in lines if box.holds(line.box)]
    lines[:] = [line for line in lines if not box.holds(line.box)]
    return taken


def _take_labels_around(lines: list[Line], chart: Box, size: float) -> list[Line]:
    """A chart's scales and key are short lines close to it. They end where anything longer stands."""

    def distance(line: Line) -> float:
        return max(abs(line.box.x - chart.x) / chart.width, abs(line.box.y - chart.y) / chart.height)

    prose = [line.box for line in lines if is_long(line)]
    labels, box = [], chart
    for line in sorted(lines, key=distance):
        wider = Box.around([box, line.box])
        is_label = len(line.words) <= LABEL_WORDS and line.size < 1.05 * size and not CAPTION.match(line.text)
        if is_label and box.grown(LABEL_REACH * size).overlaps(line.box) and not any(map(wider.overlaps, prose)):
            labels.append(line)
            box = wider
    lines[:] = [line for line in lines if line not in labels]
    return labels
