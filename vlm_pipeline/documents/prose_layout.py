"""The blocks of a page of plain prose, from its text layer alone. Any doubt leaves the page to the model."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from vlm_pipeline.documents.blocks import Block, Box, Kind, insert_in_order
from vlm_pipeline.documents.ink import Ink
from vlm_pipeline.documents.text_layer import LIST_MARKER, TextLine, Word, joined, lines_of

MARGIN = 0.115  # of the page's height, within which a running head lies
MAX_RULES, RULE_WIDTH = 3, 0.005  # the width is a share of the page's height
MIN_DRAWN_MARKS = 24  # from which print that the layer lacks is more than a logo
COLUMN_WORDS = 4  # in the usual line of a column of prose. A table's has fewer
TITLE_SIZE, HEADING_SIZE, NOTE_SIZE = 1.6, 1.12, 0.93  # beside the body's

_SPECIAL_FONT = re.compile(r"math|cmmi|cmsy|cmex|cmtt|mono|courier|consol|menlo")
_MATHS = re.compile(r"[∀-⋿]")
_PAGE_NUMBER = re.compile(r"^(?:\d{1,4}|[ivxlc]{1,6})\b|\b(?:\d{1,4}|[ivxlc]{1,6})$")


def prose_blocks(words: Sequence[Word], graphics: Ink) -> list[Block] | None:
    """`words` are the visible ones, and `graphics` is the page without them."""
    level, stamps = ([word for word in words if word.is_level == is_level] for is_level in (True, False))
    if not level or not all(word.is_trusted for word in words) or (pictures := _pictures(level, graphics)) is None:
        return None
    if any(_MATHS.search(word.text) or (_SPECIAL_FONT.search(word.font) and word.text != "•") for word in words):
        return None
    lines, text_area = lines_of(level), Box.around(word.box for word in level)
    body = [line for line in lines if not furniture_kind(line, lines, graphics.page)]
    if any(map(_has_columns, body)) or not _is_in_order(body) or any(text_area.holds(word.box) for word in stamps):
        return None
    blocks = blocks_of(lines, lines, graphics.page)
    for box in pictures:
        insert_in_order(blocks, Block("picture", box))
    return [Block("page_header", line.box, line.text) for line in lines_of(stamps)] + blocks


def blocks_of(chosen: Sequence[TextLine], lines: Sequence[TextLine], page: Box) -> list[Block]:
    """Of some of a page's `lines`."""
    furniture = {line: kind for line in chosen if (kind := furniture_kind(line, lines, page))}
    size = _body_size(lines)
    blocks = [_block(each, size, page) for each in _paragraphs([line for line in chosen if line not in furniture])]
    for line, kind in furniture.items():
        blocks.insert(0 if kind == "page_header" else len(blocks), Block(kind, line.box, line.text))
    return blocks


def furniture_kind(line: TextLine, lines: Sequence[TextLine], page: Box) -> Kind | None:
    """A running head stands apart at the very top or bottom, and has a page number or small print."""
    box = line.box
    is_top = box.bottom < MARGIN * page.height
    if not is_top and box.top < (1 - MARGIN) * page.height:
        return None
    inwards = [(other.baseline - line.baseline) * (1 if is_top else -1) for other in lines]
    others, size = [distance for distance in inwards if abs(distance) > line.size], _body_size(lines)
    if not others or min(others) < 1.8 * line.size or line.text.endswith("."):
        return None
    is_note = not is_top and len(line.words) > 1 and line.words[0].size < 0.85 * line.size
    is_numbered = line.size < HEADING_SIZE * size and bool(_PAGE_NUMBER.search(line.text))
    if is_note or not (is_numbered or line.size < NOTE_SIZE * size or line.text.isdigit()):
        return None
    return "page_header" if is_top else "page_footer"


def _body_size(lines: Sequence[TextLine]) -> float:
    sizes: Counter[float] = Counter()
    for line in lines:
        sizes[round(line.size, 1)] += len(line.text)
    # Long footnotes can outweigh the text that they belong to.
    return max(size for size, count in sizes.items() if count >= min(sizes.total() / 4, max(sizes.values())))


