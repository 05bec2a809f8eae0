"""Paragraphs, headings, lists and running heads, from the lines of a text layer."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from vlm_pipeline.tasks.read.blocks import Block, Box, Kind
from vlm_pipeline.tasks.read.text_layer import LIST_MARKER, TextLine, joined

MARGIN = 0.115  # of the page's height, within which a running head lies
TITLE_SIZE, HEADING_SIZE, NOTE_SIZE = 1.6, 1.12, 0.93  # beside the body's

_PAGE_NUMBER = re.compile(r"(?i)[-– ]*(?:page |p\. ?)?(?:\d{1,3}|[ivx]{1,6})(?: ?(?:of|/) ?\d+)?[-– ]*")


def blocks_of(chosen: Sequence[TextLine], lines: Sequence[TextLine], page: Box) -> list[Block]:
    """Of some of a page's `lines`."""
    furniture = {line: kind for line in chosen if (kind := furniture_kind(line, lines, page))}
    size = _body_size(lines)
    blocks = [_block(each, size, page) for each in _paragraphs([line for line in chosen if line not in furniture])]
    for line, kind in furniture.items():
        blocks.insert(0 if kind == "page_header" else len(blocks), Block(kind, line.box, line.text))
    return blocks


def furniture_kind(line: TextLine, lines: Sequence[TextLine], page: Box) -> Kind | None:
    """A running head stands apart at the very top or bottom, with small print or a page number."""
    box = line.box
    is_top = box.bottom < MARGIN * page.height
    if not is_top and box.top < (1 - MARGIN) * page.height:
        return None
    inwards = [(other.baseline - line.baseline) * (1 if is_top else -1) for other in lines]
    others, size = [distance for distance in inwards if abs(distance) > line.size], _body_size(lines)
    pitch = median([abs(b.baseline - a.baseline) for a, b in pairwise(lines)] if len(lines) > 4 else [0])
    if not others or min(others) < max(1.8 * line.size, 1.3 * pitch) or line.text.endswith("."):
        return None
    is_note = not is_top and len(line.words) > 1 and line.words[0].size < 0.85 * line.size
    first, *rest = line.cells()
    # At the foot of a page, a label with a number far from it is as likely to be a total.
    is_numbered = any(map(_PAGE_NUMBER.fullmatch, [first, *rest[-1:] * is_top]))
    if is_note or not (line.size < NOTE_SIZE * size or (is_numbered and (line.size < HEADING_SIZE * size or not rest))):
        return None
    return "page_header" if is_top else "page_footer"


def _body_size(lines: Sequence[TextLine]) -> float:
    sizes: Counter[float] = Counter()
    for line in lines:
        sizes[round(line.size, 1)] += len(line.text)
    # Long footnotes can outweigh the text that they belong to.
    return max(size for size, count in sizes.items() if count >= min(sizes.total() / 4, max(sizes.values())))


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
