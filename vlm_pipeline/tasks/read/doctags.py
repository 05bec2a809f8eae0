"""Docling's markup as blocks. Tables are in OTSL: a tag for each place of the grid, and <nl> after each row."""

import re
from collections import Counter
from dataclasses import dataclass

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.blocks import Block, Cell, written_words
from vlm_pipeline.tasks.read.records import Kind
from vlm_pipeline.text_layer.layer import Word
from vlm_pipeline.text_layer.pdf_words import SUPERSCRIPTS

GRID = 500  # steps of <loc_N> along each side
LOOP_BLOCKS = 4  # in a row, or twice as many in all, with the same text
LOOP_LETTERS = 12  # A shorter text may well be printed again and again.

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(
        ("text", "paragraph", "reference", "checkbox_selected", "checkbox_unselected", "form", "key_value_region"),
        "text",
    ),
    **dict.fromkeys(("otsl", "document_index"), "table"),
    **dict.fromkeys(("picture", "chart"), "picture"),
    **{f"section_header_level_{level}": "heading" for level in range(7)},
    **{
        kind: kind
        for kind in ("title", "list_item", "formula", "code", "caption", "footnote", "page_header", "page_footer")
    },
}
_PREFIXES = {"checkbox_selected": "☒ ", "checkbox_unselected": "☐ "}
_LISTS = ("ordered_list", "unordered_list")
# Only a tag with a box opens a block, so that a page about <title> or <code> keeps those words.
_OPENING = rf"<(?P<tag>{'|'.join(_KINDS)})>(?P<box>(?:<loc_\d+>){{4}})"
_STRUCTURE = re.compile(rf"{_OPENING}|<(?P<end>/?)(?P<list>{'|'.join(_LISTS)})>|</doctag>")
_CELL = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|ched|rhed|srow|nl)>")
_STRAY = re.compile(
    r"</?(?:loc_\d+|inline|doctag|page_break|otsl|[fxlue]cel|nl|ched|rhed|srow|(?:key|value|link)_\d+)>"
)
_LANGUAGE = re.compile(r"<_([^<>\s]+)_>")
_SCRIPT = re.compile(r" ?\$([_^])\{([^{}$\\]{1,12})\}\$")
_SCRIPT_DIGITS = {"^": str.maketrans("0123456789", SUPERSCRIPTS), "_": str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")}
_MARKER = re.compile(r"[•·●○◦▪■□‣➢►*–-]\s*(?=\D)|(\(?(?:\d{1,3}|[a-zA-Z]|[ivx]{2,4})[.)])\s+")


@dataclass
class TaggedBlock:
    """A block of an answer, which may have ended before the block did."""

    block: Block
    is_closed: bool


def parse_doctags(answer: str, shown: Box) -> list[TaggedBlock]:
    """`shown` is the part of the page that the model saw."""
    found: list[TaggedBlock] = []
    lists: list[int | None] = []  # items so far, of a numbered one
    matches = list(_STRUCTURE.finditer(answer))
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        if match["list"]:
            lists = lists[:-1] if match["end"] else [*lists, 0 if match["list"] == "ordered_list" else None]
        if not (tag := match["tag"]):
            continue
        rest = answer[match.end() : following.start() if following else None]
        content, closing, _ = rest.rpartition(f"</{tag}>") if f"</{tag}>" in rest else (rest, "", "")
        left, top, right, bottom = (min(int(step), GRID) / GRID for step in re.findall(r"\d+", match["box"]))
        box = shown.part(Box(min(left, right), min(top, bottom), max(left, right), max(top, bottom)))
        block = _block(tag, box, content)
        if block.kind == "list_item":
            _number(block, lists)
        # A caption is written inside its table or picture, even if it stands above.
        is_above = (
            block.kind == "caption"
            and bool(found)
            and found[-1].block.kind in ("table", "picture")
            and box.top < found[-1].block.box.top
        )
        found.insert(len(found) - is_above, TaggedBlock(block, bool(closing or following)))
    return found


def opening_of(tag: str, box: Box, shown: Box) -> str:
    """The tags that begin a block at this place."""
    starts, sizes = (shown.left, shown.top) * 2, (shown.width, shown.height) * 2
    steps = (round(GRID * (side - start) / size) for side, start, size in zip(box, starts, sizes, strict=True))
    return f"<{tag}>" + "".join(f"<loc_{min(max(step, 0), GRID - 1)}>" for step in steps)


def is_looping(answer: str) -> bool:
    """The boxes of such a loop keep stepping, so the engine sees no repetition."""
    blocks = [each.block for each in parse_doctags(answer, Box(0, 0, 1, 1)) if each.is_closed]
    last = blocks[-LOOP_BLOCKS:]
    is_stuck = len(last) == LOOP_BLOCKS and len({(each.kind, each.text) for each in last}) == 1
    counts = Counter(each.text for each in blocks if len(each.text) > 30)
    places = Counter(each.box for each in blocks)
    return (
        (is_stuck and len(last[0].text) > LOOP_LETTERS)
        or max(counts.values(), default=0) >= 2 * LOOP_BLOCKS
        or max(places.values(), default=0) >= LOOP_BLOCKS
    )


def _block(tag: str, box: Box, content: str) -> Block:
    block = Block(_KINDS[tag], box)
    if block.kind == "table":
        block.cells = _cells(content, box)
    elif block.kind == "code":
        language = _LANGUAGE.match(content)
        code = content[language.end() if language else 0 :].strip("\n")
        block.words = [Word(code, box, origin="model")] if code.strip() else []
        block.marker = language[1].lower() if language and language[1] != "unknown" else ""
    elif block.kind == "formula":
        latex = _STRAY.sub("", content).strip()
        block.words = [Word(latex, box, origin="model")] if latex else []
    elif block.kind != "picture":  # its class, and a chart's values, are guesses
        block.words = written_words(_PREFIXES.get(tag, "") + _plain(content), box)
        block.level = max(int(tag[-1]), 1) if block.kind == "heading" else 1
    return block


def _number(item: Block, lists: list[int | None]) -> None:
    item.level = max(len(lists), 1)
    if lists and lists[-1] is not None:
        lists[-1] += 1
        item.marker = f"{lists[-1]}."
    marker = _MARKER.match(item.text)
    if marker:
        item.marker, item.words = marker[1] or "", written_words(item.text[marker.end() :], item.box)


def _cells(otsl: str, box: Box) -> list[Cell]:
    cells: list[Cell] = []
    owners: dict[tuple[int, int], Cell] = {}
    row = column = 0
    parts = _CELL.split(otsl)
    for tag, text in zip(parts[1::2], parts[2::2], strict=True):
        if tag == "nl":
            row, column = row + (column > 0), 0
            continue
        neighbour = {"lcel": (row, column - 1), "ucel": (row - 1, column), "xcel": (row - 1, column)}.get(tag)
        owner = owners.get(neighbour) if neighbour else None
        if owner:
            owner.rows, owner.columns = (
                max(owner.rows, row + 1 - owner.row),
                max(owner.columns, column + 1 - owner.column),
            )
        else:
            owner = Cell(written_words(_plain(text), box), row, column, is_header=tag == "ched")
            cells.append(owner)
        owners[row, column] = owner
        column += 1
    width = max((cell.column + cell.columns for cell in cells if cell.words), default=0)
    return [cell for cell in cells if cell.column < width]


def _plain(text: str) -> str:
    text = _SCRIPT.sub(lambda script: script[2].translate(_SCRIPT_DIGITS[script[1]]), _STRAY.sub(" ", text))
    return text.replace("<br>", " ")
