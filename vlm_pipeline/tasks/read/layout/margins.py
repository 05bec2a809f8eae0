"""What stands around the text of a page: running heads, page numbers and line numbers."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.layout.columns import is_long
from vlm_pipeline.tasks.read.running_heads import PAGE_NUMBER
from vlm_pipeline.text_layer.layer import Line, Word, rows_of

MARGIN = 0.115  # The share of the page's height within which a running head lies.
SMALL, LARGE = 0.93, 1.2  # Font sizes beside the body's.
MIN_LINE_NUMBERS = 4


def running_heads(lines: Sequence[Line], page: Box, size: float) -> tuple[list[Line], list[Line]]:
    """The first and the last row, if they stand apart in the margin with small print or a page number."""
    rows = rows_of(lines)
    if len(rows) < 2:
        return [], []
    pitches = [b[0].middle - a[0].middle for a, b in pairwise(rows)]
    apart = max(1.8 * size, 1.3 * median(pitches) if len(pitches) > 3 else 0)
    is_top = rows[0][0].box.bottom < MARGIN * page.height and pitches[0] > apart
    is_centred_number = len(rows[-1]) == 1 and rows[-1][0].text.isdigit() and abs(rows[-1][0].box.x - page.x) < 2 * size
    is_foot = (
        rows[-1][0].box.top > (1 - MARGIN * (1.5 if is_centred_number else 1)) * page.height and pitches[-1] > apart
    )
    # At the foot of a page, a label with a number far from it is as likely to be a total.
    head = rows[0] if is_top and _is_furniture(rows[0], [rows[0][0], rows[0][-1]], size) else []
    foot = rows[-1] if is_foot and _is_furniture(rows[-1], rows[-1][:1], size) else []
    return head, foot


def _is_furniture(row: list[Line], ends: list[Line], size: float) -> bool:
    if row[-1].text.endswith(".") or (len(row) > 1 and row[0].size < 0.85 * row[1].size):  # A footnote.
        return False
    is_numbered = any(PAGE_NUMBER.fullmatch(line.text) for line in ends)
    if is_numbered and len(row) == 1:
        return True
    return max(line.size for line in row) < (LARGE if is_numbered else SMALL) * size


def line_numbers(lines: Sequence[Line]) -> list[Word]:
    """The numbers in a margin that count the lines of prose, as in court papers and manuscripts."""
    rows = [sorted((word for line in row for word in line.words), key=lambda w: w.box.left) for row in rows_of(lines)]
    return [*_counting(rows, 1), *_counting([row[::-1] for row in rows], -1)]


def _counting(rows: list[list[Word]], inwards: int) -> list[Word]:
    numbered = [(at, row) for at, row in enumerate(rows) if row[0].text.isdecimal() and len(row[0].text) < 5]
    if len(numbered) < MIN_LINE_NUMBERS:
        return []
    x, size = median(row[0].box.x for _, row in numbered), numbered[0][1][0].size
    numbered = [(at, row) for at, row in numbered if abs(row[0].box.x - x) < size]
    steps = [(int(b[0].text) - int(a[0].text), j - i) for (i, a), (j, b) in pairwise(numbered)]
    if sum(step == rows_on and step in (1, 5, 10) for step, rows_on in steps) < max(
        MIN_LINE_NUMBERS - 1, 0.7 * len(steps)
    ):
        return []
    numbers = [row[0] for _, row in numbered]
    rest = [[word for word in row if word not in numbers] for row in rows[numbered[0][0] : numbered[-1][0] + 1]]
    text = [row for row in rest if row]
    if not text or any(inwards * (row[0].box.x - x) < size for row in text):
        return []
    # The items of a list and the rows of a table each begin anew, and a table's rows have gaps or numbers.
    lines = [Line(tuple(row[::inwards])) for row in text]
    has_gaps = sum(any(b.box.left - a.box.right > 2 * size for a, b in pairwise(line.words)) for line in lines)
    running = sum(is_long(before) and after.text[:1].islower() for before, after in pairwise(lines))
    words = [word.text for line in lines for word in line.words]
    if sum(word[0].isdigit() for word in words) > 0.15 * len(words):
        return []
    return numbers if running >= 0.25 * len(lines) and has_gaps < 0.25 * len(lines) else []