def _pictures(words: Sequence[Word], graphics: Ink) -> list[Box] | None:
    """None if anything is drawn but a few rules, plain grounds, and pictures without words."""
    if any(graphics.count_in(box) >= MIN_DRAWN_MARKS for box in graphics.text_outside([])):
        return None
    pictures, rules, thin = [], 0, RULE_WIDTH * graphics.page.height
    for box in graphics.figures():
        if box.height < thin:
            rules += 1
        elif any(box.holds(word.box) for word in words):
            if not graphics.is_plain(box.grown(-2 * thin)):
                return None
        elif box.width < thin:
            return None
        elif min(box.width, box.height) > 4 * thin:
            pictures.append(box)
    return pictures if rules <= MAX_RULES else None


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


def _paragraphs(lines: Sequence[TextLine]) -> Iterator[list[TextLine]]:
    pitches = sorted(pitch for a, b in pairwise(lines) if 0.8 < (pitch := (b.baseline - a.baseline) / b.size) < 2.6)
    pitch = pitches[len(pitches) // 3] if len(pitches) > 2 else 1.2
    paragraph: list[TextLine] = []
    for at, line in enumerate(lines):
        near = [each.box for each in lines[max(at - 5, 0) : at + 4] if each.box.shares_columns(lines[at - 1].box)]
        if paragraph and _starts_anew(line, paragraph, pitch, sorted(box.right for box in near)[-min(len(near), 2)]):
            yield paragraph
            paragraph = []
        paragraph.append(line)
    if paragraph:
        yield paragraph


def _starts_anew(line: TextLine, paragraph: list[TextLine], pitch: float, right_edge: float) -> bool:
    last, size = paragraph[-1], line.size
    if not 0 < line.baseline - last.baseline < 1.3 * pitch * size or abs(last.size - size) > 0.08 * size:
        return True
    if _is_bold(line) != _is_bold(last):
        return True
    if last.text.endswith("-") and line.text[0].islower():
        return False
    has_room = last.box.right + line.words[0].box.width + 2 * size < right_edge
    is_item = bool(LIST_MARKER.fullmatch(first := line.words[0].text))
    is_in_list = bool(LIST_MARKER.fullmatch(paragraph[0].words[0].text))
    if is_item and (is_in_list or last.text.endswith(":") or not re.search(r"[\w–—-]", first)):
        return True
    shift, indent = line.box.left + line.box.right - last.box.left - last.box.right, line.box.left - last.box.left
    if abs(shift) < 0.5 * size < abs(indent) and last.text[-1].isalpha():  # centred
        return False
    return has_room or (len(paragraph) > 1 and abs(indent) > 0.7 * size)


def _is_bold(line: TextLine) -> bool:
    return all(word.is_bold for word in line.words if len(word.text) > 1) and any(word.is_bold for word in line.words)


def _block(lines: list[TextLine], body_size: float, page: Box) -> Block:
    text, box, first = joined(line.text for line in lines), Box.around(line.box for line in lines), lines[0]
    size, marker = first.size / body_size, first.words[0].text
    if len(lines) <= 3 and (size >= HEADING_SIZE or (_is_bold(first) and size > NOTE_SIZE and not text.endswith("."))):
        return Block("title" if size >= TITLE_SIZE else "heading", box, text, 1 if size >= HEADING_SIZE else 2)
    if re.match(r"(?i)fig(?:ure|\.) ?\d[\d.]*[.:]? [A-Z]", text) and size < 1:
        return Block("caption", box, text)
    if size < NOTE_SIZE and box.top > page.height / 2 and re.match(r"[\d*†]", text):
        return Block("footnote", box, text)
    if LIST_MARKER.fullmatch(marker) and len(first.words) > 1:
        return Block("list_item", box, text.removeprefix(marker).lstrip(), marker=marker if len(marker) > 1 else "")
    return Block("text", box, text)
